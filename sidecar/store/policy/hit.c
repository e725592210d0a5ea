/*
 * What a use does to its blocks. Those that were saved or last hit together lie side by side in one
 * list and are alike in all that counts, so they follow the first of them in one move.
 */
#include "sidecar/store/policy/state.h"

void policy_touch(struct policy *policy, struct policy_cursor *cursor, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    uint32_t *previous = &cursor->previous[recency_is_reclaimable(block)];
    block->used_at = policy->now & USED_AT_MASK;
    recency_use(&share_policy_of(policy, block)->recency, id, *previous);
    *previous = id;
    write_queue_note_use(policy, id);
}

static void learn_from_hit(struct policy *policy, struct share_policy *share, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    policy->active_at[block->kind >> GROUP_BITS] = share->admitted_pages;
    recency_remove(&share->recency, id);
    block->reuse_class = policy->eviction->hit(share->eviction_state, block->reuse_class,
                                               policy->now - block->used_at, 1) %
                         REUSE_CLASSES;
}

/* Requesters evict their copies first, so to the owner a peer's use is as good as its own. */
void policy_hit_by_peer(struct policy *policy, struct policy_cursor *cursor, uint32_t id)
{
    learn_from_hit(policy, share_policy_of(policy, block_at(policy->blocks, id)), id);
    policy_touch(policy, cursor, id);
}

/* What the first block was before its use. */
struct likeness {
    uint64_t used_at;
    unsigned reuse_class, flags;
    uint32_t colder;
    struct recency_list *list;
};

/* Makes the blocks that were like the first like it again, and returns the end of them. */
static uint32_t stamp_followers(struct policy *policy, const uint32_t *ids, uint32_t count,
                                struct likeness was)
{
    union slot *slots = policy->blocks->table.slots;
    const struct block *first = &slots[ids[0]].block;
    const uint64_t used_at = first->used_at;
    const unsigned reuse_class = first->reuse_class;
    const uint8_t promotion = (was.flags ^ first->flags) & (BLOCK_RECLAIMABLE | BLOCK_PROMOTED);
    uint32_t end = 1;
    for (; end < count && ids[end] == was.colder; end++) {
        struct block *block = &slots[ids[end]].block;
        if (block->flags != was.flags || block->used_at != was.used_at ||
            block->parent != ids[end - 1] || block->reuse_class != was.reuse_class)
            break;
        block->used_at = used_at & USED_AT_MASK;
        block->reuse_class = reuse_class % REUSE_CLASSES;
        block->flags ^= promotion;
        was.colder = block->colder;
        write_queue_note_use(policy, ids[end]);
    }
    return end;
}

uint32_t policy_hit(struct policy *policy, struct policy_cursor *cursor, const uint32_t *ids,
                    uint32_t count)
{
    struct block *first = block_at(policy->blocks, ids[0]);
    struct share_policy *share = share_policy_of(policy, first);
    struct likeness was = {first->used_at, first->reuse_class, first->flags, first->colder,
                           recency_list_of(&share->recency, first)};
    /* A read was counted as it began, and requests that overlap count once. */
    bool is_reuse = !(was.flags & BLOCK_FROM_SOURCE) && was.used_at < cursor->began_at;
    if (is_reuse)
        learn_from_hit(policy, share, ids[0]);
    if (is_reuse && was.flags & BLOCK_RECLAIMABLE)
        first->flags = (uint8_t)((first->flags & ~BLOCK_RECLAIMABLE) | BLOCK_PROMOTED);
    policy_touch(policy, cursor, ids[0]);

    uint32_t end = was.flags & BLOCK_LISTED ? stamp_followers(policy, ids, count, was) : 1;
    if (end == 1)
        return 1;
    recency_move_run(&share->recency, was.list, ids[1], ids[end - 1], ids[0]);
    cursor->previous[recency_is_reclaimable(first)] = ids[end - 1];
    if (is_reuse)
        policy->eviction->hit(share->eviction_state, was.reuse_class, policy->now - was.used_at,
                              end - 1);
    return end;
}
