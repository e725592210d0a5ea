/*
 * What a use does to its blocks. Those that were saved or last hit together lie side by side in one
 * list and are alike in all that counts, so they follow the first of them in one move.
 */
#include "sidecar/store/policy/state.h"

/* A request that began earlier and ends later does not take the block back. */
static void use(struct policy *policy, struct share_policy *share, struct policy_cursor *cursor,
                uint32_t id)
{
    struct timeline *line = &share->line;
    struct block *block = block_at(policy->blocks, id);
    if (block->used_at < cursor->turn || is_expendable(block))
        order_remove(line, id);
    if (block->used_at < cursor->turn)
        turn_take(share, cursor->turn, id);
    block->place = PLACE_TURN;
    if (is_reclaimable(block)) {
        const struct block *previous = block_at(policy->blocks, cursor->reclaimable);
        bool is_beside = previous->flags & BLOCK_LISTED && is_reclaimable(previous);
        order_insert_colder_than(line, id, is_beside ? cursor->reclaimable : 0);
        cursor->reclaimable = id;
    } else if (!(block->flags & BLOCK_LISTED)) {
        order_insert_coldest(line, id);
    }
    write_queue_note_use(policy, id);
}

void policy_touch(struct policy *policy, struct policy_cursor *cursor, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    if (block->used_at < cursor->turn)
        turn_withdraw(share, block->used_at, block_pages(policy->blocks, id));
    use(policy, share, cursor, id);
}

static void note_hit(struct policy *policy, struct share_policy *share, const struct block *block,
                     uint64_t used_at, uint32_t pages)
{
    policy->active_at[block->kind >> GROUP_BITS] = share->admitted_pages;
    turn_note_return(share, used_at, pages, FOUND_IN_RAM);
}

/* Requesters evict their copies first, so to the owner a peer's use is as good as its own. */
void policy_hit_by_peer(struct policy *policy, struct policy_cursor *cursor, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    if (!cursor->turn)
        cursor->turn = policy_begin_for_peer(policy, space_of(policy->blocks, block));
    if (block->used_at < cursor->turn)
        note_hit(policy, share, block, block->used_at, block_pages(policy->blocks, id));
    use(policy, share, cursor, id);
}

/* What the first block was before its use. */
struct likeness {
    uint64_t used_at;
    unsigned flags;
    uint32_t colder;
    struct block_order *order;
};

/* Makes the blocks that were like the first like it again, and returns the end of them. */
static uint32_t stamp_followers(struct policy *policy, const uint32_t *ids, uint32_t count,
                                struct likeness was)
{
    union slot *slots = policy->blocks->table.slots;
    const struct block *first = &slots[ids[0]].block;
    const uint64_t used_at = first->used_at, reuse_class = first->reuse_class;
    const uint8_t promotion = (was.flags ^ first->flags) & (BLOCK_RECLAIMABLE | BLOCK_PROMOTED);
    uint32_t end = 1;
    for (; end < count && ids[end] == was.colder; end++) {
        struct block *block = &slots[ids[end]].block;
        if (block->flags != was.flags || block->used_at != was.used_at ||
            block->parent != ids[end - 1])
            break;
        block->used_at = used_at & USED_AT_MASK;
        block->reuse_class = reuse_class & REUSE_CLASS_MASK;
        block->place = PLACE_TURN;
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
    struct timeline *line = &share->line;
    struct likeness was = {first->used_at, first->flags, first->colder, order_of(line, first)};
    /* The lookup's own reads were counted as they began, and requests that overlap count once. */
    bool is_return = was.used_at < cursor->turn, was_expendable = is_expendable(first);
    if (is_return && is_reclaimable(first) && !(was.flags & BLOCK_FROM_SOURCE)) {
        order_remove(line, ids[0]);
        first->flags = (uint8_t)((first->flags & ~BLOCK_RECLAIMABLE) | BLOCK_PROMOTED);
    }
    use(policy, share, cursor, ids[0]);

    uint32_t end = was.flags & BLOCK_LISTED ? stamp_followers(policy, ids, count, was) : 1;
    uint32_t pages = block_pages(policy->blocks, ids[0]), more_pages = (end - 1) * pages;
    if (is_return) {
        turn_give(share, cursor->turn, more_pages);
        note_hit(policy, share, first, was.used_at, pages + more_pages);
    }
    if (end == 1 || (!is_return && !was_expendable))
        return end;
    order_move_run(line, was.order, ids[1], ids[end - 1], ids[0]);
    if (is_reclaimable(first))
        cursor->reclaimable = ids[end - 1];
    else if (was_expendable)
        line->expendable_pages -= more_pages;
    return end;
}
