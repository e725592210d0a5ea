/*
 * Six bits that say what sort of block this is, so that like can be judged with like. They only
 * sort: what each sort is worth is learnt from the traffic.
 *
 * All blocks have a turn: how many requests in a row had each built on the one before, as a chat's
 * do. A new block has the size of the run that it came in, and one that was hit has its hits.
 */
#pragma once

#include <stdbool.h>

#include "base/util.h"

#define TRAITS_MASK 63U
#define TRAITS_WAS_HIT 32U
#define TRAITS_TURN_SHIFT 3
#define TRAITS_MAX_TURNS 3U
/* The low bits: a size's logarithm to base 4, or the hits less one. */
#define TRAITS_MAX_AMOUNT 7U
#define TRAITS_CLASSES (TRAITS_WAS_HIT + 4)

static inline unsigned log2_of(uint64_t value)
{
    return 63U - (unsigned)__builtin_clzll(value | 1);
}

static inline unsigned traits_class(unsigned traits)
{
    return traits & TRAITS_WAS_HIT ? TRAITS_WAS_HIT + log2_of((traits & TRAITS_MAX_AMOUNT) + 1)
                                   : traits;
}

static inline unsigned traits_after_hit(unsigned traits)
{
    if (!(traits & TRAITS_WAS_HIT))
        return TRAITS_WAS_HIT | (traits & ~TRAITS_MAX_AMOUNT);
    return traits + ((traits & TRAITS_MAX_AMOUNT) < TRAITS_MAX_AMOUNT);
}

/* Of new blocks that begin a prefix. */
static inline unsigned traits_of_run(uint32_t keys)
{
    return MIN(log2_of(keys) / 2, TRAITS_MAX_AMOUNT);
}

/* Of new blocks after one with these traits. One that many have hit is a preamble, and no chat. */
static inline unsigned traits_of_run_after(unsigned traits, uint32_t keys)
{
    if (!(traits & TRAITS_WAS_HIT))
        return traits; /* the same run, saved in chunks */
    unsigned more_hits = traits & TRAITS_MAX_AMOUNT;
    unsigned turn = traits >> TRAITS_TURN_SHIFT & TRAITS_MAX_TURNS;
    if (more_hits == TRAITS_MAX_AMOUNT)
        turn = 0;
    else if (more_hits == 0 || turn == 0)
        turn = MIN(turn + 1, TRAITS_MAX_TURNS);
    return turn << TRAITS_TURN_SHIFT | traits_of_run(keys);
}
