/* A load holds its lease, so its blocks stay pinned whatever becomes of the lease's owner. */
#include "sidecar/store/ops/lease.h"
#include "sidecar/store/ops/stale.h"

enum phase {
    PHASE_BEGIN,
    PHASE_GATHER,
    PHASE_COPIED,
};

static enum outcome begin(struct store *store, struct request *request)
{
    store->stats.loads++;
    store->transfers++;
    struct lease *lease = lease_begin_load(store, request->member, request->lease);
    request->state.lease = lease;
    if (!lease)
        return OUTCOME_UNKNOWN_LEASE;
    if ((uint64_t)request->first_key + request->key_count > lease->key_count ||
        request->first_key % request_space(request)->geometry->key_step != 0)
        return OUTCOME_OUTSIDE_LEASE;
    return OUTCOME_DONE;
}

/* `position` runs over all of request->blocks, of which `start` belong to earlier groups. */
static enum outcome gather_group(struct store *store, struct request *request, uint32_t g,
                                 uint32_t start, int *budget)
{
    const struct group_geometry *geometry = &request_space(request)->geometry->groups[g];
    const struct lease_group *leased = &request->state.lease->groups[g];
    uint16_t kind = space_kind(request_space(request), g);
    bool may_be_stale = space_may_be_stale(store, request_space(request));
    uint32_t passed_over = request->first_key / geometry->span;
    uint32_t end = start + request->key_count / geometry->span;
    for (; *budget > 0 && request->state.position < end; request->state.position++, --*budget) {
        struct transfer_block copy = {.shape = &geometry->shapes[request->member->shard],
                                      .group = g,
                                      .engine_block = request->blocks[request->state.position]};
        uint32_t at = passed_over + request->state.position - start;
        if (copy.engine_block == NO_BLOCK)
            continue;
        if (at < leased->first || at >= leased->end)
            return OUTCOME_OUTSIDE_LEASE;
        const struct block *block = block_at(&store->blocks, leased->blocks[at]);
        INVARIANT(block->pins > 0 && block_is_published(block) && block->kind == kind,
                  "a leased block is not pinned, not whole, or of another namespace");
        if (may_be_stale && block_is_erased(store, leased->blocks[at]))
            return OUTCOME_DROPPED;
        if (!block_add_to_transfer(&store->blocks, leased->blocks[at], copy, &request->transfer))
            return OUTCOME_NO_MEMORY;
    }
    return OUTCOME_DONE;
}

static bool gather(struct store *store, struct request *request, int *budget)
{
    const struct geometry *geometry = request_space(request)->geometry;
    uint32_t start = 0;
    if (request->state.lease->drops != request_space(request)->drops)
        request->outcome = OUTCOME_DROPPED;
    for (uint32_t g = 0; g < geometry->group_count && request->outcome == OUTCOME_DONE; g++) {
        request->outcome = gather_group(store, request, g, start, budget);
        start += request->key_count / geometry->groups[g].span;
        if (request->outcome == OUTCOME_DONE && request->state.position < start)
            return false;
    }
    return true;
}

enum step store_load(struct store *store, struct request *request, int *budget)
{
    if (request->state.phase == PHASE_BEGIN) {
        request->outcome = begin(store, request);
        request->state.phase = PHASE_GATHER;
    }
    if (request->state.phase == PHASE_GATHER && request->outcome == OUTCOME_DONE) {
        if (!gather(store, request, budget))
            return STEP_AGAIN;
        request->state.phase = PHASE_COPIED;
        if (request->transfer.block_count && request->outcome == OUTCOME_DONE)
            return STEP_COPY;
    }
    if (request->outcome == OUTCOME_DONE) {
        request->count = request->key_count;
        store->stats.loaded_blocks += request->transfer.block_count;
    } else {
        store->stats.failed_loads++;
    }
    transfer_free(&request->transfer);
    store_end_transfer(store);
    if (request->state.lease)
        lease_end_load(store, request->state.lease);
    return STEP_DONE;
}
