/*
 * What the store asks of a slower tier. It calls these on its own thread, so none may block.
 * Each order that the tier takes is answered once, by store_tier_done(); its pages are pinned
 * until then.
 */
#pragma once

#include "sidecar/store/blocks/key.h"
#include "sidecar/store/blocks/transfer.h"

#define TIER_CLOCK_TICKS 8 /* in the time that the tier takes to replace all that it holds */
#define LISTED_SEGMENT_RUNS 240
#define ANNOUNCED_PER_STEP 1024

/* The sizes of a block's segments, shard after shard. Stored as it lies, so it has no gaps. */
struct segment_list {
    uint64_t digest; /* of all the sizes, for when they do not fit the list */
    uint32_t segment_count;
    uint32_t run_count;
    struct {
        uint64_t bytes;
        uint64_t count;
    } runs[LISTED_SEGMENT_RUNS];
};

struct block_shape {
    uint32_t pages;
    const struct segment_list *segments;
};

/* One copy of a block: where it lies, and a position that is never given to a later copy. */
struct generation {
    uint32_t ring;
    uint64_t begin;
};

struct tier_copy {
    struct generation generation;
    uint32_t pages;
    uint32_t age_ticks;
    bool readable; /* false while its disk is down or stalled */
};

struct tier_order {
    bool is_write;
    uint32_t block;
    struct block_name name;
    const struct segment_list *segments; /* lives as long as the pin */
    const struct extent *extents;        /* only for the call */
    uint32_t extent_count;
    uint32_t pages;
    bool has_generation;
    struct generation generation; /* to read, or for a write to replace */
};

enum tier_room {
    TIER_READY,
    TIER_BUSY,
    TIER_DOWN,
};

struct tier {
    bool (*find)(struct tier *tier, const struct block_name *name, struct tier_copy *copy);
    enum tier_room (*room_to_write)(struct tier *tier);
    bool (*submit)(struct tier *tier, const struct tier_order *order);
    uint32_t (*clock)(struct tier *tier); /* starts at 1 */
    /* Has a step's worth of its blocks reported as changed. True until all have been. */
    bool (*announce)(struct tier *tier, bool from_start);
};
