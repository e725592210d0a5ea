/*
 * `--eviction reuse` counts, for each class of block, how many come back and after how long. From
 * these counts it estimates a block's value at each age: the most hits for each unit of time in RAM
 * that keeping it for any further while should give. Blocks that come back after their eviction
 * count too, so what is learnt does not depend on what was kept. At first all blocks are equal.
 */
#include <math.h>

#include "base/util.h"
#include "sidecar/store/policy/eviction.h"

#define AGE_STEPS 64 /* two to each doubling */
#define RELEARN_REQUESTS 64
/* Counts halve no sooner than this, so that they rest on enough requests however small the pool. */
#define MIN_HALF_LIFE 8192
/* Of the turnover: the newest blocks are spared, as their other shards and chunks may yet come. */
#define GRACE_DIVISOR 128
/* Likewise: so long may a block wait for the SSD in a burst, however little it is worth. */
#define UNWRITTEN_GRACE_DIVISOR 4
/* A class is taken to be like all blocks until it has about this part of all the counts. */
#define PRIOR_ENTRIES_DIVISOR 1024
#define PRIOR_RETURNS_DIVISOR 64

/*
 * The bits of a class. All blocks have a turn: how many requests in a row had each built on the one
 * before, as a chat's do. A new block has the size of its save, and one that was hit has its hits.
 */
#define WAS_HIT 32U
#define TURN_SHIFT 3
#define MAX_TURNS 3U
#define MAX_AMOUNT 7U /* the low bits: a size's logarithm to base 4, or the hits less one */
#define LISTS (WAS_HIT + 4)

struct counts {
    uint64_t entries; /* blocks that joined the list */
    uint64_t returns[AGE_STEPS];
};

struct reuse {
    struct counts lists[LISTS], all;
    float values[LISTS][AGE_STEPS];
    uint64_t values_until[LISTS];
    uint64_t halved_at;
};

/* ---- Classes ---- */

static unsigned log2_of(uint64_t value)
{
    return 63U - (unsigned)__builtin_clzll(value | 1);
}

static unsigned list_of(unsigned reuse_class)
{
    return reuse_class & WAS_HIT ? WAS_HIT + log2_of((reuse_class & MAX_AMOUNT) + 1) : reuse_class;
}

static unsigned class_after_hit(unsigned reuse_class)
{
    if (!(reuse_class & WAS_HIT))
        return WAS_HIT | (reuse_class & ~MAX_AMOUNT);
    return reuse_class + ((reuse_class & MAX_AMOUNT) < MAX_AMOUNT);
}

/* A block that many have hit is a preamble, so what follows it is no chat's next turn. */
static unsigned class_of(const struct newcomer *newcomer)
{
    unsigned before = newcomer->class_before;
    unsigned size = MIN(log2_of(newcomer->keys_left) / 2, MAX_AMOUNT);
    if (newcomer->is_read)
        return class_after_hit(0);
    if (!newcomer->has_before)
        return size;
    if (!(before & WAS_HIT))
        return before; /* the same prompt, saved in chunks */
    unsigned more_hits = before & MAX_AMOUNT;
    unsigned turn = before >> TURN_SHIFT & MAX_TURNS;
    if (more_hits == MAX_AMOUNT)
        turn = 0;
    else if (more_hits == 0 || turn == 0)
        turn = MIN(turn + 1, MAX_TURNS);
    return turn << TURN_SHIFT | size;
}

/* ---- Counting ---- */

static unsigned age_step(uint64_t age)
{
    unsigned bits = log2_of(age);
    return age < 4 ? (unsigned)age
                   : MIN(2 * bits + (unsigned)(age >> (bits - 1) & 1), AGE_STEPS - 1U);
}

static unsigned enter(struct reuse *reuse, unsigned reuse_class, uint32_t count)
{
    reuse->lists[list_of(reuse_class)].entries += count;
    reuse->all.entries += count;
    return reuse_class;
}

static unsigned admit(void *state, const struct newcomer *newcomer)
{
    return enter(state, class_of(newcomer), 1);
}

static unsigned hit(void *state, unsigned reuse_class, uint64_t age, uint32_t count)
{
    struct reuse *reuse = state;
    reuse->lists[list_of(reuse_class)].returns[age_step(age)] += count;
    reuse->all.returns[age_step(age)] += count;
    return enter(reuse, class_after_hit(reuse_class), count);
}

static unsigned restore(void *state, unsigned reuse_class, uint64_t now)
{
    struct reuse *reuse = state;
    reuse->halved_at = now;
    return enter(reuse, reuse_class, 1);
}

static void halve(struct counts *counts)
{
    counts->entries /= 2;
    for (unsigned step = 0; step < AGE_STEPS; step++)
        counts->returns[step] /= 2;
}

static void turn_over(void *state, uint64_t turnover, uint64_t now)
{
    struct reuse *reuse = state;
    if (now - reuse->halved_at < MAX(MIN_HALF_LIFE, 2 * turnover))
        return;
    reuse->halved_at = now;
    halve(&reuse->all);
    for (unsigned list = 0; list < LISTS; list++)
        halve(&reuse->lists[list]);
}

/* ---- Estimating ---- */

static float sum_returns(const struct counts *counts)
{
    uint64_t sum = 0;
    for (unsigned step = 0; step < AGE_STEPS; step++)
        sum += counts->returns[step];
    return (float)sum;
}

/* The part of a list that comes back at each age. Returns the end of the ages with any. */
static unsigned estimate(const struct reuse *reuse, unsigned list, float *shares)
{
    const struct counts *own = &reuse->lists[list], *all = &reuse->all;
    float own_returns = sum_returns(own), all_returns = sum_returns(all);
    float all_entries = MAX((float)all->entries, all_returns);
    if (all_returns == 0)
        return 0;
    float ever = (own_returns + all_returns / PRIOR_ENTRIES_DIVISOR) /
                 (MAX((float)own->entries, own_returns) + all_entries / PRIOR_ENTRIES_DIVISOR);
    float scale = ever / (own_returns + all_returns / PRIOR_RETURNS_DIVISOR);
    unsigned end = 0;
    for (unsigned step = 0; step < AGE_STEPS; step++) {
        shares[step] =
            scale * ((float)own->returns[step] + (float)all->returns[step] / PRIOR_RETURNS_DIVISOR);
        end = shares[step] > 0 ? step + 1 : end;
    }
    return end;
}

static void relearn(struct reuse *reuse, unsigned list)
{
    float shares[AGE_STEPS], stays[AGE_STEPS];
    unsigned end = estimate(reuse, list, shares);
    float left = 1;
    for (unsigned step = 0; step < end; step++) {
        float width = step < 4 ? 1 : (float)(UINT64_C(1) << (step / 2 - 1));
        stays[step] = width * MAX(left - shares[step] / 2, shares[step] / 2);
        left -= shares[step];
    }
    for (unsigned from = 0; from < AGE_STEPS; from++) {
        float hits = 0, time = 0, best = 0;
        for (unsigned step = from; step < end; step++) {
            hits += shares[step];
            time += stays[step];
            best = hits > best * time ? hits / time : best;
        }
        reuse->values[list][from] = best;
    }
}

static float value(void *state, const struct candidate *candidate)
{
    struct reuse *reuse = state;
    unsigned list = list_of(candidate->reuse_class);
    if (candidate->is_incomplete)
        return INFINITY; /* its other shards are on their way, or --shard-timeout ends it */
    if (candidate->is_model_idle)
        return 0; /* what was learnt no longer holds for it */
    if (candidate->age <=
        candidate->turnover / (candidate->is_unwritten ? UNWRITTEN_GRACE_DIVISOR : GRACE_DIVISOR))
        return INFINITY;
    if (candidate->now >= reuse->values_until[list]) {
        relearn(reuse, list);
        reuse->values_until[list] = candidate->now + RELEARN_REQUESTS;
    }
    return reuse->values[list][age_step(candidate->age)];
}

const struct eviction reuse_eviction = {
    .state_bytes = sizeof(struct reuse),
    .counts_returns = true,
    .list_of = list_of,
    .admit = admit,
    .hit = hit,
    .restore = restore,
    .turn_over = turn_over,
    .value = value,
};
