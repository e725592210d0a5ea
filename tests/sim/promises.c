/*
 * The promises of docs/architecture.md, by their numbers, as far as they can be seen in a host's
 * table and counts. The others are checked where their events happen.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/store/ops/keep.h"
#include "tests/sim/sim.h"

uint64_t logged_errors;

void rule_broken(const char *rule, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%s is broken at event %" PRIu64 ": ", rule, world.events);
    vprintf(format, arguments);
    printf("\nTo see it again: --seed %" PRIu64 " --seeds 1 --events %" PRIu64 "\n", world.seed,
           world.event_limit);
    va_end(arguments);
    fflush(stdout);
    _Exit(EXIT_FAILURE);
}

/* In place of base/invariant.c. The store's own checks stand between a bug and wrong bytes. */
void invariant_broken(const char *file, int line, const char *what)
{
    (void)file, (void)line;
    rule_broken("promise 1", "%s", what);
}

/* In place of base/log.c. */
void log_write(enum log_level level, const char *gist, const char *format, ...)
{
    (void)gist;
    logged_errors += level == LOG_ERROR;
    if (!world.is_verbose)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("event %" PRIu64 ": ", world.events);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void promises_hold_pages(struct host *host, const struct extent *extents, uint32_t count, int step)
{
    for (uint32_t i = 0; i < count; i++) {
        for (uint32_t page = extents[i].page; page < extents[i].page + extents[i].count; page++) {
            PROMISE(2, page < world.page_count, "page %u is outside the pool", page);
            host->movers[page] = (uint16_t)(host->movers[page] + step);
            host->moving_pages &= ~(UINT64_C(1) << page);
            host->moving_pages |= (uint64_t)(host->movers[page] > 0) << page;
        }
    }
}

static void verify_block(const struct host *host, const struct table *table, uint32_t id)
{
    static char bytes[POOL_PAGES * PAGE_BYTES];
    const struct block *block = table_block(table, id);
    struct extent_walk walk = table_walk(table, id);
    char *end = bytes;
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        end = mempcpy(end, host->pool + extent->page * PAGE_BYTES, extent->count * PAGE_BYTES);
    const struct model *model = models;
    while (!namespace_id_equal(&model->id, &host->image->namespaces[block->kind >> GROUP_BITS].id))
        PROMISE(1, ++model < models + MODELS, "a block is of no known namespace");
    uint32_t g = block->kind % MAX_GROUPS;
    uint64_t at = 0, size = model->groups[g].segment_bytes;
    for (uint32_t shard = 0; shard < model->shard_count; shard++) {
        at = round_up(at, CACHE_LINE_BYTES);
        for (uint32_t i = 0; i < model->groups[g].segments; i++, at += size)
            PROMISE(1,
                    words_count_from(bytes + at, size, first_word(model, g, block->key, shard, i)),
                    "a block was published with wrong bytes");
    }
}

static uint64_t pages_of(const struct table *table, uint32_t id)
{
    uint64_t pages = 0;
    struct extent_walk walk = table_walk(table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        pages |= UINT64_MAX >> (64 - extent->count) << extent->page;
    return pages;
}

static bool is_pinned(const struct block *block)
{
    return block->pins || block_state(block) == BLOCK_BUFFER;
}

/* Of the block or the buffer in a slot. NULL if it holds neither. */
static const struct share *share_of(const struct host *host, uint32_t id)
{
    const struct blocks *blocks = &host->store->blocks;
    const struct block *block = block_at(blocks, id);
    if (block_state(block) == BLOCK_FREE || block_state(block) == BLOCK_EXTENTS)
        return NULL;
    if (block_state(block) == BLOCK_ANNEX) {
        SAFETY(annex_slot(blocks, block->parent) == id, "an annex has outlived its block");
        block = block_at(blocks, block->parent);
    }
    return block_state(block) == BLOCK_BUFFER ? &blocks->shares[COMMON_SHARE]
                                              : space_of(blocks, block)->share;
}

/* The reads' budget is worked out from these counts. */
static void check_shares(const struct host *host)
{
    const struct blocks *blocks = &host->store->blocks;
    uint32_t pages[1 + TENANTS] = {0}, pinned[1 + TENANTS] = {0};
    for (uint32_t id = 1; id < blocks_slot_count(blocks); id++) {
        const struct share *share = share_of(host, id);
        if (share)
            pages[share->number] += block_pages(blocks, id);
        if (share && is_pinned(block_at(blocks, id)))
            pinned[share->number] += block_pages(blocks, id);
    }
    for (uint32_t i = 0; i < blocks->share_count; i++) {
        const struct share *share = &blocks->shares[i];
        SAFETY(share->pages == pages[i] && pages[i] <= share->page_limit,
               "a share's count of pages is off, or is beyond its limit");
        SAFETY(share->pinned_pages == pinned[i], "a share's count of pinned pages is off");
    }
}

static void check_keeps(const struct host *host)
{
    const struct blocks *blocks = &host->store->blocks;
    uint64_t pages[TENANTS] = {0};
    for (uint32_t id = 1; id < blocks_slot_count(blocks); id++) {
        const struct block *block = block_at(blocks, id);
        if (!block_is_kept(host->store, id))
            continue;
        SAFETY(block_is_published(block) && block->pins, "a keep holds a block that has gone");
        pages[space_of(blocks, block)->tenant - blocks->tenants] += block_pages(blocks, id);
    }
    for (uint32_t i = 0; i < TENANTS; i++) {
        SAFETY(pages[i] == keeps_tenant_pages(host->store, i), "a count of kept pages is off");
        FAIRNESS(pages[i] <= host->store->config.tenants[i].keep_pages,
                 "a tenant keeps more than its budget");
    }
}

/* A dropped block that is pinned may be in flight, or may have been answered. */
static void check_reads_in_flight(const struct host *host)
{
    const struct blocks *blocks = &host->store->blocks;
    uint64_t counted = 0, least = 0, dropped = 0;
    for (uint32_t i = 0; i < world.ring_count; i++)
        counted += host->ssd.holders[i].pages_out;
    for (uint32_t i = 0; i < HOSTS; i++)
        counted += host->peers[i].pages_out;
    for (uint32_t id = 1; id < blocks_slot_count(blocks); id++) {
        const struct block *block = block_at(blocks, id);
        enum block_state state = block_state(block);
        if (block_is_being_read(block) ||
            (state == BLOCK_BUFFER && block->buffer == BUFFER_READING))
            least += block_pages(blocks, id);
        else if (state == BLOCK_DROPPED && block->flags & BLOCK_FROM_SOURCE)
            dropped += block_pages(blocks, id);
        if (!block_is_being_read(block))
            continue;
        uint32_t indexed = index_find(&blocks->index, block->kind, block->key);
        const struct block *rival = block_at(blocks, indexed);
        counts.shared_reads += block->pins > 2;
        counts.saves_beside_reads +=
            block_state(rival) == BLOCK_FILLING && !block_is_being_read(rival);
    }
    SAFETY(least <= counted && counted <= least + dropped,
           "the holders' count of pages in flight is off");
}

void promises_check_step(struct host *host)
{
    const struct table table = {.slots = host->image->slots};
    uint64_t owned = 0, pinned = 0, pins = 0, published = 0;
    uint32_t slot_count = host->image->slots_made;
    PROMISE(6, slot_count <= WATCHED_SLOTS, "the table grows without bound");
    for (uint32_t id = 1; id < slot_count; id++) {
        const struct block *block = table_block(&table, id);
        enum block_state state = block_state(block);
        uint64_t name = state == BLOCK_PUBLISHED ? block->key.low ^ block->kind : 0;
        if (name && name != host->verified[id])
            verify_block(host, &table, id);
        host->verified[id] = name;
        if (state == BLOCK_FREE || state == BLOCK_EXTENTS)
            continue;
        uint64_t pages = pages_of(&table, id);
        PROMISE(3, !(owned & pages), "a page belongs to two blocks");
        owned |= pages;
        pinned |= is_pinned(block) ? pages : 0;
        pins += block->pins - block_is_kept(host->store, id);
        published += state == BLOCK_PUBLISHED;
    }
    struct store_stats stats = store_stats(host->store);
    PROMISE(3, !(host->moving_pages & ~pinned), "a page lost its pin while bytes still move");
    PROMISE(5, pins == stats.pins, "the blocks have %" PRIu64 " pins and their owners %" PRIu64,
            pins, stats.pins);
    PROMISE(5, (uint64_t)__builtin_popcountll(owned) * PAGE_BYTES == stats.used_bytes,
            "a page is neither free nor a block's");
    PROMISE(4,
            published == stats.blocks &&
                MAX(stats.ssd_pending_reads, stats.peer_pending_blocks) <= slot_count,
            "a count is off, so something ended twice or not at all");
    check_shares(host);
    check_keeps(host);
    check_reads_in_flight(host);
}

static void check_nothing_is_held(const struct host *host)
{
    struct store_stats stats = store_stats(host->store);
    PROMISE(5,
            !stats.pins && !stats.leases && !stats.loans && !stats.staged_bytes &&
                !host->moving_pages,
            "%" PRIu64 " pins and %" PRIu64 " remote reads have outlived their owners", stats.pins,
            stats.loans);
    PROMISE(4, !stats.ssd_pending_reads && !stats.peer_pending_blocks, "a read was never answered");
}

static void check_directory(const struct host *host, const struct model *model, uint32_t g)
{
    for (uint32_t i = 0; i < CHAINS * CHAIN_KEYS; i++) {
        struct block_name name = {&model->id, g, chain_key(i / CHAIN_KEYS, i % CHAIN_KEYS)};
        uint8_t said = directory_tiers_of(host, &name), held = store_tiers_of(host->store, &name);
        PROMISE(8, said == held,
                "at rest the directory lists tiers %u of a block that is in tiers %u", said, held);
    }
}

void promises_check_rest(struct host *host)
{
    check_nothing_is_held(host);
    struct store_stats stats = store_stats(host->store);
    PROMISE(6, !stats.incomplete_blocks && !stats.ssd_pending_writes, "a block waits for ever");
    PROMISE(5, !stats.keeps && !stats.kept_blocks, "a keep has outlived its time");
    for (uint32_t i = 0; i < world.ring_count; i++)
        PROMISE(9, host->disks[i].ring->health == HEALTH_UP, "a ring stays down on a sound disk");
    for (const struct model *model = models; model < models + MODELS; model++) {
        for (uint32_t g = 0; g < model->group_count; g++)
            check_directory(host, model, g);
    }
    memset(host->verified, 0, sizeof host->verified);
    promises_check_step(host);
}

void promises_check_exit(const struct host *host)
{
    check_nothing_is_held(host);
}

uint64_t promises_count_published(const struct host *host)
{
    uint64_t count = 0;
    for (uint32_t id = 1; id < host->image->slots_made; id++)
        count += block_state(&host->image->slots[id].block) == BLOCK_PUBLISHED;
    return count;
}
