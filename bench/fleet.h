/* Sidecars on this machine that stand for hosts. Several of them share a kvring-meta, by TCP. */
#pragma once

#include "bench/server.h"

#define MAX_HOSTS 16

struct fleet_plan {
    uint32_t hosts;
    uint64_t pool_bytes;
    uint64_t ssd_records; /* of each host; 0 for no SSD */
    uint64_t block_bytes;
    const char *peer_tiers;
    bool writes_on_evict; /* by having a pool file */
};

struct fleet {
    struct fleet_plan plan;
    struct server meta;
    struct server sidecars[MAX_HOSTS];
    struct scratch ring_folders[MAX_HOSTS], pool_folders[MAX_HOSTS];
};

/* Returns once each sidecar is in the directory. */
void fleet_start(struct fleet *fleet, struct fleet_plan plan, const struct bench_options *options);

/* Waits for the writes that the host has chosen to make. */
void fleet_settle(const struct fleet *fleet, uint32_t host);
void fleet_stop(struct fleet *fleet);
