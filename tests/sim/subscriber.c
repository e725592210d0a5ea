/* Each host has a reader of one model's namespace. It reads at its own pace, and may freeze. */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"
#include "tests/sim/sim.h"

#define KEYS (2 * CHAINS * CHAIN_KEYS) /* with the chains of the trials */
#define SUBSCRIPTION(...) RULE("subscription", __VA_ARGS__)

struct subscriber {
    struct sim_event turn;
    const struct model *model;
    struct feed *feed;
    bool wants_annexes, is_synced, is_idle;
    bool is_quiet;               /* nothing has been saved since its snapshot began */
    uint8_t tiers[GROUPS][KEYS]; /* its view */
};

uint32_t annex_of_key(struct key key, unsigned char *data)
{
    uint32_t bytes = (uint32_t)(key.low % 8 ? key.high % 300 : key.high % LONGEST_ANNEX_BYTES);
    for (uint32_t i = 0; i < bytes; i++)
        data[i] = (unsigned char)((key.low >> i % 8 * 8) + i / 8);
    return bytes;
}

static struct key key_at(uint32_t place)
{
    return chain_key(place / CHAIN_KEYS, place % CHAIN_KEYS);
}

/* The first, where chains share a key. */
static uint32_t place_of(struct key key)
{
    uint64_t place = key.high - 1;
    SUBSCRIPTION(place < (uint64_t)KEYS && key_equal(key_at((uint32_t)place), key),
                 "an event names a block that nobody saved");
    return (uint32_t)place;
}

static uint8_t tiers_held(const struct subscriber *subscriber, uint32_t group, struct key key)
{
    return store_tiers_of(subscriber->turn.host->store,
                          &(struct block_name){&subscriber->model->id, group, key});
}

static void check_parent(const struct subscriber *subscriber, const struct block_event *event,
                         uint32_t place)
{
    uint32_t span = subscriber->model->groups[event->group].span;
    if (key_is_none(event->parent))
        return;
    SUBSCRIPTION(place % CHAIN_KEYS >= span && key_equal(event->parent, key_at(place - span)),
                 "a block has a wrong parent");
    if (!subscriber->is_quiet)
        return;
    uint8_t held = tiers_held(subscriber, event->group, event->parent);
    SUBSCRIPTION(!held || subscriber->tiers[event->group][place_of(event->parent)],
                 "a block came before its parent");
    counts.parents_from_ssd += held == ON_SSD && event->tier == IN_RAM;
}

static void check_annex(const struct block_event *event, const char *annex)
{
    static unsigned char saved[LONGEST_ANNEX_BYTES];
    if (event->annex_bytes == 0)
        return;
    SUBSCRIPTION(annex_of_key(event->key, saved) == event->annex_bytes &&
                     memcmp(saved, annex, event->annex_bytes) == 0,
                 "an annex is not the one that was saved");
    ++*(event->tier == IN_RAM ? &counts.annexes_from_ram : &counts.annexes_from_ssd);
}

static void apply(struct subscriber *subscriber, const struct block_event *event, const char *annex)
{
    if (event->kind == EVENT_RESET || event->kind == EVENT_SYNCED) {
        counts.resets += subscriber->is_synced && event->kind == EVENT_RESET;
        subscriber->is_synced = event->kind == EVENT_SYNCED;
        if (event->kind == EVENT_RESET)
            memset(subscriber->tiers, 0, sizeof subscriber->tiers);
        return;
    }
    uint32_t place = place_of(event->key);
    uint8_t *tiers = &subscriber->tiers[event->group][place];
    if (event->kind == EVENT_REMOVED) {
        SUBSCRIPTION(*tiers & event->tier, "a block was removed that was never stored");
        *tiers &= (uint8_t)~event->tier;
        counts.removed_events++;
        return;
    }
    SUBSCRIPTION(!(*tiers & event->tier) || subscriber->wants_annexes, "a block was stored twice");
    SUBSCRIPTION(tiers_held(subscriber, event->group, event->key) & event->tier,
                 "a block was announced that is not there");
    check_parent(subscriber, event, place);
    check_annex(event, annex);
    *tiers |= event->tier;
    counts.stored_events++;
}

static void take_turn(struct sim_event *turn)
{
    struct subscriber *subscriber = CONTAINER_OF(turn, struct subscriber, turn);
    struct writer written = {0};
    enum feed_state state = feed_advance(subscriber->feed, &written, 1 + below(8));
    struct reader events = {written.data, written.bytes};
    struct block_event event;
    for (const char *annex; block_event_read(&events, &event, &annex);)
        apply(subscriber, &event, annex);
    SUBSCRIPTION(state != FEED_FAILED && !events.failed, "a feed failed, or made garbage");
    free(written.data);
    subscriber->is_idle = state == FEED_IDLE;
    int64_t pause_ns = state == FEED_BUSY ? MILLISECOND : 10 * MILLISECOND;
    if (subscriber->is_idle && world.is_calm)
        pause_ns = SECOND;
    event_schedule(turn,
                   strikes(64) ? world.now_ns + below(SECOND) : soon() + below((uint64_t)pause_ns));
}

static void call_at_once(void *context, control_step *step, void *argument)
{
    (void)context;
    while (step(argument))
        continue;
}

void subscriber_start(struct host *host)
{
    struct subscriber *subscriber = host->subscriber = must_calloc(sizeof *subscriber);
    const struct model *model = subscriber->model = &models[below(MODELS)];
    subscriber->wants_annexes = below(4);
    subscriber->feed = feed_open(
        &(struct feed_config){&host->feeds, host->store, &host->ssd, call_at_once, NULL, model->id,
                              host->store->config.tenants[model->tenant].name,
                              subscriber->wants_annexes, 16U << below(6), chain_key(0, 0)});
    if (!subscriber->feed)
        abort();
    event_add(&subscriber->turn, (struct sim_event){take_turn, host}, soon());
}

void subscriber_stop(struct host *host)
{
    feed_close(host->subscriber->feed);
    event_remove(&host->subscriber->turn);
    free(host->subscriber);
    host->subscriber = NULL;
}

static void check_view(struct host *host)
{
    struct subscriber *subscriber = host->subscriber;
    subscriber->is_idle = false;
    event_hasten(&subscriber->turn, world.now_ns);
    for (int64_t until_ns = world.now_ns + MINUTE; !subscriber->is_idle || !subscriber->is_synced;)
        SUBSCRIPTION(world_step(until_ns), "a snapshot never ends");
    uint64_t differences = 0;
    for (uint32_t g = 0; g < subscriber->model->group_count; g++) {
        for (uint32_t place = 0; place < KEYS; place++) {
            uint8_t held = tiers_held(subscriber, g, key_at(place));
            differences += held != subscriber->tiers[g][place] && place_of(key_at(place)) == place;
        }
    }
    SUBSCRIPTION(differences == 0, "at rest a reader's view differs from the store");
}

void subscriber_check_rest(struct host *host)
{
    check_view(host);
    subscriber_stop(host);
    subscriber_start(host);
    host->subscriber->is_quiet = true;
    check_view(host);
    host->subscriber->is_quiet = false;
}
