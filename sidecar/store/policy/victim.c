/* Which block a full share evicts. */
#include "sidecar/store/policy/state.h"

float policy_value(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    struct share_policy *share = share_policy_of(policy, block);
    const struct space *space = space_of(policy->blocks, block);
    struct candidate candidate = {
        .reuse_class = block->reuse_class,
        .age = policy->now - block->used_at,
        .now = policy->now,
        .turnover = share->turnover,
        .is_incomplete = block_state(block) == BLOCK_FILLING && !block->pins,
        .is_unwritten = block->flags & BLOCK_ONLY_IN_RAM,
        .is_model_idle = share->admitted_pages - policy->active_at[space_position(space)] >
                         space->share->page_limit,
    };
    return policy->eviction->value(share->eviction_state, &candidate);
}

/* Of the oldest of each list, the least valuable; between equals the older. */
static uint32_t least_valuable(struct policy *policy, struct share_policy *share)
{
    uint32_t best = 0;
    float best_value = 0;
    for (unsigned list = 0; list < share->list_count; list++) {
        uint32_t id = share->recency.lists[list].coldest;
        if (!id)
            continue;
        const struct block *block = block_at(policy->blocks, id);
        float value = policy_value(policy, id);
        if (!best || value < best_value ||
            (value == best_value && block->used_at < block_at(policy->blocks, best)->used_at)) {
            best = id;
            best_value = value;
        }
    }
    return best;
}

static uint32_t next_in_line(struct policy *policy, struct share_policy *share)
{
    const struct recency *recency = &share->recency;
    if (recency->reclaimable.coldest)
        return recency->reclaimable.coldest;
    /* The rest of the prefix that was chosen last is worth the same, while no time has passed. */
    uint32_t id = share->chosen_at == policy->now ? recency->lists[share->chosen_list].coldest : 0;
    if (!id || block_at(policy->blocks, id)->used_at != share->chosen_used_at)
        id = least_valuable(policy, share);
    const struct block *block = block_at(policy->blocks, id);
    share->chosen_at = policy->now;
    share->chosen_list = recency->list_of[block->reuse_class];
    share->chosen_used_at = block->used_at;
    return id;
}

uint32_t policy_victim(struct policy *policy, const struct share *share, int *budget)
{
    struct share_policy *own = &policy->shares[share->number];
    for (uint32_t id; *budget > 0 && (id = next_in_line(policy, own)); --*budget) {
        const struct block *block = block_at(policy->blocks, id);
        if (!block->pins && !recency_waits_for_children(block))
            return id;
        recency_remove(&own->recency, id);
    }
    return 0;
}
