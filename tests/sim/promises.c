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
#include "sidecar/store/ops/stale.h"
#include "tests/sim/origins.h"

/* What a host's table adds up to. Most events leave the table as it is, and so keep this too. */
static struct census {
    uint64_t owned, pinned; /* a bit for each page */
    uint64_t pins, published, kept_blocks, kept_pages[TENANTS];
    uint32_t share_pages[1 + TENANTS], share_pinned_pages[1 + TENANTS];
    uint64_t reading_pages, dropped_pages; /* the latter are in flight, or have been answered */
} censuses[HOSTS];

static struct table_seen {
    uint32_t slot_count;
    union slot slots[WATCHED_SLOTS];
    uint64_t verified[WATCHED_SLOTS];
} tables_seen[HOSTS];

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
            PROMISE(2, page < host->page_count, "page %u is outside the pool", page);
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
    struct segment_name name = {model, block_group(block), block->key};
    const struct model_group *group = &model->groups[name.group];
    for (uint64_t at = 0; name.shard < model->shard_count; name.shard++) {
        at = round_up(at, CACHE_LINE_BYTES);
        uint32_t save = segment_save(bytes + at);
        for (name.segment = 0; name.segment < group->segments; name.segment++) {
            PROMISE(1, segment_is_sound(bytes + at, &name, save),
                    "a block was published with wrong bytes");
            at += group->segment_bytes;
        }
    }
}

static uint64_t pages_of(const struct table *table, uint32_t id)
{
    uint64_t pages = 0;
    struct extent_walk walk = table_walk(table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        pages |= extent_pages(*extent);
    return pages;
}

/* ---- The census ---- */

static const struct share *share_of(const struct blocks *blocks, uint32_t id)
{
    const struct block *block = block_at(blocks, id);
    if (block_state(block) == BLOCK_ANNEX) {
        SAFETY(annex_slot(blocks, block->parent) == id, "an annex has outlived its block");
        block = block_at(blocks, block->parent);
    }
    return block_state(block) == BLOCK_BUFFER ? &blocks->shares[COMMON_SHARE]
                                              : space_of(blocks, block)->share;
}

static void count_read(struct census *census, const struct blocks *blocks,
                       const struct block *block, uint32_t pages)
{
    enum block_state state = block_state(block);
    if (block_is_being_read(block) || (state == BLOCK_BUFFER && block->buffer == BUFFER_READING))
        census->reading_pages += pages;
    else if (state == BLOCK_DROPPED && block->flags & BLOCK_FROM_SOURCE)
        census->dropped_pages += pages;
    if (!block_is_being_read(block))
        return;
    const struct block *rival =
        block_at(blocks, index_find(&blocks->index, block->kind, block->key));
    counts.shared_reads += block->pins > 2;
    counts.saves_beside_reads += block_state(rival) == BLOCK_FILLING && !block_is_being_read(rival);
}

static void count_slot(struct census *census, const struct store *store, uint32_t id)
{
    const struct blocks *blocks = &store->blocks;
    const struct block *block = block_at(blocks, id);
    uint64_t page_set = pages_of(&blocks->table, id);
    uint32_t pages = block_pages(blocks, id), share = share_of(blocks, id)->number;
    PROMISE(3, !(census->owned & page_set), "a page belongs to two blocks");
    census->owned |= page_set;
    census->share_pages[share] += pages;
    census->published += block_is_published(block);
    if (!block->pins && block_state(block) != BLOCK_BUFFER)
        return;
    census->pinned |= page_set;
    census->share_pinned_pages[share] += pages;
    census->pins += block->pins;
    count_read(census, blocks, block, pages);
    if (!block_is_kept(store, id))
        return;
    SAFETY(block_is_published(block), "a keep holds a block that has gone");
    census->kept_blocks++;
    census->kept_pages[space_of(blocks, block)->tenant - blocks->tenants] += pages;
}

static void take_census(const struct host *host)
{
    const struct table *table = &host->store->blocks.table;
    struct table_seen *seen = &tables_seen[host - hosts];
    struct census census = {0};
    seen->slot_count = host->image->slots_made;
    memcpy(seen->slots, table->slots, seen->slot_count * sizeof *seen->slots);
    for (uint32_t id = 1; id < seen->slot_count; id++) {
        const struct block *block = table_block(table, id);
        bool can_hit = block_is_published(block) && !block_is_unverified(block) &&
                       table_extra(table, id)->stamp.expires_ms != ERASED_MS;
        uint64_t name = can_hit ? block->key.low ^ block->kind : 0;
        if (name && name != seen->verified[id])
            verify_block(host, table, id);
        seen->verified[id] = name;
        if (block_state(block) != BLOCK_FREE && block_state(block) != BLOCK_EXTENTS)
            count_slot(&census, host->store, id);
    }
    censuses[host - hosts] = census;
}

void promises_forget(const struct host *host)
{
    struct table_seen *seen = &tables_seen[host - hosts];
    seen->slot_count = 0;
    memset(seen->verified, 0, sizeof seen->verified);
}

static bool table_has_changed(const struct host *host)
{
    const struct table_seen *seen = &tables_seen[host - hosts];
    return seen->slot_count != host->image->slots_made ||
           memcmp((const char *)seen->slots, (const char *)host->image->slots,
                  seen->slot_count * sizeof *seen->slots) != 0;
}

/* ---- The store's counts against the census ---- */

static bool keeps_add_up(const struct store *store, const struct census *census)
{
    for (uint32_t i = 0; i < TENANTS; i++) {
        if (census->kept_pages[i] != keeps_tenant_pages(store, i))
            return false;
    }
    return census->kept_blocks == store->stats.kept_blocks;
}

/* The reads' budget is worked out from these counts. One share pays for the worker's pages. */
static void check_shares(const struct host *host, const struct census *census)
{
    const struct blocks *blocks = &host->store->blocks;
    uint32_t lent = host->lent_pages ? (uint32_t)__builtin_popcountll(host->lent_pages) : 0;
    for (uint32_t i = 0; i < blocks->share_count; i++) {
        const struct share *share = &blocks->shares[i];
        uint32_t own = share->pages == census->share_pages[i] ? 0 : lent;
        SAFETY(share->pages == census->share_pages[i] + own && share->pages <= share->page_limit,
               "a share's count of pages is off, or is beyond its limit");
        SAFETY(share->pinned_pages == census->share_pinned_pages[i] + own,
               "a share's count of pinned pages is off");
        lent -= own;
    }
    for (uint32_t i = 0; i < TENANTS; i++)
        FAIRNESS(census->kept_pages[i] <= host->tenants[i].keep_pages,
                 "a tenant keeps more than its budget");
}

static void check_reads_in_flight(const struct host *host, const struct census *census)
{
    const uint64_t *pending = host->store->reads.pending_blocks;
    uint64_t counted = 0;
    for (uint32_t i = 0; i < world.ring_count; i++)
        counted += host->ssd.holders[i].pages_out;
    for (uint32_t i = 0; i < HOSTS; i++)
        counted += host->peers[i].pages_out;
    PROMISE(4, MAX(pending[false], pending[true]) <= host->image->slots_made,
            "a count of reads is off, so one ended twice or not at all");
    SAFETY(census->reading_pages <= counted &&
               counted <= census->reading_pages + census->dropped_pages,
           "the holders' count of pages in flight is off");
}

void promises_check_step(struct host *host)
{
    const struct blocks *blocks = &host->store->blocks;
    const struct census *census = &censuses[host - hosts];
    PROMISE(6, host->image->slots_made <= WATCHED_SLOTS, "the table grows without bound");
    if (table_has_changed(host) || !keeps_add_up(host->store, census)) {
        take_census(host);
        SAFETY(keeps_add_up(host->store, census), "a count of kept pages is off");
    }
    PROMISE(3, !(host->moving_pages & ~census->pinned),
            "a page lost its pin while bytes still move");
    PROMISE(3, !(host->lent_pages & census->owned), "a block's page is being zeroed");
    PROMISE(5, census->pins == blocks->pins,
            "the blocks have %" PRIu64 " pins and their owners %" PRIu64, census->pins,
            blocks->pins);
    PROMISE(5,
            (uint32_t)__builtin_popcountll(census->owned | host->lent_pages) ==
                host->page_count - pages_free(blocks->pages),
            "a page is neither free nor a block's");
    PROMISE(4, census->published == blocks->published,
            "the count of blocks is off, so something ended twice or not at all");
    check_shares(host, census);
    check_reads_in_flight(host, census);
}

/* ---- At rest ---- */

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
    PROMISE(6, !stats.unverified_blocks && !stats.pending_checksums, "a block is never hashed");
    PROMISE(5, !stats.keeps && !stats.kept_blocks, "a keep has outlived its time");
    for (uint32_t i = 0; i < world.ring_count; i++)
        PROMISE(9, host->disks[i].ring->health == HEALTH_UP, "a ring stays down on a sound disk");
    for (const struct model *model = models; model < models + MODELS; model++) {
        for (uint32_t g = 0; g < model->group_count; g++)
            check_directory(host, model, g);
    }
    promises_forget(host);
    promises_check_step(host);
}

void promises_check_exit(const struct host *host)
{
    check_nothing_is_held(host);
}
