/*
 * The sidecar's real store with no payload, thread or clock behind it: every copy ends at once.
 * Its SSD is a model of one ring that keeps only where each block lies.
 */
#pragma once

#include "bench/bench.h"
#include "sidecar/store/store.h"

struct bare_plan {
    uint64_t block_bytes, pool_bytes, ssd_bytes;
    uint64_t id_count; /* with an SSD, every id is below it */
    unsigned eviction, write_mode;
};

struct bare;

struct bare *bare_open(struct bare_plan plan);
void bare_close(struct bare *bare);

static inline struct key bare_key(uint64_t id)
{
    return (struct key){mix64(id + 1), id};
}

/* Takes a lease and releases it. Returns the hit, and adds its blocks to `by_source`, if given. */
uint32_t bare_lookup(struct bare *bare, const struct key *keys, uint32_t count,
                     uint64_t *by_source);

/* With `chained`, keys[-1] is the parent. */
void bare_save(struct bare *bare, const struct key *keys, uint32_t count, bool chained);
