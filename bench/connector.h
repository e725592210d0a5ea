/*
 * The choice between loading a hit and computing it, as the connectors make it in an idle engine
 * (docs/loading.md): probe, prefetch while that pays, and look up in RAM. Any thread.
 */
#pragma once

#include "bench/engine.h"

#define REMEMBERED_LOADS 9

/* What one engine knows of its costs. Zero all but `block_ns` and `lock`. */
struct connector {
    int64_t block_ns; /* to compute one */
    pthread_mutex_t lock;
    struct load_sample {
        int64_t ended_ns, block_ns;
    } loads[REMEMBERED_LOADS];
    uint32_t load_count;
};

/* The hit to load, whose lease the caller releases. `found` is what the cache had. */
struct kvr_result connector_find(struct connector *connector, const struct engine *engine,
                                 const struct bench_key *keys, uint32_t count);

void connector_note_load(struct connector *connector, uint32_t blocks, int64_t load_ns);
