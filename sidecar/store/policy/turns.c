/*
 * The clock, and what becomes of each turn's blocks. Whenever a turn reaches a new age step, the
 * eviction policy learns how much of it came back, and the turn may be due to be valued again.
 *
 * The same counts say what LRU would hold, and so whether it would have hit. A share that has
 * fallen behind LRU evicts as LRU does, until an allowance has made up for that.
 */
#include "base/clock.h"
#include "sidecar/store/policy/state.h"

#define TRUSTED_RETURNS 32
/* Of the turnover: the newest turns are spared, as their other shards and chunks may yet come. */
#define SPARED_DIVISOR 128
/* In a large share, learning from so many turns of each turnover is enough. */
#define SAMPLED_TURNS 2048
/* Pages that were expected and do not come are forgotten over so many turns. */
#define EXPECTED_TURNS 32
/* After so many turns that only hit nothing is being evicted, and one turn in so many is enough. */
#define CALM_TURNS 256
#define CALM_SAMPLE 8
#define FORGOTTEN_AT_ONCE 64
/* So much of the pages that missed may be lost to LRU. It is also the unit of a share's lead. */
#define ALLOWANCE_DIVISOR 1024
/* Of the share. Keeping an old block costs a hit now and pays later, so there must be credit. */
#define CREDIT_DIVISOR 32
#define DEBT_DIVISOR 8
#define LEARNING_DELAY_NS (50 * MICROSECOND)

uint64_t spared_age(const struct share_policy *share)
{
    return turnover_of(share) / SPARED_DIVISOR;
}

bool has_learnt(const struct policy *policy, const struct share_policy *share)
{
    return policy->eviction->value && share->learnt->returns >= TRUSTED_RETURNS;
}

/* ---- LRU's view ---- */

/* What is pinned, such as by a keep, would be no room for LRU either. */
static void follow_lru(struct share_policy *share)
{
    uint32_t room =
        share->share->page_limit - MIN(share->share->pinned_pages, share->share->page_limit / 2);
    for (unsigned i = 0; i < FORGOTTEN_AT_ONCE && share->lru_oldest < share->line.now; i++) {
        const struct turn *oldest = timeline_turn(&share->line, share->lru_oldest);
        uint32_t pages = oldest ? oldest->waiting_pages : 0;
        if (pages && share->lru_pages - pages < room && turnover_of(share) < share->line.mask)
            return;
        share->lru_pages -= pages;
        share->lru_oldest++;
    }
}

static uint32_t pages_that_lru_hits(const struct share_policy *share, uint64_t number,
                                    uint32_t pages)
{
    if (number != share->lru_oldest)
        return number > share->lru_oldest ? pages : 0;
    uint64_t waiting = timeline_turn(&share->line, number)->waiting_pages;
    uint64_t excess = share->lru_pages - MIN(share->lru_pages, share->share->page_limit);
    return (uint32_t)MIN(pages, waiting - MIN(excess, waiting));
}

/* An old lead must not excuse a long loss, nor one bad spell end the learning for good. */
static void add_lead(struct share_policy *share, int64_t amount)
{
    int64_t most = (int64_t)share->share->page_limit * ALLOWANCE_DIVISOR;
    share->lead = MAX(MIN(share->lead + amount, most), -most / DEBT_DIVISOR);
}

bool is_behind_lru(const struct share_policy *share)
{
    return share->lead < -(int64_t)share->share->page_limit * ALLOWANCE_DIVISOR / CREDIT_DIVISOR;
}

/* ---- Pages ---- */

void turn_give(struct share_policy *share, uint64_t number, uint32_t pages)
{
    struct turn *turn = timeline_turn(&share->line, number);
    if (!turn || pages > UINT32_MAX - turn->pages)
        return;
    turn->pages += pages;
    turn->waiting_pages += pages;
    share->lru_pages += number >= share->lru_oldest ? pages : 0;
}

void turn_note_new(struct share_policy *share, uint32_t pages)
{
    add_lead(share, pages);
    share->missed_at = share->line.now;
    share->expected_pages -= MIN(pages, share->expected_pages);
}

void turn_take(struct share_policy *share, uint64_t number, uint32_t id)
{
    struct block *block = block_at(share->line.blocks, id);
    const struct turn *turn = timeline_turn(&share->line, number);
    block->used_at = number & USED_AT_MASK;
    block->reuse_class = (turn ? reuse_class_pack(&turn->reuse_class) : 0) & REUSE_CLASS_MASK;
    turn_give(share, number, block_pages(share->line.blocks, id));
}

void turn_withdraw(struct share_policy *share, uint64_t number, uint32_t pages)
{
    struct turn *turn = timeline_turn(&share->line, number);
    if (!turn)
        return;
    pages = MIN(pages, turn->waiting_pages);
    turn->waiting_pages -= pages;
    share->lru_pages -= number >= share->lru_oldest ? pages : 0;
}

void turn_note_return(struct share_policy *share, uint64_t number, uint32_t pages,
                      enum whereabouts where)
{
    struct turn *turn = timeline_turn(&share->line, number);
    if (!turn)
        return;
    pages = MIN(pages, turn->waiting_pages);
    int64_t gain =
        (int64_t)(where == FOUND_IN_RAM ? pages : 0) - pages_that_lru_hits(share, number, pages);
    add_lead(share, where == FOUND_GIVEN_UP ? 0 : ALLOWANCE_DIVISOR * gain);
    if (age_step(share->line.now - number) >= age_step(spared_age(share)))
        turn->returned_pages += pages;
    turn_withdraw(share, number, pages);
}

/* ---- Time ---- */

/* The turns that the newest one has pushed out of their age steps. */
static void end_steps(const struct eviction *eviction, struct share_policy *share)
{
    struct timeline *line = &share->line;
    uint64_t skipped = (UINT64_C(1) << bit_count_of(turnover_of(share) / SAMPLED_TURNS / 2)) - 1;
    skipped |= line->now - share->missed_at > CALM_TURNS ? CALM_SAMPLE - 1 : 0;
    uint64_t oldest = MIN(line->now - 1, line->mask);
    for (unsigned step = age_step(spared_age(share)); step_start(step + 1) <= oldest; step++) {
        uint64_t number = line->now - step_start(step + 1);
        struct turn *turn = &line->turns[number & line->mask];
        uint32_t returned = turn->returned_pages, waiting = turn->waiting_pages + returned;
        if (!waiting)
            continue;
        if (turn->queue > QUEUE_UNVALUED && step >= turn->last_step)
            timeline_enqueue(line, turn, QUEUE_UNVALUED);
        turn->returned_pages = 0;
        if (step == 0 || mix64(number) & skipped)
            continue;
        float pages = (float)MAX(turn->pages, waiting);
        eviction->learn(share->learnt->state, &turn->reuse_class, step, (float)waiting / pages,
                        (float)returned / pages);
        share->learnt->returns += returned && share->learnt->returns < TRUSTED_RETURNS;
    }
}

void turns_catch_up(struct policy *policy)
{
    struct share_policy *share = policy->latest;
    policy->latest = NULL;
    policy->learning_due_ns = 0;
    if (share && policy->eviction->learn)
        end_steps(policy->eviction, share);
}

/* A lookup's load comes at once, and its copy hides this. */
int64_t policy_learn(struct policy *policy, int64_t now_ns, bool is_copying)
{
    if (!policy->learning_due_ns)
        policy->learning_due_ns = now_ns + LEARNING_DELAY_NS;
    if (!policy->latest || !policy->eviction->learn || is_copying ||
        now_ns >= policy->learning_due_ns)
        turns_catch_up(policy);
    return policy->latest ? policy->learning_due_ns : NEVER;
}

uint64_t turn_begin(struct policy *policy, struct share_policy *share,
                    struct reuse_class reuse_class)
{
    turns_catch_up(policy);
    follow_lru(share);
    policy->latest = share;
    share->expected_pages -= divide_up(share->expected_pages, EXPECTED_TURNS);
    timeline_advance(&share->line)->reuse_class = reuse_class;
    return share->line.now;
}
