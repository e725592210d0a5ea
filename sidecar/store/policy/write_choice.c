/*
 * When a block is written to the SSD, and whether it is worth it.
 *
 * To write on eviction without making a save wait, the victims are chosen early. They are
 * written while they wait to be evicted, and they still hit.
 *
 * The ring is first-in, first-out, so each write shortens the life of every record. A write's gain
 * is the chance that the block comes back within the ring's lifetime, and after any older copy has
 * gone. Its price is the chance that those lifetimes lose, summed over the records.
 */
#include "sidecar/store/policy/state.h"

/* Of the share: so much is chosen early, and more while blocks are expected. */
#define LEAST_LEAVING_DIVISOR 8
#define MOST_LEAVING_DIVISOR 2
/* A share whose blocks never come back has learnt that after so many turns. */
#define TRUSTED_TURNS 4096
#define CHOICE_COST 4
#define LEAST_GAIN (1.0F / 128) /* that is worth the disk's wear */
#define PRICE_MEMORY_DIVISOR 4  /* the price follows the writes of so much of a share */

/* ---- When ---- */

void policy_expect_keys(struct policy *policy, const struct space *space, uint32_t key_count)
{
    struct share_policy *share = &policy->shares[space->share->number];
    if (!policy->writes.is_on_evict)
        return;
    for (uint32_t g = 0; g < space->geometry->group_count; g++) {
        const struct group_geometry *group = &space->geometry->groups[g];
        share->expected_pages += (uint64_t)key_count / group->span * group->pages;
    }
    share->expected_pages = MIN(share->expected_pages, space->share->page_limit);
    policy->writes.may_choose = true;
}

/* The parent of the last one chosen may have been passed over before, for having that child. */
bool choose_leaving(struct policy *policy, struct share_policy *share, int *budget)
{
    struct timeline *line = &share->line;
    uint64_t limit = share->share->page_limit;
    uint64_t margin =
        MIN(limit / LEAST_LEAVING_DIVISOR + share->expected_pages, limit / MOST_LEAVING_DIVISOR);
    for (; share->share->pages > limit - margin + line->expendable_pages; *budget -= CHOICE_COST) {
        if (*budget <= 0)
            return false;
        uint32_t last = line->leaving.hottest;
        uint32_t parent = last ? block_at(policy->blocks, last)->parent : 0, id = parent;
        struct block *block = block_at(policy->blocks, id);
        if (!id || block->flags & BLOCK_LISTED || !block_is_published(block) || block->pins ||
            block->children > 1 || is_expendable(block)) {
            const struct block_order *order = least_valuable(policy, share, budget);
            if (!order)
                return *budget > 0;
            block = block_at(policy->blocks, id = order->coldest);
        }
        order_remove(line, id);
        if (block->pins || block->children > (id == parent))
            continue;
        block->place = PLACE_LEAVING;
        order_insert_colder_than(line, id, 0);
        if (block_is_published(block))
            write_queue_add(policy, id);
    }
    return true;
}

bool policy_postpone_write(struct policy *policy, uint32_t id, bool has_unused_room)
{
    struct block *block = block_at(policy->blocks, id);
    if (!policy->writes.is_on_evict || has_unused_room || block->must_write ||
        block->place == PLACE_LEAVING)
        return false;
    uint8_t only_in_ram = block->flags & BLOCK_ONLY_IN_RAM;
    write_queue_remove(policy, block);
    block->flags |= only_in_ram;
    return true;
}

/* ---- Whether ---- */

/* In turns. 0 until the SSD's clock has ticked twice. */
static uint64_t ring_lifetime(const struct share_policy *share, struct ssd_outlook *ssd,
                              uint32_t clock)
{
    uint64_t passed = share->line.now - ssd->ticked_at;
    if (clock > ssd->clock) {
        uint64_t turns = divide_up(passed, clock - ssd->clock);
        if (ssd->clock)
            ssd->turns_per_tick =
                ssd->turns_per_tick ? divide_up(3 * ssd->turns_per_tick + turns, 4) : turns;
        ssd->clock = clock;
        ssd->ticked_at = share->line.now;
        passed = 0;
    }
    return ssd->turns_per_tick ? SSD_CLOCK_TICKS * MAX(ssd->turns_per_tick, passed) : 0;
}

/* False if the gain is only a guess. */
static bool weigh(struct policy *policy, struct share_policy *share, struct ssd_outlook *ssd,
                  const struct turn *turn, struct write_offer offer)
{
    uint64_t life = ring_lifetime(share, ssd, offer.clock);
    uint32_t age_ticks = offer.age_ticks;
    ssd->gain = LEAST_GAIN;
    ssd->loss = 0;
    if (!turn || !policy->eviction->chance)
        return false;
    /* The ring's lifetime is unknown while it is longer than all that was seen. */
    life = life ? life : SSD_CLOCK_TICKS * MIN(share->line.now, share->line.mask);
    uint64_t age = timeline_age(&share->line, turn);
    uint64_t safe = age_ticks < SSD_CLOCK_TICKS
                        ? life * (2 * (SSD_CLOCK_TICKS - age_ticks) - 1) / SSD_CLOCK_TICKS / 2
                        : 0;
    const uint64_t ends[] = {safe, life, life - life / 4, life + life / 4};
    float chances[COUNT_OF(ends)];
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        chances[i] =
            policy->eviction->chance(share->learnt->state, &turn->reuse_class, age, age + ends[i]);
    ssd->gain = chances[1] - chances[0];
    ssd->loss = 2 * (chances[3] - chances[2]);
    return has_learnt(policy, share) || share->line.now >= TRUSTED_TURNS;
}

/* A prefix is of use only whole, so the blocks of a turn get one verdict. */
static enum write_verdict judge(struct policy *policy, struct share_policy *share,
                                struct ssd_outlook *ssd, const struct block *block,
                                struct write_offer offer, uint64_t bytes)
{
    if (ssd->turn == block->used_at && ssd->age_ticks == offer.age_ticks &&
        share->line.now - ssd->decided_at <= spared_age(share))
        return ssd->verdict;
    const struct turn *turn = timeline_turn(&share->line, block->used_at);
    ssd->turn = block->used_at;
    ssd->age_ticks = offer.age_ticks;
    ssd->decided_at = share->line.now;
    bool is_worthless = weigh(policy, share, ssd, turn, offer)
                            ? ssd->gain < MAX(ssd->price, LEAST_GAIN)
                            : offer.age_ticks < SSD_CLOCK_TICKS / 2;
    if (is_worthless && policy->writes.is_on_evict && !offer.has_unused_room)
        return ssd->verdict = offer.age_ticks == UINT32_MAX ? WRITE_UNLIKELY : WRITE_NEEDLESS;
    uint64_t blocks = turn ? turn->waiting_pages / (bytes / PAGE_BYTES - 1) : 0;
    return ssd->verdict = write_limit_admits(&policy->writes.limit, ssd->gain, blocks * bytes)
                              ? WRITE_WANTED
                              : WRITE_LIMITED;
}

/* Blocks that are declined lower it slowly, or a price that is too high would never fall. */
static void follow_price(const struct share_policy *share, struct ssd_outlook *ssd, uint64_t bytes)
{
    float part = (float)bytes / (float)(share->share->page_limit * PAGE_BYTES);
    if (ssd->verdict == WRITE_WANTED)
        ssd->price += MIN(part * PRICE_MEMORY_DIVISOR, 1) * (ssd->loss - ssd->price);
    else
        ssd->price -= MIN(part / PRICE_MEMORY_DIVISOR, 1) * ssd->price;
}

static enum write_verdict choose(struct policy *policy, uint32_t id, struct write_offer offer,
                                 uint64_t bytes)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    struct write_queue *queue = &policy->writes;
    bool is_leaving = block->place == PLACE_LEAVING && !block->must_write;
    if (offer.age_ticks < (is_leaving ? 1 : REWRITE_AGE_TICKS))
        return WRITE_NEEDLESS;
    if (block->must_write || (!queue->is_on_evict && !queue->limit.daily_bytes))
        return WRITE_WANTED;
    if (is_leaving && offer.has_unused_room && offer.age_ticks != UINT32_MAX)
        return WRITE_NEEDLESS;
    struct ssd_outlook *ssd = &queue->lanes[policy_write_lane(policy, id)].outlook;
    enum write_verdict verdict = judge(policy, share, ssd, block, offer, bytes);
    follow_price(share, ssd, bytes);
    if (verdict != WRITE_WANTED && verdict != WRITE_LIMITED)
        return verdict;
    write_limit_note_offer(&queue->limit, ssd->gain, bytes);
    return write_limit_has_room(&queue->limit, bytes) ? verdict : WRITE_LIMITED;
}

bool policy_decide_write(struct policy *policy, uint32_t id, struct write_offer offer)
{
    struct write_queue *queue = &policy->writes;
    struct block *block = block_at(policy->blocks, id);
    uint64_t bytes = ssd_bytes_of(block_pages(policy->blocks, id));
    enum write_verdict verdict = space_of(policy->blocks, block)->is_dropping
                                     ? WRITE_NEEDLESS
                                     : choose(policy, id, offer, bytes);
    write_queue_remove(policy, block);
    block->must_write = false;
    block->write_checked = queue->ssd_clock;
    queue->written++;
    queue->skipped += verdict == WRITE_UNLIKELY;
    queue->limited += verdict == WRITE_LIMITED;
    return verdict == WRITE_WANTED;
}

void policy_note_write(struct policy *policy, uint32_t id)
{
    write_limit_spend(&policy->writes.limit, ssd_bytes_of(block_pages(policy->blocks, id)));
}
