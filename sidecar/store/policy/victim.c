/* Which block a full share evicts. */
#include <math.h>

#include "sidecar/store/policy/state.h"

/* Of the turnover: so long may a block wait for the SSD in a burst, however little it is worth. */
#define UNWRITTEN_DIVISOR 4
#define VALUE_LIFE_DIVISOR 64 /* likewise: so long a value serves other turns of its class */
#define VALUE_COST 4
#define ALWAYS_STORED_DIVISOR 64 /* of the share: so much of a prompt is never declined */

static bool is_incomplete(const struct block *block)
{
    return block_state(block) == BLOCK_FILLING && !block->pins;
}

/* What was learnt does not hold for a model that has been idle for a whole turnover. */
static bool is_of_idle_model(const struct policy *policy, const struct share_policy *share,
                             const struct block *block)
{
    return share->admitted_pages - policy->active_at[block->kind >> GROUP_BITS] >
           share->share->page_limit;
}

static struct worth learnt_value(const struct policy *policy, struct share_policy *share,
                                 const struct reuse_class *reuse_class, unsigned step)
{
    struct valuation *last = &share->valuations[step];
    if (share->line.now >= last->until ||
        memcmp(&last->reuse_class, reuse_class, sizeof *reuse_class) != 0)
        *last = (struct valuation){share->line.now + 1 + turnover_of(share) / VALUE_LIFE_DIVISOR,
                                   policy->eviction->value(share->learnt->state, reuse_class, step),
                                   *reuse_class};
    return last->worth;
}

static struct worth value_of(struct policy *policy, struct share_policy *share,
                             const struct block *block)
{
    const struct turn *turn = timeline_turn(&share->line, block->used_at);
    uint64_t age = share->line.now - block->used_at;
    bool is_unwritten = !policy->writes.is_on_evict && block->flags & BLOCK_ONLY_IN_RAM;
    if (is_incomplete(block)) /* its other shards are on their way, or --shard-timeout ends it */
        return (struct worth){INFINITY};
    if (!turn || block->place == PLACE_FINISHED || is_of_idle_model(policy, share, block))
        return (struct worth){0};
    if (age <= (is_unwritten ? turnover_of(share) / UNWRITTEN_DIVISOR : spared_age(share)))
        return (struct worth){INFINITY};
    return learnt_value(policy, share, &turn->reuse_class, age_step(age));
}

float policy_value(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    return has_learnt(policy, share) ? value_of(policy, share, block).value : 0;
}

/* A float's exponent and three more bits are its logarithm. No value is above 2. */
static unsigned queue_for(float value)
{
    const float most = 2;
    uint32_t bits, top;
    memcpy(&bits, &value, sizeof bits);
    memcpy(&top, &most, sizeof top);
    if (bits > top)
        return QUEUE_SPARED;
    return QUEUE_SPARED - 1 - MIN((top - bits) >> 20, QUEUE_SPARED - 1U - QUEUE_LOWEST);
}

static void revalue(struct policy *policy, struct share_policy *share, struct turn *turn)
{
    if (!turn->blocks.coldest) {
        timeline_enqueue(&share->line, turn, QUEUE_NONE);
        return;
    }
    struct worth worth = value_of(policy, share, block_at(policy->blocks, turn->blocks.coldest));
    turn->valued_step = (uint8_t)age_step(timeline_age(&share->line, turn));
    turn->last_step = (uint8_t)worth.last_step;
    timeline_enqueue(&share->line, turn, queue_for(worth.value));
}

/* Turns are valued only here, so a share that evicts nothing pays nothing for it. */
struct block_order *least_valuable(struct policy *policy, struct share_policy *share, int *budget)
{
    struct timeline *line = &share->line;
    struct block_order *oldest = timeline_oldest(line, budget);
    if (!oldest || oldest == &line->ancient || !has_learnt(policy, share) || is_behind_lru(share) ||
        is_of_idle_model(policy, share, block_at(policy->blocks, oldest->coldest)))
        return oldest;
    turns_catch_up(policy);
    for (; *budget > 0; *budget -= VALUE_COST) {
        uint32_t next = line->queues[QUEUE_UNVALUED].first;
        while (!next && line->lowest_queue < QUEUE_SPARED &&
               !(next = line->queues[line->lowest_queue].first))
            line->lowest_queue++;
        if (!next)
            return oldest;
        struct turn *turn = &line->turns[next - 1];
        if (turn->queue != QUEUE_UNVALUED && turn->blocks.coldest &&
            turn->valued_step == age_step(timeline_age(line, turn)) &&
            !is_incomplete(block_at(policy->blocks, turn->blocks.coldest)))
            return &turn->blocks;
        revalue(policy, share, turn);
    }
    return NULL;
}

static uint32_t next_victim(struct policy *policy, struct share_policy *share, bool is_by_age,
                            int *budget)
{
    struct timeline *line = &share->line;
    for (; *budget > 0; --*budget) {
        const struct block_order *order = line->reclaimable.coldest ? &line->reclaimable
                                          : line->finished.coldest  ? &line->finished
                                          : line->leaving.coldest   ? &line->leaving
                                          : is_by_age               ? timeline_oldest(line, budget)
                                                      : least_valuable(policy, share, budget);
        if (!order)
            return 0;
        const struct block *block = block_at(policy->blocks, order->coldest);
        if (!block->pins && !waits_for_children(block))
            return order->coldest;
        order_remove(line, order->coldest);
    }
    return 0;
}

uint32_t policy_victim(struct policy *policy, const struct share *share, int *budget)
{
    return next_victim(policy, &policy->shares[share->number], false, budget);
}

/* Blocks reach the SSD only through RAM, so with one it matters only what has yet to be written. */
bool policy_declines(struct policy *policy, const struct space *space, uint64_t number,
                     uint32_t pages, int *budget)
{
    struct share_policy *share = &policy->shares[space->share->number];
    struct turn *turn = timeline_turn(&share->line, number);
    if (!turn || turn->is_declined)
        return turn != NULL;
    if (turn->pages < space->share->page_limit / ALWAYS_STORED_DIVISOR ||
        (policy->writes.ids && !policy->writes.is_on_evict) ||
        space->share->page_limit - space->share->pages >= pages || !has_learnt(policy, share) ||
        is_behind_lru(share))
        return false;
    uint32_t id = next_victim(policy, share, false, budget);
    const struct block *victim = block_at(policy->blocks, id);
    const struct turn *other = timeline_turn(&share->line, victim->used_at);
    if (share->winner == number && share->loser == victim->used_at)
        return false;
    if (!id || !other || is_expendable(victim) ||
        (policy->writes.ids && !(victim->flags & BLOCK_ONLY_IN_RAM)) ||
        value_of(policy, share, victim).value == 0)
        return false;
    struct worth lost = learnt_value(policy, share, &other->reuse_class,
                                     age_step(timeline_age(&share->line, other)));
    struct worth gained = learnt_value(policy, share, &turn->reuse_class,
                                       age_step(timeline_age(&share->line, turn) + 1));
    turn->is_declined = queue_for(gained.value) < queue_for(lost.value);
    share->winner = number;
    share->loser = victim->used_at;
    return turn->is_declined;
}

/* What a policy has learnt of single evictions does not hold for half of a share at once. */
uint32_t policy_oldest(struct policy *policy, const struct share *share, int *budget)
{
    return next_victim(policy, &policy->shares[share->number], true, budget);
}
