/*
 * kvring-bench: each measure beside its baseline, interleaved in one run. A benchmark that cannot
 * go on exits with the reason, and the processes that it started end with it.
 */
#pragma once

#include <jansson.h>
#include <kvring.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/options.h"
#include "base/util.h"

struct bench_options {
    const char *socket;
    const char *trace;
    const char *plot;
    struct option_list pool_sizes, ssd_sizes;
    unsigned eviction, write_mode;
    const char *ssd_dir;
    uint64_t ssd_blocks;
    uint64_t rounds;
    uint64_t blocks;      /* 0: the benchmark's own default */
    uint64_t block_bytes; /* likewise */
    uint64_t pool_bytes;
    uint64_t pieces;
    uint64_t tokens_per_block;
    uint64_t hosts, clients, requests, concurrency, recompute_ns;
    const char *peer_tiers;
    bool checksums;
};

/* Each adds its figures to `report`. */
typedef void benchmark(const struct bench_options *options, json_t *report);
benchmark bench_ipc, bench_copy, bench_lookup, bench_replay, bench_ssd, bench_restart, bench_gpu;
benchmark bench_peer, bench_cluster, bench_meta, bench_size, bench_index, bench_crowd;
benchmark bench_bystander, bench_absent, bench_snapshot, bench_subscribed, bench_owners;

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

/* Zeroed. */
void *must_allocate(size_t count, size_t item_bytes);
/* It has no name, and is gone once it is closed. */
FILE *must_open_temporary(void);

void allow_all_descriptors(void);
void must_start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
/* 0 to count - 1 in a random order. The caller frees it. */
uint32_t *shuffled(uint32_t count, uint64_t *random);

struct samples {
    double *values;
    size_t count, capacity;
};

void samples_add(struct samples *samples, double value);
double samples_quantile(struct samples *samples, double fraction);

/* Frees the samples. */
double samples_take_median(struct samples *samples);
/* Adds [p10, median, p90] under `name`, frees the samples, and returns the median. */
double report_samples(json_t *report, const char *name, struct samples *samples);
void report_number(json_t *report, const char *name, double value);
