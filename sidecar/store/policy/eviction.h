/*
 * What an eviction policy fills in. To add one, write a file like lru.c and name it in EVICTIONS.
 *
 * A policy gives each block a reuse class of six bits, which the pool file keeps. Classes map to
 * recency lists, and the victim is the least valuable of the lists' oldest blocks. Pins, prefixes
 * and reclaimable blocks are seen to before it is asked. Time is the count of requests.
 * Each share has a state of its own, which starts zeroed. For the control thread.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define REUSE_CLASSES 64

/* A block that is new, as far as anybody remembers. */
struct newcomer {
    bool is_read; /* from a source, and not saved */
    bool has_before;
    unsigned class_before; /* of the block that it follows */
    uint32_t keys_left;    /* in its save */
};

struct candidate {
    unsigned reuse_class;
    uint64_t age, now;
    uint64_t turnover;  /* the time in which a share's worth of pages came; 0 until they have */
    bool is_incomplete; /* it waits for other shards */
    bool is_unwritten;  /* it waits for the SSD */
    bool is_model_idle; /* its namespace had no hit and no new block for a whole turnover */
};

struct eviction {
    size_t state_bytes;
    bool counts_returns; /* a block that comes back after its eviction is told as a hit */
    unsigned (*list_of)(unsigned reuse_class); /* below REUSE_CLASSES */

    /* These three return the class from then on. A restored class may be another policy's. */
    unsigned (*admit)(void *state, const struct newcomer *newcomer);
    unsigned (*hit)(void *state, unsigned reuse_class, uint64_t age, uint32_t count);
    unsigned (*restore)(void *state, unsigned reuse_class, uint64_t now);

    void (*turn_over)(void *state, uint64_t turnover, uint64_t now); /* may be NULL */

    /* Between equals the older goes. */
    float (*value)(void *state, const struct candidate *candidate);
};
