/* A lookup and other hosts: asking who holds its blocks, and fetching them in parcels. */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

/* What a lookup may set aside for one owner, and so evict in vain if that owner is silent. */
#define MAX_BYTES_OUT (64 * MIB)
#define BYTES_OUT_POOL_DIVISOR 4

struct inquiry *inquiry_create(const struct request *request)
{
    const struct space *space = request_space(request);
    size_t key_bytes = request->key_count * sizeof(struct key);
    struct inquiry *inquiry =
        malloc(sizeof *inquiry + key_bytes + 3 * (size_t)request->state.lease->capacity);
    if (!inquiry)
        return NULL;
    /* With keys of its own, since a lookup does not wait for a directory that is slow. */
    *inquiry = (struct inquiry){
        .id = space->record->id,
        .keys = memcpy(inquiry + 1, request->keys, key_bytes),
        .key_count = request->key_count,
        .group_count = space->geometry->group_count,
    };
    uint8_t *bytes = (uint8_t *)(inquiry->keys + inquiry->key_count);
    for (uint32_t g = 0; g < inquiry->group_count; g++) {
        const struct group_geometry *group = &space->geometry->groups[g];
        size_t count = inquiry->key_count / group->span;
        inquiry->groups[g] =
            (struct inquiry_group){group->span, group->window != 0, bytes, bytes + count,
                                   memset(bytes + 2 * count, 0, count)};
        bytes += 3 * count;
    }
    return inquiry;
}

static void free_if_unused(struct store *store, struct inquiry *inquiry)
{
    if (!inquiry->abandoned || inquiry->pending || inquiry->parcels_out > 0)
        return;
    store->config.remote->forget(store->config.remote, inquiry);
    free(inquiry);
}

void inquiry_forget(struct store *store, struct inquiry *inquiry)
{
    if (!inquiry)
        return;
    inquiry->abandoned = true;
    free_if_unused(store, inquiry);
}

void store_inquiry_done(struct store *store, struct inquiry *inquiry)
{
    inquiry->pending = false;
    store->changes++;
    free_if_unused(store, inquiry);
}

void store_fetch_done(struct store *store, struct parcel *parcel)
{
    struct inquiry *inquiry = parcel->inquiry;
    for (uint32_t i = 0; i < parcel->count; i++) {
        const struct parcel_block *block = &parcel->blocks[i];
        uint32_t id = parcel->transfer.blocks[i].engine_block;
        bool arrived = i < parcel->delivered;
        if (arrived && block->tier == ON_SSD)
            block_at(store, id)->flags |= BLOCK_FROM_PEER_SSD;
        if (block->lacking && !inquiry->pending)
            inquiry->groups[block->group].refusers[block->at] = (uint8_t)(1 + parcel->owner);
        block_end_read(store, id, arrived);
    }
    store->stats.peer_pending_blocks -= parcel->count;
    store->stats.unfetched_blocks += parcel->count - parcel->delivered;
    store->changes++;
    inquiry->pages_out[parcel->owner] -= parcel->pages;
    inquiry->parcels_out--;
    free_if_unused(store, inquiry);
    transfer_free(&parcel->transfer);
    free(parcel);
}

static void send_parcel(struct store *store, struct inquiry *inquiry, uint32_t owner)
{
    struct remote *remote = store->config.remote;
    struct parcel *parcel = inquiry->open_parcels[owner];
    if (!parcel)
        return;
    inquiry->open_parcels[owner] = NULL;
    inquiry->pages_out[owner] += parcel->pages;
    inquiry->parcels_out++;
    if (parcel->count == 0 || !remote->fetch(remote, inquiry->owners[owner], parcel))
        store_fetch_done(store, parcel);
}

void inquiry_send_parcels(struct store *store, struct inquiry *inquiry)
{
    for (uint32_t owner = 0; inquiry && owner < inquiry->owner_count; owner++)
        send_parcel(store, inquiry, owner);
}

bool inquiry_is_full(const struct store *store, const struct inquiry *inquiry)
{
    uint64_t max_pages =
        MIN(store->config.page_count / BYTES_OUT_POOL_DIVISOR, MAX_BYTES_OUT / PAGE_BYTES);
    for (uint32_t owner = 0; inquiry && inquiry->parcels_out >= 2 && owner < inquiry->owner_count;
         owner++) {
        if (inquiry->pages_out[owner] >= max_pages)
            return true;
    }
    return false;
}

static struct parcel *open_parcel(const struct request *request, uint32_t owner)
{
    struct inquiry *inquiry = request->state.inquiry;
    struct parcel **parcel = &inquiry->open_parcels[owner];
    if (!*parcel && (*parcel = calloc(1, sizeof **parcel))) {
        (*parcel)->id = inquiry->id;
        (*parcel)->deadline_ns = request->deadline_ns;
        (*parcel)->inquiry = inquiry;
        (*parcel)->owner = owner;
    }
    return *parcel;
}

bool inquiry_fetch(struct store *store, const struct request *request, uint32_t at, uint32_t id)
{
    struct block_name name = block_name_of(store, block_at(store, id));
    uint32_t owner = request->state.inquiry->groups[name.group].sources[at] - 1U;
    struct parcel *parcel = open_parcel(request, owner);
    if (!parcel || !block_add_to_transfer(store, id, (struct transfer_block){.engine_block = id},
                                          &parcel->transfer))
        return false;
    parcel->shapes[name.group] = geometry_shape(request_space(request)->geometry, name.group);
    parcel->blocks[parcel->count++] = (struct parcel_block){name.key, name.group, .at = at};
    parcel->pages += parcel->shapes[name.group].pages;
    block_pin(store, id);
    store->stats.peer_pending_blocks++;
    if (parcel->count == PARCEL_BLOCKS || parcel->pages * PAGE_BYTES >= PARCEL_BYTES)
        send_parcel(store, request->state.inquiry, owner);
    return true;
}

/* Their parcels keep the pages. Without this, later lookups would join a fetch that is overdue. */
bool inquiry_give_up(struct store *store, const struct request *request, bool only_if_on_ssd)
{
    const struct inquiry *inquiry = request->state.inquiry;
    bool any = false;
    for (uint32_t g = 0; inquiry && g < inquiry->group_count; g++) {
        const struct lease_group *found = &request->state.lease->groups[g];
        for (uint32_t at = 0; at < found->end; at++) {
            uint8_t source = inquiry->groups[g].sources[at];
            if (!source || (only_if_on_ssd && inquiry->groups[g].held[at] != ON_SSD))
                continue;
            if (lease_is_reading(store, found->blocks[at])) {
                block_drop(store, found->blocks[at]);
                any = true;
            }
            inquiry->groups[g].sources[at] = 0;
        }
    }
    return any;
}
