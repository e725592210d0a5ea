/*
 * What the read scheduler sends to the sources. Every batch is checked as it leaves: for whom it
 * is, whom it passes, and what it leaves of the pool.
 */
#include "sidecar/store/ops/search.h"
#include "tests/sim/ops.h"
#include "tests/sim/tasks.h"

#define PEERS TENANTS /* they take turns as one more tenant */
#define LARGEST_BLOCK_PAGES 3

static const struct search *search_of(const struct op *op)
{
    return op_searches(op) ? op->request.state.search : NULL;
}

static uint32_t tenant_of(const struct op *op)
{
    return op ? models[op->asked.model].tenant : PEERS;
}

/* NULL if it is for a peer, or for a drain. */
static struct op *sender_of(const struct host *host, const struct read_batch *batch)
{
    struct op *op;
    TAILQ_FOREACH (op, &host->ops, link) {
        if (search_of(op) && &search_of(op)->stream == batch->stream)
            break;
    }
    return op;
}

static uint32_t queue_length(const struct host *host, const struct op *waiter)
{
    uint32_t length = waiter->asked.kind == PREFETCH && task_is_running(host, TASK_TAKEOVER);
    const struct op *op;
    TAILQ_FOREACH (op, &host->ops, link)
        length += search_of(op) && search_of(op)->stream.waits_at == waiter->wait.holder &&
                  op->asked.kind == waiter->asked.kind && tenant_of(op) == tenant_of(waiter);
    return length;
}

/* A search that has moved on, or has turned from peers to the SSD, has begun another wait. */
void batches_note_waits(struct host *host)
{
    struct op *op;
    TAILQ_FOREACH (op, &host->ops, link) {
        const struct search *search = search_of(op);
        struct queue_wait *wait = &op->wait;
        if (!search || !search->stream.waits_at) {
            wait->holder = NULL;
        } else if (wait->holder != search->stream.waits_at ||
                   wait->position != search->at.position || wait->group != search->at.group ||
                   wait->remote_deadline_ns != search->remote_deadline_ns) {
            *wait = (struct queue_wait){search->stream.waits_at, search->at.position,
                                        search->at.group, search->remote_deadline_ns};
            wait->place = queue_length(host, op);
        }
    }
}

/*
 * Tenants take turns, and so do the searches of a tenant. So a search that is third in its tenant's
 * queue is served before any tenant has had a fourth batch, however much the others have to read.
 */
static void check_whom_it_passes(struct host *host, const struct read_batch *batch,
                                 const struct op *sender)
{
    bool is_for_drain = !sender && batch->holder->source->is_remote;
    enum op_kind kind = sender ? sender->asked.kind : is_for_drain ? PREFETCH : LOOKUP;
    struct op *op;
    batches_note_waits(host);
    TAILQ_FOREACH (op, &host->ops, link) {
        if (op->wait.holder != batch->holder)
            continue;
        FAIRNESS(kind == LOOKUP || op->asked.kind == PREFETCH, "a prefetch passed a lookup");
        counts.passed_prefetches += op->asked.kind != kind;
        if (op->asked.kind != kind || is_for_drain)
            continue;
        bool is_same_tenant = tenant_of(op) == tenant_of(sender);
        FAIRNESS(++op->wait.batches[tenant_of(sender)] <= op->wait.place,
                 "a search lost its turn to %s tenant", is_same_tenant ? "its own" : "another");
        ++*(is_same_tenant ? &counts.turns_within_a_tenant : &counts.turns_between_tenants);
    }
}

static void check_it_is_wanted(struct op *sender)
{
    const struct request *request = &sender->request;
    SAFETY(sender->asked.kind != PROBE && !request->is_ram_only,
           "a probe or a RAM-only lookup started a read");
    SAFETY(!request->is_cancelled, "a cancelled search started a read");
    /* One turn, which may send a batch to each holder, is given even to a search that is late. */
    if (sender->batches++ == 0)
        sender->first_batch_ns = world.now_ns;
    SAFETY(world.now_ns < request->deadline_ns || world.now_ns == sender->first_batch_ns ||
               !request->deadline_ns,
           "a search started a read after its deadline");
}

/* What the turn may have found in RAM, and pinned, after it had decided on this block's read. */
static uint32_t pages_found_after(const struct search *search, const struct batch_block *block)
{
    uint32_t pages = 0, keys_before = block->at * search_group(search, block->group)->span;
    for (uint32_t g = 0; g < search->lease->group_count; g++) {
        const struct lease_group *entries = &search->lease->groups[g];
        for (uint32_t at = keys_before / search_group(search, g)->span; at < entries->end; at++) {
            if (entries->blocks[at] && !(entries->blocks[at] & COMING))
                pages += search_group(search, g)->pages;
        }
    }
    return pages;
}

static void check_saves_keep_their_part(const struct search *search, const struct read_batch *batch)
{
    const struct share *share = search->space->share;
    FAIRNESS(share->pinned_pages - pages_found_after(search, &batch->blocks[batch->count - 1]) <=
                 share->page_limit - share->page_limit / 8,
             "a read took the part of the pool that is kept for saves");
}

void batches_check(struct host *host, const struct read_batch *batch)
{
    struct op *sender = sender_of(host, batch);
    PROMISE(6, batch->holder->pages_out < host->page_count / 4 + LARGEST_BLOCK_PAGES,
            "one holder has more than a quarter of the pool in flight");
    check_whom_it_passes(host, batch, sender);
    if (!sender)
        return;
    check_it_is_wanted(sender);
    check_saves_keep_their_part(search_of(sender), batch);
}
