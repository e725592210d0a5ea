/*
 * Rebuilding the store from the table that an earlier process left, wherever it was killed.
 * Only published blocks are kept. The table is checked as it is read, since it is a file that
 * anything may have damaged; and this too can be killed at any point, and run again.
 * It is a series of passes, and each call does a slice of one.
 */
#include <errno.h>
#include <stdlib.h>

#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/stale.h"

#define ITEMS_PER_STEP 1024
#define DIGIT_BITS 11

struct kept {
    uint64_t used_at;
    uint32_t id;
};

struct restoring {
    struct store *store;
    uint32_t slot_count;
    uint64_t *taken_pages, *taken_slots; /* a bit each */
    struct kept *kept, *sorted;
    uint32_t kept_count;
    uint64_t last_used_at;
    unsigned shift; /* of the digit that is being sorted by */
    uint32_t places[(1 << DIGIT_BITS) + 1];
    unsigned pass;
    uint32_t at;
    bool lacks_memory;
};

static void flip_bits(uint64_t *bits, struct extent extent)
{
    for (uint32_t at = extent.page, end = at + extent.count, count; at < end; at += count) {
        count = MIN(64 - at % 64, end - at);
        bits[at / 64] ^= UINT64_MAX >> (64 - count) << at % 64;
    }
}

static bool has_own_list(const struct restoring *restoring, uint32_t id)
{
    const union slot *slots = restoring->store->blocks.table.slots;
    uint32_t at = slots[id].block.more;
    while (at && !bit_is_set(restoring->taken_slots, at))
        at = slots[at].list.more;
    return at == 0;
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
    struct extent_walk walk = table_walk(&restoring->store->blocks.table, id);
    const struct extent *bad;
    while ((bad = table_walk_next(&walk)) && is_free(restoring, *bad))
        flip_bits(restoring->taken_pages, *bad);
    walk = table_walk(&restoring->store->blocks.table, id);
    for (const struct extent *taken; bad && (taken = table_walk_next(&walk)) != bad;)
        flip_bits(restoring->taken_pages, *taken);
    return !bad;
}

static void take_slots(struct restoring *restoring, uint32_t id)
{
    for (uint32_t at = id; at; at = block_at(&restoring->store->blocks, at)->more)
        set_bit(restoring->taken_slots, at);
}

static void keep(struct restoring *restoring, uint32_t id)
{
    struct store *store = restoring->store;
    struct block *block = block_at(&store->blocks, id);
    take_slots(restoring, id);
    block->children = block->pins = 0;
    restoring->kept[restoring->kept_count++] = (struct kept){block->used_at, id};
    restoring->last_used_at = MAX(restoring->last_used_at, (uint64_t)block->used_at);

    struct space *space = space_of(&store->blocks, block);
    uint32_t pages = block_pages(&store->blocks, id);
    uint32_t *usual = &space->restored_pages[block_group(block)];
    *usual = *usual == 0 || *usual == pages ? pages : UINT32_MAX;
    space->slots++;
    space->blocks++;
    space->pages += pages;
    space->share->pages += pages;
    store->blocks.published++;
    block_note_stamp(store, space, id);
    checks_note_restored(store, id);
    policy_note_restored(store->policy, id);
}

/* ---- The passes. Each takes one item. ---- */

static void check_slot(struct restoring *restoring, uint32_t id)
{
    struct store *store = restoring->store;
    const struct block *block = block_at(&store->blocks, id);
    enum seal_verdict verdict = seal_judge(&store->blocks.table, id);
    if (verdict == SEAL_NO_BLOCK)
        return;
    const struct space *space = verdict == SEAL_WHOLE ? space_of(&store->blocks, block) : NULL;
    if (space && stamp_is_stale_on_file(store, space, block_stamp(store, id)))
        return;
    if (!space || !has_own_list(restoring, id) ||
        index_find(&store->blocks.index, block->kind, block->key) || !take_pages(restoring, id))
        store->stats.damaged_blocks++;
    else if (index_insert(&store->blocks.index, id))
        keep(restoring, id);
    else
        restoring->lacks_memory = true;
}

/* After every block has its pages, so that a damaged annex costs no block. */
static void check_annex(struct restoring *restoring, uint32_t i)
{
    struct blocks *blocks = &restoring->store->blocks;
    uint32_t id = restoring->kept[i].id, slot = annex_slot(blocks, id);
    if (!slot)
        return;
    if (annex_is_sound(blocks, id) && has_own_list(restoring, slot) &&
        take_pages(restoring, slot)) {
        take_slots(restoring, slot);
        annex_note_restored(blocks, id);
    } else {
        table_extra(&blocks->table, id)->annex = 0;
        restoring->store->stats.damaged_annexes++;
    }
}

/* The last first, so that the table fills from its start. */
static void free_slot(struct restoring *restoring, uint32_t i)
{
    uint32_t id = restoring->slot_count - 1 - i;
    if (!id || bit_is_set(restoring->taken_slots, id))
        return;
    seal_revoke(&restoring->store->blocks.table, id);
    table_give(&restoring->store->blocks.table, id);
}

/*
 * Every link to a slot goes before that slot can be used again. Only damage links two namespaces,
 * and that could keep a share from shrinking to its quota.
 */
static void link_block(struct restoring *restoring, uint32_t i)
{
    const struct blocks *blocks = &restoring->store->blocks;
    struct block *block = block_at(blocks, restoring->kept[i].id);
    if (block->parent < restoring->slot_count &&
        block_is_published(block_at(blocks, block->parent)) &&
        space_of(blocks, block_at(blocks, block->parent)) == space_of(blocks, block))
        block_at(blocks, block->parent)->children++;
    else
        block->parent = 0;
}

/* Only damage makes a cycle, whose blocks could never be evicted. `colder` marks who came by. */
static void cut_cycle_above(struct restoring *restoring, uint32_t i)
{
    struct store *store = restoring->store;
    uint32_t id = restoring->kept[i].id;
    for (struct block *block = block_at(&store->blocks, id); !block->colder && block->parent;
         block = block_at(&store->blocks, block->parent)) {
        block->colder = id;
        if (block_at(&store->blocks, block->parent)->colder == id) {
            block_at(&store->blocks, block->parent)->children--;
            block->parent = 0;
            return;
        }
    }
}

/* A radix sort by last use, because it can be left at any point. */
static uint32_t digit_of(const struct restoring *restoring, uint32_t i)
{
    return (uint32_t)(restoring->kept[i].used_at >> restoring->shift) % (1U << DIGIT_BITS);
}

static void count_digit(struct restoring *restoring, uint32_t i)
{
    restoring->places[digit_of(restoring, i) + 1]++;
}

static void sum_digit(struct restoring *restoring, uint32_t digit)
{
    restoring->places[digit + 1] += restoring->places[digit];
}

static void sort_by_digit(struct restoring *restoring, uint32_t i)
{
    restoring->sorted[restoring->places[digit_of(restoring, i)]++] = restoring->kept[i];
}

static void list_block(struct restoring *restoring, uint32_t i)
{
    policy_list_restored(restoring->store->policy, restoring->kept[i].id);
}

/* Last slab first, so that the pool fills from its start, which is made ready first. */
static void free_pages_of_slab(struct restoring *restoring, uint32_t i)
{
    const struct blocks *blocks = &restoring->store->blocks;
    uint32_t start = (uint32_t)round_down(blocks->page_count - 1, SLAB_PAGES) - i * SLAB_PAGES;
    uint32_t end = MIN(start + SLAB_PAGES, blocks->page_count);
    for (uint32_t at = start; (at = find_bit(restoring->taken_pages, at, end, false)) < end;) {
        uint32_t free_end = find_bit(restoring->taken_pages, at, end, true);
        pages_give(blocks->pages, (struct extent){at, free_end - at});
        at = free_end;
    }
}

/* ---- Their order ---- */

enum pass {
    PASS_CHECK,
    PASS_CHECK_ANNEXES,
    PASS_FREE_SLOTS,
    PASS_LINK,
    PASS_CUT_CYCLES,
    PASS_COUNT_DIGITS,
    PASS_SUM_DIGITS,
    PASS_SORT,
    PASS_LIST,
    PASS_FREE_PAGES,
    PASSES,
};

static void end_pass(struct restoring *restoring)
{
    restoring->at = 0;
    if (restoring->pass++ != PASS_SORT)
        return;
    struct kept *spare = restoring->kept;
    restoring->kept = restoring->sorted;
    restoring->sorted = spare;
    memset(restoring->places, 0, sizeof restoring->places);
    restoring->shift += DIGIT_BITS;
    if (restoring->shift < 64 && restoring->last_used_at >> restoring->shift)
        restoring->pass = PASS_COUNT_DIGITS;
}

static void do_slice(struct restoring *restoring)
{
    uint32_t slots = restoring->slot_count, kept = restoring->kept_count;
    uint32_t slabs = (uint32_t)divide_up(restoring->store->blocks.page_count, SLAB_PAGES);
    const struct {
        void (*take)(struct restoring *, uint32_t);
        uint32_t count;
    } passes[PASSES] =
        {
            [PASS_CHECK] = {check_slot, slots},
            [PASS_CHECK_ANNEXES] = {check_annex, kept},
            [PASS_FREE_SLOTS] = {free_slot, slots},
            [PASS_LINK] = {link_block, kept},
            [PASS_CUT_CYCLES] = {cut_cycle_above, kept},
            [PASS_COUNT_DIGITS] = {count_digit, kept},
            [PASS_SUM_DIGITS] = {sum_digit, 1U << DIGIT_BITS},
            [PASS_SORT] = {sort_by_digit, kept},
            [PASS_LIST] = {list_block, kept},
            [PASS_FREE_PAGES] = {free_pages_of_slab, slabs},
        },
      *pass = &passes[restoring->pass];
    uint32_t end = restoring->at + (restoring->pass == PASS_FREE_PAGES ? 1 : ITEMS_PER_STEP);
    for (end = MIN(end, pass->count); restoring->at < end; restoring->at++)
        pass->take(restoring, restoring->at);
    if (end == pass->count)
        end_pass(restoring);
}

/* The quotas, or the pool's size, may have changed. True once every share fits. */
static bool shrink_shares(struct store *store)
{
    int budget = TICK_BUDGET;
    for (uint32_t i = 0; i < store->blocks.share_count; i++) {
        struct share *share = &store->blocks.shares[i];
        while (share->pages > share->page_limit && block_evict_one(store, share, &budget))
            continue;
    }
    return budget > 0;
}

static struct restoring *restoring_create(struct store *store)
{
    struct restoring *restoring = calloc(1, sizeof *restoring);
    if (!restoring)
        return NULL;
    uint32_t slot_count = restoring->slot_count = blocks_slot_count(&store->blocks);
    restoring->store = store;
    restoring->taken_pages = calloc(1, bits_bytes(store->config.page_count));
    restoring->taken_slots = calloc(1, bits_bytes(slot_count));
    restoring->kept = calloc(slot_count, sizeof *restoring->kept);
    restoring->sorted = calloc(slot_count, sizeof *restoring->sorted);
    restoring->lacks_memory = !restoring->taken_pages || !restoring->taken_slots ||
                              !restoring->kept || !restoring->sorted ||
                              !spaces_restore(&store->blocks);
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (space)
            space->erased_at_start =
                erasure_list_match(&store->erasures, &space->record->id, space->record->tenant, 0);
    }
    return restoring;
}

void restoring_free(struct restoring *restoring)
{
    if (!restoring)
        return;
    free(restoring->taken_pages);
    free(restoring->taken_slots);
    free(restoring->kept);
    free(restoring->sorted);
    free(restoring);
}

int store_restore(struct store *store)
{
    if (!store->restoring)
        store->restoring = restoring_create(store);
    struct restoring *restoring = store->restoring;
    if (!restoring || restoring->lacks_memory)
        return -ENOMEM;
    if (restoring->pass < PASSES) {
        do_slice(restoring);
        return -EAGAIN;
    }
    if (!shrink_shares(store))
        return -EAGAIN;
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        if (store->blocks.spaces[i])
            space_free_if_unused(&store->blocks, store->blocks.spaces[i]);
    }
    store->stats.restored_blocks = restoring->kept_count;
    store->stats.unchecked_blocks = store->blocks.in_check[CHECK_MISSING];
    policy_note_all_restored(store->policy);
    restoring_free(restoring);
    store->restoring = NULL;
    return 0;
}
