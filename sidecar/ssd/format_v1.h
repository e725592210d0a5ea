/* What differs in version 1 of the ring file. A migrated ring reads these as they lie. */
#pragma once

#include "sidecar/ssd/format.h"

#define V1_HEAD_BYTES 48 /* of a struct ring_head: up to the count of extents */
#define V1_MAX_TOMBSTONES 1000
#define V1_DROPS_OFFSET (2 * PAGE_BYTES) /* two copies */
#define V1_DROPS_BYTES (9 * PAGE_BYTES)
#define V1_ENTRIES_OFFSET 64 /* in a summary */

/* Each drop began a new era, and ended the records that its namespace had in earlier ones. */
struct v1_drops {
    uint64_t checksum;
    uint32_t era;
    uint32_t first_era; /* older records are dead whatever their namespace */
    uint32_t tombstone_count;
    struct v1_tombstone {
        struct namespace_id id;
        uint32_t era;
    } tombstones[V1_MAX_TOMBSTONES];
    uint32_t unused;
};

struct v1_summary_entry {
    struct namespace_id id;
    struct key key;
    uint32_t page, pages, group, era;
};
