#include "sidecar/store/ops/fill.h"
#include "sidecar/store/ops/keep.h"

struct store_stats store_stats(const struct store *store)
{
    const struct blocks *blocks = &store->blocks;
    struct policy_stats policy = policy_stats(store->policy);
    struct store_stats stats = store->stats;
    stats.pool_bytes = blocks->page_count * PAGE_BYTES;
    stats.used_bytes = stats.pool_bytes - pages_free(blocks->pages) * PAGE_BYTES;
    stats.annex_bytes = blocks->annex_pages * PAGE_BYTES;
    stats.blocks = blocks->published;
    stats.incomplete_blocks = blocks->filling;
    stats.pins = blocks->pins - stats.kept_blocks;
    stats.namespaces = blocks->space_count;
    stats.pending_checksums = blocks->in_check[CHECK_MISSING];
    stats.unverified_blocks = blocks_unverified(blocks);
    stats.ssd_pending_reads = store->reads.pending_blocks[false];
    stats.peer_pending_blocks = store->reads.pending_blocks[true];
    stats.unfetched_blocks = store->reads.failed_blocks[true];
    stats.ssd_pending_writes = policy.queued_writes + MAX(store->writes_out, policy.is_flushing);
    stats.ssd_dropped_writes = policy.dropped_writes;
    stats.ssd_skipped_writes = policy.skipped_writes;
    stats.ssd_limited_writes = policy.limited_writes;
    stats.ssd_daily_limit_bytes = store->config.writes.daily_bytes;
    stats.ssd_daily_rate_bytes = policy.daily_write_bytes;
    stats.bookkeeping_bytes = sizeof *store + blocks->table.slots_backed +
                              blocks_slot_count(blocks) * (uint64_t)blocks->table.extra_bytes +
                              store->fills_made * sizeof(struct fill) + keeps_bytes(store) +
                              index_bytes(&blocks->index) + policy.bytes;
    return stats;
}

bool store_view_namespace(const struct store *store, uint32_t position, struct namespace_view *view)
{
    const struct space *space = store->blocks.spaces[position];
    if (!space)
        return false;
    *view = (struct namespace_view){
        .id = &space->record->id,
        .tenant = space->record->tenant,
        .label = space->record->label,
        .geometry = space->geometry,
        .blocks = space->blocks,
        .bytes = (space->pages + space->annex_pages) * PAGE_BYTES,
        .instances = space->instances,
    };
    return true;
}

bool store_can_add_namespace(const struct store *store, uint32_t tenant)
{
    const struct blocks *blocks = &store->blocks;
    return space_can_be_added(blocks, &blocks->tenants[tenant]) ||
           space_to_displace(blocks, &blocks->tenants[tenant]);
}

struct tenant_view store_view_tenant(const struct store *store, uint32_t number)
{
    const struct tenant *tenant = &store->blocks.tenants[number];
    struct tenant_view view = {
        .room_bytes = tenant->share->page_limit * PAGE_BYTES,
        .namespaces = tenant->spaces,
        .evicted_blocks = tenant->evicted_blocks,
        .kept_bytes = keeps_tenant_pages(store, number) * PAGE_BYTES,
        .keep_budget_bytes = store->config.tenants[number].keep_pages * PAGE_BYTES,
        .misses = &store->tenant_misses[number],
    };
    for (uint32_t i = 0; i < store->blocks.spaces_end; i++) {
        const struct space *space = store->blocks.spaces[i];
        if (space && space->tenant == tenant) {
            view.blocks += space->blocks;
            view.used_bytes += (space->pages + space->annex_pages) * PAGE_BYTES;
        }
    }
    return view;
}
