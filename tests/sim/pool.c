/* A host's pool and its table, which outlive its process, and the worker that hashes its pages. */
#include <stdlib.h>

#include "base/xxh3.h"
#include "sidecar/store/ops/state.h"
#include "tests/sim/sim.h"

#define TABLE_BYTES (2 * TABLE_STEP_BYTES) /* of any pool as small as these */
#define WATCHED_NAMESPACES (2 * MODELS)

/* The parts of a table that can have been written, which are few of its bytes. */
struct table_copy {
    char head[offsetof(struct table_image, namespaces[WATCHED_NAMESPACES])];
    union slot slots[WATCHED_SLOTS];
    struct block_extra extras[WATCHED_SLOTS];
};

static struct table_copy kept;
static const struct table_copy blank;

static void copy_out(struct table_copy *copy, const struct table_image *image)
{
    memcpy(copy->head, image, sizeof copy->head);
    memcpy(copy->slots, image->slots, sizeof copy->slots);
    memcpy(copy->extras, (const char *)image + TABLE_STEP_BYTES, sizeof copy->extras);
}

static void copy_in(struct table_image *image, const struct table_copy *copy)
{
    memcpy(image, copy->head, sizeof copy->head);
    memcpy(image->slots, copy->slots, sizeof copy->slots);
    memcpy((char *)image + TABLE_STEP_BYTES, copy->extras, sizeof copy->extras);
}

void pool_set_table_aside(const struct host *host)
{
    PROMISE(6, host->store->blocks.spaces_end <= WATCHED_NAMESPACES, "namespaces pile up");
    copy_out(&kept, host->image);
}

void pool_put_table_back(struct host *host)
{
    copy_in(host->image, &kept);
}

static bool always_backed(void *context, uint64_t offset, uint64_t bytes)
{
    (void)context, (void)offset, (void)bytes;
    return true;
}

static struct table_memory memory_of(struct table_image *image)
{
    return (struct table_memory){image, .is_sealed = world.has_pool_file};
}

struct store_config pool_config(struct host *host)
{
    uint32_t quota_pages = host->tenants[1].quota_pages = world.has_quota * host->page_count / 3;
    for (struct tenant_config *at = host->tenants; at < host->tenants + TENANTS; at++)
        at->keep_pages =
            at->quota_pages ? quota_pages / 2 : (host->page_count - quota_pages) / 2 / TENANTS;
    return (struct store_config){
        .tenants = host->tenants,
        .tenant_count = TENANTS,
        .table = memory_of(host->image),
        .page_count = host->page_count,
        .pages = host->pool,
        .zone_count = 1,
        .eviction = world.eviction,
        .writes = world.writes,
        .learnt = {world.has_pool_file ? host->learnt : NULL, always_backed},
        .lease_timeout_ns = TIMEOUT_NS,
        .shard_timeout_ns = TIMEOUT_NS,
        .seed = below(UINT32_MAX),
        .date_ms = host_date_ms(host),
        .erasures = &host->erasures,
    };
}

/* ---- While the process is dead ---- */

void pool_wipe(struct host *host)
{
    copy_in(host->image, &blank);
    memset(host->pool, 0, POOL_PAGES * PAGE_BYTES);
    memset(host->learnt, 0, TENANTS * LEARNT_SLOT_BYTES);
}

static struct table table_of(const struct host *host)
{
    struct table table;
    if (!table_init(&table, memory_of(host->image), host->page_count))
        abort();
    return table;
}

struct survivors pool_count_survivors(const struct host *host)
{
    struct table table = table_of(host);
    struct survivors survivors = {0};
    for (uint32_t id = 1; id < host->image->slots_made; id++) {
        const struct block *block = table_block(&table, id);
        if (!block_is_published(block))
            continue;
        const struct namespace_record *record = &host->image->namespaces[block->kind >> GROUP_BITS];
        const struct block_stamp *stamp = &table_extra(&table, id)->stamp;
        survivors.most++;
        survivors.least +=
            (!stamp->expires_ms || stamp->expires_ms > host_date_ms(host)) &&
            (!world.tenant_ttl_ms || strcmp(record->tenant, host->tenants[1].name) != 0) &&
            stamp->saved_ms >
                erasure_list_match(&host->erasures, &record->id, record->tenant, stamp->tag)
                    .applied_ms;
    }
    return survivors;
}

/* Without a checksum yet, a block is taken on trust. */
void pool_damage(struct host *host)
{
    struct table table = table_of(host);
    uint32_t id = below(host->image->slots_made);
    const struct block *block = table_block(&table, id);
    uint64_t start = block->first.page * PAGE_BYTES;
    if (block_state(block) == BLOCK_ANNEX)
        host->pool[start] ^= 1;
    else if (block_is_published(block) && table_extra(&table, id)->checksum != NO_CHECKSUM)
        host->pool[start + below(block->first.count * PAGE_BYTES)] ^= 1;
}

static void move_pages(void *pages, uint32_t to, struct extent from)
{
    memcpy((char *)pages + to * PAGE_BYTES, (char *)pages + from.page * PAGE_BYTES,
           from.count * PAGE_BYTES);
}

void pool_change_size(struct host *host, uint32_t page_count, bool is_killed)
{
    static alignas(PAGE_BYTES) char next_bytes[TABLE_BYTES];
    struct table_image *next = (struct table_image *)next_bytes;
    uint32_t old_count = host->page_count;
    host->page_count = page_count;
    struct store_config config = pool_config(host);
    config.page_count = old_count;
    config.usable_pages = page_count;
    struct store *store = store_open(&config);
    copy_in(next, &blank);
    if (!store || !store_rewrite_table(store, memory_of(next), page_count, move_pages, host->pool))
        abort();
    store_destroy(store);
    if (is_killed) {
        host->page_count = old_count;
        return;
    }
    copy_out(&kept, next);
    copy_in(host->image, &kept);
    memset(host->pool + page_count * PAGE_BYTES, 0, (POOL_PAGES - page_count) * PAGE_BYTES);
    ++*(page_count < old_count ? &counts.shrunk_pools : &counts.grown_pools);
}

/* ---- The page worker ---- */

struct carried_job {
    struct sim_event event;
    struct page_job *job;
};

static uint64_t hash_block(const char *pool, const struct transfer *list, uint32_t i)
{
    uint64_t hash = 0;
    const struct extent *extent = list->extents + list->blocks[i].first_extent;
    for (uint32_t left = list->blocks[i].extent_count; left > 0; left--, extent++) {
        for (uint64_t page = extent->page; page < extent->page + extent->count; page++)
            hash = mix64(hash ^ XXH3_64bits(pool + page * PAGE_BYTES, PAGE_BYTES));
    }
    return hash;
}

static void hand_back(struct sim_event *event)
{
    struct carried_job *carried = CONTAINER_OF(event, struct carried_job, event);
    if (carried->job->zeroes)
        event->host->lent_pages = 0;
    store_page_job_done(event->host->store, carried->job);
    event_remove(event);
    free(carried);
}

static void do_job(struct sim_event *event)
{
    struct host *host = event->host;
    struct page_job *job = CONTAINER_OF(event, struct carried_job, event)->job;
    const struct transfer *list = &job->pages;
    for (uint32_t i = 0; job->zeroes && !host->is_dying && i < list->extent_count; i++)
        memset(host->pool + list->extents[i].page * PAGE_BYTES, 0,
               list->extents[i].count * PAGE_BYTES);
    for (uint32_t i = 0; i < list->block_count; i++)
        job->hashes[i] = hash_block(host->pool, list, i);
    event->happen = hand_back;
    event_schedule(event, soon_unless_stalled());
}

static void start_job(struct page_worker *worker, struct page_job *job)
{
    struct host *host = CONTAINER_OF(worker, struct host, worker);
    struct carried_job *carried = must_calloc(sizeof *carried);
    carried->job = job;
    for (uint32_t i = 0; job->zeroes && i < job->pages.extent_count; i++)
        host->lent_pages |= extent_pages(job->pages.extents[i]);
    counts.awaited_checks += job->is_awaited;
    /* As if the pool were large, so that searches come before the background has verified it. */
    int64_t queued_ns = job->is_awaited || job->zeroes ? 0 : below(50 * MILLISECOND);
    event_add(&carried->event, (struct sim_event){do_job, host, true},
              soon_unless_stalled() + queued_ns);
}

static void zero_now(struct page_worker *worker, uint64_t offset, uint64_t bytes)
{
    struct host *host = CONTAINER_OF(worker, struct host, worker);
    if (!host->is_dying)
        memset(host->pool + offset, 0, bytes);
}

void pool_make(struct host *host)
{
    static struct {
        alignas(PAGE_BYTES) char table[TABLE_BYTES];
        char pages[POOL_PAGES * PAGE_BYTES], learnt[TENANTS * LEARNT_SLOT_BYTES];
    } files[HOSTS];
    if (table_bytes(POOL_PAGES) != TABLE_BYTES || table_slots_bytes(1) != TABLE_STEP_BYTES)
        abort();
    host->image = (struct table_image *)files[host - hosts].table;
    host->pool = files[host - hosts].pages;
    host->learnt = files[host - hosts].learnt;
    host->page_count = choose_page_count();
    host->worker = (struct page_worker){start_job, zero_now};
    pool_wipe(host);
}
