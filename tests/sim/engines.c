/* Engines look a prompt up, load the hit, and save the rest; or forget any part of that. */
#include <stdlib.h>

#include "tests/sim/sim.h"

#define MAX_OPS 12 /* of a model on a host, beyond which no prompt begins */
#define WHOLE_BUDGET 4096

enum op_kind {
    LOOKUP,
    LOAD,
    SAVE,
    RELEASE,
};

struct op {
    struct sim_event event;
    TAILQ_ENTRY(op) link;
    bool is_waiting, has_begun;
    enum op_kind kind;
    uint32_t model, shard, chain;
    struct key parent, keys[CHAIN_KEYS];
    uint32_t blocks[GROUPS * CHAIN_KEYS];
    struct request request;
};

static void attach(struct host *host, uint32_t m)
{
    struct error error;
    for (uint32_t shard = 0; shard < models[m].shard_count; shard++) {
        const struct attach_spec *spec = model_memory(&models[m], shard).spec;
        if (store_join(host->store, models[m].tenant, spec, &host->members[m][shard], &error) != 0)
            promise_broken(7, "an engine was refused: %s", error.text);
    }
    models[m].id = *store_view_member(host->members[m][0]).instance.namespace_id;
}

static void detach(struct host *host, uint32_t m)
{
    for (uint32_t shard = 0; shard < models[m].shard_count; shard++)
        store_leave(host->store, host->members[m][shard]);
}

void engines_attach(struct host *host)
{
    for (uint32_t m = 0; m < MODELS; m++)
        attach(host, m);
}

void engines_detach(struct host *host)
{
    for (uint32_t m = 0; m < MODELS; m++)
        detach(host, m);
}

static void advance(struct sim_event *event);

static struct op *begin(struct host *host, struct op what, uint32_t first, uint32_t end)
{
    struct op *op = must_calloc(sizeof *op);
    const struct model *model = &models[what.model];
    *op = what;
    for (uint32_t at = first; at < end; at++)
        op->keys[at - first] = chain_key(op->chain, at);
    uint32_t *block = op->blocks;
    for (const struct model_group *group = model->groups;
         group < model->groups + model->group_count; group++) {
        for (uint32_t at = first / group->span; at < end / group->span; at++) {
            bool is_too_old = group->window && at + group->window < end / group->span;
            *block++ = op->kind == LOAD && is_too_old ? NO_BLOCK : at - first / group->span;
        }
    }
    op->parent = chain_key(op->chain, first - 1);
    op->request = (struct request){
        .member = host->members[op->model][op->shard],
        .keys = op->keys,
        .parent = op->kind == SAVE && first ? &op->parent : NULL,
        .blocks = op->blocks,
        .key_count = end - first,
        .lease = what.request.lease,
        .deadline_ns = op->kind == LOOKUP ? world.now_ns + (SECOND >> below(16)) : NEVER,
    };
    host->ops[op->model]++;
    event_add(&op->event, (struct sim_event){advance, host, true}, soon_unless_stalled());
    return op;
}

static uint32_t key_step(uint32_t m)
{
    return models[m].groups[models[m].group_count - 1].span;
}

static void follow_lookup(struct host *host, const struct op *lookup)
{
    uint32_t hit = lookup->request.count, end = lookup->request.key_count;
    uint32_t step = key_step(lookup->model);
    uint32_t middle = hit + step * below((end - hit) / step + 1);
    struct op next = {.model = lookup->model, .chain = lookup->chain};
    next.request.lease = lookup->request.lease;
    for (next.shard = 0; next.shard < models[next.model].shard_count; next.shard++) {
        next.kind = LOAD;
        if (hit > 0 && below(8))
            begin(host, next, 0, hit);
        next.kind = SAVE;
        if (middle > hit && below(32))
            begin(host, next, hit, middle);
        if (end > middle && below(32))
            begin(host, next, middle, end);
    }
    next.kind = RELEASE;
    next.shard = 0;
    for (uint32_t times = below(64) ? 1 + !below(8) : 0; hit > 0 && times > 0; times--) {
        const struct op *release = begin(host, next, 0, 0);
        event_schedule(&release->event, soon() + 100 * MICROSECOND);
    }
}

static void end_lookup(struct host *host, const struct op *op)
{
    const struct request *request = &op->request;
    PROMISE(1, request->count <= request->key_count, "a hit is longer than its question");
    PROMISE(4, request->count == 0 || request->lease > host->last_lease,
            "a lease's number came twice");
    host->last_lease = MAX(host->last_lease, request->lease);
    counts.ram_hits += request->hit_blocks[HIT_RAM];
    counts.ssd_hits += request->hit_blocks[HIT_SSD];
    counts.peer_ram_hits += request->hit_blocks[HIT_PEER_RAM];
    counts.peer_ssd_hits += request->hit_blocks[HIT_PEER_SSD];
    if (!host->is_dying)
        follow_lookup(host, op);
}

static bool is_all_in_ram(const struct host *host, const struct op *op)
{
    const struct model *model = &models[op->model];
    for (uint32_t g = 0; g < model->group_count; g++) {
        uint32_t span = model->groups[g].span;
        for (uint32_t at = span - 1; at < op->request.key_count; at += span) {
            if (!(store_tiers_of(host->store, &(struct block_name){&model->id, g, op->keys[at]}) &
                  IN_RAM))
                return false;
        }
    }
    return true;
}

static enum step step_lookup(struct host *host, struct op *op, int budget)
{
    struct request *request = &op->request;
    bool must_hit = !op->has_begun && budget == WHOLE_BUDGET && is_all_in_ram(host, op);
    op->has_begun = true;
    request->deadline_ns = host->is_dying ? 0 : request->deadline_ns;
    enum step step = store_lookup(host->store, request, &budget);
    PROMISE(7, !must_hit || (step == STEP_DONE && request->count == request->key_count),
            "a lookup of what is in RAM waited for a disk or a peer, or missed");
    PROMISE(6, step != STEP_WAIT || world.now_ns < request->deadline_ns,
            "a lookup waits past its deadline");
    return step;
}

static enum step step_store(struct host *host, struct op *op)
{
    int budget = below(2) ? WHOLE_BUDGET : 1 + (int)below(12);
    if (op->kind == LOOKUP)
        return step_lookup(host, op, budget);
    if (op->kind != RELEASE)
        return (op->kind == SAVE ? store_save : store_load)(host->store, &op->request, &budget);
    store_release(host->store, op->request.member, op->request.lease);
    return STEP_DONE;
}

static void stop_waiting(struct host *host, struct op *op)
{
    if (op->is_waiting)
        TAILQ_REMOVE(&host->waiting, op, link);
    op->is_waiting = false;
}

static void advance(struct sim_event *event)
{
    struct op *op = CONTAINER_OF(event, struct op, event);
    struct host *host = event->host;
    stop_waiting(host, op);
    enum step step = step_store(host, op);
    if (step == STEP_AGAIN) {
        event_schedule(event, soon());
    } else if (step == STEP_WAIT) {
        op->is_waiting = true;
        TAILQ_INSERT_TAIL(&host->waiting, op, link);
        event_schedule(event, op->request.wake_ns);
    } else if (step == STEP_COPY) {
        copier_submit(host, &models[op->model], op->shard, &op->request, op->kind == LOAD, event);
    } else {
        PROMISE(1, op->request.outcome != OUTCOME_OUTSIDE_LEASE,
                "a hit lacks a block that it needs");
        if (op->kind == LOOKUP)
            end_lookup(host, op);
        host->ops[op->model]--;
        event_remove(event);
        free(op);
    }
}

void engines_wake_waiting(struct host *host)
{
    for (struct op *op; (op = TAILQ_FIRST(&host->waiting));) {
        stop_waiting(host, op);
        event_hasten(&op->event, soon());
    }
}

void engines_act(struct sim_event *user)
{
    struct host *host = user->host;
    uint32_t m = below(MODELS);
    if (world.is_calm)
        return;
    if (host->ops[m] == 0 && below(64) == 0) {
        detach(host, m);
        attach(host, m);
    } else if (host->ops[m] < MAX_OPS) {
        uint32_t end = key_step(m) * (1 + below(CHAIN_KEYS / key_step(m)));
        begin(host, (struct op){.kind = LOOKUP, .model = m, .chain = below(1 + below(CHAINS))}, 0,
              end);
    }
    event_schedule(user, world.now_ns + below((50 * MILLISECOND) >> below(10)));
}
