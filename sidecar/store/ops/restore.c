/*
 * Rebuilding the store from the table that an earlier process left, wherever it was killed.
 * Only published blocks are kept. The table is checked as it is read, since it is a file that
 * anything may have damaged; and this too can be killed at any point, and run again.
 */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

struct kept {
    uint64_t used_at;
    uint32_t id;
};

struct restoring {
    struct store *store;
    uint32_t slot_count;
    uint64_t *taken_pages, *taken_slots; /* a bit each */
    struct kept *kept;
    uint32_t kept_count;
};

static bool bit(const uint64_t *bits, uint32_t at)
{
    return bits[at / 64] >> at % 64 & 1;
}

static void set_bit(uint64_t *bits, uint32_t at)
{
    bits[at / 64] |= UINT64_C(1) << at % 64;
}

/* The first place from `at` whose bit is `value`, or `end`. */
static uint32_t find_bit(const uint64_t *bits, uint32_t at, uint32_t end, bool value)
{
    for (; at < end; at = (at / 64 + 1) * 64) {
        uint64_t word = (value ? bits[at / 64] : ~bits[at / 64]) >> at % 64;
        if (word)
            return MIN(at + (uint32_t)__builtin_ctzll(word), end);
    }
    return end;
}

static void flip_bits(uint64_t *bits, struct extent extent)
{
    for (uint32_t at = extent.page, end = at + extent.count, count; at < end; at += count) {
        count = MIN(64 - at % 64, end - at);
        bits[at / 64] ^= UINT64_MAX >> (64 - count) << at % 64;
    }
}

static bool has_sound_list(const struct restoring *restoring, uint32_t id)
{
    const union slot *slots = restoring->store->table.slots;
    uint32_t steps = 0;
    for (uint32_t at = slots[id].block.more; at; at = slots[at].list.more) {
        if (at >= restoring->slot_count || ++steps > restoring->slot_count ||
            bit(restoring->taken_slots, at) || block_state(&slots[at].block) != BLOCK_EXTENTS ||
            slots[at].list.count - 1U >= EXTENTS_PER_SLOT)
            return false;
    }
    return slots[id].block.first.count > 0;
}

static bool is_free(const struct restoring *restoring, struct extent extent)
{
    uint64_t end = (uint64_t)extent.page + extent.count;
    return extent.count > 0 && end <= restoring->store->config.page_count &&
           extent.page / SLAB_PAGES == (end - 1) / SLAB_PAGES &&
           find_bit(restoring->taken_pages, extent.page, (uint32_t)end, true) == end;
}

/* All of a block's pages, or none if any is impossible or taken, even by the block itself. */
static bool take_pages(struct restoring *restoring, uint32_t id)
{
    struct extent_walk walk = table_walk(&restoring->store->table, id);
    const struct extent *bad;
    while ((bad = table_walk_next(&walk)) && is_free(restoring, *bad))
        flip_bits(restoring->taken_pages, *bad);
    walk = table_walk(&restoring->store->table, id);
    for (const struct extent *taken; bad && (taken = table_walk_next(&walk)) != bad;)
        flip_bits(restoring->taken_pages, *taken);
    return !bad;
}

static void keep(struct restoring *restoring, uint32_t id)
{
    struct store *store = restoring->store;
    struct block *block = block_at(store, id);
    for (uint32_t at = id; at; at = block_at(store, at)->more)
        set_bit(restoring->taken_slots, at);
    block->flags = block->flags & BLOCK_FROM_PEER ? BLOCK_FROM_PEER | BLOCK_RECLAIMABLE : 0;
    block->children = block->pins = block->colder = block->spill_checked = 0;
    restoring->kept[restoring->kept_count++] = (struct kept){block->used_at, id};

    struct space *space = space_of(store, block);
    if (!space->tenant) /* no socket leads to it any more */
        block->flags |= BLOCK_RECLAIMABLE;
    space->slots++;
    space->blocks++;
    space->pages += block_pages(store, id);
    space->share->pages += block_pages(store, id);
    store->stats.blocks++;
    store->requests = MAX(store->requests, (uint64_t)block->used_at);
    policy_restore(store, block);
}

static bool find_blocks(struct restoring *restoring)
{
    struct store *store = restoring->store;
    for (uint32_t id = 1; id < restoring->slot_count; id++) {
        const struct block *block = block_at(store, id);
        if (block_state(block) != BLOCK_PUBLISHED)
            continue;
        if (!space_of(store, block) || !has_sound_list(restoring, id) ||
            index_find(&store->index, block->kind, block->key) || !take_pages(restoring, id)) {
            store->stats.damaged_blocks++;
            continue;
        }
        if (!index_insert(&store->index, id))
            return false;
        keep(restoring, id);
    }
    return true;
}

/* Only damage makes a cycle, whose blocks could never be evicted. `colder` marks who came by. */
static void cut_cycle_above(struct store *store, uint32_t id)
{
    for (struct block *block = block_at(store, id); !block->colder && block->parent;
         block = block_at(store, block->parent)) {
        block->colder = id;
        if (block_at(store, block->parent)->colder == id) {
            block_at(store, block->parent)->children--;
            block->parent = 0;
            return;
        }
    }
}

/* Every link to a slot goes before that slot can be used again. */
static void relink(struct restoring *restoring)
{
    struct store *store = restoring->store;
    for (uint32_t id = restoring->slot_count - 1; id > 0; id--) {
        if (!bit(restoring->taken_slots, id))
            table_give(&store->table, id);
    }
    for (uint32_t i = 0; i < restoring->kept_count; i++) {
        struct block *block = block_at(store, restoring->kept[i].id);
        if (block->parent < restoring->slot_count &&
            block_state(block_at(store, block->parent)) == BLOCK_PUBLISHED)
            block_at(store, block->parent)->children++;
        else
            block->parent = 0;
    }
    for (uint32_t i = 0; i < restoring->kept_count; i++)
        cut_cycle_above(store, restoring->kept[i].id);
}

static int colder_first(const void *left, const void *right)
{
    uint64_t left_used = ((const struct kept *)left)->used_at;
    uint64_t right_used = ((const struct kept *)right)->used_at;
    return (left_used > right_used) - (left_used < right_used);
}

/* Last slab first, so that the pool fills from its start, which is made ready first. */
static void give_free_pages(const struct restoring *restoring)
{
    for (uint32_t end = restoring->store->config.page_count; end > 0;) {
        uint32_t start = (uint32_t)round_down(end - 1, SLAB_PAGES);
        for (uint32_t at = start; (at = find_bit(restoring->taken_pages, at, end, false)) < end;) {
            uint32_t run_end = find_bit(restoring->taken_pages, at, end, true);
            pages_give(restoring->store->pages, (struct extent){at, run_end - at});
            at = run_end;
        }
        end = start;
    }
}

static bool restore(struct restoring *restoring)
{
    struct store *store = restoring->store;
    if (!spaces_restore(store) || !find_blocks(restoring))
        return false;
    relink(restoring);
    qsort(restoring->kept, restoring->kept_count, sizeof *restoring->kept, colder_first);
    for (uint32_t i = 0; i < restoring->kept_count; i++)
        lru_use(lru_of(store, block_at(store, restoring->kept[i].id)), restoring->kept[i].id, 0);
    give_free_pages(restoring);
    /* The quotas may have changed. */
    for (struct share *share = store->shares; share < store->shares + store->share_count; share++) {
        while (share->pages > share->page_limit && block_evict_one(store, share))
            continue;
    }
    for (uint32_t i = 0; i < MAX_NAMESPACES; i++) {
        if (store->spaces[i])
            space_free_if_unused(store, store->spaces[i]);
    }
    store->stats.restored_blocks = restoring->kept_count;
    return true;
}

bool store_restore(struct store *store)
{
    uint32_t slot_count = store->table.memory.image->slots_made;
    struct restoring restoring = {
        .store = store,
        .slot_count = slot_count,
        .taken_pages = calloc(store->config.page_count / 64 + 1, sizeof(uint64_t)),
        .taken_slots = calloc(slot_count / 64 + 1, sizeof(uint64_t)),
        .kept = calloc(slot_count, sizeof *restoring.kept),
    };
    bool restored =
        restoring.taken_pages && restoring.taken_slots && restoring.kept && restore(&restoring);
    free(restoring.taken_pages);
    free(restoring.taken_slots);
    free(restoring.kept);
    return restored;
}
