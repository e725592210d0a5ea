/* Blocks as they come and go: their first class, their history, and the hints about them. */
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

static bool share_init(const struct policy *policy, struct share_policy *share, uint32_t pages)
{
    share->recency.table = &policy->blocks->table;
    for (unsigned reuse_class = 0; reuse_class < REUSE_CLASSES; reuse_class++) {
        unsigned list = policy->eviction->list_of(reuse_class);
        share->recency.list_of[reuse_class] = (uint8_t)list;
        share->list_count = MAX(share->list_count, list + 1);
    }
    share->eviction_state = calloc(1, MAX(policy->eviction->state_bytes, 1));
    return share->eviction_state && history_init(&share->history, pages);
}

struct policy *policy_create(struct blocks *blocks, unsigned eviction, bool has_ssd)
{
    struct policy *policy =
        calloc(1, sizeof *policy + blocks->share_count * sizeof *policy->shares);
    if (!policy)
        return NULL;
    policy->blocks = blocks;
    policy->eviction = evictions[eviction].eviction;
    bool done = !has_ssd || write_queue_init(&policy->writes);
    for (uint32_t i = 0; done && i < blocks->share_count; i++)
        done = share_init(policy, &policy->shares[i], blocks->shares[i].page_limit);
    if (done)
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
        free(policy->shares[i].eviction_state);
    }
    write_queue_free(&policy->writes);
    free(policy);
}

struct policy_stats policy_stats(const struct policy *policy)
{
    struct policy_stats stats = {policy->writes.queued, policy->writes.dropped, sizeof *policy};
    /* Restored blocks that have yet to reach the queue wait for the SSD too. */
    if (policy->writes.ids)
        stats.queued_writes += blocks_unverified(policy->blocks) + (policy->writes.sweep_from > 0);
    for (uint32_t i = 0; i < policy->blocks->share_count; i++)
        stats.bytes += sizeof *policy->shares + history_bytes(&policy->shares[i].history);
    return stats;
}

struct policy_cursor policy_begin_request(struct policy *policy)
{
    return (struct policy_cursor){.began_at = ++policy->now};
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

void policy_note_loss(struct policy *policy, uint32_t id, enum loss loss)
{
    const struct block *block = block_at(policy->blocks, id);
    struct history_entry entry = {
        .loss = loss & 3U, .reuse_class = block->reuse_class, .used_at = (uint32_t)block->used_at};
    history_put(&share_policy_of(policy, block)->history,
                hash_of(policy, space_of(policy->blocks, block), block_group(block), block->key),
                entry, (uint32_t)policy->now);
    policy->writes.dropped += loss == LOSS_EVICTED && block->flags & BLOCK_ONLY_IN_RAM;
}

void policy_note_no_room(struct policy *policy, const struct space *space, uint32_t group,
                         struct key key)
{
    uint32_t now = (uint32_t)policy->now;
    history_put(&policy->shares[space->share->number].history, hash_of(policy, space, group, key),
                (struct history_entry){.loss = LOSS_NO_ROOM, .used_at = now}, now);
}

enum loss policy_recall(const struct policy *policy, const struct space *space, uint32_t group,
                        struct key key)
{
    const struct history_entry *entry = recall(policy, space, group, key);
    return entry ? entry->loss : LOSS_UNKNOWN;
}

/* ---- Coming and going ---- */

static void count_pages(struct policy *policy, const struct space *space, uint32_t pages)
{
    struct share_policy *share = &policy->shares[space->share->number];
    policy->active_at[space_position(space)] = share->admitted_pages += pages;
    share->pages_since += pages;
    if (share->pages_since < space->share->page_limit)
        return;
    share->turnover = policy->now - share->measured_at;
    share->measured_at = policy->now;
    share->pages_since = 0;
    if (policy->eviction->turn_over)
        policy->eviction->turn_over(share->eviction_state, share->turnover, policy->now);
}

void policy_admit(struct policy *policy, uint32_t id, struct admission admission)
{
    const struct eviction *eviction = policy->eviction;
    struct block *block = block_at(policy->blocks, id);
    const struct space *space = space_of(policy->blocks, block);
    struct share_policy *share = share_policy_of(policy, block);
    struct history_entry *past = eviction->counts_returns || block->flags & BLOCK_FROM_PEER
                                     ? recall(policy, space, block_group(block), block->key)
                                     : NULL;
    bool returns = past && past->loss == LOSS_EVICTED;
    uint32_t age = returns ? (uint32_t)policy->now - past->used_at : 0;
    if (block->flags & BLOCK_FROM_PEER)
        block->flags |= returns && age <= MAX(share->turnover, MIN_PROMOTION_AGE)
                            ? BLOCK_PROMOTED
                            : BLOCK_RECLAIMABLE;
    unsigned reuse_class;
    if (returns && eviction->counts_returns) {
        reuse_class = eviction->hit(share->eviction_state, past->reuse_class, age, 1);
        past->mark = 0;
    } else {
        struct newcomer newcomer = {block->flags & BLOCK_FROM_SOURCE, admission.before != 0,
                                    block_at(policy->blocks, admission.before)->reuse_class,
                                    admission.keys_left};
        reuse_class = eviction->admit(share->eviction_state, &newcomer);
    }
    block->reuse_class = reuse_class % REUSE_CLASSES;
    count_pages(policy, space, block_pages(policy->blocks, id));
}

void policy_note_published(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    if (!policy->writes.ids || block->flags & BLOCK_FROM_SOURCE)
        return;
    write_queue_add(policy, id);
    block->flags |= block->flags & BLOCK_QUEUED ? BLOCK_ONLY_IN_RAM : 0;
}

void policy_note_dropped(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    write_queue_remove(policy, block);
    recency_remove(&share_policy_of(policy, block)->recency, id);
}

void policy_note_idle(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    if (!recency_waits_for_children(block))
        recency_release(&share_policy_of(policy, block)->recency, id);
}

void policy_note_restored(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    block->flags &= BLOCK_FROM_PEER;
    if (block->flags || !space_of(policy->blocks, block)->tenant) /* no socket leads to it */
        block->flags |= BLOCK_RECLAIMABLE;
    block->colder = block->write_checked = 0;
    share->measured_at = policy->now = MAX(policy->now, (uint64_t)block->used_at);
    block->reuse_class =
        policy->eviction->restore(share->eviction_state, block->reuse_class, policy->now) %
        REUSE_CLASSES;
}

void policy_list_restored(struct policy *policy, uint32_t id)
{
    recency_use(&share_policy_of(policy, block_at(policy->blocks, id))->recency, id, 0);
}

/* ---- Hints ---- */

bool policy_hint_reclaimable(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct recency *recency = &share_policy_of(policy, block)->recency;
    if (block->flags & (BLOCK_RECLAIMABLE | BLOCK_PROMOTED))
        return false;
    recency_remove(recency, id);
    block->flags |= BLOCK_RECLAIMABLE;
    recency_use(recency, id, block->parent);
    return true;
}

/* A dead block goes even before those that could be fetched again. */
void policy_hint_dead(struct policy *policy, uint32_t id, bool is_dead)
{
    struct block *block = block_at(policy->blocks, id);
    struct recency *recency = &share_policy_of(policy, block)->recency;
    if (!is_dead && !recency_is_reclaimable(block))
        return;
    recency_remove(recency, id);
    if (is_dead) {
        block->flags |= BLOCK_RECLAIMABLE;
        recency_release(recency, id);
    } else {
        block->flags &= (uint8_t)~BLOCK_RECLAIMABLE;
        block->used_at = policy->now & USED_AT_MASK;
        recency_use(recency, id, 0);
    }
}
