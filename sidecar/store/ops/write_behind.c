/* Handing the tier the blocks that the policy wants written. */
#include "base/clock.h"
#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/stale.h"

#define WRITE_COST 8
#define BUSY_RETRY_NS (10 * MILLISECOND)

/* Until an engine has entered a restored namespace, the sizes of its segments are not known. */
static struct block_shape shape_of(const struct store *store, uint32_t id)
{
    static const struct segment_list unknown;
    const struct block *block = block_at(&store->blocks, id);
    const struct geometry *geometry = space_of(&store->blocks, block)->geometry;
    return geometry ? geometry_shape(geometry, block_group(block))
                    : (struct block_shape){block_pages(&store->blocks, id), &unknown};
}

static bool start_write(struct store *store, uint32_t id, const struct generation *replaces)
{
    const struct block *block = block_at(&store->blocks, id);
    const struct space *space = space_of(&store->blocks, block);
    struct transfer *pages = &store->write_pages;
    pages->block_count = pages->extent_count = 0;
    if (!block_add_to_transfer(&store->blocks, id, (struct transfer_block){0}, pages))
        return false;
    struct tier_write write = {
        .block = id,
        .name = block_name_of(&store->blocks, block),
        .tenant = space->record->tenant,
        .label = space->record->label,
        .stamp = *block_stamp(store, id),
        .shape = shape_of(store, id),
        .extents = pages->extents,
        .extent_count = pages->extent_count,
        .replaces = replaces,
        .parent = block_parent_key(store, id),
        .annex = {store->write_annex, block_read_annex(store, id, store->write_annex)},
    };
    if (!store->config.tier->write(store->config.tier, &write))
        return false;
    block_pin(&store->blocks, id);
    policy_note_write(store->policy, id);
    store->writes_out++;
    return true;
}

void store_write_done(struct store *store, uint32_t id, bool succeeded)
{
    store->writes_out--;
    if (!succeeded)
        policy_note_failed_write(store->policy, id);
    block_unpin(store, id);
}

void store_forget_tier(struct store *store)
{
    store->config.tier = NULL;
}

static const char *tenant_of(const struct store *store, uint32_t id)
{
    return space_of(&store->blocks, block_at(&store->blocks, id))->record->tenant;
}

void store_flush(struct store *store, int64_t until_ns)
{
    policy_flush(store->policy, until_ns);
}

/* It matters only where the policy chooses among writes. */
static struct write_offer offer_for(const struct store *store, uint32_t id, uint32_t clock)
{
    struct tier *tier = store->config.tier;
    const struct write_config *writes = &store->config.writes;
    struct tier_share share = {0};
    if (tier->share && (writes->mode == WRITE_ON_EVICT || writes->daily_bytes))
        share = tier->share(tier, tenant_of(store, id));
    return (struct write_offer){UINT32_MAX, share.clock ? share.clock : clock,
                                share.free_bytes > share.slack_bytes};
}

static void write_if_needed(struct store *store, uint32_t id, enum tier_room room,
                            struct write_offer offer)
{
    struct tier *tier = store->config.tier;
    const struct block *block = block_at(&store->blocks, id);
    struct block_name name = block_name_of(&store->blocks, block);
    struct tier_copy copy;
    if (tier->claim)
        tier->claim(tier, &name, tenant_of(store, id));
    bool found = tier->find(tier, &name, &copy);
    if (found && copy.holder && (copy.has_annex || !annex_slot(&store->blocks, id)))
        offer.age_ticks = copy.age_ticks;
    if (policy_decide_write(store->policy, id, offer) &&
        !block_is_stale(store, space_of(&store->blocks, block), id) &&
        (room == TIER_DOWN || !start_write(store, id, found ? &copy.generation : NULL)))
        policy_note_failed_write(store->policy, id);
}

int64_t write_some(struct store *store)
{
    struct tier *tier = store->config.tier;
    if (!tier)
        return NEVER;
    uint32_t clock = tier->clock(tier);
    int budget = TICK_BUDGET;
    bool is_prepared = policy_prepare_writes(store->policy, clock, store->now_ns, &budget);
    uint64_t busy_lanes = 0;
    budget = TICK_BUDGET;
    for (uint32_t id; (id = policy_next_write(store->policy, busy_lanes, &budget));
         budget -= WRITE_COST) {
        struct write_offer offer = offer_for(store, id, clock);
        if (policy_postpone_write(store->policy, id, offer.has_unused_room))
            continue;
        enum tier_room room = tier->room_to_write(tier, tenant_of(store, id));
        if (room == TIER_BUSY)
            busy_lanes |= UINT64_C(1) << policy_write_lane(store->policy, id);
        else
            write_if_needed(store, id, room, offer);
    }
    if (!store->writes_out && !policy_note_writes_ended(store->policy, tier->clock(tier)))
        return store->now_ns;
    return budget <= 0 || !is_prepared ? store->now_ns
           : busy_lanes                ? store->now_ns + BUSY_RETRY_NS
                                       : NEVER;
}
