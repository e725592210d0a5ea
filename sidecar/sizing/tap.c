#include "sidecar/sizing/tap.h"

#include "base/clock.h"

/* A lookup that comes later is another request's, whatever became of the first. */
#define REPEAT_NS MINUTE

/* A group with a window of one block is a state, which is saved at few of the keys. */
static uint64_t key_bytes_of(const struct geometry *geometry)
{
    uint64_t bytes = 0, of_states = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        *(group->window == 1 ? &of_states : &bytes) +=
            divide_up((uint64_t)group->pages * PAGE_BYTES, group->span);
    }
    return MAX(bytes ? bytes : of_states, 1);
}

/* False until its instance has a namespace, which it then keeps. */
static bool learn_namespace(struct tap *tap, struct tap_client *client, const struct member *member)
{
    if (client->key_bytes)
        return true;
    struct instance_view view = store_view_member(member).instance;
    if (!view.namespace_id)
        return false;
    memcpy(&client->space, view.namespace_id->bytes, sizeof client->space);
    client->instance = view.name;
    client->key_bytes = key_bytes_of(view.geometry);
    if (tap->estimator)
        client->sample_rate = estimator_sample_rate(tap->estimator, client->key_bytes);
    return true;
}

/* An engine that had no room for a hit in RAM lets it go, and later asks for the same keys. */
static bool is_repeat(struct open_lookups *open, const struct tap_client *client,
                      const struct request *request, int64_t now_ns)
{
    struct open_lookup lookup = {client->id,
                                 client->space,
                                 request->lease,
                                 request->keys[MIN(request->count, request->key_count - 1)].low,
                                 request->keys[request->key_count - 1].low,
                                 open->until_ns = now_ns + REPEAT_NS};
    for (struct open_lookup *at = open->all; at < open->all + TAP_OPEN_LOOKUPS; at++) {
        if (at->last == lookup.last && at->client == lookup.client && now_ns < at->until_ns) {
            *at = lookup;
            return true;
        }
    }
    open->all[open->next++ % TAP_OPEN_LOOKUPS] = lookup;
    return false;
}

static void close_lookups(struct open_lookups *open, const struct tap_client *client,
                          unsigned opcode, const struct request *request)
{
    for (struct open_lookup *at = open->all; at < open->all + TAP_OPEN_LOOKUPS; at++) {
        bool is_used = opcode == OP_LOAD
                           ? at->lease == request->lease
                           : at->first_missed == request->keys[0].low ||
                                 at->last == request->keys[request->key_count - 1].low;
        if (is_used && at->space == client->space)
            at->until_ns = 0;
    }
}

/* Every shard saves the same keys, and several workers may be the same shard. */
static bool is_another_workers(struct tap *tap, const struct tap_client *client,
                               const struct request *request)
{
    if (client->shard != 0)
        return true;
    uint64_t hash = mix64(request->keys[0].low ^ (uintptr_t)client->instance) ^
                    request->keys[request->key_count - 1].high ^ client->space;
    struct recent_save *recent = &tap->saves[hash % TAP_RECENT_SAVES];
    if (recent->hash == hash && recent->client != client->id)
        return true;
    *recent = (struct recent_save){hash, client->id};
    return false;
}

static struct traffic_event event_of(const struct tap_client *client, enum traffic_kind kind,
                                     const struct request *request, int64_t now_ns)
{
    uint32_t stored = kind == TRAFFIC_SAVE ? request->key_count : request->count;
    return (struct traffic_event){
        .time_ns = now_ns,
        .space = client->space,
        .key_bytes = client->key_bytes,
        .parent = request->parent ? request->parent->low : 0,
        .end = stored ? request->keys[stored - 1].low : 0,
        .key_count = request->key_count,
        .hit_count = kind == TRAFFIC_SAVE ? 0 : request->count,
        .tenant = (uint16_t)client->tenant,
        .kind = (uint8_t)kind,
        .has_parent = kind == TRAFFIC_SAVE && request->parent,
    };
}

void tap_note(struct tap *tap, struct tap_client *client, unsigned opcode,
              const struct request *request, int64_t now_ns)
{
    struct traffic_queue *own = tap->recordings[client->tenant];
    struct traffic_queue *of_all = tap->recordings[TAP_ALL_TENANTS];
    struct open_lookups *open = &tap->open[client->tenant];
    if (!(tap->estimator || own || of_all) || opcode == OP_PROBE || opcode == OP_PREFETCH ||
        request->key_count == 0 || request->outcome != OUTCOME_DONE || request->is_cancelled ||
        !learn_namespace(tap, client, request->member))
        return;
    if ((opcode == OP_LOAD || opcode == OP_SAVE) && now_ns < open->until_ns)
        close_lookups(open, client, opcode, request);

    enum traffic_kind kind;
    if (opcode == OP_LOOKUP)
        kind = request->is_ram_only && is_repeat(open, client, request, now_ns) ? TRAFFIC_REPEAT
                                                                                : TRAFFIC_LOOKUP;
    else if (opcode == OP_SAVE && !is_another_workers(tap, client, request))
        kind = TRAFFIC_SAVE;
    else
        return;
    struct traffic_event event = event_of(client, kind, request, now_ns);
    if (tap->estimator)
        estimator_feed(tap->estimator, event, request->keys, client->sample_rate);
    if (own)
        traffic_push(own, event, request->keys, SAMPLE_ALL);
    if (of_all)
        traffic_push(of_all, event, request->keys, SAMPLE_ALL);
}
