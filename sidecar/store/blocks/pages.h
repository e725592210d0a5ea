/*
 * The free pages of the pool, kept as runs that merge when they touch.
 *
 * Nothing is stored per page, nor in the pages, where a dead process's DMA may still land. Slab s
 * belongs to zone (NUMA node) s % zone_count, and no run crosses a slab. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/transfer.h"

#define MAX_ZONES 16
#define LONG_RUN_PAGES 16 /* 64 KiB: pieces of this size copy at full speed */

struct pages;

/* Starts with no page free. */
struct pages *pages_create(uint32_t page_count, uint32_t zone_count);
void pages_destroy(struct pages *pages);

void pages_give(struct pages *pages, struct extent extent);

/*
 * `count` pages in one run if there is such a run, else the longest run there is. Other zones are
 * used only when `zone` has fewer than `count` pages free. A count of 0 means that none is free.
 */
struct extent pages_take(struct pages *pages, uint32_t count, uint32_t zone);

/* The first free pages from `page` to the end of its slab, at most `count`. There may be none. */
struct extent pages_take_from(struct pages *pages, uint32_t page, uint32_t count);

uint32_t pages_free(const struct pages *pages);
uint32_t pages_free_in_long_runs(const struct pages *pages);
