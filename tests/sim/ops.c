/* Steps each operation as the control thread does: again, after its copy, or when it is woken. */
#include "tests/sim/ops.h"

#include <stdlib.h>

#include "sidecar/store/ops/checks.h"
#include "tests/sim/origins.h"

static void advance(struct sim_event *event);

static void name_blocks(struct op *op)
{
    const struct model *model = &models[op->asked.model];
    uint32_t *block = op->blocks;
    for (const struct model_group *group = model->groups;
         group < model->groups + model->group_count; group++) {
        uint32_t first = op->asked.first / group->span, end = op->asked.end / group->span;
        for (uint32_t at = first; at < end; at++) {
            bool is_too_old = group->window && at + group->window < end;
            *block++ = op->asked.kind == LOAD && is_too_old ? NO_BLOCK : at - first;
        }
    }
}

static void add_annexes(struct op *op)
{
    op->request.save.annexes = op->annexes =
        must_calloc(op->request.key_count * (size_t)LONGEST_ANNEX_BYTES + 1);
    op->request.save.annex_ends = op->annex_ends;
    for (uint32_t i = 0, end = 0; i < op->request.key_count; i++)
        op->annex_ends[i] = end += annex_of_key(op->keys[i], op->annexes + end);
}

static struct save_terms terms_of(const struct host *host, uint32_t chain)
{
    const char *tag = class_tag(chain_class(chain));
    return (struct save_terms){tag, tag ? (uint32_t)strlen(tag) : 0,
                               class_ttl_ms(chain_class(chain)), true, host->erasures.count};
}

struct op *op_begin(struct host *host, struct question asked)
{
    struct op *op = must_calloc(sizeof *op);
    op->asked = asked;
    for (uint32_t at = asked.first; at < asked.end; at++)
        op->keys[at - asked.first] = chain_key(asked.chain, at);
    name_blocks(op);
    op->parent = chain_key(asked.chain, asked.first - 1);
    op->request = (struct request){
        .member = host->members[asked.model][asked.shard],
        .keys = op->keys,
        .parent = asked.names_parent && asked.first ? &op->parent : NULL,
        .blocks = op->blocks,
        .key_count = asked.end - asked.first,
        .lease = asked.lease,
        .deadline_ns = asked.has_deadline ? asked.deadline_ns : NEVER,
        .save = terms_of(host, asked.chain),
        .hint = asked.hint,
        .is_ram_only = asked.is_ram_only,
    };
    if (asked.kind == SAVE && world.has_annexes && !world.is_calm && below(4))
        add_annexes(op);
    host->op_counts[asked.model]++;
    TAILQ_INSERT_TAIL(&host->ops, op, link);
    event_add(&op->event, (struct sim_event){advance, host, true}, soon_unless_stalled());
    return op;
}

static void note_beginning(const struct host *host, struct op *op)
{
    op->began_ns = world.now_ns;
    if (op->asked.kind == SAVE)
        op->save_number = origins_add(host, op->request.save.era);
    if (op->asked.kind == LOAD)
        op->erased = host->erased;
}

static enum step step_store(struct host *host, struct op *op)
{
    int budget = below(2) ? WHOLE_BUDGET : 1 + (int)below(12);
    if (op_searches(op))
        return search_step(host, op, budget);
    if (op->asked.kind == LOAD)
        return store_load(host->store, &op->request, &budget);
    if (op->asked.kind == SAVE)
        return store_save(host->store, &op->request, &budget);
    store_release(host->store, op->request.member, op->request.lease);
    return STEP_DONE;
}

static void start_waiting(struct op *op)
{
    const struct request *request = &op->request;
    PROMISE(6,
            world.now_ns < request->wake_ns &&
                request->wake_ns <= check_deadline(request->deadline_ns, op->began_ns),
            "an operation waits past its deadline");
    PROMISE(6, !op_searches(op) || !request->is_cancelled, "a cancelled search waits");
    counts.waiting_saves += op->asked.kind == SAVE;
    op->is_waiting = true;
    event_schedule(&op->event, request->wake_ns);
    if (op->asked.is_cancelled && !request->is_cancelled)
        event_hasten(&op->event, op->asked.cancel_ns);
}

static void end(struct host *host, struct op *op)
{
    uint64_t *const cancelled[RELEASE] = {&counts.cancelled_probes, &counts.cancelled_prefetches,
                                          &counts.cancelled_lookups, &counts.cancelled_loads,
                                          &counts.cancelled_saves};
    PROMISE(1, op->request.outcome != OUTCOME_OUTSIDE_LEASE, "a hit lacks a block that it needs");
    if (op->request.outcome == OUTCOME_CANCELLED && op->request.is_cancelled && op->steps > 1)
        ++*cancelled[op->asked.kind];
    TAILQ_REMOVE(&host->ops, op, link);
    if (op->asked.answer)
        *op->asked.answer = op->request;
    if (op->asked.ended && !host->is_dying)
        op->asked.ended(host, op);
    host->op_counts[op->asked.model]--;
    event_remove(&op->event);
    free(op->annexes);
    free(op);
}

static void advance(struct sim_event *event)
{
    struct op *op = CONTAINER_OF(event, struct op, event);
    struct host *host = event->host;
    struct request *request = &op->request;
    op->is_waiting = false;
    request->is_cancelled = op->asked.is_cancelled && world.now_ns >= op->asked.cancel_ns;
    if (host->is_dying)
        request->deadline_ns = MIN(request->deadline_ns, 1); /* long past */
    if (op->steps == 0)
        note_beginning(host, op);
    enum step step = step_store(host, op);
    op->steps++;
    if (step == STEP_AGAIN)
        event_schedule(event, soon());
    else if (step == STEP_WAIT)
        start_waiting(op);
    else if (step == STEP_COPY)
        copier_submit(op);
    else
        end(host, op);
}

void ops_wake_waiting(struct host *host)
{
    struct op *op;
    TAILQ_FOREACH (op, &host->ops, link) {
        if (op->is_waiting)
            event_hasten(&op->event, soon());
        op->is_waiting = false;
    }
}
