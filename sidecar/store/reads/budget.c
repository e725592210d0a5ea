/*
 * How much of a share reads may pin. No read starts that would leave saves less than their part.
 * A hit also leaves free a quarter of what it holds, so a large one stops while there is still room
 * for smaller ones, and large ones that meet end up equal. Alone, a hit gets 70% of its share.
 */
#include "sidecar/store/reads/reads.h"

#define SAVES_DIVISOR 8
#define LEFT_FREE_DIVISOR 4

static uint64_t budget_pages(const struct share *share)
{
    return share->page_limit - share->page_limit / SAVES_DIVISOR;
}

uint64_t reads_allowance(const struct share *share, uint64_t held_pages)
{
    uint64_t others = share->pinned_pages - MIN(held_pages, share->pinned_pages);
    uint64_t left = budget_pages(share) - MIN(others, budget_pages(share));
    return left * LEFT_FREE_DIVISOR / (LEFT_FREE_DIVISOR + 1);
}

bool reads_can_afford(const struct share *share, uint64_t held_pages, uint32_t pages)
{
    return (uint64_t)share->pinned_pages + pages + (held_pages + pages) / LEFT_FREE_DIVISOR <=
           budget_pages(share);
}
