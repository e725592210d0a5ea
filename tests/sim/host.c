/*
 * A kill sets the pool's table aside as it is. The old process is then wound down, with all its
 * work failing and touching nothing, so that its memory can be freed. The next one starts from that
 * table.
 */
#include <stdio.h>
#include <stdlib.h>

#include "sidecar/store/ops/state.h"
#include "tests/sim/tasks.h"

#define FAULT_INTERVAL_NS (20 * MILLISECOND)

struct host hosts[HOSTS];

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
    tasks_wake(host);
}

static void take_control_turn(struct sim_event *event)
{
    event_queue_deliver(&event->host->events);
}

void host_boot(struct host *host, uint32_t page_count)
{
    struct survivors survivors = pool_count_survivors(host);
    if (page_count < host->page_count)
        survivors.least = 0;
    if (page_count != host->page_count)
        pool_change_size(host, page_count, strikes(4));
    struct store_config config = pool_config(host);
    network_start(host);
    publisher_start(host);
    disks_open(host);
    config.sources[0] = world.ring_count ? &host->ssd.source : NULL;
    config.sources[1] = &host->cluster;
    config.tier = world.ring_count ? &host->ssd.tier : NULL;
    config.cluster = &host->hooks;
    config.worker = &host->worker;
    if (!(host->store = host->ssd.store = store_open(&config)))
        abort();
    struct store_stats stats = store_stats(host->store);
    PROMISE(10,
            survivors.least <= stats.blocks && stats.blocks <= survivors.most &&
                !stats.damaged_blocks && !stats.damaged_annexes,
            "a restart misread the pool's table");
    host->last_lease = host->changes_seen = 0;
    promises_forget(host);
    event_add(&host->control, (struct sim_event){take_control_turn, host}, soon());
    event_add(&host->user, (struct sim_event){engines_act, host}, soon());
    engines_attach(host);
    subscriber_start(host);
    eraser_resume(host);
}

static void wind_down(struct host *host)
{
    host->is_dying = true;
    host->ssd.is_stopping = true;
    host->store->blocks.bytes = NULL; /* it writes no annex either */
    subscriber_stop(host);
    network_stop(host);
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        disk->ring->stopping = true;
        disk->ring->refuses_transfers = true;
    }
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
    while (events_rush(host)) /* the page worker's last job */
        continue;
    promises_check_exit(host);
}

static void count_work(const struct host *host)
{
    struct store_stats stats = store_stats(host->store);
    counts.evictions += stats.evicted_blocks;
    counts.late_lookups += stats.late_lookups;
    counts.expired_leases += stats.expired_leases;
    counts.cut_keeps += stats.cut_keeps;
    counts.expired_keeps += stats.expired_keeps;
    counts.outlived_blocks += stats.outlived_blocks;
    counts.verified_blocks += stats.verified_blocks;
    counts.damaged_blocks += stats.damaged_blocks;
    counts.damaged_annexes += stats.damaged_annexes;
    counts.skipped_writes += stats.ssd_skipped_writes;
    counts.limited_writes += stats.ssd_limited_writes;
    PROMISE(1, !stats.damaged_blocks || world.damages_pool, "a sound block failed its checksum");
}

void host_kill(struct host *host)
{
    count_work(host);
    pool_set_table_aside(host);
    wind_down(host);
    store_destroy(host->store);
    disks_close(host);
    publisher_stop(host);
    event_remove(&host->control);
    event_remove(&host->user);
    host->store = NULL;
    host->is_dying = false;
    pool_put_table_back(host);
}

void host_lose_power(struct host *host)
{
    pool_wipe(host);
    disks_lose_power(host);
    counts.power_cuts++;
}

static void crash(struct host *host)
{
    host_kill(host);
    counts.kills++;
    if (below(4) == 0)
        host_lose_power(host);
    for (uint32_t times = world.damages_pool ? below(16) : 0; times > 0; times--)
        pool_damage(host);
    if (world.resizes && below(4) == 0)
        disks_plan(host, below(4) == 0);
}

static void start_some_drain(struct host *host)
{
    struct host *receiver = &hosts[below(world.host_count)];
    drain_start(host, receiver == host ? NULL : receiver,
                below(2) ? UINT64_MAX : below(POOL_PAGES));
}

static void inject_fault(struct sim_event *event)
{
    struct host *host = event->host;
    if (world.is_calm && host->store && host->owes_resize && !task_is_running(host, TASK_UPKEEP))
        host_kill(host); /* a resize that broke off goes on only at the next start */
    if (!host->store) {
        bool resizes = world.has_pool_file && world.resizes && strikes(2);
        host_boot(host, resizes ? choose_page_count() : host->page_count);
        if (world.odds.drop && strikes(2)) /* while the rings have what a crash left */
            eraser_erase(host);
    } else if (strikes(4 * world.odds.crash)) {
        crash(host);
    } else if (strikes(4 * world.odds.drop)) {
        eraser_erase(host);
    } else if (strikes(8 * world.odds.drain)) {
        start_some_drain(host);
    }
    if (host->store && (world.is_calm || below(4) == 0))
        eraser_hear(host);
    if (!world.is_calm || host->owes_resize)
        event_schedule(event, world.now_ns + below(2 * FAULT_INTERVAL_NS));
}

void host_begin(struct host *host)
{
    *host = (struct host){
        .tenants = {{"default"}, {"limited", .ttl_ms = world.tenant_ttl_ms}, {"other"}},
        .feeds.lock = PTHREAD_MUTEX_INITIALIZER,
    };
    snprintf(host->address.text, sizeof host->address.text, "host-%td:1", host - hosts);
    TAILQ_INIT(&host->ops);
    pool_make(host);
    disks_make(host);
    event_add(&host->faults, (struct sim_event){inject_fault, host}, soon());
}

void host_end(struct host *host)
{
    host_kill(host);
    event_remove(&host->faults);
    disks_free(host);
    erasure_list_free(&host->erasures);
}
