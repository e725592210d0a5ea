/*
 * What a sidecar and kvring-meta say after the handshake. Each request is answered by a frame of
 * its own type, or by a goodbye. An epoch belongs to the connection that began it.
 */
#pragma once

#include "base/net/wire.h"
#include "meta/directory.h"

enum directory_frame {
    FRAME_BEGIN_EPOCH = FIRST_SERVICE_FRAME, /* u64 lifetime in ns, the owner; answered empty */
    FRAME_HEARTBEAT,                         /* empty both ways */
    FRAME_END_EPOCH,                         /* likewise */
    /* Sections, each a section_header and for each update a key and u8 tiers. Answer: u8 hint for
     * each. */
    FRAME_PUBLISH,
    /*
     * A question_header, the keys, u8 held for each, the excluded owners.
     * Answer: a plan_header, the owners, the legs.
     */
    FRAME_PLAN,

    /* The rest need CLUSTER_ERASURES. */
    /* u32 where to go on, or 0. Answer: the same, 0 at the end; u32 features and address of each.
     */
    FRAME_LIST_HOSTS,
};

struct section_header {
    struct namespace_id id;
    uint32_t group, count;
};

struct question_header {
    struct section_header section;
    uint8_t tiers, with_gaps;
    uint16_t excluded_count;
};

struct plan_header {
    uint32_t key_count, owner_count, leg_count;
};

#define UPDATE_BYTES (sizeof(struct key) + 1)
#define MAX_REQUEST_BYTES (DIRECTORY_UPDATES * (sizeof(struct section_header) + UPDATE_BYTES))
#define MAX_ANSWER_BYTES sizeof(struct plan)
#define ROWS_PER_FRAME 64

_Static_assert(4 + ROWS_PER_FRAME * sizeof(struct directory_host) <= MAX_ANSWER_BYTES, "they fit");

_Static_assert(sizeof(struct question_header) == 44 && sizeof(struct plan_leg) == 6, "no padding");

/* Text too long for an address fails the reader. */
static inline void read_address(struct reader *reader, struct address *address)
{
    const char *text = read_text(reader);
    size_t bytes = strlen(text) + 1;
    reader->failed |= bytes > sizeof address->text;
    memcpy(address->text, reader->failed ? "" : text, reader->failed ? 1 : bytes);
}
