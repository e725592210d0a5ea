/*
 * The live estimate: a thread that plays the traffic to the miniatures, and its counts. The main
 * thread starts and stops it, the control thread feeds it, and any other may read it.
 */
#pragma once

#include "sidecar/sizing/miniatures.h"

/* Of one tenant. Repeated lookups are left out. */
struct estimate_counts {
    double lookups, keys, sampled_keys;
    double hit_keys; /* in the real sidecar */
    double missed_keys[MAX_MINIATURES];
    double played, lost; /* lookups and saves */
};

struct estimate {
    struct estimate_counts total;
    struct estimate_counts recent; /* they halve in about an hour */
    bool has_filled[MAX_MINIATURES];
};

struct estimator;

int estimator_start(struct estimator **estimator, const struct original *original,
                    struct error *error);

/* Frees it, if it is not NULL. Nothing feeds it any more. False if its thread still runs. */
bool estimator_stop(struct estimator *estimator, int64_t timeout_ns);

/* For the control thread: the rate for a namespace, and its events. */
uint64_t estimator_sample_rate(struct estimator *estimator, uint64_t key_bytes);
void estimator_feed(struct estimator *estimator, struct traffic_event event, const struct key *keys,
                    uint64_t sample_rate);

/* Waits for what was fed so far to be counted. False if the deadline or `*stop` came first. */
bool estimator_catch_up(struct estimator *estimator, int64_t deadline_ns, const _Atomic bool *stop);

const struct original *estimator_original(const struct estimator *estimator);
struct estimate estimator_read(struct estimator *estimator, uint32_t tenant);
uint64_t estimator_memory_bytes(const struct estimator *estimator);
