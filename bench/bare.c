#include "bench/bare.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/mapping.h"
#include "sidecar/ssd/file.h"

struct bare {
    struct tier tier;
    struct source source;
    struct holder disk;
    struct store_config config;
    struct store *store;
    struct member *member;
    uint32_t *engine_blocks;

    uint32_t block_pages;
    uint64_t records, written; /* the ring's room, and its head */
    uint64_t *written_as;      /* by id: 1 + the place in the log, or 0 */
    uint32_t *writes;          /* taken, and not yet answered */
    size_t write_count;
};

static bool find(struct tier *tier, const struct block_name *name, struct tier_copy *copy)
{
    struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    uint64_t place = bare->written_as[name->key.high];
    uint64_t age = bare->written - place + 1;
    *copy = (struct tier_copy){{0, place},
                               bare->block_pages,
                               (uint32_t)(age * SSD_CLOCK_TICKS / bare->records),
                               &bare->disk};
    return place && age <= bare->records;
}

static enum tier_room room_to_write(struct tier *tier, const char *tenant)
{
    (void)tenant;
    (void)tier;
    return TIER_READY;
}

static bool write_block(struct tier *tier, const struct tier_write *write)
{
    struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    bare->written_as[write->name.key.high] = ++bare->written;
    bare->writes[bare->write_count++] = write->block;
    return true;
}

static void locate(struct source *source, struct source_query *query)
{
    struct bare *bare = CONTAINER_OF(source, struct bare, source);
    struct tier_copy copy;
    for (uint32_t at = query->first_key; at < query->end_key; at++) {
        if (find(&bare->tier, &(struct block_name){.key = query->keys[at]}, &copy))
            query->groups->holders[at] = source_query_number(query, copy.holder);
    }
    source_located(query);
}

static void read_batch(struct source *source, struct read_batch *batch)
{
    (void)source;
    source_deliver_leading(batch, batch->count);
}

static uint32_t read_clock(struct tier *tier)
{
    const struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    return (uint32_t)(1 + bare->written * SSD_CLOCK_TICKS / bare->records);
}

static struct tier_share measure(struct tier *tier, const char *tenant)
{
    const struct bare *bare = CONTAINER_OF(tier, struct bare, tier);
    uint64_t bytes = record_bytes(bare->block_pages), used = MIN(bare->written, bare->records);
    (void)tenant;
    return (struct tier_share){bare->records * bytes, (bare->records - used) * bytes};
}

static bool always_backed(void *context, uint64_t offset, uint64_t bytes)
{
    (void)context, (void)offset, (void)bytes;
    return true;
}

static void answer_writes(struct bare *bare)
{
    for (size_t i = 0; i < bare->write_count; i++)
        store_write_done(bare->store, bare->writes[i], true);
    bare->write_count = 0;
}

static void catch_up(struct bare *bare)
{
    for (bool more = true; more; answer_writes(bare))
        more = store_tick(bare->store, 0) <= 0;
}

struct bare *bare_open(struct bare_plan plan)
{
    static const struct tenant_config tenant = {"bench"};
    struct bare *bare = must_allocate(1, sizeof *bare);
    uint32_t page_count = (uint32_t)(plan.pool_bytes / PAGE_BYTES);
    bare->block_pages = (uint32_t)divide_up(plan.block_bytes, PAGE_BYTES);
    if (plan.ssd_bytes >= MIN_SSD_RING_BYTES)
        bare->records = format_extents_within(plan.ssd_bytes) * SSD_EXTENT_BYTES /
                        record_bytes(bare->block_pages);
    bare->tier = (struct tier){find, room_to_write, write_block, read_clock, .share = measure};
    bare->source =
        (struct source){false, locate, read_batch, source_mark_cancelled, source_measured_speed};
    bare->disk.source = &bare->source;
    bare->written_as = must_allocate(plan.id_count, sizeof *bare->written_as);
    bare->writes = must_allocate(MAX_KEYS, sizeof *bare->writes);
    bare->engine_blocks = must_allocate(MAX_KEYS, sizeof *bare->engine_blocks);
    bare->config = (struct store_config){
        .tenants = &tenant,
        .tenant_count = 1,
        .table = {mapping_reserve(table_bytes(page_count)), always_backed},
        .page_count = page_count,
        .zone_count = 1,
        .eviction = plan.eviction,
        .writes = {plan.write_mode == WRITE_AUTO ? WRITE_ON_EVICT : plan.write_mode},
        .lease_timeout_ns = NEVER,
        .sources = {bare->records ? &bare->source : NULL},
        .tier = bare->records ? &bare->tier : NULL,
    };
    if (!bare->config.table.image || !(bare->store = store_open(&bare->config)))
        die("out of memory");
    madvise(bare->config.table.image, table_bytes(page_count), MADV_HUGEPAGE);
    struct run_spec run = {.length = plan.block_bytes, .repeat = 1};
    struct attach_spec spec = {.instance = "bench",
                               .shard_count = 1,
                               .group_count = 1,
                               .groups = {{"", 1, 0, 1, 1, &run}}};
    struct error error;
    if (store_join(bare->store, 0, &spec, &bare->member, &error) != 0)
        die("%s", error.text);
    return bare;
}

void bare_close(struct bare *bare)
{
    store_leave(bare->store, bare->member);
    store_destroy(bare->store);
    munmap(bare->config.table.image, table_bytes(bare->config.page_count));
    free(bare->written_as);
    free(bare->writes);
    free(bare->engine_blocks);
    free(bare);
}

static void run(struct bare *bare, enum step (*step)(struct store *, struct request *, int *),
                struct request *request)
{
    request->member = bare->member;
    request->deadline_ns = NEVER;
    for (int budget = INT_MAX; step(bare->store, request, &budget) != STEP_DONE;)
        catch_up(bare);
    store_release(bare->store, bare->member, request->lease);
    catch_up(bare);
}

uint32_t bare_lookup(struct bare *bare, const struct key *keys, uint32_t count, uint64_t *by_source)
{
    struct request request = {.keys = keys, .key_count = count};
    run(bare, store_lookup, &request);
    for (unsigned source = 0; by_source && source < HIT_SOURCES; source++)
        by_source[source] += request.hit_blocks[source];
    return request.count;
}

void bare_save(struct bare *bare, const struct key *keys, uint32_t count, bool chained)
{
    struct request request = {.keys = keys,
                              .key_count = count,
                              .parent = chained ? keys - 1 : NULL,
                              .blocks = bare->engine_blocks};
    run(bare, store_save, &request);
}
