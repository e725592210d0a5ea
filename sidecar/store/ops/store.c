/* Starting and stopping the store, and its housekeeping. */
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/fill.h"
#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/lease.h"
#include "sidecar/store/ops/overwrite.h"
#include "sidecar/store/ops/stale.h"

static bool end_read(struct reads *reads, uint32_t id, const struct read_batch *batch,
                     const struct batch_block *arrived)
{
    struct store *store = CONTAINER_OF(reads, struct store, reads);
    const struct block *block = block_at(&store->blocks, id);
    bool is_buffer = block_state(block) == BLOCK_BUFFER;
    struct space *space =
        is_buffer ? space_find(&store->blocks, &batch->id) : space_of(&store->blocks, block);
    if (arrived)
        *block_stamp(store, id) = arrived->stamp;
    bool is_kept = arrived && stamp_accept(store, space, batch, block_stamp(store, id));
    if (is_buffer) {
        remote_read_note_buffer(store, id, is_kept);
        return is_kept;
    }
    is_kept = is_kept && !block_is_misshapen(store, space, id);
    if (is_kept) {
        block_note_stamp(store, space, id);
        if (!key_is_none(arrived->parent))
            block_set_parent_key(store, id, arrived->parent);
        block_give_annex(store, id, arrived->annex);
    }
    block_end_read(store, id, is_kept, is_kept ? arrived->tier : 0);
    return is_kept;
}

struct store *store_create(const struct store_config *config)
{
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return NULL;
    store->config = *config;
    store_set_date(store, config->date_ms);
    store->first_expiry_ms = NO_EXPIRY;
    store->stats.damaged_blocks = config->damaged_blocks;
    TAILQ_INIT(&store->leases_by_age);
    TAILQ_INIT(&store->unpinning);
    TAILQ_INIT(&store->remote_waiting);
    TAILQ_INIT(&store->remote_reading);
    reads_init(&store->reads, &store->blocks, end_read);
    struct key seed = {mix64(config->seed + 1), mix64(config->seed + 2)};
    if (blocks_init(&store->blocks, config->table, config->page_count, config->zone_count, seed)) {
        store->blocks.bytes = config->pages;
        store->blocks.ttl_ms = config->ttl_ms;
        if (config->usable_pages)
            store->blocks.shares[COMMON_SHARE].page_limit = config->usable_pages;
        blocks_add_tenants(&store->blocks, config->tenants, config->tenant_count);
        store->policy = policy_create(
            &store->blocks, &(struct policy_config){config->eviction, config->tier != NULL,
                                                    config->writes, config->learnt});
    }
    store->reads.era = config->erasures ? config->erasures->count : 0;
    if (store->policy && fills_init(store) && checks_init(store) && overwrite_init(store) &&
        store_take_past_erasures(store))
        return store;
    store_destroy(store);
    return NULL;
}

struct store *store_open(const struct store_config *config)
{
    struct store *store = store_create(config);
    int code = store ? -EAGAIN : -ENOMEM;
    while (code == -EAGAIN)
        code = store_restore(store);
    if (code == 0)
        return store;
    store_destroy(store);
    return NULL;
}

void store_destroy(struct store *store)
{
    if (!store)
        return;
    while (!TAILQ_EMPTY(&store->unpinning))
        leases_expire(store);
    keeps_free(store);
    restoring_free(store->restoring);
    fills_free(store);
    checks_free(store);
    overwrite_free(store);
    erasure_list_free(&store->erasures);
    transfer_free(&store->write_pages);
    policy_destroy(store->policy);
    blocks_destroy(&store->blocks);
    free(store);
}

static int64_t dispatch_reads(struct store *store)
{
    int budget = TICK_BUDGET;
    return reads_dispatch(&store->reads, &budget) ? store->now_ns : NEVER;
}

static int64_t tidy_index(struct store *store)
{
    return index_tidy(&store->blocks.index) ? store->now_ns : NEVER;
}

int64_t store_tick(struct store *store, int64_t now_ns)
{
    /* What one of them leaves for another, it leaves for a later one. */
    static int64_t (*const steps[])(struct store *) = {
        leases_expire,  keeps_expire,         fills_expire, sweep_some,
        dispatch_reads, remote_reads_advance, write_some,   blocks_settle_some,
        tidy_index,     overwrite_some,       check_some,
    };
    store->now_ns = store->reads.now_ns = now_ns;
    int64_t soonest_ns = policy_learn(store->policy, now_ns, store->transfers > 0);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        int64_t due_ns = steps[i](store);
        soonest_ns = MIN(soonest_ns, due_ns);
    }
    return TAILQ_EMPTY(&store->reads.ready) ? soonest_ns : now_ns;
}

bool store_evict_some(struct store *store, uint64_t *count)
{
    int budget = TICK_BUDGET;
    if (!keeps_clear(store, &budget))
        return true;
    for (uint32_t i = 0; i < store->blocks.share_count; i++) {
        while (block_evict_one(store, &store->blocks.shares[i], &budget))
            ++*count;
    }
    return budget <= 0;
}

uint64_t store_changes(const struct store *store)
{
    return store->changes + store->reads.answered_queries;
}
