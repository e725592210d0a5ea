/* Blocks as they come and go: their first turn, their history, and their return from the pool file.
 */
#include <stdlib.h>

#include "sidecar/store/policy/state.h"

/* A peer's block that is fetched again within a turnover, or so many requests, is promoted. */
#define MIN_PROMOTION_AGE 64

#define X(name) extern const struct eviction name##_eviction;
EVICTIONS(X)
#undef X

static const struct {
    const char *name;
    const struct eviction *eviction;
} evictions[] = {
#define X(name) {#name, &name##_eviction},
    EVICTIONS(X)
#undef X
};

const char *eviction_name(unsigned eviction)
{
    return evictions[eviction].name;
}

struct policy *policy_create(struct blocks *blocks, const struct policy_config *config)
{
    struct policy *policy =
        calloc(1, sizeof *policy + blocks->share_count * sizeof *policy->shares);
    if (!policy)
        return NULL;
    policy->blocks = blocks;
    policy->eviction = evictions[config->eviction].eviction;
    bool done = !config->has_ssd || write_queue_init(&policy->writes, config->writes);
    for (uint32_t i = 0; done && i < blocks->share_count; i++) {
        struct share_policy *share = &policy->shares[i];
        share->share = &blocks->shares[i];
        done = timeline_init(&share->line, blocks, share->share->page_limit) &&
               history_init(&share->history, share->share->page_limit);
    }
    if (done && learnt_open(policy, config))
        return policy;
    policy_destroy(policy);
    return NULL;
}

void policy_destroy(struct policy *policy)
{
    if (!policy)
        return;
    for (uint32_t i = 0; i < policy->blocks->share_count; i++) {
        history_free(&policy->shares[i].history);
        timeline_free(&policy->shares[i].line);
        learnt_close(&policy->shares[i]);
    }
    write_queue_free(&policy->writes);
    free(policy);
}

struct policy_stats policy_stats(const struct policy *policy)
{
    const struct write_queue *writes = &policy->writes;
    struct policy_stats stats = {writes->queued,
                                 writes->dropped,
                                 writes->skipped,
                                 writes->limited,
                                 write_limit_daily_rate(&writes->limit),
                                 sizeof *policy};
    stats.is_flushing = writes->flush.sweeps > 0;
    /* Blocks that have yet to reach the queue wait for the SSD too. */
    if (writes->ids)
        stats.queued_writes +=
            blocks_unverified(policy->blocks) + (writes->sweep_from > 0 || writes->may_choose);
    for (uint32_t i = 0; i < policy->blocks->share_count; i++)
        stats.bytes += sizeof *policy->shares + policy->eviction->state_bytes +
                       history_bytes(&policy->shares[i].history) +
                       timeline_bytes(&policy->shares[i].line);
    return stats;
}

/* ---- History ---- */

/* Of the namespace's id, since the history outlasts its position. */
static uint64_t hash_of(const struct policy *policy, const struct space *space, uint32_t group,
                        struct key key)
{
    uint64_t id;
    memcpy(&id, space->record->id.bytes, sizeof id);
    return mix64(key_hash(key, (uint16_t)group, policy->blocks->index.seed) ^ id);
}

static struct history_entry *recall(const struct policy *policy, const struct space *space,
                                    uint32_t group, struct key key)
{
    return history_find(&policy->shares[space->share->number].history,
                        hash_of(policy, space, group, key));
}

struct history_entry *recall_evicted(const struct policy *policy, const struct space *space,
                                     uint32_t group, struct key key)
{
    struct history_entry *entry = recall(policy, space, group, key);
    return entry && entry->loss == LOSS_EVICTED ? entry : NULL;
}

void policy_note_loss(struct policy *policy, uint32_t id, enum loss loss)
{
    struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    struct history_entry entry = {.loss = loss & 3U,
                                  .was_given_up =
                                      is_reclaimable(block) || block->place == PLACE_FINISHED,
                                  .used_at = (uint32_t)block->used_at};
    history_put(&share->history,
                hash_of(policy, space_of(policy->blocks, block), block_group(block), block->key),
                entry, (uint32_t)share->line.now);
    if (loss != LOSS_EVICTED)
        return;
    bool was_due = block->flags & BLOCK_QUEUED || !is_expendable(block);
    *(was_due ? &policy->writes.dropped : &policy->writes.skipped) +=
        (block->flags & BLOCK_ONLY_IN_RAM) != 0;
    order_remove(&share->line, id);
    block->place = PLACE_EVICTED;
}

void policy_note_no_room(struct policy *policy, const struct space *space, uint32_t group,
                         struct key key)
{
    struct share_policy *share = &policy->shares[space->share->number];
    uint32_t now = (uint32_t)share->line.now;
    history_put(&share->history, hash_of(policy, space, group, key),
                (struct history_entry){.loss = LOSS_NO_ROOM, .used_at = now}, now);
}

enum loss policy_recall(const struct policy *policy, const struct space *space, uint32_t group,
                        struct key key)
{
    const struct history_entry *entry = recall(policy, space, group, key);
    return entry ? entry->loss : LOSS_UNKNOWN;
}

/* ---- Coming and going ---- */

void policy_admit(struct policy *policy, uint64_t turn, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    const struct space *space = space_of(policy->blocks, block);
    struct share_policy *share = share_policy_of(policy, block);
    uint32_t pages = block_pages(policy->blocks, id);
    struct history_entry *past = policy->eviction->learn || block->flags & BLOCK_FROM_PEER
                                     ? recall_evicted(policy, space, block_group(block), block->key)
                                     : NULL;
    uint64_t used_at = past ? turn_near(share, past->used_at) : 0;
    if (block->flags & BLOCK_FROM_PEER)
        block->flags |=
            past && share->line.now - used_at <= MAX(turnover_of(share), MIN_PROMOTION_AGE)
                ? BLOCK_PROMOTED
                : BLOCK_RECLAIMABLE;
    turn_take(share, turn, id);
    turn_note_new(share, pages);
    if (past) {
        turn_note_return(share, used_at, pages,
                         past->was_given_up ? FOUND_GIVEN_UP : FOUND_EVICTED);
        past->mark = 0;
    }
    policy->active_at[space_position(space)] = share->admitted_pages += pages;
    policy->writes.may_choose = policy->writes.is_on_evict;
}

void policy_note_declined(struct policy *policy, const struct space *space, uint64_t turn,
                          uint32_t group, struct key key)
{
    struct share_policy *share = &policy->shares[space->share->number];
    uint32_t pages = space->geometry->groups[group].pages;
    const struct history_entry *past = recall_evicted(policy, space, group, key);
    uint64_t used_at = past ? turn_near(share, past->used_at) : 0;
    if (used_at >= turn)
        return; /* another shard has said so */
    turn_give(share, turn, pages);
    turn_note_new(share, pages);
    turn_note_return(share, used_at, pages, FOUND_EVICTED);
    policy->active_at[space_position(space)] = share->admitted_pages += pages;
    history_put(&share->history, hash_of(policy, space, group, key),
                (struct history_entry){.loss = LOSS_EVICTED, .used_at = (uint32_t)turn},
                (uint32_t)share->line.now);
}

void policy_note_published(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    if (!policy->writes.ids || block->flags & BLOCK_FROM_SOURCE)
        return;
    block->must_write = policy->writes.flush.sweeps > 0;
    write_queue_add(policy, id);
    block->flags |= block->flags & BLOCK_QUEUED ? BLOCK_ONLY_IN_RAM : 0;
}

void policy_note_dropped(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    write_queue_remove(policy, block);
    order_remove(&share->line, id);
    if (block->place != PLACE_EVICTED)
        turn_withdraw(share, block->used_at, block_pages(policy->blocks, id));
}

/* A block that was chosen long ago, and has waited for its children, may have left the SSD. */
void policy_note_idle(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    if (waits_for_children(block) || block->flags & BLOCK_LISTED)
        return;
    if (block->place == PLACE_LEAVING && block->write_checked + 1 < policy->writes.ssd_clock)
        block->place = PLACE_TURN;
    order_insert_coldest(&share_policy_of(policy, block)->line, id);
    policy->writes.may_choose = policy->writes.is_on_evict;
}

/* ---- From the pool file ---- */

void policy_note_restored(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    block->flags &= BLOCK_FROM_PEER;
    if (block->flags || !space_of(policy->blocks, block)->tenant) /* no socket leads to it */
        block->flags |= BLOCK_RECLAIMABLE;
    block->colder = block->write_checked = 0;
    block->place = PLACE_TURN;
    block->is_branch = block->must_write = false;
    /* Whatever a damaged count says, the clock has room to run. */
    block->used_at = MIN(MAX((uint64_t)block->used_at, 1), USED_AT_MASK / 2) & USED_AT_MASK;
    share->line.now = MAX(share->line.now, (uint64_t)block->used_at);
}

void policy_list_restored(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    struct turn *turn = timeline_turn(&share->line, block->used_at);
    if (!share->lru_oldest && turn)
        share->lru_oldest = block->used_at;
    if (turn)
        turn->reuse_class = reuse_class_unpack(block->reuse_class, policy,
                                               space_of(policy->blocks, block), ++turn->key_count);
    turn_give(share, block->used_at, block_pages(policy->blocks, id));
    order_insert_colder_than(&share->line, id, 0);
}
