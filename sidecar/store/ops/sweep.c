/*
 * Work on all the blocks of a namespace: dropping them, removing the stale ones, or marking them
 * dead. The table has no list of a namespace's blocks, so one sweep goes through its slots, a slice
 * in each tick, for all the namespaces that had asked for it when it began.
 */
#include "base/clock.h"
#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/stale.h"

#define CHANGE_COST 16
#define STAMP_COST 4
/* Between sweeps for expired blocks, so that they take under a hundredth of the thread's time. */
#define MIN_EXPIRY_PAUSE_NS (100 * MILLISECOND)
#define EXPIRY_PAUSE_NS_A_SLOT (4 * MICROSECOND)
/* A subscriber hears of an expiry from the sweep, which may then take this many times as much. */
#define WATCHED_HASTE 10
#define MIN_WATCHED_PAUSE_NS (500 * MILLISECOND)

void sweep_request(struct store *store, struct space *space)
{
    space->wants_sweep = store->wants_sweep = true;
}

void drop_begin(struct store *store, struct space *space, bool is_displaced)
{
    space->drops++;
    space->is_dropping = true;
    space->is_displaced = is_displaced;
    store->changes++;
    watchers_reset(store, space);
    sweep_request(store, space);
}

static void begin_sweep(struct store *store)
{
    store->wants_sweep = false;
    store->sweep_from = blocks_slot_count(&store->blocks) - 1;
    store->sweeping_era = store->erasures.count;
    store->first_expiry_ms = NO_EXPIRY;
    store->sweep_began_ns = store->now_ns;
    store->expiry_due_ns =
        store->now_ns + MAX(MIN_EXPIRY_PAUSE_NS, store->sweep_from * EXPIRY_PAUSE_NS_A_SLOT);
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (!space)
            continue;
        space->is_in_sweep = space->wants_sweep || space_may_be_stale(store, space);
        space->asked_for_sweep = space->wants_sweep;
        space->wants_sweep = false;
        space->next_expiry_ms = NO_EXPIRY;
    }
}

static void end_sweep(struct store *store)
{
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        struct space *space = store->blocks.spaces[i];
        if (space && space->is_in_sweep) {
            space->is_in_sweep = false;
            space->is_dropping &= space->wants_sweep;
            space->first_expiry_ms = space->next_expiry_ms;
        }
        if (space)
            store->first_expiry_ms = MIN(store->first_expiry_ms, space->first_expiry_ms);
    }
    store->swept_era = store->sweeping_era;
    store->shown_swept_era = store->swept_era;
}

static void sweep_slot(struct store *store, uint32_t id, int *budget)
{
    const struct block *block = block_at(&store->blocks, id);
    if (block_state(block) != BLOCK_FILLING && !block_is_published(block))
        return;
    struct space *space = space_of(&store->blocks, block);
    if (!space->is_in_sweep)
        return;
    if (space->is_dropping || space->is_retired)
        keep_let_go(store, id);
    if (space->is_dropping) {
        store->stats.erased_blocks += !space->is_displaced && block_is_published(block);
        block_dismiss(store, id, space->is_displaced ? LOSS_EVICTED : LOSS_DROPPED);
        *budget -= CHANGE_COST;
    } else if (block_is_stale(store, space, id) && block_remove_stale(store, id)) {
        *budget -= CHANGE_COST;
    } else {
        if (!block_is_being_read(block))
            block_note_stamp(store, space, id);
        if (space->asked_for_sweep && (space->is_retired || !(block->flags & BLOCK_FROM_PEER)))
            policy_hint_dead(store->policy, id, space->is_retired);
        *budget -= STAMP_COST;
    }
}

static int64_t expiry_due_ns(const struct store *store)
{
    if (store->first_expiry_ms == NO_EXPIRY)
        return NEVER;
    /* The date may be set forward meanwhile. */
    int64_t left_ms = MIN(MAX(store->first_expiry_ms, store->date_ms) - store->date_ms, 60000);
    int64_t rested_ns = store->expiry_due_ns;
    int64_t hurried_ns =
        MAX(MIN_WATCHED_PAUSE_NS, (rested_ns - store->sweep_began_ns) / WATCHED_HASTE);
    if (!LIST_EMPTY(&store->watchers))
        rested_ns = MIN(rested_ns, store->sweep_began_ns + hurried_ns);
    return MAX(rested_ns, store->now_ns + left_ms * MILLISECOND);
}

int64_t sweep_some(struct store *store)
{
    if (store->sweep_from == 0) {
        int64_t due_ns = store->wants_sweep ? store->now_ns : expiry_due_ns(store);
        if (due_ns > store->now_ns)
            return due_ns;
        begin_sweep(store);
    }
    for (int budget = TICK_BUDGET; budget > 0 && store->sweep_from > 0; budget--)
        sweep_slot(store, store->sweep_from--, &budget);
    if (store->sweep_from == 0)
        end_sweep(store);
    return store->now_ns;
}
