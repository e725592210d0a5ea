/* What the directory is told of this host's blocks, and the hint that it gives back. */
#include "sidecar/store/ops/stale.h"

uint8_t store_tiers_of(const struct store *store, const struct block_name *name)
{
    struct tier *tier = store->config.tier;
    struct tier_copy copy;
    return (uint8_t)((block_find_named(store, name) ? IN_RAM : 0) |
                     (tier && tier->find(tier, name, &copy) ? ON_SSD : 0));
}

void store_hint_reclaimable(struct store *store, const struct block_name *name)
{
    uint32_t id = block_find_named(store, name);
    store->stats.reclaim_hints += id && policy_hint_reclaimable(store->policy, id);
}

bool store_announce(struct store *store, bool from_start)
{
    struct tier *tier = store->config.tier;
    if (from_start)
        store->announce_from = blocks_slot_count(&store->blocks) - 1;
    for (uint32_t i = 0; i < ANNOUNCED_PER_STEP && store->announce_from > 0; i++) {
        const struct block *block = block_at(&store->blocks, store->announce_from--);
        if (block_state(block) == BLOCK_PUBLISHED)
            block_tell_cluster(store, block);
    }
    bool tier_has_more = tier && tier->announce(tier, from_start);
    return store->announce_from > 0 || tier_has_more;
}
