/*
 * Checksums of the blocks in a pool file. A new block gets one in the background. A restored block
 * is verified when somebody needs it, or else in the background. Neither pins the block.
 */
#pragma once

#include "base/clock.h"
#include "sidecar/store/ops/state.h"

/* One waiter asks for so much at a time, so that others get their turns. */
#define CHECK_AHEAD_PAGES 2048
/* A timeout of 0 means not to wait for a disk or a peer. It still hits what is in RAM. */
#define CHECK_GRACE_NS (100 * MILLISECOND)

/* False if memory ran out. */
bool checks_init(struct store *store);
void checks_free(struct store *store);

/* For a block that was just published. */
void checks_note_missing(struct store *store, uint32_t id);
void checks_note_restored(struct store *store, uint32_t id);

/*
 * Has the block verified next, if it is unverified; `id` may be 0. It then stays or is dropped.
 * When too many wait it may not be taken, so ask again whenever store_changes() is different.
 */
void check_demand(struct store *store, uint32_t id);

/* A step of housekeeping. Returns when to be called again. */
int64_t check_some(struct store *store);

/* Until when a request waits for that. */
static inline int64_t check_deadline(int64_t deadline_ns, int64_t began_ns)
{
    return deadline_ns ? deadline_ns : began_ns + CHECK_GRACE_NS;
}
