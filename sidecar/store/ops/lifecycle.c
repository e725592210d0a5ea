#include "sidecar/store/ops/lifecycle.h"

#include "base/clock.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/fill.h"
#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/overwrite.h"

#define EVICTION_COST 8
#define SETTLED_AT_ONCE 256

/* ---- Room ---- */

void block_evict(struct store *store, struct share *share, uint32_t id, int *budget)
{
    const struct block *block = block_at(&store->blocks, id);
    const struct space *space = space_of(&store->blocks, block);
    INVARIANT(!block->pins && space->share == share,
              "the victim of an eviction is pinned, or is another share's");
    if (space->tenant)
        space->tenant->evicted_blocks++;
    store->stats.evicted_blocks++;
    store->stats.evicted_bytes += block_pages(&store->blocks, id) * PAGE_BYTES;
    block_dismiss(store, id, block_is_published(block) ? LOSS_EVICTED : LOSS_EXPIRED);
    *budget -= EVICTION_COST;
}

bool block_evict_one(struct store *store, struct share *share, int *budget)
{
    uint32_t id = policy_victim(store->policy, share, budget);
    if (id)
        block_evict(store, share, id, budget);
    return id != 0;
}

enum room block_make_room(struct store *store, struct share *share, uint32_t pages, int *budget)
{
    if (pages > share->page_limit)
        return ROOM_NONE;
    while (!blocks_have_good_room(&store->blocks, share, pages)) {
        if (block_evict_one(store, share, budget))
            continue;
        if (*budget <= 0)
            return ROOM_LATER;
        return share->page_limit - share->pages >= pages ? ROOM_READY : ROOM_NONE;
    }
    return ROOM_READY;
}

/* A table that cannot grow is relieved by eviction too. */
uint32_t block_reserve(struct store *store, struct space *space, uint32_t group, struct key key,
                       uint32_t zone, int *budget)
{
    uint32_t pages = space->geometry->groups[group].pages;
    int relief = TICK_BUDGET;
    uint32_t id;
    while (!(id = block_allocate(&store->blocks, space->share, pages, zone)) &&
           block_evict_one(store, space->share, &relief))
        continue;
    *budget -= TICK_BUDGET - relief;
    if (id)
        block_mark_filling(&store->blocks, id, space, group, key);
    return id;
}

/* ---- Coming ---- */

/* `walk` and `*start` follow the block's extents, so offsets must rise from call to call. */
static void zero_in_page(struct store *store, struct extent_walk *walk, struct extent *extent,
                         uint64_t *start, uint64_t offset, uint64_t bytes)
{
    while (offset >= *start + extent->count * PAGE_BYTES) {
        *start += extent->count * PAGE_BYTES;
        *extent = *table_walk_next(walk);
    }
    store->config.worker->zero_now(store->config.worker,
                                   extent->page * PAGE_BYTES + offset - *start, bytes);
}

void block_zero_padding(struct store *store, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    const struct geometry *geometry = space_of(&store->blocks, block)->geometry;
    const struct group_geometry *group = &geometry->groups[block_group(block)];
    struct extent_walk walk = table_walk(&store->blocks.table, id);
    struct extent extent = {0};
    uint64_t start = 0, tail_bytes = group->pages * PAGE_BYTES - group->block_bytes;
    if (!store->config.worker)
        return;
    for (uint32_t shard = 1; group->has_gaps && shard < geometry->shard_count; shard++) {
        uint64_t offset = group->shapes[shard].offset;
        if (offset > group->shapes[shard - 1].offset)
            zero_in_page(store, &walk, &extent, &start, offset - CACHE_LINE_BYTES,
                         CACHE_LINE_BYTES);
    }
    if (tail_bytes)
        zero_in_page(store, &walk, &extent, &start, group->block_bytes, tail_bytes);
}

bool block_enter(struct store *store, uint32_t id)
{
    if (index_insert(&store->blocks.index, id))
        return true;
    block_drop(store, id);
    return false;
}

void block_tell_cluster(const struct store *store, const struct block *block)
{
    if (!store->config.cluster)
        return;
    struct block_name name = block_name_of(&store->blocks, block);
    store->config.cluster->changed(store->config.cluster, &name);
}

static void block_announce(const struct store *store, const struct block *block)
{
    if (!LIST_EMPTY(&store->watchers))
        watchers_mark(store, block);
    block_tell_cluster(store, block);
}

void block_publish(struct store *store, uint32_t id)
{
    struct block *block = block_at(&store->blocks, id);
    fill_end(store, block);
    block_mark_published(&store->blocks, id);
    checks_note_missing(store, id);
    overwrite_note_live(store, id);
    store->stats.published_blocks++;
    store->changes++;
    block_announce(store, block);
    policy_note_published(store->policy, id);
}

/* A read and a save of one key each have a block, and the first to be whole takes the key. */
void block_end_read(struct store *store, uint32_t id, bool has_arrived, uint32_t tier)
{
    struct block *block = block_at(&store->blocks, id);
    if (block_state(block) == BLOCK_FILLING) {
        uint32_t indexed = index_find(&store->blocks.index, block->kind, block->key);
        bool is_second = indexed && block_is_published(block_at(&store->blocks, indexed));
        if (block->flags & BLOCK_FROM_PEER && tier == ON_SSD)
            block->flags |= BLOCK_FROM_PEER_SSD;
        if (has_arrived && !is_second && indexed && indexed != id)
            block_drop(store, indexed);
        if (!has_arrived || is_second)
            block_drop(store, id);
        else if (indexed == id || block_enter(store, id))
            block_publish(store, id);
    }
    block_unpin(store, id);
}

/* ---- Going ---- */

void block_drop(struct store *store, uint32_t id)
{
    struct block *block = block_at(&store->blocks, id);
    if (block_is_published(block)) {
        block_announce(store, block);
    } else {
        fill_end(store, block);
        store->changes++;
    }
    block_mark_dropped(&store->blocks, id);
    policy_note_dropped(store->policy, id);
    block_settle(store, id);
}

void block_dismiss(struct store *store, uint32_t id, enum loss loss)
{
    policy_note_loss(store->policy, id, loss);
    block_drop(store, id);
}

/* True if its slot can be freed too. */
static bool settle_pages(struct store *store, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    if (block->pins)
        return false;
    if (block_state(block) != BLOCK_DROPPED) {
        policy_note_idle(store->policy, id);
        return false;
    }
    block_free_pages(&store->blocks, space_of(&store->blocks, block)->share, id);
    return !block->children;
}

/* A dropped prefix keeps its slots until its last block goes, and it can be of any length. */
void block_settle(struct store *store, uint32_t id)
{
    for (unsigned count = 0; id && settle_pages(store, id); count++) {
        struct block *block = block_at(&store->blocks, id);
        if (count == SETTLED_AT_ONCE) {
            block->colder = store->unsettled;
            store->unsettled = id;
            return;
        }
        struct space *space = space_of(&store->blocks, block);
        uint32_t parent = block->parent;
        table_give(&store->blocks.table, id);
        space->slots--;
        space_free_if_unused(&store->blocks, space);
        if (parent) {
            INVARIANT(block_at(&store->blocks, parent)->children > 0,
                      "a block's parent did not count it as a child");
            block_at(&store->blocks, parent)->children--;
        }
        id = parent;
    }
}

int64_t blocks_settle_some(struct store *store)
{
    uint32_t id = store->unsettled;
    if (!id)
        return NEVER;
    store->unsettled = block_at(&store->blocks, id)->colder;
    block_settle(store, id);
    return store->now_ns;
}

/* ---- Chains ---- */

void block_leave_parent(struct store *store, uint32_t id)
{
    uint32_t parent = block_at(&store->blocks, id)->parent;
    if (!parent)
        return;
    block_at(&store->blocks, id)->parent = 0;
    block_at(&store->blocks, parent)->children--;
    store->relinks++;
    block_settle(store, parent);
}

/* Keys come from clients, so any order is possible, and a cycle could never be evicted. */
void block_adopt(struct store *store, struct chain *chain, uint32_t id)
{
    const struct blocks *blocks = &store->blocks;
    struct block *block = block_at(blocks, id);
    if (block->parent && block_state(block_at(blocks, block->parent)) != BLOCK_DROPPED)
        return;
    block_leave_parent(store, id);
    if (block_is_kept(store, id) && !block_is_kept(store, chain->last))
        return; /* or the keep would hold that one for free */
    if (!chain->ancestor || chain->relinks != store->relinks)
        *chain = (struct chain){chain->last, chain->last, store->relinks};
    while (block->children && block_at(blocks, chain->ancestor)->parent)
        chain->ancestor = block_at(blocks, chain->ancestor)->parent;
    if (chain->ancestor == id || chain->last == id)
        return;
    block->parent = chain->last;
    struct block *parent = block_at(blocks, chain->last);
    parent->is_branch |= ++parent->children > 1;
}
