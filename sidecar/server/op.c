#include "sidecar/server/op.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"
#include "shmipc/claim.h"
#include "sidecar/server/arguments.h"

/* In blocks' worth of work. A turn takes some tens of microseconds. */
#define TURN_BUDGET 4096
#define ENTRY_COST 128

#define COUNT(client, name, amount)                                                                \
    ((client)->counters.name += (amount),                                                          \
     (client)->control->tenants[(client)->tenant].counters.name += (amount))

struct op {
    TAILQ_ENTRY(op) link;
    struct client *client;
    struct submission entry;
    int64_t began_ns, copy_began_ns;
    struct arguments arguments;
    bool in_store; /* from then on only the store may end it, as it may hold pins */
    struct request request;
    struct copy_job job;
    struct event event;
};

static void answer(struct client *client, struct completion completion)
{
    ipc_ring_push(&client->completions, &completion, sizeof completion);
    doorbell_wake_client(client->channel, client->bell_fd);
    COUNT(client, operations, 1);
    COUNT(client, cancelled_operations, completion.outcome == OUTCOME_CANCELLED);
}

static void count_lookup(struct client *client, uint32_t keys, const struct completion *completion)
{
    COUNT(client, lookup_keys, keys);
    COUNT(client, hit_keys, completion->count);
    COUNT(client, ram_hit_blocks, completion->hit_blocks[HIT_RAM]);
    COUNT(client, ssd_hit_blocks, completion->hit_blocks[HIT_SSD]);
    COUNT(client, peer_ram_hit_blocks, completion->hit_blocks[HIT_PEER_RAM]);
    COUNT(client, peer_ssd_hit_blocks, completion->hit_blocks[HIT_PEER_SSD]);
}

static void record(const struct op *op, const struct completion *completion)
{
    struct client *client = op->client;
    struct journal *journal = &client->control->journal;
    int64_t now_ns = op->began_ns + (int64_t)completion->elapsed_ns;
    histogram_add(&journal->latencies[op->entry.opcode], now_ns - op->began_ns);
    COUNT(client, operation_microseconds, (uint64_t)((now_ns - op->began_ns) / MICROSECOND));
    if (op->entry.opcode == OP_LOOKUP && op->in_store)
        count_lookup(client, op->entry.count, completion);
    if (op->in_store)
        tap_note(&client->control->tap, &client->tapped, op->entry.opcode, &op->request, now_ns);
    if (!journal_is_followed(journal, now_ns))
        return;
    struct journal_entry entry = {
        .began_ns = op->began_ns,
        .copy_began_ns = op->copy_began_ns,
        .ended_ns = now_ns,
        .client = client->id,
        .bytes = op->copy_began_ns ? op->job.plan.bytes : 0,
        .tenant = client->tenant,
        .opcode = op->entry.opcode,
        .keys = op->entry.count,
        .completion = *completion,
    };
    text_copy(entry.instance, sizeof entry.instance, client->spec.instance);
    journal_add(journal, &entry);
}

static void describe_probe(const struct request *request, struct completion *completion)
{
    completion->ram_count = request->probe.ram_count;
    completion->expected_ns = (uint64_t)request->probe.expected_ns;
    for (unsigned source = 0; source < HIT_SOURCES; source++)
        completion->hit_pages[source] = (uint32_t)MIN(request->probe.pages[source], UINT32_MAX);
}

static void finish(struct op *op, enum outcome outcome)
{
    struct client *client = op->client;
    if (outcome == OUTCOME_CANCELLED && client->closing)
        outcome = OUTCOME_CLOSING;
    struct completion completion = {op->entry.id, outcome, op->request.count, {op->request.lease}};
    memcpy(completion.hit_blocks, op->request.hit_blocks, sizeof completion.hit_blocks);
    if (op->entry.opcode == OP_PROBE)
        describe_probe(&op->request, &completion);
    completion.elapsed_ns = (uint64_t)(clock_now_ns() - op->began_ns);
    completion.found = op->request.found;
    answer(client, completion);
    record(op, &completion);
    client->slot_busy[op->entry.id % IPC_RING_SLOTS] = false;
    client->ops_in_flight--;
    client->argument_bytes -= op->entry.args_bytes;
    arguments_free(&op->arguments);
    free(op);
}

static void make_runnable(struct op *op)
{
    TAILQ_INSERT_TAIL(&op->client->runnable, op, link);
    control_poll_client(op->client);
}

/* ---- Copies. The three hooks run on a worker's thread. ---- */

static bool copy_may_start(struct copy_job *job)
{
    struct op *op = CONTAINER_OF(job, struct op, job);
    if (op->client->closing || !claim_take(op->client->channel, op->entry.id, CLAIM_STARTED))
        return false;
    op->copy_began_ns = clock_now_ns();
    return true;
}

static void copy_progressed(struct copy_job *job, uint32_t layers_done)
{
    const struct op *op = CONTAINER_OF(job, struct op, job);
    /* Pairs with the client's acquire, after which it reads those layers. */
    atomic_store_explicit(&claim_slot(op->client->channel, op->entry.id)->layers_done, layers_done,
                          memory_order_release);
    doorbell_wake_client(op->client->channel, op->client->bell_fd);
}

static void deliver_copy_end(struct event *event)
{
    struct op *op = CONTAINER_OF(event, struct op, event);
    op->request.outcome = op->job.outcome;
    op->client->copies_in_flight--;
    if (op->job.outcome == OUTCOME_NOT_PINNED)
        control_expel(op->client, -ENXIO, &(struct error){"its GPU cannot reach the whole pool"});
    if (op->job.outcome == OUTCOME_DONE && op->job.direction == COPY_LOAD)
        COUNT(op->client, loaded_bytes, op->job.plan.bytes);
    else if (op->job.outcome == OUTCOME_DONE)
        COUNT(op->client, saved_bytes, op->job.plan.bytes);
    make_runnable(op);
}

static void copy_ended(struct copy_job *job)
{
    struct op *op = CONTAINER_OF(job, struct op, job);
    event_queue_post(&op->client->control->events, &op->event, deliver_copy_end);
}

static void start_copy(struct op *op)
{
    static const struct copy_hooks hooks = {copy_may_start, copy_progressed, copy_ended};
    struct client *client = op->client;
    enum copy_direction direction = op->entry.opcode == OP_LOAD ? COPY_LOAD : COPY_SAVE;
    op->job = (struct copy_job){
        .hooks = &hooks,
        .layout = &client->layout,
        .transfer = &op->request.transfer,
        .direction = direction,
        .by_layer = op->entry.flags & SUBMIT_BY_LAYER,
    };
    if (client->copies_in_flight++ == 0)
        client->flows[direction].moved_ns = client->control->now_ns;
    copy_queue_submit(client->queues[direction], &client->flows[direction], &op->job);
}

/* ---- Stepping ---- */

/* STEP_DONE with an outcome other than OUTCOME_DONE means that the store must not see it. */
static enum step prepare(struct op *op, int *budget)
{
    struct client *client = op->client;
    if (client->closing || claim_read(client->channel, op->entry.id) == CLAIM_CANCELLED) {
        op->request.outcome = OUTCOME_CANCELLED;
        return STEP_DONE;
    }
    struct error error;
    int code = arguments_read(&op->arguments, &op->entry, &client->spec, client->channel,
                              &op->request, budget, &error);
    if (code == -EPROTO)
        control_expel(client, -EPROTO, &error);
    if (code == -EPROTO || code == -ENOMEM)
        op->request.outcome = code == -EPROTO ? OUTCOME_CLOSING : OUTCOME_NO_MEMORY;
    op->in_store = code == 0;
    return code == -EAGAIN ? STEP_AGAIN : STEP_DONE;
}

/*
 * The store's clock is a little behind. On it, a lookup that was given no time would seem to have
 * some left, and would ask the directory only to give up at once.
 */
static int64_t deadline_of(const struct op *op)
{
    int64_t timeout_ns = op->entry.timeout_ns;
    return timeout_ns >= 0 && timeout_ns < MICROSECOND ? 0 : clock_after(op->began_ns, timeout_ns);
}

static enum step step(struct op *op, int *budget)
{
    static enum step (*const steps[OP_COUNT])(struct store *, struct request *, int *) = {
        [OP_PROBE] = store_probe, [OP_PREFETCH] = store_prefetch, [OP_LOOKUP] = store_lookup,
        [OP_SAVE] = store_save,   [OP_LOAD] = store_load,         [OP_HINT] = store_hint,
    };
    struct store *store = op->client->control->store;
    if (!op->in_store) {
        enum step prepared = prepare(op, budget);
        if (!op->in_store)
            return prepared;
    }
    if (op->client->closing)
        op->request.deadline_ns = MIN(op->request.deadline_ns, 1); /* long past */
    if (opcode_searches(op->entry.opcode) &&
        claim_read(op->client->channel, op->entry.id) == CLAIM_CANCELLED)
        op->request.is_cancelled = true;
    return steps[op->entry.opcode](store, &op->request, budget);
}

static void start_waiting(struct control *control, struct op *op)
{
    TAILQ_INSERT_TAIL(&control->waiting, op, link);
    control->waiting_until_ns = MIN(control->waiting_until_ns, op->request.wake_ns);
}

static void advance(struct op *op, int *budget)
{
    struct client *client = op->client;
    enum step next = step(op, budget);
    if (next == STEP_AGAIN)
        return;
    TAILQ_REMOVE(&client->runnable, op, link);
    if (next == STEP_COPY)
        start_copy(op);
    else if (next == STEP_WAIT)
        start_waiting(client->control, op);
    else
        finish(op, op->request.outcome);
}

/* ---- Taking entries ---- */

static int begin_request(struct client *client, const struct submission *entry, struct error *error)
{
    int code = arguments_check(entry, &client->spec, error);
    if (code != 0)
        return code;
    if (client->argument_bytes + entry->args_bytes > ARENA_BYTES)
        return FAIL(error, EPROTO, "the arguments in flight add up to more than the arena");
    struct op *op = calloc(1, sizeof *op);
    if (!op) {
        answer(client, (struct completion){.id = entry->id, .outcome = OUTCOME_NO_MEMORY});
        return 0;
    }
    op->client = client;
    op->entry = *entry;
    op->began_ns = clock_now_ns();
    op->request.member = client->member;
    op->request.zone = client->zone;
    op->request.deadline_ns = deadline_of(op);
    op->request.is_ram_only = entry->flags & SUBMIT_RAM_ONLY;
    client->slot_busy[entry->id % IPC_RING_SLOTS] = true;
    client->ops_in_flight++;
    client->argument_bytes += entry->args_bytes;
    TAILQ_INSERT_TAIL(&client->runnable, op, link);
    return 0;
}

static int begin(struct client *client, const struct submission *entry, struct error *error)
{
    if (client->slot_busy[entry->id % IPC_RING_SLOTS])
        return FAIL(error, EPROTO, "operation %" PRIu64 " takes a slot that is in use", entry->id);
    if (entry->opcode < OP_COUNT && entry->flags & ~opcode_flags(entry->opcode))
        return FAIL(error, EPROTO, "flags %#x are unknown for a %s",
                    entry->flags & ~opcode_flags(entry->opcode), opcode_name(entry->opcode));
    switch (entry->opcode) {
    case OP_PROBE:
    case OP_PREFETCH:
    case OP_LOOKUP:
    case OP_HINT:
    case OP_SAVE:
    case OP_LOAD:
        return begin_request(client, entry, error);
    case OP_RELEASE:
        store_release(client->control->store, client->member, entry->lease);
        break;
    case OP_CANCEL:
        client->control->waiting_until_ns = 0; /* each that waits looks at its claim word again */
        break;
    case OP_RETIRE:
        store_retire(client->control->store, client->member);
        break;
    case OP_PING:
        break;
    default:
        return FAIL(error, EPROTO, "opcode %u is unknown", entry->opcode);
    }
    answer(client, (struct completion){.id = entry->id});
    return 0;
}

static bool take_entry(struct client *client)
{
    struct submission entry;
    struct error error;
    if (client->closing)
        return false;
    enum ipc_ring_state state = ipc_ring_pop(&client->submissions, &entry, sizeof entry);
    if (state == IPC_RING_BROKEN)
        error_set(&error, "the submission ring holds an impossible index at position %" PRIu64,
                  client->submissions.position);
    if (state == IPC_RING_BROKEN || (state == IPC_RING_ENTRY && begin(client, &entry, &error) != 0))
        control_expel(client, -EPROTO, &error);
    return state != IPC_RING_EMPTY;
}

/* Entries begin in the ring's order, so a load has its lease before a later release ends it. */
bool ops_take_turn(struct client *client)
{
    int budget = TURN_BUDGET;
    for (; budget > 0; budget -= ENTRY_COST) {
        if (!TAILQ_EMPTY(&client->runnable))
            // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see TAILQ_REMOVE move the head
            advance(TAILQ_FIRST(&client->runnable), &budget);
        else if (!take_entry(client))
            break;
    }
    return budget < TURN_BUDGET;
}

bool ops_resume_waiting(struct control *control)
{
    uint64_t changes = store_changes(control->store);
    if (changes == control->changes_seen && control->now_ns < control->waiting_until_ns)
        return false;
    control->changes_seen = changes;
    control->waiting_until_ns = NEVER;
    bool any = !TAILQ_EMPTY(&control->waiting);
    for (struct op *op; (op = TAILQ_FIRST(&control->waiting));) {
        TAILQ_REMOVE(&control->waiting, op, link);
        make_runnable(op);
    }
    return any;
}
