/* What a step of a probe, a prefetch or a lookup may change, and what its answer must be. */
#include "sidecar/store/ops/search.h"
#include "tests/sim/ops.h"

#define MAX_BATCHES POOL_PAGES

/* What is noted before a step, to be compared after it. */
struct before {
    union slot slots[WATCHED_SLOTS];
    uint32_t slot_count;
    const struct read_batch *batches[MAX_BATCHES]; /* the search's own. No step answers them. */
    uint32_t batch_count;
    bool must_give_way;
};

uint32_t search_expected_hit(const struct host *host, const struct question *asked, uint8_t tiers)
{
    const struct model *model = &models[asked->model];
    uint32_t hit = 0, held[GROUPS] = {0}; /* blocks in a row */
    for (uint32_t end = 1; end <= asked->end; end++) {
        bool is_hit = true;
        for (uint32_t g = 0; g < model->group_count; g++) {
            const struct model_group *group = &model->groups[g];
            struct block_name name = {&model->id, g, chain_key(asked->chain, end - 1)};
            if (end % group->span == 0)
                held[g] = store_tiers_of(host->store, &name) & tiers ? held[g] + 1 : 0;
            if (!group->window && held[g] < end / group->span)
                return hit;
            is_hit &= end % group->span == 0 && held[g] >= MIN(end / group->span, group->window);
        }
        hit = is_hit ? end : hit;
    }
    return hit;
}

static void note(struct before *before, const struct host *host, const struct op *op)
{
    before->slot_count = op->asked.kind == LOOKUP ? 0 : host->image->slots_made;
    memcpy(before->slots, host->image->slots, before->slot_count * sizeof *before->slots);
    before->batch_count = 0;
    const struct read_batch *batch;
    const struct search *search = op->request.state.search;
    before->must_give_way = search && search->must_give_way;
    if (search) {
        LIST_FOREACH (batch, &search->stream.batches, link)
            before->batches[before->batch_count++] = batch;
    }
}

static void check_table_is_unchanged(const struct before *before, const struct host *host)
{
    SAFETY(before->slot_count == host->image->slots_made &&
               memcmp((const char *)before->slots, (const char *)host->image->slots,
                      before->slot_count * sizeof *before->slots) == 0,
           "a probe read, pinned or touched a block");
}

static void check_no_block_was_used(const struct before *before, const struct host *host)
{
    for (uint32_t id = 1; id < before->slot_count; id++) {
        const struct block *was = &before->slots[id].block, *is = &host->image->slots[id].block;
        SAFETY(!block_is_published(was) || !block_is_published(is) ||
                   (was->used_at == is->used_at && was->reuse_class == is->reuse_class),
               "a prefetch counted as a use");
    }
}

static bool is_awaited(const struct host *host, const struct read_batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        uint32_t id = batch->transfer.blocks[i].engine_block; /* 0 once it is answered */
        if (id && host->image->slots[id].block.pins > 1)
            return true;
    }
    return false;
}

/* A deadline of 0 asks for the first reads to go on. */
static void check_reads_left_behind(const struct before *before, const struct host *host,
                                    const struct request *request)
{
    for (uint32_t i = 0; i < before->batch_count; i++) {
        const struct read_batch *batch = before->batches[i];
        bool goes_on = is_awaited(host, batch) || (!request->deadline_ns && !request->is_cancelled);
        SAFETY(goes_on || batch->is_cancelled, "a read that nobody waits for was not cancelled");
        SAFETY(!goes_on || !batch->is_cancelled, "a read was cancelled that is still wanted");
        ++*(goes_on ? &counts.reads_left_running : &counts.cancelled_reads);
    }
}

static void check_lookup(struct host *host, const struct op *op)
{
    const struct request *request = &op->request;
    PROMISE(4, request->count == 0 || request->lease > host->last_lease,
            "a lease's number came twice");
    host->last_lease = MAX(host->last_lease, request->lease);
    counts.ram_hits += request->hit_blocks[HIT_RAM];
    counts.ssd_hits += request->hit_blocks[HIT_SSD];
    counts.peer_ram_hits += request->hit_blocks[HIT_PEER_RAM];
    counts.peer_ssd_hits += request->hit_blocks[HIT_PEER_SSD];
    counts.ram_only_lookups += request->is_ram_only && request->found > request->count;
    counts.hits_beyond_the_pool +=
        request->count > 0 &&
        model_hit_pages(&models[op->asked.model], request->found) > host->page_count;
}

static void check_answer(struct host *host, const struct op *op)
{
    const struct request *request = &op->request;
    PROMISE(1, request->count <= request->found && request->found <= request->key_count,
            "a hit is longer than its question, or than what was found");
    SAFETY(op->asked.kind == LOOKUP || !request->lease, "a probe or a prefetch gave a lease");
    if (op->asked.kind == LOOKUP)
        check_lookup(host, op);
    counts.probed_keys += op->asked.kind == PROBE ? request->count : 0;
    counts.prefetched_batches += op->asked.kind == PREFETCH ? op->batches : 0;
    counts.kept_keys += request->hint.flags & HINT_FLAG_KEEP ? request->count : 0;
    if (op->steps == 0 && !request->is_cancelled && !request->hint.flags &&
        (op->asked.kind == PROBE || !blocks_unverified(&host->store->blocks)))
        PROMISE(
            1, (op->asked.kind == PROBE ? request->probe.ram_count : request->count) == op->ram_hit,
            "an answer from RAM does not follow the hit rule");
}

enum step search_step(struct host *host, struct op *op, int budget)
{
    static enum step (*const verbs[])(struct store *, struct request *, int *) = {
        [PROBE] = store_probe, [PREFETCH] = store_prefetch, [LOOKUP] = store_lookup};
    static struct before before;
    struct request *request = &op->request;
    if (op->steps == 0)
        op->ram_hit = search_expected_hit(host, &op->asked, IN_RAM);
    bool is_immediate = op->steps == 0 && budget == WHOLE_BUDGET &&
                        !blocks_unverified(&host->store->blocks) &&
                        (op->ram_hit == request->key_count || request->is_ram_only);
    note(&before, host, op);
    enum step step =
        (request->hint.flags ? store_hint : verbs[op->asked.kind])(host->store, request, &budget);
    PROMISE(7, !is_immediate || step == STEP_DONE,
            "a search of what is in RAM waited for a disk or a peer");
    if (op->asked.kind == PROBE)
        check_table_is_unchanged(&before, host);
    if (op->asked.kind == PREFETCH && !request->hint.flags)
        check_no_block_was_used(&before, host);
    if (step == STEP_DONE) {
        check_reads_left_behind(&before, host, request);
        check_answer(host, op);
        counts.prefetches_that_gave_way += before.must_give_way;
    }
    return step;
}
