#include "sidecar/sizing/bare.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "sidecar/sizing/bare_ssd.h"
#include "sidecar/ssd/ssd.h"

#define COMMON_RING MAX_TENANTS
/* Of a tenant. The others keep their blocks, like namespaces whose engines have stopped. */
#define MAX_ENTERED 16

_Static_assert(MAX_ENTERED < MAX_NAMESPACES / MAX_TENANTS, "an idle namespace can always go");

struct entered {
    struct bare_space space;
    struct member *member; /* NULL while this place is free */
    uint64_t used_at;
};

struct bare {
    struct tier tier;
    struct source source;
    struct holder disk;
    struct bare_plan plan;
    struct tenant_config tenants[MAX_TENANTS];
    struct table_image *table;
    struct store *store;

    struct entered entered[MAX_TENANTS][MAX_ENTERED];
    struct entered *current;
    uint64_t switches;

    struct bare_ring rings[COMMON_RING + 1]; /* a tenant's own has its number */
    uint64_t written_bytes;
    size_t write_count;
    uint32_t writes[MAX_KEYS]; /* taken, and not yet answered */
};

/* ---- The SSD ---- */

uint64_t bare_ssd_room(uint64_t ssd_bytes)
{
    return ssd_bytes < MIN_SSD_RING_BYTES ? 0 : format_extents_within(ssd_bytes) * SSD_EXTENT_BYTES;
}

static uint32_t ring_number(const struct bare *bare, uint32_t tenant)
{
    return bare->tenants[tenant].ssd_bytes ? tenant : COMMON_RING;
}

static struct bare_ring *ring_of(struct bare *bare, const char *tenant)
{
    for (uint32_t i = 0; i < bare->plan.tenant_count; i++) {
        if (bare->tenants[i].ssd_bytes && strcmp(bare->tenants[i].name, tenant) == 0)
            return &bare->rings[i];
    }
    return &bare->rings[COMMON_RING];
}

static bool find(struct tier *tier, const struct block_name *name, struct tier_copy *copy)
{
    struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    for (uint32_t i = 0; i <= bare->plan.tenant_count; i++) {
        const struct bare_ring *ring = &bare->rings[i < bare->plan.tenant_count ? i : COMMON_RING];
        const struct bare_record *record = ring->written ? bare_ring_find(ring, name) : NULL;
        if (!record)
            continue;
        uint64_t ticks = (ring->head - record->begin) * SSD_CLOCK_TICKS / ring->bytes;
        *copy = (struct tier_copy){{i, record->begin}, record->pages, (uint32_t)ticks, &bare->disk};
        return true;
    }
    return false;
}

static enum tier_room room_to_write(struct tier *tier, const char *tenant)
{
    const struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    (void)tenant;
    return bare->write_count < COUNT_OF(bare->writes) ? TIER_READY : TIER_BUSY;
}

static bool write_block(struct tier *tier, const struct tier_write *write)
{
    struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    struct bare_ring *ring = ring_of(bare, write->tenant);
    uint64_t bytes = (uint64_t)write->shape.pages * PAGE_BYTES + bare->plan.header_bytes;
    if (bytes > ring->bytes || room_to_write(tier, write->tenant) != TIER_READY ||
        !bare_ring_append(ring, &write->name, write->shape.pages, bytes))
        return false;
    bare->written_bytes += bytes;
    bare->writes[bare->write_count++] = write->block;
    return true;
}

static uint32_t read_clock(struct tier *tier)
{
    const struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    return (uint32_t)(1 + bare->written_bytes * SSD_CLOCK_TICKS / bare->plan.ssd_bytes);
}

static struct tier_share measure(struct tier *tier, const char *tenant)
{
    const struct bare_ring *ring = ring_of(CONTAINER_OF(tier, struct bare, tier), tenant);
    return (struct tier_share){ring->bytes, ring->bytes - MIN(ring->head, ring->bytes)};
}

static void locate(struct source *source, struct source_query *query)
{
    struct bare *bare = CONTAINER_OF(source, struct bare, source);
    const struct bare_ring *ring = ring_of(bare, query->tenant);
    for (uint32_t at = query->first_key; at < query->end_key; at++) {
        if (query->groups->held[at])
            continue;
        if (!bare_ring_find(ring, &(struct block_name){&query->id, 0, query->keys[at]}))
            break;
        query->groups->holders[at] = source_query_number(query, &bare->disk);
        query->groups->tiers[at] = ON_SSD;
    }
    source_located(query);
}

static void read_batch(struct source *source, struct read_batch *batch)
{
    (void)source;
    source_deliver_leading(batch, batch->count);
}

static void open_ssd(struct bare *bare)
{
    bare->tier = (struct tier){find, room_to_write, write_block, read_clock, .share = measure};
    bare->source =
        (struct source){false, locate, read_batch, source_mark_cancelled, source_measured_speed};
    bare->disk.source = &bare->source;
    uint64_t left = bare->plan.ssd_bytes;
    for (uint32_t i = 0; i < bare->plan.tenant_count; i++) {
        bare->rings[i].bytes = MIN(bare->tenants[i].ssd_bytes, left);
        left -= bare->rings[i].bytes;
    }
    bare->rings[COMMON_RING].bytes = left;
}

/* ---- The store ---- */

static void catch_up(struct bare *bare)
{
    for (bool more = true; more; bare->write_count = 0) {
        more = store_tick(bare->store, 0) <= 0 || bare->write_count > 0;
        for (size_t i = 0; i < bare->write_count; i++)
            store_write_done(bare->store, bare->writes[i], true);
    }
}

struct bare *bare_open(const struct bare_plan *plan)
{
    static const struct tenant_config single = {"default"};
    struct bare *bare = calloc(1, sizeof *bare);
    if (!bare)
        return NULL;
    bare->plan = *plan;
    bare->plan.tenant_count = plan->tenants ? plan->tenant_count : 1;
    memcpy(bare->tenants, plan->tenants ? plan->tenants : &single,
           bare->plan.tenant_count * sizeof single);
    open_ssd(bare);
    bare->table = mapping_reserve(table_bytes(plan->page_count));
    struct store_config config = {
        .tenants = bare->tenants,
        .tenant_count = bare->plan.tenant_count,
        .table = {bare->table},
        .page_count = plan->page_count,
        .zone_count = 1,
        .eviction = plan->eviction,
        .writes = {plan->write_mode == WRITE_AUTO ? WRITE_ON_EVICT : plan->write_mode},
        .lease_timeout_ns = NEVER,
        .sources = {plan->ssd_bytes ? &bare->source : NULL},
        .tier = plan->ssd_bytes ? &bare->tier : NULL,
    };
    if (bare->table) {
        madvise(bare->table, table_bytes(plan->page_count),
                plan->has_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
        bare->store = store_open(&config);
    }
    if (bare->store)
        return bare;
    bare_close(bare);
    return NULL;
}

static void leave(struct bare *bare, struct entered *entered)
{
    if (entered->member)
        store_leave(bare->store, entered->member);
    *entered = (struct entered){0};
}

void bare_close(struct bare *bare)
{
    if (!bare)
        return;
    for (uint32_t i = 0; i < MAX_TENANTS * MAX_ENTERED; i++)
        leave(bare, &bare->entered[i / MAX_ENTERED][i % MAX_ENTERED]);
    store_destroy(bare->store);
    if (bare->table)
        munmap(bare->table, table_bytes(bare->plan.page_count));
    for (size_t i = 0; i < COUNT_OF(bare->rings); i++)
        bare_ring_free(&bare->rings[i]);
    free(bare);
}

static int join(struct bare *bare, struct entered *entered, struct error *error)
{
    char name[32];
    snprintf(name, sizeof name, "%" PRIx64 "-%x", entered->space.id, entered->space.block_pages);
    struct run_spec run = {.length = (uint64_t)entered->space.block_pages * PAGE_BYTES,
                           .repeat = 1};
    struct attach_spec spec = {.instance = name,
                               .shard_count = 1,
                               .factor_count = 1,
                               .factors = {{"id", name}},
                               .group_count = 1,
                               .groups = {{"", 1, 0, 1, 1, &run}}};
    int code;
    while ((code = store_join(bare->store, entered->space.tenant, &spec, &entered->member,
                              error)) == -EAGAIN)
        catch_up(bare);
    return code;
}

int bare_enter(struct bare *bare, struct bare_space space, struct error *error)
{
    struct entered *places = bare->entered[space.tenant], *oldest = places;
    for (struct entered *at = places; at < places + MAX_ENTERED; at++) {
        if (at->member && at->space.id == space.id && at->space.block_pages == space.block_pages) {
            at->used_at = ++bare->switches;
            bare->current = at;
            return 0;
        }
        oldest = at->used_at < oldest->used_at ? at : oldest;
    }
    leave(bare, oldest);
    *oldest = (struct entered){space, NULL, ++bare->switches};
    bare->current = oldest;
    return join(bare, oldest, error);
}

static void run(struct bare *bare, enum step (*step)(struct store *, struct request *, int *),
                struct request *request)
{
    request->member = bare->current->member;
    request->deadline_ns = NEVER;
    for (int budget = INT_MAX; step(bare->store, request, &budget) != STEP_DONE;)
        catch_up(bare);
    store_release(bare->store, request->member, request->lease);
    catch_up(bare);
}

uint32_t bare_lookup(struct bare *bare, const struct key *keys, uint32_t count, uint32_t saved,
                     uint64_t *by_source)
{
    struct request request = {.keys = keys, .key_count = count};
    run(bare, store_lookup, &request);
    for (unsigned source = 0; by_source && source < HIT_SOURCES; source++)
        by_source[source] += request.hit_blocks[source];
    if (request.count < saved)
        bare_save(bare, keys + request.count, saved - request.count, request.count > 0);
    return request.count;
}

void bare_save(struct bare *bare, const struct key *keys, uint32_t count, bool chained)
{
    static uint32_t engine_blocks[MAX_KEYS]; /* only read */
    struct request request = {.keys = keys,
                              .key_count = count,
                              .parent = chained ? keys - 1 : NULL,
                              .blocks = engine_blocks};
    run(bare, store_save, &request);
}

bool bare_has_filled(const struct bare *bare, uint32_t tenant)
{
    const struct bare_ring *ring = &bare->rings[ring_number(bare, tenant)];
    return store_view_tenant(bare->store, tenant).evicted_blocks > 0 && ring->head >= ring->bytes;
}

uint64_t bare_memory_bytes(const struct bare *bare)
{
    uint64_t bytes = store_stats(bare->store).bookkeeping_bytes;
    for (size_t i = 0; i < COUNT_OF(bare->rings); i++)
        bytes += bare_ring_memory_bytes(&bare->rings[i]);
    return bytes;
}
