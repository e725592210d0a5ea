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

struct miniature_scale {
    uint64_t key_bytes; /* what most keys are taken to need */
    double page_bytes;  /* the real bytes that a page stands for, before thinning */
    uint32_t thinning;  /* one in so many of the sampled keys is played; a power of two */
};

/* The densest that fits their memory. */
struct miniature_scale miniature_choose_scale(const struct original *original, uint64_t key_bytes);

/* Beyond it, too few blocks would be left to tell anything. */
uint32_t miniature_max_thinning(const struct original *original, struct miniature_scale scale);

/* Of SAMPLE_ALL. */
uint64_t miniature_sample_rate(double page_bytes, uint64_t key_bytes);

struct miniatures;

/* NULL if memory ran out. */
struct miniatures *miniatures_open(const struct original *original, struct miniature_scale scale);
void miniatures_close(struct miniatures *miniatures);

/*
 * It thins the event and its ids. For a lookup, `missed` gets the real keys that each would have
 * missed, by the sample.
 */
int miniatures_play(struct miniatures *miniatures, struct traffic_event *event, uint64_t *ids,
                    double *missed, struct error *error);

const struct bare *miniatures_store(const struct miniatures *miniatures, unsigned number);
