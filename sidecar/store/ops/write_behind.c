/*
 * Writing behind. Published blocks wait in a queue without a pin, so a slow disk never holds the
 * pool: a block that is evicted first is a dropped write. A block that keeps being used is looked
 * for in the tier now and then, and written again before its copy there is overwritten.
 */
#include <sys/mman.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "sidecar/store/ops/state.h"

#define QUEUE_BLOCKS (1U << 21)
#define BLOCKS_PER_TICK 256
#define REWRITE_AGE_TICKS (TIER_CLOCK_TICKS * 3 / 4)
#define BUSY_RETRY_NS (10 * MILLISECOND)

bool spill_init(struct store *store)
{
    store->spill.clock = 1;
    store->spill.queue = mapping_reserve(QUEUE_BLOCKS * sizeof *store->spill.queue);
    return store->spill.queue != NULL;
}

void spill_free(struct store *store)
{
    if (store->spill.queue)
        munmap(store->spill.queue, QUEUE_BLOCKS * sizeof *store->spill.queue);
    transfer_free(&store->spill.scratch);
}

void spill_consider(struct store *store, uint32_t id)
{
    struct spill *spill = &store->spill;
    struct block *block = block_at(store, id);
    if (block->flags & (BLOCK_QUEUED | BLOCK_FROM_PEER) || !space_of(store, block)->geometry)
        return;
    if (spill->length == QUEUE_BLOCKS) {
        store->stats.ssd_dropped_writes++;
        return;
    }
    spill->queue[(spill->first + spill->length++) % QUEUE_BLOCKS] = id;
    block->flags |= BLOCK_QUEUED;
    store->stats.ssd_pending_writes++;
}

/* Its entry stays in the queue, and is passed over for lack of the flag. */
void spill_forget(struct store *store, struct block *block)
{
    store->stats.ssd_pending_writes -= (block->flags & BLOCK_QUEUED) != 0;
    block->flags &= (uint8_t) ~(BLOCK_QUEUED | BLOCK_ONLY_IN_RAM);
}

bool tier_find_readable(const struct store *store, const struct block_name *name,
                        struct tier_copy *copy)
{
    struct tier *tier = store->config.tier;
    return tier && tier->find(tier, name, copy) && copy->readable;
}

bool tier_order(struct store *store, uint32_t id, const struct block_name *name,
                const struct segment_list *segments, bool is_write, const struct tier_copy *copy)
{
    struct transfer *scratch = &store->spill.scratch;
    scratch->block_count = scratch->extent_count = 0;
    if (!block_add_to_transfer(store, id, (struct transfer_block){0}, scratch))
        return false;
    struct tier_order order = {
        .is_write = is_write,
        .block = id,
        .name = *name,
        .segments = segments,
        .extents = scratch->extents,
        .extent_count = scratch->extent_count,
        .pages = block_pages(store, id),
        .has_generation = copy != NULL,
        .generation = copy ? copy->generation : (struct generation){0},
    };
    if (!store->config.tier->submit(store->config.tier, &order))
        return false;
    store->stats.ssd_pending_writes += is_write;
    store->stats.ssd_pending_reads += !is_write;
    return true;
}

bool tier_submit(struct store *store, uint32_t id, bool is_write, const struct tier_copy *copy)
{
    const struct block *block = block_at(store, id);
    struct block_name name = block_name_of(store, block);
    const struct group_geometry *geometry = &space_of(store, block)->geometry->groups[name.group];
    if (!tier_order(store, id, &name, &geometry->segments, is_write, copy))
        return false;
    block_pin(store, id);
    return true;
}

void store_tier_done(struct store *store, uint32_t id, bool is_write, bool succeeded)
{
    struct block *block = block_at(store, id);
    store->stats.ssd_pending_writes -= is_write;
    store->stats.ssd_pending_reads -= !is_write;
    if (is_write && !succeeded) {
        store->stats.ssd_dropped_writes++;
        block->spill_checked = 0; /* its next use tries again */
    }
    if (is_write)
        block_unpin(store, id);
    else if (block_state(block) == BLOCK_STAGED)
        loan_read_done(store, id, succeeded);
    else
        block_end_read(store, id, succeeded);
}

void store_forget_tier(struct store *store)
{
    store->config.tier = NULL;
}

static void write_if_needed(struct store *store, uint32_t id, enum tier_room room)
{
    struct tier *tier = store->config.tier;
    struct block *block = block_at(store, id);
    struct block_name name = block_name_of(store, block);
    struct tier_copy copy;
    bool found = tier->find(tier, &name, &copy);
    spill_forget(store, block);
    block->spill_checked = store->spill.clock;
    if (found && copy.readable && copy.age_ticks < REWRITE_AGE_TICKS)
        return;
    if (room == TIER_DOWN || !tier_submit(store, id, true, found ? &copy : NULL)) {
        store->stats.ssd_dropped_writes++;
        block->spill_checked = 0;
    }
}

/* Blocks from before a restart may be unwritten. They can be written once a geometry is known. */
static void sweep_some(struct store *store)
{
    struct spill *spill = &store->spill;
    for (unsigned i = 0; i < BLOCKS_PER_TICK && spill->sweep_from > 0; i++, spill->sweep_from--) {
        const struct block *block = block_at(store, spill->sweep_from);
        if (block_state(block) == BLOCK_PUBLISHED && block->spill_checked == 0)
            spill_consider(store, spill->sweep_from);
    }
}

int64_t spill_some(struct store *store)
{
    struct spill *spill = &store->spill;
    struct tier *tier = store->config.tier;
    if (!tier)
        return NEVER;
    spill->clock = tier->clock(tier);
    if (spill->length == 0) {
        spill->first = 0; /* so that only as much of the queue is touched as is ever needed */
        sweep_some(store);
    }
    for (unsigned i = 0; i < BLOCKS_PER_TICK && spill->length > 0; i++) {
        uint32_t id = spill->queue[spill->first];
        const struct block *block = block_at(store, id);
        if (block_state(block) == BLOCK_PUBLISHED && block->flags & BLOCK_QUEUED) {
            enum tier_room room = tier->room_to_write(tier);
            if (room == TIER_BUSY)
                return store->now_ns + BUSY_RETRY_NS;
            write_if_needed(store, id, room);
        }
        spill->first = (spill->first + 1) % QUEUE_BLOCKS;
        spill->length--;
    }
    return spill->length || spill->sweep_from ? store->now_ns : NEVER;
}
