/* Why lookups fell short. Each lookup is put down to whatever ended its hit. */
#pragma once

#include "sidecar/store/blocks/blocks.h"

#define REMEMBERED_MISSES 16

enum miss_cause {
    MISS_NEVER_SAVED,
    MISS_EVICTED,
    MISS_SHARD,
    MISS_DEADLINE,
    MISS_BEING_SAVED,
    MISS_NO_ROOM,
    MISS_READ_FAILED,
    MISS_DROPPED,
    MISS_REFUSED,
    MISS_DIRECTORY,
    MISS_CAUSES,
};

struct miss_counts {
    uint64_t lookups[MISS_CAUSES], keys[MISS_CAUSES];
};

/* Of one instance. */
struct misses {
    struct miss_counts counts;
    uint64_t absent_shards; /* a bit each: those that the last incomplete block lacked */
    struct missed_block {
        struct key key;
        uint32_t group;
    } never_saved[REMEMBERED_MISSES]; /* the latest, as a ring */
};

static inline uint32_t misses_remembered(const struct misses *misses)
{
    return (uint32_t)MIN(misses->counts.lookups[MISS_NEVER_SAVED], REMEMBERED_MISSES);
}
