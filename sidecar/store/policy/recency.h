/*
 * Blocks in the order of their last use, in a list for each class. Under `--eviction lru` all are
 * of one class. No block is evicted before its children.
 *
 * A use moves only the blocks that the request names. When a block with children or pins is next to
 * be evicted it leaves its list, and comes back at the cold end once it has none. So a prefix is as
 * recent as its newest block, at a constant cost per block however it was saved.
 *
 * Blocks that other hosts hold too are reclaimable. They have a list of their own, go before all
 * others, and do not wait for their children: the gap can be fetched again.
 * For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/table.h"
#include "sidecar/store/policy/reuse_class.h"

struct lru_list {
    uint32_t coldest, hottest; /* 0 if it is empty */
};

struct lru {
    const struct table *table;
    struct lru_list reclaimable, classes[TRAITS_CLASSES];
};

static inline bool lru_is_reclaimable(const struct block *block)
{
    return block->flags & BLOCK_RECLAIMABLE;
}

static inline bool lru_waits_for_children(const struct block *block)
{
    return block->children && !lru_is_reclaimable(block);
}

static inline struct lru_list *lru_list_of(struct lru *lru, const struct block *block)
{
    return lru_is_reclaimable(block) ? &lru->reclaimable
                                     : &lru->classes[traits_class(block->traits)];
}

/* The links that lead to the place just hotter, and just colder, than a block; or to an end. */
static inline uint32_t *lru_link_up(const struct lru *lru, struct lru_list *list, uint32_t id)
{
    return id ? &table_block(lru->table, id)->hotter : &list->coldest;
}

static inline uint32_t *lru_link_down(const struct lru *lru, struct lru_list *list, uint32_t id)
{
    return id ? &table_block(lru->table, id)->colder : &list->hottest;
}

static inline void lru_remove(struct lru *lru, uint32_t id)
{
    struct block *block = table_block(lru->table, id);
    struct lru_list *list = lru_list_of(lru, block);
    if (!(block->flags & BLOCK_LISTED))
        return;
    *lru_link_up(lru, list, block->colder) = block->hotter;
    *lru_link_down(lru, list, block->hotter) = block->colder;
    block->flags &= (uint8_t)~BLOCK_LISTED;
}

static inline void lru_insert_colder_than(struct lru *lru, uint32_t id, uint32_t hotter)
{
    struct block *block = table_block(lru->table, id);
    struct lru_list *list = lru_list_of(lru, block);
    uint32_t *down = lru_link_down(lru, list, hotter);
    block->hotter = hotter;
    block->colder = *down;
    *lru_link_up(lru, list, *down) = id;
    *down = id;
    block->flags |= BLOCK_LISTED;
}

/* `previous` is a block that the same request used before, or 0. In one list it stays hotter. */
static inline void lru_use(struct lru *lru, uint32_t id, uint32_t previous)
{
    const struct block *other = table_block(lru->table, previous);
    lru_remove(lru, id);
    bool is_beside = other->flags & BLOCK_LISTED &&
                     lru_list_of(lru, other) == lru_list_of(lru, table_block(lru->table, id));
    lru_insert_colder_than(lru, id, is_beside ? previous : 0);
}

/* Moves the neighbours from `hottest` to `coldest` out of `from`, to just colder than `hotter`. */
static inline void lru_move_run(struct lru *lru, struct lru_list *from, uint32_t hottest,
                                uint32_t coldest, uint32_t hotter)
{
    struct block *top = table_block(lru->table, hottest);
    struct block *bottom = table_block(lru->table, coldest);
    *lru_link_up(lru, from, bottom->colder) = top->hotter;
    *lru_link_down(lru, from, top->hotter) = bottom->colder;
    struct block *above = table_block(lru->table, hotter);
    *lru_link_up(lru, lru_list_of(lru, above), above->colder) = coldest;
    bottom->colder = above->colder;
    top->hotter = hotter;
    above->colder = hottest;
}

/* For a block that just lost its last pin or child. */
static inline void lru_release(struct lru *lru, uint32_t id)
{
    const struct block *block = table_block(lru->table, id);
    if (!(block->flags & BLOCK_LISTED))
        lru_insert_colder_than(lru, id, lru_list_of(lru, block)->coldest);
}

static inline void lru_make_reclaimable(struct lru *lru, uint32_t id)
{
    struct block *block = table_block(lru->table, id);
    lru_remove(lru, id);
    block->flags |= BLOCK_RECLAIMABLE;
    lru_use(lru, id, block->parent);
}
