/*
 * Which blocks are written to the SSD. Each saved block waits in a queue without a pin, so a slow
 * disk never holds the pool: a block that is evicted first is a dropped write. A block that keeps
 * being used is written again before its copy on the SSD is overwritten.
 */
#include <sys/mman.h>

#include "base/mapping.h"
#include "sidecar/store/policy/state.h"

#define QUEUE_BLOCKS (1U << 21)

bool write_queue_init(struct write_queue *queue)
{
    queue->ssd_clock = 1;
    queue->ids = mapping_reserve(QUEUE_BLOCKS * sizeof *queue->ids);
    return queue->ids != NULL;
}

void write_queue_free(struct write_queue *queue)
{
    if (queue->ids)
        munmap(queue->ids, QUEUE_BLOCKS * sizeof *queue->ids);
}

void write_queue_add(struct policy *policy, uint32_t id)
{
    struct write_queue *queue = &policy->writes;
    struct block *block = block_at(policy->blocks, id);
    if (block->flags & (BLOCK_QUEUED | BLOCK_FROM_PEER) || block_is_unverified(block))
        return;
    if (queue->length == QUEUE_BLOCKS) {
        queue->dropped++;
        return;
    }
    queue->ids[(queue->first + queue->length++) % QUEUE_BLOCKS] = id;
    block->flags |= BLOCK_QUEUED;
    queue->queued++;
}

/* Its entry stays in the queue, and is passed over for lack of the flag. */
void write_queue_remove(struct policy *policy, struct block *block)
{
    policy->writes.queued -= (block->flags & BLOCK_QUEUED) != 0;
    block->flags &= (uint8_t) ~(BLOCK_QUEUED | BLOCK_ONLY_IN_RAM);
}

void policy_note_all_restored(struct policy *policy)
{
    policy->writes.sweep_from = policy->writes.ids ? blocks_slot_count(policy->blocks) - 1 : 0;
}

void policy_note_verified(struct policy *policy, uint32_t id)
{
    struct write_queue *queue = &policy->writes;
    if (queue->ids && queue->length < QUEUE_BLOCKS / 2)
        write_queue_add(policy, id);
    else if (queue->ids)
        queue->sweep_from = MAX(queue->sweep_from, id);
}

/* Blocks from before a restart may be unwritten. */
static void sweep_some(struct policy *policy, int *budget)
{
    struct write_queue *queue = &policy->writes;
    for (; *budget > 0 && queue->sweep_from > 0; --*budget, queue->sweep_from--) {
        const struct block *block = block_at(policy->blocks, queue->sweep_from);
        if (block_is_published(block) && block->write_checked == 0)
            write_queue_add(policy, queue->sweep_from);
    }
}

uint32_t policy_next_write(struct policy *policy, uint32_t ssd_clock, int *budget)
{
    struct write_queue *queue = &policy->writes;
    queue->ssd_clock = ssd_clock;
    do {
        for (; *budget > 0 && queue->length > 0; --*budget, queue->length--) {
            uint32_t id = queue->ids[queue->first];
            const struct block *block = block_at(policy->blocks, id);
            if (block_is_published(block) && block->flags & BLOCK_QUEUED)
                return id;
            queue->first = (queue->first + 1) % QUEUE_BLOCKS;
        }
        if (queue->length == 0) {
            queue->first = 0; /* so that only as much of the queue is touched as is ever needed */
            sweep_some(policy, budget);
        }
    } while (*budget > 0 && queue->length > 0);
    return 0;
}

bool policy_decide_write(struct policy *policy, uint32_t id, uint32_t age_ticks)
{
    struct block *block = block_at(policy->blocks, id);
    write_queue_remove(policy, block);
    block->write_checked = policy->writes.ssd_clock;
    return age_ticks >= REWRITE_AGE_TICKS && !space_of(policy->blocks, block)->is_dropping;
}

void policy_note_failed_write(struct policy *policy, uint32_t id)
{
    policy->writes.dropped++;
    block_at(policy->blocks, id)->write_checked = 0; /* its next use tries again */
}
