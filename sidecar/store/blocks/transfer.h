/*
 * What the store hands to whoever moves bytes: which pages of the pool, in what shape.
 * The pages stay pinned, and the lists unchanged, until the store hears that the move has ended.
 */
#pragma once

#include <stdbool.h>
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

#define LISTED_SEGMENT_RUNS 240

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

/* Appends pages that belong to no block. False if memory ran out. */
bool transfer_add_extent(struct transfer *transfer, struct extent extent);
void transfer_free(struct transfer *transfer);
