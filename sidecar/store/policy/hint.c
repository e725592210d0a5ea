/* What clients, peers and the store say of blocks and of conversations. */
#include "sidecar/store/policy/state.h"

bool policy_hint_reclaimable(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    const struct block *parent = block_at(policy->blocks, block->parent);
    struct timeline *line = &share_policy_of(policy, block)->line;
    if (block->flags & (BLOCK_RECLAIMABLE | BLOCK_PROMOTED))
        return false;
    order_remove(line, id);
    block->flags |= BLOCK_RECLAIMABLE;
    bool is_beside = parent->flags & BLOCK_LISTED && is_reclaimable(parent);
    order_insert_colder_than(line, id, is_beside ? block->parent : 0);
    return true;
}

/* A dead block goes even before those that could be fetched again. */
void policy_hint_dead(struct policy *policy, uint32_t id, bool is_dead)
{
    struct block *block = block_at(policy->blocks, id);
    struct timeline *line = &share_policy_of(policy, block)->line;
    if (!is_dead && !is_reclaimable(block))
        return;
    order_remove(line, id);
    block->flags =
        (uint8_t)((block->flags & ~BLOCK_RECLAIMABLE) | (is_dead ? BLOCK_RECLAIMABLE : 0));
    order_insert_coldest(line, id);
}

/* ---- Conversations ---- */

/* The block of that group that ends with the key at `position`, or 0. */
static uint32_t block_ending_at(const struct policy *policy, const struct hinted *hinted,
                                uint32_t group, uint32_t position)
{
    return (position + 1) % hinted->space->geometry->groups[group].span
               ? 0
               : index_find(&policy->blocks->index, space_kind(hinted->space, group),
                            hinted->keys[position]);
}

/* From the tail, up to the first block that another conversation has built on. */
static bool finish(struct policy *policy, struct hinted *hinted, int *budget)
{
    struct timeline *line = &policy->shares[hinted->space->share->number].line;
    uint32_t groups = hinted->space->geometry->group_count;
    for (; hinted->done < hinted->key_count; hinted->done++) {
        if (*budget <= 0)
            return false;
        for (uint32_t g = groups; g-- > 0; --*budget) {
            uint32_t id = block_ending_at(policy, hinted, g, hinted->key_count - 1 - hinted->done);
            struct block *block = block_at(policy->blocks, id);
            if (id && (block->is_branch || block->children > 1))
                return true;
            if (!id || is_reclaimable(block))
                continue;
            order_remove(line, id);
            block->place = PLACE_FINISHED;
            order_insert_colder_than(line, id, 0);
        }
    }
    return true;
}

/* The blocks move to a turn of their own, as for a prefetch. */
static bool refresh(struct policy *policy, struct hinted *hinted, int *budget)
{
    struct prompt prompt = {hinted->space, hinted->keys, hinted->key_count};
    struct timeline *line = &policy->shares[hinted->space->share->number].line;
    uint32_t groups = hinted->space->geometry->group_count;
    for (; hinted->done < hinted->key_count; hinted->done++) {
        if (*budget <= 0)
            return false;
        for (uint32_t g = 0; g < groups; g++, --*budget) {
            uint32_t id = block_ending_at(policy, hinted, g, hinted->done);
            if (id && !hinted->turn) {
                hinted->turn = policy_begin_prefetch(policy, prompt);
                timeline_turn(line, hinted->turn)->reuse_class.hint = TURN_NEEDED_SOON;
            }
            if (id)
                policy_touch(policy, &(struct policy_cursor){hinted->turn}, id);
        }
    }
    return true;
}

static void note_ending(struct policy *policy, const struct hinted *hinted)
{
    struct timeline *line = &policy->shares[hinted->space->share->number].line;
    struct known_prefix known =
        conversation_find(policy, (struct prompt){hinted->space, hinted->keys, hinted->key_count});
    struct turn *turn = timeline_turn(line, known.turn);
    if (!turn || 2 * known.key_count < hinted->key_count)
        return; /* the last to use so little of it may be any conversation */
    turn->reuse_class.hint = hinted->hint == HINT_TOOL_CALL ? TURN_CALLED_TOOL : TURN_ENDED;
    if (turn->queue)
        timeline_enqueue(line, turn, QUEUE_UNVALUED);
}

bool policy_hint_conversation(struct policy *policy, struct hinted *hinted, int *budget)
{
    if (hinted->key_count == 0)
        return true;
    if (hinted->hint == HINT_OVER)
        return finish(policy, hinted, budget);
    if (hinted->hint == HINT_SOON)
        return refresh(policy, hinted, budget);
    note_ending(policy, hinted);
    return true;
}
