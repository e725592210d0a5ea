/*
 * The blocks that may need writing to the SSD. They wait without a pin, so a slow disk never holds
 * the pool: a block that is evicted first is a dropped write.
 */
#include <sys/mman.h>

#include "base/mapping.h"
#include "sidecar/store/policy/state.h"

#define QUEUE_BLOCKS (1U << 21)

#define QUEUE_BYTES (sizeof(uint32_t) * QUEUE_BLOCKS * MAX_TENANTS) /* mostly never touched */
#define BLOCKS_PER_TURN 64
#define MAX_FLUSH_SWEEPS 3

bool write_queue_init(struct write_queue *queue, struct write_config config)
{
    queue->is_on_evict = config.mode == WRITE_ON_EVICT;
    queue->limit.daily_bytes = config.daily_bytes;
    queue->ssd_clock = 1;
    queue->ids = mapping_reserve(QUEUE_BYTES);
    return queue->ids != NULL;
}

void write_queue_free(struct write_queue *queue)
{
    if (queue->ids)
        munmap(queue->ids, QUEUE_BYTES);
}

uint32_t policy_write_lane(const struct policy *policy, uint32_t id)
{
    return space_tenant_number(policy->blocks,
                               space_of(policy->blocks, block_at(policy->blocks, id)));
}

static uint32_t *place_in(struct write_queue *queue, uint32_t lane, uint32_t i)
{
    return &queue->ids[lane * QUEUE_BLOCKS + (queue->lanes[lane].first + i) % QUEUE_BLOCKS];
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
    uint32_t lane = policy_write_lane(policy, id);
    *place_in(queue, lane, queue->lanes[lane].length++) = id;
    queue->length++;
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

static void begin_flush_sweep(struct policy *policy)
{
    struct write_queue *queue = &policy->writes;
    queue->sweep_from = blocks_slot_count(policy->blocks) - 1;
    queue->flush.swept_at = queue->ssd_clock;
    queue->flush.sweeps++;
}

/* Otherwise every block has been queued already. */
void policy_flush(struct policy *policy, int64_t until_ns)
{
    struct write_queue *queue = &policy->writes;
    if (!queue->ids || (!queue->is_on_evict && !queue->limit.daily_bytes))
        return;
    queue->flush = (struct flush){.began_at = queue->ssd_clock,
                                  .until_ns = MAX(until_ns, queue->flush.until_ns)};
    begin_flush_sweep(policy);
}

/* A flush can write over copies that it had counted on. After a whole lap, RAM does not fit. */
bool policy_note_writes_ended(struct policy *policy, uint32_t ssd_clock)
{
    struct write_queue *queue = &policy->writes;
    if (!queue->flush.sweeps || queue->length || queue->sweep_from)
        return true;
    queue->ssd_clock = ssd_clock;
    if (ssd_clock == queue->flush.swept_at || queue->flush.sweeps == MAX_FLUSH_SWEEPS ||
        ssd_clock - queue->flush.began_at >= SSD_CLOCK_TICKS)
        queue->flush = (struct flush){0};
    else
        begin_flush_sweep(policy);
    return !queue->flush.sweeps;
}

/* Blocks from before a restart may be unwritten. */
static void sweep_some(struct policy *policy, int *budget)
{
    struct write_queue *queue = &policy->writes;
    for (; *budget > 0 && queue->sweep_from > 0; --*budget, queue->sweep_from--) {
        struct block *block = block_at(policy->blocks, queue->sweep_from);
        if (!block_is_published(block) || (block->write_checked && !queue->flush.sweeps))
            continue;
        block->must_write |= queue->flush.sweeps && !(block->flags & BLOCK_FROM_PEER);
        write_queue_add(policy, queue->sweep_from);
    }
}

/* A slot may have gone to another tenant since it was queued. */
static uint32_t first_in_lane(struct policy *policy, uint32_t number, int *budget)
{
    struct write_queue *queue = &policy->writes;
    struct write_lane *lane = &queue->lanes[number];
    for (; *budget > 0 && lane->length > 0; --*budget, lane->length--, queue->length--) {
        uint32_t id = *place_in(queue, number, 0);
        const struct block *block = block_at(policy->blocks, id);
        if (block_is_published(block) && block->flags & BLOCK_QUEUED &&
            policy_write_lane(policy, id) == number)
            return id;
        /* From its start again, so that only as much is touched as is ever needed. */
        lane->first = lane->length > 1 ? (lane->first + 1) % QUEUE_BLOCKS : 0;
    }
    return 0;
}

/* A lane that is busy keeps its turn, or one that shares its disk could always come first. */
static uint32_t first_in_turn(struct policy *policy, uint64_t busy_lanes, int *budget)
{
    struct write_queue *queue = &policy->writes;
    uint32_t count = MAX(policy->blocks->tenant_count, 1), id = 0;
    if (queue->written >= BLOCKS_PER_TURN) {
        queue->lane = (queue->lane + 1) % count;
        queue->written = 0;
    }
    for (uint32_t i = 0; i < count && !id; i++) {
        uint32_t lane = (queue->lane + i) % count;
        id = busy_lanes >> lane & 1 ? 0 : first_in_lane(policy, lane, budget);
    }
    return id;
}

bool policy_prepare_writes(struct policy *policy, uint32_t ssd_clock, int64_t now_ns, int *budget)
{
    struct write_queue *queue = &policy->writes;
    queue->ssd_clock = ssd_clock;
    write_limit_set_time(&queue->limit, now_ns);
    if (now_ns > queue->flush.until_ns)
        queue->flush = (struct flush){0};
    /* So that a flush reaches its blocks before they are judged by their worth. */
    if (queue->flush.sweeps && queue->length < QUEUE_BLOCKS / 2)
        sweep_some(policy, budget);
    for (uint32_t i = 0; queue->may_choose && i < policy->blocks->share_count; i++) {
        queue->last_share = (queue->last_share + 1) % policy->blocks->share_count;
        if (!choose_leaving(policy, &policy->shares[queue->last_share], budget))
            return false;
    }
    queue->may_choose = false;
    return *budget > 0;
}

uint32_t policy_next_write(struct policy *policy, uint64_t busy_lanes, int *budget)
{
    struct write_queue *queue = &policy->writes;
    while (*budget > 0 && (queue->length > 0 || queue->sweep_from > 0)) {
        uint32_t id = first_in_turn(policy, busy_lanes, budget);
        if (id || queue->length > 0)
            return id;
        sweep_some(policy, budget);
    }
    return 0;
}

void policy_note_failed_write(struct policy *policy, uint32_t id)
{
    policy->writes.dropped++;
    block_at(policy->blocks, id)->write_checked = 0; /* its next use tries again */
}
