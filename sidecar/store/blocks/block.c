/* A block from its reservation to the reuse of its slot and its pages. */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

/* Up to this part of a share may stay free so that large blocks get long runs. */
#define SLACK_DIVISOR 32

uint32_t block_pages(const struct store *store, uint32_t id)
{
    uint32_t pages = 0;
    struct extent_walk walk = table_walk(&store->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        pages += extent->count;
    return pages;
}

static void give_pages(struct store *store, struct share *share, uint32_t id)
{
    struct extent_walk walk = table_walk(&store->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));) {
        pages_give(store->pages, *extent);
        share->pages -= extent->count;
    }
    table_clear_extents(&store->table, id);
}

static bool take_pages(struct store *store, struct share *share, uint32_t id, uint32_t count,
                       uint32_t zone)
{
    for (uint32_t last = id; count > 0;) {
        struct extent extent = pages_take(store->pages, count, zone);
        if (!table_add_extent(&store->table, &last, extent)) {
            pages_give(store->pages, extent);
            return false;
        }
        share->pages += extent.count;
        count -= extent.count;
    }
    return true;
}

static bool has_good_room(const struct store *store, const struct share *share, uint32_t count)
{
    uint32_t free_pages = share->page_limit - share->pages;
    return free_pages >= count &&
           (count < LONG_RUN_PAGES || pages_free_in_long_runs(store->pages) >= count ||
            free_pages - count >= share->page_limit / SLACK_DIVISOR);
}

void block_dismiss(struct store *store, uint32_t id, enum fate fate)
{
    const struct block *block = block_at(store, id);
    const struct space *space = space_of(store, block);
    history_put(&space->share->history,
                space_hash(store, space, block->kind % MAX_GROUPS, block->key),
                (struct memory){.fate = fate,
                                .traits = block->traits & TRAITS_MASK,
                                .used_at = (uint32_t)block->used_at},
                (uint32_t)store->requests);
    block_drop(store, id);
}

bool block_evict_one(struct store *store, struct share *share)
{
    uint32_t id = policy_victim(store, share);
    if (!id)
        return false;
    const struct block *block = block_at(store, id);
    struct tenant *tenant = space_of(store, block)->tenant;
    if (tenant)
        tenant->evicted_blocks++;
    store->stats.evicted_blocks++;
    store->stats.ssd_dropped_writes += (block->flags & BLOCK_ONLY_IN_RAM) != 0;
    store->stats.evicted_bytes += block_pages(store, id) * PAGE_BYTES;
    block_dismiss(store, id, block_state(block) == BLOCK_FILLING ? FATE_EXPIRED : FATE_EVICTED);
    return true;
}

void block_free(struct store *store, struct share *share, uint32_t id)
{
    give_pages(store, share, id);
    table_give(&store->table, id);
}

/* A table that cannot grow is relieved by eviction too. */
uint32_t block_allocate(struct store *store, struct share *share, uint32_t pages, uint32_t zone,
                        int *budget)
{
    if (pages > share->page_limit)
        return 0;
    while (!has_good_room(store, share, pages) && block_evict_one(store, share))
        --*budget;
    if (share->page_limit - share->pages < pages)
        return 0;
    do {
        uint32_t id = table_take(&store->table);
        if (id && take_pages(store, share, id, pages, zone))
            return id;
        if (id)
            block_free(store, share, id);
    } while (block_evict_one(store, share));
    return 0;
}

uint32_t block_reserve(struct store *store, struct space *space, uint32_t group, struct key key,
                       uint32_t zone, int *budget)
{
    uint32_t id =
        block_allocate(store, space->share, space->geometry->groups[group].pages, zone, budget);
    if (!id) {
        uint32_t now = (uint32_t)store->requests;
        history_put(&space->share->history, space_hash(store, space, group, key),
                    (struct memory){.fate = FATE_NO_ROOM, .used_at = now}, now);
        return 0;
    }
    struct block *block = block_at(store, id);
    block->kind = space_kind(space, group);
    block->key = key;
    if (!index_insert(&store->index, id)) {
        block_free(store, space->share, id);
        return 0;
    }
    block_set_state(block, BLOCK_FILLING);
    space->slots++;
    store->stats.incomplete_blocks++;
    block_pin(store, id);
    return id;
}

uint32_t block_find_published(const struct store *store, const struct space *space, uint32_t group,
                              struct key key)
{
    uint32_t id = space ? index_find(&store->index, space_kind(space, group), key) : 0;
    return id && block_state(block_at(store, id)) == BLOCK_PUBLISHED ? id : 0;
}

void block_announce(const struct store *store, const struct block *block)
{
    if (!store->config.remote)
        return;
    struct block_name name = block_name_of(store, block);
    store->config.remote->changed(store->config.remote, &name);
}

void block_publish(struct store *store, uint32_t id)
{
    struct block *block = block_at(store, id);
    struct space *space = space_of(store, block);
    fill_end(store, block);
    block_set_state(block, BLOCK_PUBLISHED);
    space->blocks++;
    space->pages += block_pages(store, id);
    store->stats.incomplete_blocks--;
    store->stats.blocks++;
    store->stats.published_blocks++;
    store->changes++;
    block_announce(store, block);
    if (store->config.tier && !(block->flags & BLOCK_FROM_TIER)) {
        spill_consider(store, id);
        block->flags |= block->flags & BLOCK_QUEUED ? BLOCK_ONLY_IN_RAM : 0;
    }
}

void block_drop(struct store *store, uint32_t id)
{
    struct block *block = block_at(store, id);
    if (block_state(block) == BLOCK_PUBLISHED) {
        struct space *space = space_of(store, block);
        space->blocks--;
        space->pages -= block_pages(store, id);
        store->stats.blocks--;
        spill_forget(store, block);
        block_announce(store, block);
    } else {
        fill_end(store, block);
        store->stats.incomplete_blocks--;
        store->changes++;
    }
    block_set_state(block, BLOCK_DROPPED);
    index_remove(&store->index, id);
    lru_remove(lru_of(store, block), id);
    block_settle(store, id);
}

void block_end_read(struct store *store, uint32_t id, bool succeeded)
{
    if (block_state(block_at(store, id)) == BLOCK_FILLING)
        (succeeded ? block_publish : block_drop)(store, id);
    block_unpin(store, id);
}

void block_settle(struct store *store, uint32_t id)
{
    while (id) {
        struct block *block = block_at(store, id);
        if (block->pins)
            return;
        if (block_state(block) != BLOCK_DROPPED) {
            if (!lru_waits_for_children(block))
                lru_release(lru_of(store, block), id);
            return;
        }
        struct space *space = space_of(store, block);
        give_pages(store, space->share, id);
        if (block->children)
            return;
        uint32_t parent = block->parent;
        table_give(&store->table, id);
        space->slots--;
        space_free_if_unused(store, space);
        if (parent)
            block_at(store, parent)->children--;
        id = parent;
    }
}

/* Keys come from clients, so any order is possible, and a cycle could never be evicted. */
void block_adopt(struct store *store, struct request *request, uint32_t id)
{
    uint32_t *root = &request->state.ancestor;
    if (!*root)
        *root = request->state.chain;
    while (block_at(store, id)->children && block_at(store, *root)->parent)
        *root = block_at(store, *root)->parent;
    if (*root == id || request->state.chain == id)
        return;
    block_at(store, id)->parent = request->state.chain;
    block_at(store, request->state.chain)->children++;
}

/* Returns the array with room for one more, or NULL. */
static void *make_room(void *array, size_t item_bytes, uint32_t count, uint32_t *capacity)
{
    if (count < *capacity)
        return array;
    uint32_t doubled = MAX(2 * *capacity, 16);
    void *grown = reallocarray(array, doubled, item_bytes);
    if (grown)
        *capacity = doubled;
    return grown;
}

bool block_add_to_transfer(const struct store *store, uint32_t id, struct transfer_block block,
                           struct transfer *transfer)
{
    block.first_extent = transfer->extent_count;
    struct extent_walk walk = table_walk(&store->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk)); block.extent_count++) {
        struct extent *extents = make_room(transfer->extents, sizeof *extents,
                                           transfer->extent_count, &transfer->extent_capacity);
        if (!extents)
            return false;
        transfer->extents = extents;
        extents[transfer->extent_count++] = *extent;
    }
    struct transfer_block *blocks = make_room(transfer->blocks, sizeof *blocks,
                                              transfer->block_count, &transfer->block_capacity);
    if (!blocks)
        return false;
    transfer->blocks = blocks;
    blocks[transfer->block_count++] = block;
    return true;
}

void transfer_free(struct transfer *transfer)
{
    free(transfer->blocks);
    free(transfer->extents);
    *transfer = (struct transfer){0};
}
