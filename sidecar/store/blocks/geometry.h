/*
 * What an instance's blocks mean and how they are cut: its factors, and the segments of every
 * shard and group. It is put together as workers attach, and never changes once it is sealed.
 * The control thread builds it; any thread may read a sealed one.
 */
#pragma once

#include "shmipc/attach.h"
#include "sidecar/store/blocks/key.h"
#include "sidecar/store/blocks/transfer.h"

struct group_geometry {
    uint32_t span;
    uint32_t window;
    uint64_t block_bytes; /* of all shards */
    uint32_t pages;
    bool has_gaps; /* of less than a cache line, between shards */
    char *formats[MAX_SHARDS];
    struct stored_shape shapes[MAX_SHARDS];
    struct segment_list segments;
};

struct geometry {
    bool has_factors;
    uint32_t factor_count;
    struct factor factors[MAX_FACTORS]; /* without NAME_FACTOR */
    uint32_t shard_count;               /* 0 until a worker attaches */
    uint32_t group_count;
    uint32_t key_step;
    uint64_t known_shards; /* a bit each */
    struct group_geometry *groups;
};

/* Adds what a client knows, or refuses it, unchanged, if it contradicts an earlier one. */
int geometry_merge(struct geometry *geometry, const struct attach_spec *spec, struct error *error);

/* Places the shards within a block, and names the result. */
void geometry_seal(struct geometry *geometry, const char *tenant, struct namespace_id *id);

/* Frees the struct too. */
void geometry_destroy(struct geometry *geometry);

static inline struct block_shape geometry_shape(const struct geometry *geometry, uint32_t group)
{
    return (struct block_shape){geometry->groups[group].pages, &geometry->groups[group].segments};
}

static inline uint64_t geometry_all_shards(const struct geometry *geometry)
{
    return geometry->shard_count ? UINT64_MAX >> (64 - geometry->shard_count) : 0;
}

static inline bool geometry_is_complete(const struct geometry *geometry)
{
    return geometry->shard_count && geometry->known_shards == geometry_all_shards(geometry);
}

/* The last group without a window, whose block ends a key's part of the chain; or else the first.
 */
static inline uint32_t geometry_chained_group(const struct geometry *geometry)
{
    uint32_t group = geometry->group_count - 1;
    while (group > 0 && geometry->groups[group].window)
        group--;
    return group;
}
