/*
 * Tenants, and their shares of the pool. A quota is a share of its own, and all tenants without one
 * have the rest in common. Any page may serve any share, but a share that is full evicts only its
 * own blocks. So no share is ever short because of another.
 */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

static bool add_share(struct store *store, uint32_t page_limit)
{
    struct share *share = &store->shares[store->share_count++];
    share->lru.table = &store->table;
    share->page_limit = page_limit;
    bool learns = store->config.eviction == EVICT_BY_REUSE;
    return history_init(&share->history, page_limit) &&
           (!learns || (share->reuse = calloc(1, sizeof *share->reuse)));
}

bool tenants_init(struct store *store)
{
    const struct store_config *config = &store->config;
    uint32_t rest = config->page_count;
    for (uint32_t i = 0; i < config->tenant_count; i++)
        rest -= config->tenants[i].quota_pages;
    bool done = add_share(store, rest);
    for (uint32_t i = 0; done && i < config->tenant_count; i++) {
        uint32_t quota_pages = config->tenants[i].quota_pages;
        store->tenants[i].name = config->tenants[i].name;
        store->tenants[i].share = &store->shares[quota_pages ? store->share_count : COMMON_SHARE];
        done = !quota_pages || add_share(store, quota_pages);
    }
    return done;
}

void tenants_free(struct store *store)
{
    for (uint32_t i = 0; i < store->share_count; i++) {
        history_free(&store->shares[i].history);
        free(store->shares[i].reuse);
    }
}

struct tenant *tenant_find(struct store *store, const char *name)
{
    for (uint32_t i = 0; i < store->config.tenant_count; i++) {
        if (strcmp(store->tenants[i].name, name) == 0)
            return &store->tenants[i];
    }
    return NULL;
}

struct tenant_view store_view_tenant(const struct store *store, uint32_t number)
{
    const struct tenant *tenant = &store->tenants[number];
    struct tenant_view view = {
        .room_bytes = tenant->share->page_limit * PAGE_BYTES,
        .namespaces = tenant->spaces,
        .evicted_blocks = tenant->evicted_blocks,
        .misses = &tenant->misses,
    };
    for (uint32_t i = 0; i < store->spaces_end; i++) {
        const struct space *space = store->spaces[i];
        if (space && space->tenant == tenant) {
            view.blocks += space->blocks;
            view.used_bytes += space->pages * PAGE_BYTES;
        }
    }
    return view;
}
