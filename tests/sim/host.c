/*
 * A kill sets the pool's table aside as it is. The old process is then wound down, with all its
 * work failing and touching nothing, so that its memory can be freed. The next one starts from that
 * table.
 */
#include <stdio.h>
#include <stdlib.h>

#include "sidecar/store/ops/stale.h"
#include "tests/sim/sim.h"

#define FAULT_INTERVAL_NS (20 * MILLISECOND)
#define IMAGE_BYTES (sizeof(struct table_image) + WATCHED_SLOTS * sizeof(union slot))

struct host hosts[HOSTS];
static struct tenant_config tenants[TENANTS] = {{"default"}, {"limited"}, {"other"}};

static bool always_backed(void *context, uint64_t offset, uint64_t bytes)
{
    (void)context, (void)offset, (void)bytes;
    return true;
}

int64_t host_date_ms(const struct host *host)
{
    return INT64_C(1800000000000) + ((host - hosts) * 300 * MINUTE + world.now_ns) / MILLISECOND;
}

void host_tick(struct host *host)
{
    store_set_date(host->store, host_date_ms(host));
    int64_t wake_ns = store_tick(host->store, world.now_ns);
    batches_note_waits(host);
    event_schedule(&host->control, event_queue_is_empty(&host->events) ? wake_ns : soon());
    if (store_changes(host->store) != host->changes_seen)
        ops_wake_waiting(host);
    host->changes_seen = store_changes(host->store);
}

void host_wake_threads(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        if (!event_queue_is_empty(&disk->ring->events))
            event_hasten(&disk->turn, soon());
    }
}

static void take_control_turn(struct sim_event *event)
{
    event_queue_deliver(&event->host->events);
}

static void boot(struct host *host)
{
    tenants[1].quota_pages = world.quota_pages;
    uint32_t common_pages = world.page_count - world.quota_pages;
    for (uint32_t i = 0; i < TENANTS; i++)
        tenants[i].keep_pages =
            tenants[i].quota_pages ? world.quota_pages / 2 : common_pages / 2 / TENANTS;
    uint64_t published = promises_count_published(host);
    network_start(host);
    publisher_start(host);
    disks_open(host, tenants, COUNT_OF(tenants));
    host->store = host->ssd.store = store_open(&(struct store_config){
        .tenants = tenants,
        .tenant_count = COUNT_OF(tenants),
        .table = {host->image, always_backed},
        .page_count = world.page_count,
        .pages = host->pool,
        .zone_count = 1,
        .eviction = world.eviction,
        .writes = world.writes,
        .lease_timeout_ns = TIMEOUT_NS,
        .shard_timeout_ns = TIMEOUT_NS,
        .seed = below(UINT32_MAX),
        .date_ms = host_date_ms(host),
        .erasures = &host->erasures,
        .sources = {world.ring_count ? &host->ssd.source : NULL, &host->cluster},
        .tier = world.ring_count ? &host->ssd.tier : NULL,
        .cluster = &host->hooks,
    });
    if (!host->store)
        abort();
    /* The kill may have come before an erasure's blocks had left the table. */
    uint64_t restored = store_stats(host->store).blocks;
    PROMISE(10,
            host->erasures.count > host->era_at_boot ? restored <= published
                                                     : restored == published,
            "a restart misread the pool's table");
    host->era_at_boot = host->erasures.count;
    host->last_lease = host->changes_seen = 0;
    memset(host->verified, 0, sizeof host->verified);
    event_add(&host->control, (struct sim_event){take_control_turn, host}, soon());
    event_add(&host->user, (struct sim_event){engines_act, host}, soon());
    engines_attach(host);
    subscriber_start(host);
}

static void wind_down(struct host *host)
{
    host->is_dying = true;
    host->store->blocks.bytes = NULL; /* it writes no annex either */
    subscriber_stop(host);
    network_stop(host);
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++)
        disk->ring->stopping = true;
    for (uint32_t round = 0, quiet = 0; quiet < 3; round++) {
        PROMISE(6, round < 10000, "work goes on waiting when everything around it has failed");
        for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++)
            disk->turn.happen(&disk->turn);
        bool had_events = event_queue_deliver(&host->events);
        host_tick(host);
        ops_wake_waiting(host);
        quiet = events_rush(host) || had_events ? 0 : quiet + 1;
    }
    store_forget_tier(host->store);
    engines_detach(host);
    host_tick(host);
    promises_check_exit(host);
}

static void kill_process(struct host *host)
{
    static char table[IMAGE_BYTES];
    static struct block_extra extras[WATCHED_SLOTS];
    struct block_extra *live_extras = host->store->blocks.table.extras;
    size_t extra_bytes = MIN(host->image->slots_made, WATCHED_SLOTS) * sizeof *extras;
    memcpy(table, host->image, IMAGE_BYTES);
    memcpy(extras, live_extras, extra_bytes);
    wind_down(host);
    struct store_stats stats = store_stats(host->store);
    counts.evictions += stats.evicted_blocks;
    counts.late_lookups += stats.late_lookups;
    counts.expired_leases += stats.expired_leases;
    counts.cut_keeps += stats.cut_keeps;
    counts.expired_keeps += stats.expired_keeps;
    store_destroy(host->store);
    disks_close(host);
    publisher_stop(host);
    event_remove(&host->control);
    event_remove(&host->user);
    host->store = NULL;
    host->is_dying = false;
    memcpy(host->image, table, IMAGE_BYTES);
    memcpy(live_extras, extras, extra_bytes);
}

static void crash(struct host *host)
{
    kill_process(host);
    bool is_power_cut = below(4) == 0;
    if (is_power_cut) {
        memset(host->image, 0, IMAGE_BYTES);
        memset(host->pool, 0, world.page_count * PAGE_BYTES);
        disks_lose_power(host);
    }
    ++*(is_power_cut ? &counts.power_cuts : &counts.kills);
}

/* As the eraser does. The log has it at once, and each ring in its own time. */
static void erase(struct host *host)
{
    struct erasure erasure = {.made_ms = host_date_ms(host), .kind = ERASE_NAMESPACE};
    memcpy(erasure.id, &host->erasures.count, sizeof host->erasures.count);
    if (below(4) == 0) {
        erasure.kind = ERASE_TENANT;
        memcpy(erasure.tenant, tenants[below(TENANTS)].name, sizeof erasure.tenant);
    } else {
        erasure.namespace_id = models[below(MODELS)].id;
    }
    store_set_date(host->store, host_date_ms(host));
    store_erase(host->store, &erasure);
    host->ssd.erase_target.hide(&host->ssd.erase_target, &erasure);
    if (!erasure_list_add(&host->erasures, &erasure))
        abort();
    counts.drops++;
}

static void inject_fault(struct sim_event *event)
{
    struct host *host = event->host;
    if (!host->store) {
        boot(host);
    } else if (strikes(4 * world.odds.crash)) {
        crash(host);
    } else if (host->erasures.count < MAX_ERASURES && strikes(4 * world.odds.drop)) {
        erase(host);
    }
    if (!world.is_calm)
        event_schedule(event, world.now_ns + below(2 * FAULT_INTERVAL_NS));
}

void host_begin(struct host *host)
{
    *host = (struct host){
        .pool = must_calloc(world.page_count * PAGE_BYTES),
        .image = must_calloc(table_bytes(world.page_count)),
        .feeds.lock = PTHREAD_MUTEX_INITIALIZER,
    };
    snprintf(host->address.text, sizeof host->address.text, "host-%td:1", host - hosts);
    TAILQ_INIT(&host->ops);
    disks_make(host);
    event_add(&host->faults, (struct sim_event){inject_fault, host}, soon());
}

void host_end(struct host *host)
{
    kill_process(host);
    event_remove(&host->faults);
    disks_free(host);
    erasure_list_free(&host->erasures);
    free(host->pool);
    free(host->image);
}
