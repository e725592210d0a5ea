/*
 * Turns the operations that end into traffic, for the estimator and for the recordings. It is the
 * control thread's, starts zeroed, and owns no memory.
 */
#pragma once

#include "sidecar/sizing/estimator.h"

#define TAP_OPEN_LOOKUPS 16
#define TAP_RECENT_SAVES 256
#define TAP_ALL_TENANTS MAX_TENANTS

/* What the tap keeps of a client. The caller sets the first three, and zeroes the rest. */
struct tap_client {
    uint64_t id;
    uint32_t tenant, shard;
    const void *instance; /* only compared */
    uint64_t space, key_bytes;
    uint64_t sample_rate;
};

struct tap {
    struct estimator *estimator;                           /* may be NULL */
    struct traffic_queue *recordings[TAP_ALL_TENANTS + 1]; /* by tenant; likewise */

    /* Lookups in RAM whose request has neither loaded nor saved. A free one has no `until_ns`. */
    struct open_lookups {
        struct open_lookup {
            uint64_t client, space, lease;
            uint64_t first_missed, last;
            int64_t until_ns;
        } all[TAP_OPEN_LOOKUPS];
        uint32_t next;
        int64_t until_ns; /* the latest */
    } open[MAX_TENANTS];

    struct recent_save {
        uint64_t hash, client;
    } saves[TAP_RECENT_SAVES];
};

/* For any operation that the store has seen to its end. */
void tap_note(struct tap *tap, struct tap_client *client, unsigned opcode,
              const struct request *request, int64_t now_ns);
