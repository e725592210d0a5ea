#include "sidecar/store/ops/fill.h"

#include <sys/mman.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "sidecar/store/ops/lifecycle.h"

#define EXPIRIES_PER_TICK 256

/* A block that is filling has at least one page. */
static size_t fills_bytes(const struct store *store)
{
    return (store->config.page_count + (size_t)1) * sizeof(struct fill);
}

bool fills_init(struct store *store)
{
    TAILQ_INIT(&store->fills_by_age);
    TAILQ_INIT(&store->spare_fills);
    store->fills = mapping_reserve(fills_bytes(store));
    return store->fills != NULL;
}

void fills_free(struct store *store)
{
    if (store->fills)
        munmap(store->fills, fills_bytes(store));
}

static void start_lifetime(struct store *store, struct fill *fill)
{
    fill->expires_ns = clock_after(store->now_ns, store->config.shard_timeout_ns);
    TAILQ_INSERT_TAIL(&store->fills_by_age, fill, link);
}

static void renew(struct store *store, struct fill *fill)
{
    TAILQ_REMOVE(&store->fills_by_age, fill, link);
    start_lifetime(store, fill);
}

void fill_begin(struct store *store, uint32_t id)
{
    struct fill *fill = TAILQ_FIRST(&store->spare_fills);
    if (fill)
        TAILQ_REMOVE(&store->spare_fills, fill, link);
    else
        fill = &store->fills[++store->fills_made];
    *fill = (struct fill){.block = id};
    start_lifetime(store, fill);
    block_at(&store->blocks, id)->fill = (uint32_t)(fill - store->fills);
}

void fill_end(struct store *store, struct block *block)
{
    if (!block->fill)
        return;
    struct fill *fill = &store->fills[block->fill];
    TAILQ_REMOVE(&store->fills_by_age, fill, link);
    TAILQ_INSERT_HEAD(&store->spare_fills, fill, link);
    block->fill = 0;
}

enum shard_state fill_shard_state(const struct store *store, uint32_t id, uint32_t shard)
{
    const struct block *block = block_at(&store->blocks, id);
    if (block_state(block) != BLOCK_FILLING)
        return block_state(block) == BLOCK_PUBLISHED ? SHARD_HELD : SHARD_ABSENT;
    if (!block->fill)
        return SHARD_COMING;
    const struct fill *fill = &store->fills[block->fill];
    if (fill->filled >> shard & 1)
        return SHARD_HELD;
    return fill->claimed >> shard & 1 ? SHARD_COMING : SHARD_ABSENT;
}

bool fill_claim(struct store *store, uint32_t id, uint32_t shard)
{
    uint32_t fill = block_at(&store->blocks, id)->fill;
    if (block_state(block_at(&store->blocks, id)) != BLOCK_FILLING || !fill ||
        store->fills[fill].claimed >> shard & 1)
        return false;
    store->fills[fill].claimed |= UINT64_C(1) << shard;
    return true;
}

void fill_finish(struct store *store, uint32_t id, uint32_t shard, bool copied)
{
    struct block *block = block_at(&store->blocks, id);
    if (block_state(block) != BLOCK_FILLING)
        return; /* dropped while the copy ran */
    bool whole = copied;
    bool empty = !copied;
    if (block->fill) {
        struct fill *fill = &store->fills[block->fill];
        if (copied)
            fill->filled |= UINT64_C(1) << shard;
        else
            fill->claimed &= ~(UINT64_C(1) << shard);
        whole = fill->filled == geometry_all_shards(space_of(&store->blocks, block)->geometry);
        empty = fill->claimed == 0;
        renew(store, fill);
        store->changes++;
    }
    if (whole)
        block_publish(store, id);
    else if (empty)
        block_drop(store, id);
}

int64_t fills_expire(struct store *store)
{
    struct fill *fill = TAILQ_FIRST(&store->fills_by_age);
    for (unsigned i = 0; fill && fill->expires_ns <= store->now_ns && i < EXPIRIES_PER_TICK; i++) {
        if (fill->claimed != fill->filled) {
            renew(store, fill);
        } else {
            store->stats.expired_blocks++;
            block_dismiss(store, fill->block, LOSS_EXPIRED);
        }
        fill = TAILQ_FIRST(&store->fills_by_age);
    }
    return fill ? fill->expires_ns : NEVER;
}
