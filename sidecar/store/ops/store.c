#include <stdlib.h>

#include "sidecar/store/ops/state.h"

struct store *store_create(const struct store_config *config)
{
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return NULL;
    store->config = *config;
    TAILQ_INIT(&store->leases_by_age);
    TAILQ_INIT(&store->unpinning);
    TAILQ_INIT(&store->loans.waiting);
    TAILQ_INIT(&store->loans.reading);
    table_init(&store->table, config->table, config->page_count);
    store->pages = pages_create(config->page_count, config->zone_count);
    struct key seed = {mix64(config->seed + 1), mix64(config->seed + 2)};
    if (!store->pages || !tenants_init(store) || !fills_init(store) || !spill_init(store) ||
        !index_init(&store->index, &store->table, seed, config->table.image->slots_made) ||
        !store_restore(store)) {
        store_destroy(store);
        return NULL;
    }
    return store;
}

void store_destroy(struct store *store)
{
    if (!store)
        return;
    while (!TAILQ_EMPTY(&store->unpinning))
        leases_expire(store);
    for (uint32_t i = 0; i < MAX_NAMESPACES; i++) {
        if (store->spaces[i])
            space_free(store, store->spaces[i]);
    }
    index_free(&store->index);
    tenants_free(store);
    fills_free(store);
    spill_free(store);
    pages_destroy(store->pages);
    free(store);
}

int64_t store_tick(struct store *store, int64_t now_ns)
{
    store->now_ns = now_ns;
    int64_t leases_ns = leases_expire(store);
    int64_t fills_ns = fills_expire(store);
    int64_t spill_ns = spill_some(store);
    int64_t loans_ns = loans_advance(store);
    int64_t soonest_ns = MIN(MIN(leases_ns, fills_ns), MIN(spill_ns, loans_ns));
    return index_tidy(&store->index) ? now_ns : soonest_ns;
}

uint32_t store_evict(struct store *store, uint32_t most)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < store->share_count; i++) {
        while (count < most && block_evict_one(store, &store->shares[i]))
            count++;
    }
    return count;
}

uint64_t store_changes(const struct store *store)
{
    return store->changes;
}

struct store_stats store_stats(const struct store *store)
{
    struct store_stats stats = store->stats;
    stats.pool_bytes = store->config.page_count * PAGE_BYTES;
    stats.used_bytes = stats.pool_bytes - pages_free(store->pages) * PAGE_BYTES;
    stats.bookkeeping_bytes = sizeof *store + sizeof(struct table_image) +
                              store->table.slots_backed * sizeof(union slot) +
                              store->fills_made * sizeof(struct fill) + index_bytes(&store->index);
    for (uint32_t i = 0; i < store->share_count; i++)
        stats.bookkeeping_bytes += history_bytes(&store->shares[i].history);
    return stats;
}
