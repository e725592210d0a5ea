/* What a drain asks of the policy, on the host that drains and on those that take its blocks. */
#include "sidecar/store/policy/state.h"

void policy_request_write(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    if (!policy->writes.ids)
        return;
    block->flags &= (uint8_t) ~(BLOCK_FROM_PEER | BLOCK_FROM_PEER_SSD);
    block->write_checked = 0;
    write_queue_add(policy, id);
    block->flags |= block->flags & BLOCK_QUEUED ? BLOCK_ONLY_IN_RAM : 0;
}

void policy_keep(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct recency *recency = &share_policy_of(policy, block)->recency;
    bool was_reclaimable = recency_is_reclaimable(block);
    if (was_reclaimable)
        recency_remove(recency, id);
    block->flags &=
        (uint8_t) ~(BLOCK_RECLAIMABLE | BLOCK_FROM_SOURCE | BLOCK_FROM_PEER | BLOCK_FROM_PEER_SSD);
    block->flags |= BLOCK_PROMOTED;
    if (was_reclaimable)
        recency_use(recency, id, 0);
}

static uint32_t oldest_listed(const struct policy *policy, const struct share_policy *share)
{
    uint32_t oldest = 0;
    if (share->recency.reclaimable.coldest)
        return share->recency.reclaimable.coldest;
    for (unsigned list = 0; list < share->list_count; list++) {
        uint32_t id = share->recency.lists[list].coldest;
        if (id && (!oldest || block_at(policy->blocks, id)->used_at <
                                  block_at(policy->blocks, oldest)->used_at))
            oldest = id;
    }
    return oldest;
}

/* What a policy has learnt of single evictions does not hold for half of a share at once. */
uint32_t policy_oldest(struct policy *policy, const struct share *share, int *budget)
{
    struct share_policy *own = &policy->shares[share->number];
    for (uint32_t id; *budget > 0 && (id = oldest_listed(policy, own)); --*budget) {
        const struct block *block = block_at(policy->blocks, id);
        if (!block->pins && !recency_waits_for_children(block))
            return id;
        recency_remove(&own->recency, id);
    }
    return 0;
}
