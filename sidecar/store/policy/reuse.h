/*
 * Learns, for each class of block, how many come back and after how long, and from that what one is
 * worth at each age: the best ratio of hits to time in RAM that keeping it for any further while
 * can be expected to give. Blocks that come back after their eviction count too, so what is learnt
 * does not depend on what was kept. Time is the store's count of requests.
 * For the control thread. Starts zeroed, and then finds all blocks equal.
 */
#pragma once

#include "sidecar/store/policy/reuse_class.h"

#define REUSE_AGES 64 /* two to each doubling */

struct reuse_counts {
    uint64_t entries; /* blocks that took on the class */
    uint64_t returns[REUSE_AGES];
};

struct reuse {
    struct reuse_counts classes[TRAITS_CLASSES], all;
    float worth[TRAITS_CLASSES][REUSE_AGES];
    uint64_t worth_until[TRAITS_CLASSES];
    uint64_t halved_at;
    uint64_t measured_at, pages_since; /* for the next `turnover` */
    uint64_t turnover; /* the time in which as many pages come as there is room for */
};

static inline unsigned reuse_age_step(uint64_t age)
{
    unsigned bits = log2_of(age);
    return age < 4 ? (unsigned)age
                   : MIN(2 * bits + (unsigned)(age >> (bits - 1) & 1), REUSE_AGES - 1U);
}

static inline void reuse_note_entries(struct reuse *reuse, unsigned traits, uint32_t count)
{
    reuse->classes[traits_class(traits)].entries += count;
    reuse->all.entries += count;
}

static inline void reuse_note_returns(struct reuse *reuse, unsigned traits, uint64_t age,
                                      uint32_t count)
{
    reuse->classes[traits_class(traits)].returns[reuse_age_step(age)] += count;
    reuse->all.returns[reuse_age_step(age)] += count;
}

/* For each block that is given pages, out of `page_limit`. Old counts fade as this is called. */
void reuse_note_pages(struct reuse *reuse, uint32_t pages, uint32_t page_limit, uint64_t now);

/* Infinite for the very newest blocks, whose other shards and chunks may still be on their way. */
float reuse_worth(struct reuse *reuse, unsigned class_id, uint64_t age, uint64_t now);
