#include "sidecar/store/policy/reuse.h"

#include <math.h>

#define RELEARN_REQUESTS 64
/* Counts halve no sooner than this, so that they rest on enough requests however small the pool. */
#define MIN_HALF_LIFE 8192
#define GRACE_DIVISOR 128 /* of the turnover */
/* A class is taken to be like all blocks until it has about this part of all the counts. */
#define PRIOR_ENTRIES_DIVISOR 1024
#define PRIOR_RETURNS_DIVISOR 64

static void halve(struct reuse_counts *counts)
{
    counts->entries /= 2;
    for (unsigned step = 0; step < REUSE_AGES; step++)
        counts->returns[step] /= 2;
}

void reuse_note_pages(struct reuse *reuse, uint32_t pages, uint32_t page_limit, uint64_t now)
{
    reuse->pages_since += pages;
    if (reuse->pages_since < page_limit)
        return;
    reuse->turnover = now - reuse->measured_at;
    reuse->measured_at = now;
    reuse->pages_since = 0;
    if (now - reuse->halved_at < MAX(MIN_HALF_LIFE, 2 * reuse->turnover))
        return;
    reuse->halved_at = now;
    halve(&reuse->all);
    for (unsigned class_id = 0; class_id < TRAITS_CLASSES; class_id++)
        halve(&reuse->classes[class_id]);
}

static float sum_returns(const struct reuse_counts *counts)
{
    uint64_t sum = 0;
    for (unsigned step = 0; step < REUSE_AGES; step++)
        sum += counts->returns[step];
    return (float)sum;
}

/* The part of a class that comes back at each age. Returns the end of the ages with any. */
static unsigned estimate(const struct reuse *reuse, unsigned class_id, float *shares)
{
    const struct reuse_counts *own = &reuse->classes[class_id], *all = &reuse->all;
    float own_returns = sum_returns(own), all_returns = sum_returns(all);
    float all_entries = MAX((float)all->entries, all_returns);
    if (all_returns == 0)
        return 0;
    float ever = (own_returns + all_returns / PRIOR_ENTRIES_DIVISOR) /
                 (MAX((float)own->entries, own_returns) + all_entries / PRIOR_ENTRIES_DIVISOR);
    float scale = ever / (own_returns + all_returns / PRIOR_RETURNS_DIVISOR);
    unsigned end = 0;
    for (unsigned step = 0; step < REUSE_AGES; step++) {
        shares[step] =
            scale * ((float)own->returns[step] + (float)all->returns[step] / PRIOR_RETURNS_DIVISOR);
        end = shares[step] > 0 ? step + 1 : end;
    }
    return end;
}

static void relearn(struct reuse *reuse, unsigned class_id)
{
    float shares[REUSE_AGES], stays[REUSE_AGES];
    unsigned end = estimate(reuse, class_id, shares);
    float left = 1;
    for (unsigned step = 0; step < end; step++) {
        float width = step < 4 ? 1 : (float)(UINT64_C(1) << (step / 2 - 1));
        stays[step] = width * MAX(left - shares[step] / 2, shares[step] / 2);
        left -= shares[step];
    }
    for (unsigned from = 0; from < REUSE_AGES; from++) {
        float hits = 0, time = 0, best = 0;
        for (unsigned step = from; step < end; step++) {
            hits += shares[step];
            time += stays[step];
            best = hits > best * time ? hits / time : best;
        }
        reuse->worth[class_id][from] = best;
    }
}

float reuse_worth(struct reuse *reuse, unsigned class_id, uint64_t age, uint64_t now)
{
    if (age <= reuse->turnover / GRACE_DIVISOR)
        return INFINITY;
    if (now >= reuse->worth_until[class_id]) {
        relearn(reuse, class_id);
        reuse->worth_until[class_id] = now + RELEARN_REQUESTS;
    }
    return reuse->worth[class_id][reuse_age_step(age)];
}
