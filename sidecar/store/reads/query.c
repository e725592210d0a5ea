/* A lookup and other hosts: asking who holds its blocks, and fetching them in batches. */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

/* What a lookup may set aside for one owner, and so evict in vain if that owner is silent. */
#define MAX_BYTES_OUT (64 * MIB)
#define BYTES_OUT_POOL_DIVISOR 4

struct source_query *query_create(const struct request *request)
{
    const struct space *space = request_space(request);
    size_t key_bytes = request->key_count * sizeof(struct key);
    struct source_query *query =
        malloc(sizeof *query + key_bytes + 3 * (size_t)request->state.lease->capacity);
    if (!query)
        return NULL;
    /* With keys of its own, since a lookup does not wait for a directory that is slow. */
    *query = (struct source_query){
        .id = space->record->id,
        .keys = memcpy(query + 1, request->keys, key_bytes),
        .key_count = request->key_count,
        .group_count = space->geometry->group_count,
    };
    uint8_t *bytes = (uint8_t *)(query->keys + query->key_count);
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct group_geometry *group = &space->geometry->groups[g];
        size_t count = query->key_count / group->span;
        query->groups[g] = (struct query_group){group->span, group->window != 0, bytes,
                                                bytes + count, memset(bytes + 2 * count, 0, count)};
        bytes += 3 * count;
    }
    return query;
}

static void free_if_unused(struct store *store, struct source_query *query)
{
    if (!query->abandoned || query->pending || query->batches_out > 0)
        return;
    store->config.remote->forget(store->config.remote, query);
    free(query);
}

void query_forget(struct store *store, struct source_query *query)
{
    if (!query)
        return;
    query->abandoned = true;
    free_if_unused(store, query);
}

void store_query_done(struct store *store, struct source_query *query)
{
    query->pending = false;
    store->changes++;
    free_if_unused(store, query);
}

void store_fetch_done(struct store *store, struct read_batch *batch)
{
    struct source_query *query = batch->query;
    for (uint32_t i = 0; i < batch->count; i++) {
        const struct batch_block *block = &batch->blocks[i];
        uint32_t id = batch->transfer.blocks[i].engine_block;
        bool arrived = i < batch->delivered;
        if (arrived && block->tier == ON_SSD)
            block_at(store, id)->flags |= BLOCK_FROM_PEER_SSD;
        if (block->lacking && !query->pending)
            query->groups[block->group].refusers[block->at] = (uint8_t)(1 + batch->owner);
        block_end_read(store, id, arrived);
    }
    store->stats.peer_pending_blocks -= batch->count;
    store->stats.unfetched_blocks += batch->count - batch->delivered;
    store->changes++;
    query->pages_out[batch->owner] -= batch->pages;
    query->batches_out--;
    free_if_unused(store, query);
    transfer_free(&batch->transfer);
    free(batch);
}

static void send_batch(struct store *store, struct source_query *query, uint32_t owner)
{
    struct remote *remote = store->config.remote;
    struct read_batch *batch = query->open_batches[owner];
    if (!batch)
        return;
    query->open_batches[owner] = NULL;
    query->pages_out[owner] += batch->pages;
    query->batches_out++;
    if (batch->count == 0 || !remote->fetch(remote, query->owners[owner], batch))
        store_fetch_done(store, batch);
}

void query_send_batches(struct store *store, struct source_query *query)
{
    for (uint32_t owner = 0; query && owner < query->owner_count; owner++)
        send_batch(store, query, owner);
}

bool query_is_full(const struct store *store, const struct source_query *query)
{
    uint64_t max_pages =
        MIN(store->config.page_count / BYTES_OUT_POOL_DIVISOR, MAX_BYTES_OUT / PAGE_BYTES);
    for (uint32_t owner = 0; query && query->batches_out >= 2 && owner < query->owner_count;
         owner++) {
        if (query->pages_out[owner] >= max_pages)
            return true;
    }
    return false;
}

static struct read_batch *open_batch(const struct request *request, uint32_t owner)
{
    struct source_query *query = request->state.query;
    struct read_batch **batch = &query->open_batches[owner];
    if (!*batch && (*batch = calloc(1, sizeof **batch))) {
        (*batch)->id = query->id;
        (*batch)->deadline_ns = request->deadline_ns;
        (*batch)->query = query;
        (*batch)->owner = owner;
    }
    return *batch;
}

bool query_fetch(struct store *store, const struct request *request, uint32_t at, uint32_t id)
{
    struct block_name name = block_name_of(store, block_at(store, id));
    uint32_t owner = request->state.query->groups[name.group].sources[at] - 1U;
    struct read_batch *batch = open_batch(request, owner);
    if (!batch || !block_add_to_transfer(store, id, (struct transfer_block){.engine_block = id},
                                         &batch->transfer))
        return false;
    batch->shapes[name.group] = geometry_shape(request_space(request)->geometry, name.group);
    batch->blocks[batch->count++] = (struct batch_block){name.key, name.group, .at = at};
    batch->pages += batch->shapes[name.group].pages;
    block_pin(store, id);
    store->stats.peer_pending_blocks++;
    if (batch->count == READ_BATCH_BLOCKS || batch->pages * PAGE_BYTES >= READ_BATCH_BYTES)
        send_batch(store, request->state.query, owner);
    return true;
}

/* Their batches keep the pages. Without this, later lookups would join a fetch that is overdue. */
bool query_give_up(struct store *store, const struct request *request, bool only_if_on_ssd)
{
    const struct source_query *query = request->state.query;
    bool any = false;
    for (uint32_t g = 0; query && g < query->group_count; g++) {
        const struct lease_group *found = &request->state.lease->groups[g];
        for (uint32_t at = 0; at < found->end; at++) {
            uint8_t source = query->groups[g].sources[at];
            if (!source || (only_if_on_ssd && query->groups[g].held[at] != ON_SSD))
                continue;
            if (lease_is_reading(store, found->blocks[at])) {
                block_drop(store, found->blocks[at]);
                any = true;
            }
            query->groups[g].sources[at] = 0;
        }
    }
    return any;
}
