/*
 * Reading a record's header alone, for the parent and the annex that the table does not keep. For a
 * thread that is registered with the table, and that asks until a read has ended. No call waits.
 */
#pragma once

#include "sidecar/store/store.h"

struct ssd;
struct header_read;

enum header_state {
    HEADER_PENDING,
    HEADER_READ,
    HEADER_GONE,       /* that generation is no longer visible, perhaps because it was damaged */
    HEADER_UNREADABLE, /* its ring is down or stalled */
};

struct header_contents {
    struct generation generation;
    struct key parent;
    struct annex annex; /* none if it is damaged; it lives until the read is let go of */
};

/* Of the generation that is visible now. NULL if memory ran out. */
struct header_read *ssd_read_header(struct ssd *ssd, const struct block_name *name);

/* With HEADER_READ it fills in the contents. */
enum header_state header_read_state(const struct header_read *read,
                                    struct header_contents *contents);

/* At any time. NULL is ignored. */
void header_read_let_go(struct header_read *read);

bool ssd_ring_is_readable(const struct ssd *ssd, uint32_t ring);
bool ssd_is_recovering(const struct ssd *ssd);
