/* What a drain asks of the policy, on the host that drains and on those that take its blocks. */
#include "sidecar/store/policy/state.h"

void policy_request_write(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    if (!policy->writes.ids)
        return;
    block->flags &= (uint8_t) ~(BLOCK_FROM_PEER | BLOCK_FROM_PEER_SSD);
    block->write_checked = 0;
    block->must_write = true;
    write_queue_add(policy, id);
    block->flags |= block->flags & BLOCK_QUEUED ? BLOCK_ONLY_IN_RAM : 0;
}

void policy_keep(struct policy *policy, uint32_t id)
{
    struct block *block = block_at(policy->blocks, id);
    struct timeline *line = &share_policy_of(policy, block)->line;
    bool was_reclaimable = is_reclaimable(block);
    if (was_reclaimable)
        order_remove(line, id);
    block->flags &=
        (uint8_t) ~(BLOCK_RECLAIMABLE | BLOCK_FROM_SOURCE | BLOCK_FROM_PEER | BLOCK_FROM_PEER_SSD);
    block->flags |= BLOCK_PROMOTED;
    if (was_reclaimable)
        order_insert_coldest(line, id);
}
