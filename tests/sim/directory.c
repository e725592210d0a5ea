/* The real catalog, which may restart empty, and each host's publisher and client on the way to
 * it. */
#include <stdlib.h>

#include "tests/sim/sim.h"

#define LIFETIME_NS (2 * SECOND)
#define BATCH 32

struct publisher_state {
    struct sim_event event;
    struct dirty dirty;
    struct epoch_handle epoch;
    uint64_t directory_start; /* the one that it is connected to, or 0 */
    bool from_start, has_more, is_sending;
    struct directory_update batch[BATCH];
    uint32_t batch_count;
};

struct pending_query {
    struct sim_event event;
    struct source_query *query;
    struct locating *locating;
};

static struct catalog *catalog;
static uint64_t directory_starts;
static struct sim_event upkeep;
static struct plan plan;

static void start_catalog(void)
{
    if (!(catalog = catalog_create(chain_key(below(CHAINS), 2), UINT32_MAX)))
        abort();
    directory_starts++;
}

static void keep_up(struct sim_event *event)
{
    struct address owner;
    if (strikes(4 * world.odds.crash)) {
        catalog_destroy(catalog);
        start_catalog();
    }
    catalog_expire_one(catalog, world.now_ns, &owner);
    catalog_sweep(catalog);
    event_schedule(event, world.now_ns + below(500 * MILLISECOND));
}

void directory_begin(void)
{
    start_catalog();
    event_add(&upkeep, (struct sim_event){keep_up}, soon());
}

void directory_end(void)
{
    event_remove(&upkeep);
    catalog_destroy(catalog);
}

/* ---- Publishing ---- */

static struct block_name name_of(const struct directory_update *update)
{
    return (struct block_name){&update->id, update->group, update->key};
}

static void begin_epoch(const struct host *host, struct publisher_state *publisher)
{
    while (dirty_take(&publisher->dirty, publisher->batch, BATCH) > 0)
        continue;
    PROMISE(
        8,
        catalog_begin_epoch(catalog, &host->address, LIFETIME_NS, world.now_ns, &publisher->epoch),
        "the directory has no room for an epoch");
    publisher->directory_start = directory_starts;
    publisher->from_start = publisher->has_more = true;
    counts.epochs++;
}

/* False if the connection broke, which may be before or after the batch took effect. */
static bool deliver_batch(const struct host *host, struct publisher_state *publisher)
{
    publisher->is_sending = false;
    if (publisher->directory_start != directory_starts || strikes(4 * world.odds.lost_message) ||
        !catalog_heartbeat(catalog, publisher->epoch, world.now_ns) ||
        !catalog_publish(catalog, publisher->epoch, publisher->batch, publisher->batch_count,
                         world.now_ns))
        return false;
    for (uint32_t i = 0; i < publisher->batch_count; i++) {
        struct block_name name = name_of(&publisher->batch[i]);
        if (publisher->batch[i].reclaimable)
            store_hint_reclaimable(host->store, &name);
    }
    return !strikes(4 * world.odds.lost_message);
}

static void send_batch(const struct host *host, struct publisher_state *publisher)
{
    if (publisher->has_more)
        publisher->has_more = store_announce(host->store, publisher->from_start);
    publisher->from_start = false;
    publisher->batch_count = dirty_take(&publisher->dirty, publisher->batch, BATCH);
    for (uint32_t i = 0; i < publisher->batch_count; i++) {
        struct block_name name = name_of(&publisher->batch[i]);
        publisher->batch[i].tiers = store_tiers_of(host->store, &name);
    }
    publisher->is_sending = true;
}

static void take_turn(struct sim_event *event)
{
    struct publisher_state *publisher = event->host->publisher;
    if (publisher->is_sending) {
        if (!deliver_batch(event->host, publisher))
            publisher->directory_start = 0;
        bool is_idle = publisher->directory_start && dirty_count(&publisher->dirty) == 0;
        int64_t pause_ns = publisher->has_more ? 10 * MILLISECOND : LIFETIME_NS / 5;
        event_schedule(event, is_idle ? world.now_ns + pause_ns : soon());
        return;
    }
    if (!publisher->directory_start)
        begin_epoch(event->host, publisher);
    send_batch(event->host, publisher);
    event_schedule(event, soon_unless_stalled());
}

void publisher_mark(struct host *host, const struct block_name *name)
{
    dirty_mark(&host->publisher->dirty, name);
    if (!host->publisher->is_sending)
        event_hasten(&host->publisher->event, world.now_ns + below(MILLISECOND));
}

void publisher_start(struct host *host)
{
    static struct publisher_state publishers[HOSTS];
    struct publisher_state *publisher = host->publisher = &publishers[host - hosts];
    *publisher = (struct publisher_state){0};
    if (!dirty_init(&publisher->dirty))
        abort();
    event_add(&publisher->event, (struct sim_event){take_turn, host}, soon());
}

void publisher_stop(struct host *host)
{
    event_remove(&host->publisher->event);
    dirty_free(&host->publisher->dirty);
}

/* ---- Queries ---- */

static uint8_t add_owner(struct known_owners *owners, struct source_query *query,
                         const struct address *owner)
{
    struct host *host = CONTAINER_OF(owners, struct host, owners);
    uint32_t i = 0;
    while (strcmp(hosts[i].address.text, owner->text) != 0)
        i++;
    PROMISE(8, &hosts[i] != host, "a plan sends a host to itself");
    return source_query_number(query, &host->peers[i]);
}

static const struct address *address_of(const struct holder *holder)
{
    const struct host *host = CONTAINER_OF(holder->source, struct host, cluster);
    return &hosts[holder - host->peers].address;
}

static uint32_t to_exclude(struct known_owners *owners, struct address *excluded, uint32_t most)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < world.host_count && count < most; i++) {
        if (network_excludes(CONTAINER_OF(owners, struct host, owners), &hosts[i]))
            excluded[count++] = hosts[i].address;
    }
    counts.excluded_owners += count;
    return count;
}

/* One question at a time, each of which may be lost. */
static void answer(struct sim_event *event)
{
    struct pending_query *pending = CONTAINER_OF(event, struct pending_query, event);
    const struct plan_question *question = locating_question(pending->locating, world.now_ns);
    if (question && !event->host->is_dying && !strikes(world.odds.lost_message)) {
        catalog_plan(catalog, question, below(UINT32_MAX), world.now_ns, &plan);
        locating_take_plan(pending->locating, &plan);
        if (locating_question(pending->locating, world.now_ns)) {
            event_schedule(event, soon_unless_stalled());
            return;
        }
    }
    locating_end(pending->locating);
    source_located(pending->query);
    event_remove(event);
    free(pending);
}

void directory_locate_blocks(struct source *source, struct source_query *query)
{
    struct host *host = CONTAINER_OF(source, struct host, cluster);
    if (strikes(world.odds.lost_message)) {
        source_located(query);
        return;
    }
    struct pending_query *pending = must_calloc(sizeof *pending);
    host->owners = (struct known_owners){add_owner, address_of, to_exclude};
    pending->query = query;
    if (!(pending->locating = locating_begin(query, &host->owners, &host->address, ANY_TIER)))
        abort();
    event_add(&pending->event, (struct sim_event){answer, host, true}, soon_unless_stalled());
}

uint8_t directory_tiers_of(const struct host *host, const struct block_name *name)
{
    struct address others[HOSTS] = {0};
    for (uint32_t i = 0; i < world.host_count; i++)
        others[i] = &hosts[i] == host ? others[i] : hosts[i].address;
    uint8_t tiers = 0;
    for (uint8_t tier = IN_RAM; tier <= ON_SSD; tier++) {
        struct plan_question question = {name->id, name->group, &name->key, &(uint8_t){0}, 1,
                                         tier,     false,       others,     HOSTS};
        catalog_plan(catalog, &question, 0, world.now_ns, &plan);
        tiers |= plan.key_count ? tier : 0;
    }
    return tiers;
}
