/*
 * Work on all the blocks of a namespace: dropping them, or marking them dead. The table has no list
 * of a namespace's blocks, so one sweep goes through its slots, a slice in each tick, for all the
 * namespaces that had asked for it when it began.
 */
#include "base/clock.h"
#include "sidecar/store/ops/lifecycle.h"

#define CHANGE_COST 16

void sweep_request(struct store *store, struct space *space)
{
    space->wants_sweep = store->wants_sweep = true;
}

/* The first slice is at once, and is all of it in a small table. */
void drop_begin(struct store *store, struct space *space, bool is_displaced)
{
    space->drops++;
    space->is_dropping = true;
    space->is_displaced = is_displaced;
    store->changes++;
    sweep_request(store, space);
    sweep_some(store);
}

uint64_t store_drop(struct store *store, const struct namespace_id *id)
{
    struct space *space = space_find(&store->blocks, id);
    uint64_t blocks = space ? space->blocks : 0;
    if (space)
        drop_begin(store, space, false);
    return blocks;
}

bool store_is_dropping(const struct store *store, const struct namespace_id *id)
{
    const struct space *space = space_find(&store->blocks, id);
    return space && space->is_dropping;
}

static void begin_sweep(struct store *store)
{
    store->wants_sweep = false;
    store->sweep_from = blocks_slot_count(&store->blocks) - 1;
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (space) {
            space->is_in_sweep = space->wants_sweep;
            space->wants_sweep = false;
        }
    }
}

static void end_sweep(struct store *store)
{
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (space && space->is_in_sweep) {
            space->is_in_sweep = false;
            space->is_dropping &= space->wants_sweep;
        }
    }
}

static void sweep_slot(struct store *store, uint32_t id, int *budget)
{
    const struct block *block = block_at(&store->blocks, id);
    if (block_state(block) != BLOCK_FILLING && !block_is_published(block))
        return;
    const struct space *space = space_of(&store->blocks, block);
    if (!space->is_in_sweep)
        return;
    if (space->is_dropping)
        block_dismiss(store, id, space->is_displaced ? LOSS_EVICTED : LOSS_DROPPED);
    else if (space->is_retired || !(block->flags & BLOCK_FROM_PEER))
        policy_hint_dead(store->policy, id, space->is_retired);
    *budget -= CHANGE_COST;
}

int64_t sweep_some(struct store *store)
{
    if (store->sweep_from == 0 && !store->wants_sweep)
        return NEVER;
    if (store->sweep_from == 0)
        begin_sweep(store);
    for (int budget = TICK_BUDGET; budget > 0 && store->sweep_from > 0; budget--)
        sweep_slot(store, store->sweep_from--, &budget);
    if (store->sweep_from == 0)
        end_sweep(store);
    return store->now_ns;
}
