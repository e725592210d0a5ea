/*
 * Small bare stores that stand for a sidecar at several sizes, and are played a sample of its keys.
 * The estimate thread opens, plays and closes them. The other calls are pure.
 */
#pragma once

#include "sidecar/sizing/bare.h"
#include "sidecar/sizing/traffic.h"

#define MAX_MINIATURES 10

/* The sidecar that they stand for. */
struct original {
    uint64_t pool_bytes, ssd_bytes;
    unsigned eviction, write_mode;
    const struct tenant_config *tenants; /* borrowed */
    uint32_t tenant_count;
};

/* Times the original's. */
struct miniature_size {
    double ram, ssd;
};

unsigned miniature_count(const struct original *original);
struct miniature_size miniature_size(const struct original *original, unsigned number);

/* How many real bytes a page should stand for, if most keys take `key_bytes`. */
double miniature_choose_page_bytes(const struct original *original, uint64_t key_bytes);

/* Of SAMPLE_ALL. */
uint64_t miniature_sample_rate(double page_bytes, uint64_t key_bytes);

struct miniatures;

/* NULL if memory ran out. */
struct miniatures *miniatures_open(const struct original *original, double page_bytes,
                                   uint64_t key_bytes);
void miniatures_close(struct miniatures *miniatures);

/* For a lookup, `missed` gets the real keys that each would have missed, by the sample. */
int miniatures_play(struct miniatures *miniatures, const struct traffic_event *event,
                    const uint64_t *ids, double *missed, struct error *error);

const struct bare *miniatures_store(const struct miniatures *miniatures, unsigned number);
