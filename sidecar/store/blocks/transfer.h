/*
 * What the store hands to whoever moves bytes: which pages of the pool, in what shape.
 * The pages stay pinned, and the lists unchanged, until the store hears that the move has ended.
 */
#pragma once

#include <stdint.h>

#include "base/util.h"

#define PAGE_BYTES UINT64_C(4096)
#define SLAB_BYTES (256 * MIB) /* the unit in which the pool is pinned and registered */
#define SLAB_PAGES ((uint32_t)(SLAB_BYTES / PAGE_BYTES))

/* Consecutive pages of one slab. */
struct extent {
    uint32_t page;
    uint32_t count;
};

/* One shard's part of a stored block: its segments lie end to end from `offset`. */
struct stored_shape {
    uint64_t offset;
    uint64_t *segment_bytes;
    uint32_t segment_count;
};

struct transfer_block {
    const struct stored_shape *shape;
    uint32_t group;
    uint32_t engine_block;
    uint32_t first_extent; /* within transfer.extents */
    uint32_t extent_count;
};

struct transfer {
    struct transfer_block *blocks;
    struct extent *extents;
    uint32_t block_count, block_capacity;
    uint32_t extent_count, extent_capacity;
};
