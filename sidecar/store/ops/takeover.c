/*
 * A read that lags is made again at another holder. The first read goes on, out of the index, since
 * nothing can stop it, and whichever ends first gives the block.
 */
#include "sidecar/store/ops/choice.h"

/* Another holder takes over if it needs at most this part of the time that was waited already. */
#define WAITED_DIVISOR 2
#define REVIEW_COST 4

static uint32_t entry_at(const struct search *search, uint32_t g, uint32_t at)
{
    return search->lease->groups[g].blocks[at];
}

static void let_go(struct search *search, uint32_t g, uint32_t at)
{
    index_remove(&search->store->blocks.index, entry_id(entry_at(search, g, at)));
    search_set_entry(search, g, at, COMING);
}

void takeover_abandon_remote(struct search *search, uint32_t g, uint32_t at)
{
    const struct block *block = block_at(&search->store->blocks, entry_id(entry_at(search, g, at)));
    if (!block_is_being_read(block) || !(block->flags & BLOCK_FROM_PEER) ||
        !choice_has_remote(search, g, at))
        return;
    let_go(search, g, at);
    for (uint32_t i = 0; search->answered >> i; i++) {
        if (search->answered >> i & 1 && search->queries[i]->source->is_remote)
            query_strike(search->queries[i], g, at, UINT32_MAX);
    }
}

void takeover_by_local_sources(struct search *search, int *budget)
{
    for (uint32_t g = 0; g < search->lease->group_count; g++) {
        for (uint32_t at = 0; at < search->lease->groups[g].end; at++, --*budget) {
            if (entry_at(search, g, at) > COMING && choice_has_timely_local(search, g, at))
                takeover_abandon_remote(search, g, at);
        }
    }
}

/* `taken_pages` are those that this review has already freed, and which will be read first. */
static void take_over_block(struct search *search, struct read_batch *batch, uint32_t i,
                            uint64_t *taken_pages)
{
    uint32_t g = batch->blocks[i].group, at = batch->blocks[i].at;
    uint32_t id = batch->transfer.blocks[i].engine_block; /* 0 once it is answered */
    if (!id || entry_at(search, g, at) != (id | COMING) ||
        !block_is_being_read(block_at(&search->store->blocks, id)) || batch->query->is_pending)
        return;
    /* For a moment the holder that lags counts as a refuser, so the choice is among the others. */
    uint8_t *refuser = &batch->query->groups[g].refusers[at], earlier_refuser = *refuser;
    query_strike(batch->query, g, at, holder_bit(earlier_refuser));
    *refuser = batch->holder_number;
    struct choice other = choice_make(search, g, at, NULL);
    *refuser = earlier_refuser;
    uint64_t pages = *taken_pages + search_group(search, g)->pages;
    if (!other.query || choice_expected_ns(search, &other, pages, NULL) >
                            (search->store->now_ns - batch->sent_ns) / WAITED_DIVISOR)
        return;
    *taken_pages = pages;
    query_strike(batch->query, g, at, holder_bit(batch->holder_number));
    meter_doubt(&batch->holder->meters[batch->path]);
    let_go(search, g, at);
}

/* The holder at which it waits for a turn may have stalled, with the reads of others. */
static bool waits_in_vain(struct search *search)
{
    if (!search->stream.waits_at)
        return false;
    uint32_t g = search->at.group, at = search->at.position / search_group(search, g)->span;
    return choice_make(search, g, at, NULL).holder != search->stream.waits_at;
}

bool takeover_review(struct search *search, int *budget)
{
    uint64_t taken_pages = 0;
    struct read_batch *batch;
    LIST_FOREACH (batch, &search->stream.batches, link) {
        for (uint32_t i = 0; search->store->now_ns >= batch->overdue_ns && i < batch->count; i++) {
            take_over_block(search, batch, i, &taken_pages);
            *budget -= REVIEW_COST;
        }
    }
    return taken_pages > 0 || waits_in_vain(search);
}
