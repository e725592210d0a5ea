/* The hit rule, which probe, prefetch and lookup all go by. */
#include "sidecar/store/ops/search.h"

/* Going down from `end`, where the entries that count as held stop. */
static uint32_t held_from(const uint32_t *entries, uint32_t start, uint32_t end, bool counts_coming)
{
    uint32_t highest = counts_coming ? UINT32_MAX : COMING - 1;
    while (end > start && entries[end - 1] - 1 < highest)
        end--;
    return end;
}

uint32_t hit_length(const struct search *search, uint32_t limit, bool counts_coming, uint32_t known)
{
    const struct geometry *geometry = search->space->geometry;
    /* Each group's blocks are checked once, from the end: the hit only ever shrinks. */
    uint32_t checked_from[MAX_GROUPS];
    memset(checked_from, 0xff, geometry->group_count * sizeof *checked_from);
    uint32_t hit = (uint32_t)round_down(limit, geometry->key_step);
    for (uint32_t g = 0; g < geometry->group_count && hit > 0;) {
        const struct group_geometry *group = &geometry->groups[g];
        uint32_t end = hit / group->span;
        uint32_t start = group->window ? window_start(group, end) : known / group->span;
        uint32_t at = held_from(search->lease->groups[g].blocks, start, MIN(end, checked_from[g]),
                                counts_coming);
        checked_from[g] = at;
        if (at > start) {
            hit = (uint32_t)round_down((uint64_t)(at - 1) * group->span, geometry->key_step);
            g = 0;
        } else {
            g++;
        }
    }
    return hit;
}

uint64_t hit_pages(const struct geometry *geometry, uint32_t key_count)
{
    uint64_t pages = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        uint32_t end = key_count / group->span;
        pages += (uint64_t)(end - window_start(group, end)) * group->pages;
    }
    return pages;
}
