/*
 * What a sidecar and kvring-meta say after the handshake. Each request is answered by a frame of
 * its own type, or by a goodbye. An epoch belongs to the connection that began it.
 */
#pragma once

#include "base/net/wire.h"
#include "meta/erasures.h"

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

    /* The next three need CLUSTER_ERASURES. */
    /* u32 where to go on, or 0. Answer: the same, 0 at the end; u32 features and address of each.
     */
    FRAME_LIST_HOSTS,
    /* A list_place, a report, the erasures. Answer: a list_header, u64 mark, the erasures. */
    FRAME_CHECK_IN,
    /*
     * A list_place, u32 where to go on.
     * Answer: a list_header, and for each host u64 ms of silence and its report.
     */
    FRAME_LIST_REPORTS,

    /*
     * Needs CLUSTER_CLAIMS. A claim, then as FRAME_BEGIN_EPOCH. Answer: empty, or the claim of the
     * host that keeps the address.
     */
    FRAME_CLAIM_EPOCH,
};

#define LIST_IS_LOST 1U
#define LIST_HAS_MORE 2U
#define LIST_HOST_WAS_CAUGHT_UP 4U

struct list_header {
    uint64_t quiet_ms;
    uint32_t flags;
    uint32_t next; /* of reports: where to go on, or 0 at the end */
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
#define ROWS_PER_FRAME 32

_Static_assert(sizeof(struct list_news) <= MAX_ANSWER_BYTES &&
                   sizeof(struct list_header) + ROWS_PER_FRAME * sizeof(struct host_report) <=
                       MAX_ANSWER_BYTES,
               "the longest answers fit");

_Static_assert(sizeof(struct question_header) == 44 && sizeof(struct plan_leg) == 6, "no padding");

/* Text too long for an address fails the reader. */
static inline void read_address(struct reader *reader, struct address *address)
{
    const char *text = read_text(reader);
    size_t bytes = strlen(text) + 1;
    reader->failed |= bytes > sizeof address->text;
    memcpy(address->text, reader->failed ? "" : text, reader->failed ? 1 : bytes);
}

/* The rest of a body. Returns how many. More than DIRECTORY_ERASURES are left unread. */
static inline uint32_t read_erasures(struct reader *reader, struct directory_erasure *erasures)
{
    uint32_t count = 0;
    for (; count < DIRECTORY_ERASURES && reader->left >= sizeof *erasures; count++)
        read_bytes(reader, &erasures[count], sizeof *erasures);
    return count;
}
