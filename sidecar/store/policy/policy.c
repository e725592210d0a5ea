/* Which block a full share evicts, and what `--eviction reuse` is told so that it can choose. */
#include <math.h>

#include "sidecar/store/ops/state.h"

/* Of the turnover: so long may a block wait for the SSD in a burst, however little it is worth. */
#define UNWRITTEN_GRACE_DIVISOR 4

static uint64_t age_of(const struct store *store, const struct block *block)
{
    return store->requests - block->used_at;
}

static void set_traits(struct share *share, struct block *block, unsigned traits)
{
    block->traits = traits & TRAITS_MASK;
    reuse_note_entries(share->reuse, traits, 1);
}

void policy_note_hit(struct store *store, uint32_t id)
{
    struct block *block = block_at(store, id);
    struct space *space = space_of(store, block);
    struct share *share = space->share;
    space->active_at = share->admitted_pages;
    reuse_note_returns(share->reuse, block->traits, age_of(store, block), 1);
    lru_remove(&share->lru, id);
    set_traits(share, block, traits_after_hit(block->traits));
}

void policy_admit(struct store *store, uint32_t id, unsigned traits_if_unknown)
{
    struct block *block = block_at(store, id);
    struct space *space = space_of(store, block);
    struct share *share = space->share;
    if (!share->reuse)
        return;
    struct memory *memory = history_find(
        &share->history, space_hash(store, space, block->kind % MAX_GROUPS, block->key));
    if (memory && memory->fate == FATE_EVICTED) {
        reuse_note_returns(share->reuse, memory->traits,
                           (uint32_t)store->requests - memory->used_at, 1);
        set_traits(share, block, traits_after_hit(memory->traits));
        memory->mark = 0;
    } else {
        set_traits(share, block, traits_if_unknown);
    }
    uint32_t pages = block_pages(store, id);
    space->active_at = share->admitted_pages += pages;
    reuse_note_pages(share->reuse, pages, share->page_limit, store->requests);
}

void policy_restore(struct store *store, struct block *block)
{
    struct share *share = space_of(store, block)->share;
    if (!share->reuse) {
        block->traits = 0;
        return;
    }
    set_traits(share, block, block->traits);
    share->reuse->measured_at = share->reuse->halved_at = store->requests;
}

static float worth_of(const struct store *store, struct share *share, const struct block *block)
{
    uint64_t age = age_of(store, block);
    /* Its other shards are on their way, or --shard-timeout ends it. */
    if (block_state(block) == BLOCK_FILLING && !block->pins)
        return INFINITY;
    /* What was learnt no longer holds for a model that has been idle while the pool turned over. */
    if (share->admitted_pages - space_of(store, block)->active_at > share->page_limit)
        return 0;
    if (block->flags & BLOCK_ONLY_IN_RAM && age <= share->reuse->turnover / UNWRITTEN_GRACE_DIVISOR)
        return INFINITY;
    return reuse_worth(share->reuse, traits_class(block->traits), age, store->requests);
}

/* Of the coldest of each class, the one worth least; between equals the older, as LRU would. */
static uint32_t least_worth(struct store *store, struct share *share)
{
    uint32_t best = 0;
    float best_worth = 0;
    for (unsigned class_id = 0; class_id < TRAITS_CLASSES; class_id++) {
        uint32_t id = share->lru.classes[class_id].coldest;
        if (!id)
            continue;
        uint64_t age = age_of(store, block_at(store, id));
        float worth = worth_of(store, share, block_at(store, id));
        if (!best || worth < best_worth ||
            (worth == best_worth && age > age_of(store, block_at(store, best)))) {
            best = id;
            best_worth = worth;
        }
    }
    return best;
}

static uint32_t next_in_line(struct store *store, struct share *share)
{
    const struct lru *lru = &share->lru;
    if (lru->reclaimable.coldest || !share->reuse)
        return lru->reclaimable.coldest ? lru->reclaimable.coldest : lru->classes[0].coldest;
    /* The rest of the run that was chosen last is worth the same, while no time has passed. */
    uint32_t id =
        share->chosen_at == store->requests ? lru->classes[share->chosen_class].coldest : 0;
    if (!id || block_at(store, id)->used_at != share->chosen_used_at)
        id = least_worth(store, share);
    share->chosen_at = store->requests;
    share->chosen_class = traits_class(block_at(store, id)->traits);
    share->chosen_used_at = block_at(store, id)->used_at;
    return id;
}

uint32_t policy_victim(struct store *store, struct share *share)
{
    for (uint32_t id; (id = next_in_line(store, share)); lru_remove(&share->lru, id)) {
        const struct block *block = block_at(store, id);
        if (!block->pins && !lru_waits_for_children(block))
            return id;
    }
    return 0;
}
