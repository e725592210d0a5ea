#include <stdlib.h>

#include "tests/sim/origins.h"

#define MAX_EVENTS 8192
#define CALM_NS (20 * SECOND) /* longer than any chain of stalls, timeouts and retries */

struct world world;
struct counts counts;

static struct sim_event *events[MAX_EVENTS];
static int64_t dues_ns[MAX_EVENTS];
static uint32_t event_count;

void *must_calloc(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

void event_add(struct sim_event *event, struct sim_event what, int64_t due_ns)
{
    PROMISE(6, event_count < MAX_EVENTS, "work piles up without bound");
    *event = what;
    event->place = event_count++;
    events[event->place] = event;
    dues_ns[event->place] = due_ns;
}

void event_remove(struct sim_event *event)
{
    event_count--;
    events[event->place] = events[event_count];
    dues_ns[event->place] = dues_ns[event_count];
    events[event->place]->place = event->place;
}

void event_schedule(const struct sim_event *event, int64_t due_ns)
{
    dues_ns[event->place] = due_ns;
}

void event_hasten(const struct sim_event *event, int64_t due_ns)
{
    dues_ns[event->place] = MIN(dues_ns[event->place], due_ns);
}

static void fire(struct sim_event *event)
{
    dues_ns[event->place] = NEVER;
    event->happen(event);
}

bool events_rush(const struct host *host)
{
    bool any = false;
    for (uint32_t i = 0; i < event_count; i++) {
        if (events[i]->host != host || !events[i]->is_work)
            continue;
        any = true;
        if (dues_ns[i] != NEVER)
            fire(events[i]);
    }
    return any;
}

bool world_step(int64_t until_ns)
{
    uint32_t next = 0;
    for (uint32_t i = 1; i < event_count; i++)
        next = dues_ns[i] < dues_ns[next] ? i : next;
    if (dues_ns[next] > until_ns)
        return false;
    world.now_ns = MAX(world.now_ns + 1, dues_ns[next]);
    world.events++;
    world.digest = mix64(world.digest ^ (uint64_t)world.now_ns) + next;
    struct host *host = events[next]->host;
    if (host && host->store)
        host_tick(host);
    fire(events[next]);
    if (host && host->store) {
        host_tick(host);
        host_wake_threads(host);
        promises_check_step(host);
    }
    return true;
}

/* Half of the seeds go without each fault, so that no fault hides what another would show. */
static uint32_t choose_odds(uint32_t least)
{
    return below(2) ? least << below(5) : 0;
}

static void choose_setting(void)
{
    world.odds.stall = choose_odds(16);
    world.odds.disk_error = choose_odds(1);
    world.odds.rot = choose_odds(8);
    world.odds.copy_error = choose_odds(16);
    world.odds.lost_message = choose_odds(16);
    world.odds.crash = choose_odds(2);
    world.odds.drop = choose_odds(2);
    world.odds.drain = choose_odds(1);
    world.read_latency_ns = below(2) ? below(4 * MILLISECOND) : 0;
    world.host_count = 1 + below(HOSTS);
    world.ring_count = below(4) ? 1 + below(RINGS) : 0;
    world.has_quota = below(2);
    world.eviction = below(2) ? EVICTION_reuse : EVICTION_lru;
    world.writes =
        (struct write_config){below(2) ? WRITE_AT_ONCE : WRITE_ON_EVICT, below(8) ? 0 : 64 * MIB};
    world.has_annexes = below(3) == 0;
    world.has_pool_file = below(2);
    world.damages_pool = world.has_pool_file && below(4);
    world.has_tags = below(2);
    world.resizes = below(2);
    world.save_ttl_ms = below(3) ? 0 : 2000 >> below(8);
    world.tenant_ttl_ms = below(6) ? 0 : 2000 >> below(6);
}

static void come_to_rest(void)
{
    uint64_t event_limit = world.events + 1000000;
    for (int64_t until_ns = world.now_ns + CALM_NS; world_step(until_ns);)
        PROMISE(6, world.events < event_limit, "the cluster never comes to rest");
    for (uint32_t i = 0; i < event_count; i++)
        PROMISE(4, !events[i]->is_work, "an operation never ended");
    for (uint32_t i = 0; i < world.host_count; i++)
        promises_check_rest(&hosts[i]);
    for (uint32_t i = 0; i < world.host_count; i++)
        subscriber_check_rest(&hosts[i]);
}

void world_run(uint64_t seed, uint64_t event_limit)
{
    world = (struct world){seed, event_limit, mix64(seed), .now_ns = SECOND,
                           .is_verbose = world.is_verbose};
    choose_setting();
    origins_clear();
    directory_begin();
    for (uint32_t i = 0; i < world.host_count; i++)
        host_begin(&hosts[i]);
    while (world.events < event_limit)
        world_step(NEVER);

    world.is_calm = true;
    come_to_rest();
    trials_run();
    come_to_rest();
    for (uint32_t i = 0; i < world.host_count; i++)
        host_end(&hosts[i]);
    directory_end();
}
