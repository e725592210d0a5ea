/*
 * Blocks in the order of their last use, in the lists that the eviction policy sorts them into.
 * No block is evicted before its children.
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

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/policy/eviction.h"

struct recency_list {
    uint32_t coldest, hottest; /* 0 if it is empty */
};

struct recency {
    const struct table *table;
    struct recency_list reclaimable, lists[REUSE_CLASSES];
    uint8_t list_of[REUSE_CLASSES];
};

static inline bool recency_is_reclaimable(const struct block *block)
{
    return block->flags & BLOCK_RECLAIMABLE;
}

static inline bool recency_waits_for_children(const struct block *block)
{
    return block->children && !recency_is_reclaimable(block);
}

static inline struct recency_list *recency_list_of(struct recency *recency,
                                                   const struct block *block)
{
    return recency_is_reclaimable(block) ? &recency->reclaimable
                                         : &recency->lists[recency->list_of[block->reuse_class]];
}

/* The links that lead to the place just hotter, and just colder, than a block; or to an end. */
static inline uint32_t *recency_link_up(const struct recency *recency, struct recency_list *list,
                                        uint32_t id)
{
    return id ? &table_block(recency->table, id)->hotter : &list->coldest;
}

static inline uint32_t *recency_link_down(const struct recency *recency, struct recency_list *list,
                                          uint32_t id)
{
    return id ? &table_block(recency->table, id)->colder : &list->hottest;
}

static inline void recency_remove(struct recency *recency, uint32_t id)
{
    struct block *block = table_block(recency->table, id);
    struct recency_list *list = recency_list_of(recency, block);
    if (!(block->flags & BLOCK_LISTED))
        return;
    *recency_link_up(recency, list, block->colder) = block->hotter;
    *recency_link_down(recency, list, block->hotter) = block->colder;
    block->flags &= (uint8_t)~BLOCK_LISTED;
}

static inline void recency_insert_colder_than(struct recency *recency, uint32_t id, uint32_t hotter)
{
    struct block *block = table_block(recency->table, id);
    struct recency_list *list = recency_list_of(recency, block);
    uint32_t *down = recency_link_down(recency, list, hotter);
    block->hotter = hotter;
    block->colder = *down;
    *recency_link_up(recency, list, *down) = id;
    *down = id;
    block->flags |= BLOCK_LISTED;
}

/* `previous` is a block that the same request used before, or 0. In one list it stays hotter. */
static inline void recency_use(struct recency *recency, uint32_t id, uint32_t previous)
{
    const struct block *other = table_block(recency->table, previous);
    recency_remove(recency, id);
    bool is_beside = other->flags & BLOCK_LISTED &&
                     recency_list_of(recency, other) ==
                         recency_list_of(recency, table_block(recency->table, id));
    recency_insert_colder_than(recency, id, is_beside ? previous : 0);
}

/* Moves the neighbours from `hottest` to `coldest` out of `from`, to just colder than `hotter`. */
static inline void recency_move_run(struct recency *recency, struct recency_list *from,
                                    uint32_t hottest, uint32_t coldest, uint32_t hotter)
{
    struct block *top = table_block(recency->table, hottest);
    struct block *bottom = table_block(recency->table, coldest);
    *recency_link_up(recency, from, bottom->colder) = top->hotter;
    *recency_link_down(recency, from, top->hotter) = bottom->colder;
    struct block *above = table_block(recency->table, hotter);
    *recency_link_up(recency, recency_list_of(recency, above), above->colder) = coldest;
    bottom->colder = above->colder;
    top->hotter = hotter;
    above->colder = hottest;
}

/* For a block that just lost its last pin or child. */
static inline void recency_release(struct recency *recency, uint32_t id)
{
    const struct block *block = table_block(recency->table, id);
    if (!(block->flags & BLOCK_LISTED))
        recency_insert_colder_than(recency, id, recency_list_of(recency, block)->coldest);
}
