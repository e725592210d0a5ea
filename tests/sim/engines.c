/*
 * Engines may probe and prefetch a prompt, then look it up, load the hit, and save the rest. They
 * may forget or cancel any part of that, compute the prompt without waiting for its hit, give
 * any hint, and retire.
 */
#include "tests/sim/ops.h"

#define MAX_OPS 12 /* of a model on a host, beyond which no prompt begins */
#define SHORT_PROMPT_KEYS 8
#define LONG_CHAINS 2 /* few, so that the SSD holds them whole */

void engine_attach(struct host *host, uint32_t m)
{
    struct error error;
    for (uint32_t shard = 0; shard < models[m].shard_count; shard++) {
        const struct attach_spec *spec = model_memory(&models[m], shard).spec;
        int code =
            store_join(host->store, models[m].tenant, spec, &host->members[m][shard], &error);
        PROMISE(7, code == 0, "an engine was refused: %s", error.text);
    }
    models[m].id = *store_view_member(host->members[m][0]).instance.namespace_id;
}

static void detach(struct host *host, uint32_t m)
{
    for (uint32_t shard = 0; shard < models[m].shard_count; shard++) {
        store_leave(host->store, host->members[m][shard]);
        host->members[m][shard] = NULL;
    }
}

void engine_retire(struct host *host, uint32_t m)
{
    store_retire(host->store, host->members[m][0]);
    detach(host, m);
}

void engines_attach(struct host *host)
{
    for (uint32_t m = 0; m < MODELS; m++) {
        if (!host->members[m][0])
            engine_attach(host, m);
    }
}

void engines_detach(struct host *host)
{
    for (uint32_t m = 0; m < MODELS; m++) {
        if (host->members[m][0])
            detach(host, m);
    }
}

/* With a deadline of any length, or none, or one of 0; and perhaps to be cancelled. */
static struct op *ask(struct host *host, struct question asked)
{
    asked.has_deadline = below(16);
    asked.deadline_ns = below(16) ? world.now_ns + (SECOND >> below(16)) : 0;
    asked.is_cancelled = below(12) == 0;
    asked.cancel_ns = world.now_ns + below((10 * MILLISECOND) >> below(8));
    asked.is_ram_only = asked.kind == LOOKUP && below(8) == 0;
    return op_begin(host, asked);
}

/* Without their parents, the chunks of a prompt that is larger than the pool all reach the SSD. */
static void save(struct host *host, const struct question *prompt, uint32_t first)
{
    const struct model *model = &models[prompt->model];
    uint32_t step = model_key_step(model);
    struct question chunk = {SAVE, prompt->model, prompt->chain, .names_parent = below(4)};
    for (chunk.first = first; chunk.first < prompt->end; chunk.first = chunk.end) {
        uint32_t keys = step * (1 + below(SHORT_PROMPT_KEYS / step));
        chunk.end = MIN(chunk.first + keys, prompt->end);
        for (chunk.shard = 0; chunk.shard < model->shard_count; chunk.shard++) {
            if (below(32))
                ask(host, chunk);
        }
    }
}

static void follow_lookup(struct host *host, const struct op *lookup)
{
    uint32_t hit = lookup->request.count;
    struct question next = {LOAD,
                            lookup->asked.model,
                            lookup->asked.chain,
                            .end = hit,
                            .lease = lookup->request.lease,
                            .looked_up_ns = lookup->began_ns};
    for (; hit > 0 && next.shard < models[next.model].shard_count; next.shard++) {
        if (below(8))
            ask(host, next);
    }
    save(host, &lookup->asked, hit);
    next = (struct question){RELEASE, next.model, .lease = next.lease};
    for (uint32_t times = below(64) ? 1 + !below(8) : 0; hit > 0 && times > 0; times--)
        event_schedule(&op_begin(host, next)->event, soon() + 100 * MICROSECOND);
}

static void follow_search(struct host *host, const struct op *op)
{
    struct question next = op->asked;
    if (next.kind == LOOKUP) {
        follow_lookup(host, op);
    } else if (below(4)) {
        next.kind = below(2) ? next.kind + 1 : LOOKUP;
        ask(host, next);
    }
}

static void hint(struct host *host, struct question prompt)
{
    prompt.kind = PREFETCH;
    prompt.ended = NULL;
    do {
        prompt.hint.flags = below(ALL_HINT_FLAGS + 1);
        prompt.hint.keep_ns =
            prompt.hint.flags & HINT_FLAG_KEEP && below(4) ? TIMEOUT_NS >> below(12) : 0;
    } while (hint_conflict(prompt.hint.flags, prompt.hint.keep_ns));
    ask(host, prompt);
}

static void begin_prompt(struct host *host, uint32_t m)
{
    uint32_t step = model_key_step(&models[m]);
    uint32_t longest = below(4) ? SHORT_PROMPT_KEYS : CHAIN_KEYS;
    uint32_t chain = below(1 + below(longest == CHAIN_KEYS ? LONG_CHAINS : CHAINS));
    struct question prompt = {below(2) ? LOOKUP : below(LOOKUP), m, chain,
                              .end = step * (1 + below(longest / step)), .ended = follow_search};
    ask(host, prompt);
    if (below(6) == 0)
        hint(host, prompt);
    if (below(8) == 0)
        save(host, &prompt, step * below(prompt.end / step));
    if (below(8) == 0) {
        prompt.kind = PREFETCH + below(2);
        ask(host, prompt);
    }
}

static void act(struct host *host, uint32_t m)
{
    if (!host->members[m][0]) {
        if (below(4) == 0)
            engine_attach(host, m);
    } else if (host->op_counts[m] == 0 && below(64) == 0) {
        bool retires = below(2);
        counts.retirements += retires;
        (retires ? engine_retire : detach)(host, m);
    } else if (host->op_counts[m] < MAX_OPS) {
        begin_prompt(host, m);
    }
}

void engines_act(struct sim_event *user)
{
    if (world.is_calm)
        return;
    for (uint32_t prompts = below(8) ? 1 : 1 + below(6); prompts > 0; prompts--)
        act(user->host, below(MODELS));
    event_schedule(user, world.now_ns + below((50 * MILLISECOND) >> below(10)));
}
