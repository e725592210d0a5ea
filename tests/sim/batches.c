/*
 * What the read scheduler sends to the sources. Every batch is checked as it leaves: for whom it
 * is, whom it passes, and what it leaves of the pool.
 */
#include "sidecar/store/ops/search.h"
#include "tests/sim/ops.h"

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

/* NULL if it is for a peer. */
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
    uint32_t length = 0;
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
    enum op_kind kind = sender ? sender->asked.kind : LOOKUP;
    struct op *op;
    batches_note_waits(host);
    TAILQ_FOREACH (op, &host->ops, link) {
        if (op->wait.holder != batch->holder)
            continue;
        FAIRNESS(kind == LOOKUP || op->asked.kind == PREFETCH, "a prefetch passed a lookup");
        counts.passed_prefetches += op->asked.kind != kind;
        if (op->asked.kind != kind)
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

/* Blocks that this event found in RAM are left out: they may have been pinned after the last read.
 */
static void check_saves_keep_their_part(const struct host *host, const struct share *share)
{
    const struct blocks *blocks = &host->store->blocks;
    uint64_t pages = 0;
    for (uint32_t id = 1; id < blocks_slot_count(blocks); id++) {
        const struct block *block = block_at(blocks, id);
        if (promises_share_of(host, id) != share || !promises_is_pinned(block))
            continue;
        if (block_is_being_read(block) || host->pinned_pages >> block->first.page & 1)
            pages += block_pages(blocks, id);
    }
    FAIRNESS(pages <= share->page_limit - share->page_limit / 8,
             "a read took the part of the pool that is kept for saves");
}

void batches_check(struct host *host, const struct read_batch *batch)
{
    struct op *sender = sender_of(host, batch);
    PROMISE(6, batch->holder->pages_out < world.page_count / 4 + LARGEST_BLOCK_PAGES,
            "one holder has more than a quarter of the pool in flight");
    check_whom_it_passes(host, batch, sender);
    if (!sender)
        return;
    check_it_is_wanted(sender);
    check_saves_keep_their_part(host, search_of(sender)->space->share);
}
