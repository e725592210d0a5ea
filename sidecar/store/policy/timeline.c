#include "sidecar/store/policy/timeline.h"

#include <sys/mman.h>

#include "base/mapping.h"

/* Between these, a turn for about 16 pages. A pool that holds more requests is LRU. */
#define MIN_TURN_BITS 14U
#define MAX_TURN_BITS 20U
#define PAGES_PER_TURN 16

_Static_assert(2 * MAX_TURN_BITS < AGE_STEPS, "every turn's age has a step of its own");

static size_t mapped_bytes(const struct timeline *line)
{
    return (line->mask + (size_t)1) * sizeof(struct turn) + bits_bytes(line->mask + 1);
}

bool timeline_init(struct timeline *line, struct blocks *blocks, uint32_t page_count)
{
    unsigned bits =
        MIN(MAX(bit_count_of(page_count / PAGES_PER_TURN), MIN_TURN_BITS), MAX_TURN_BITS);
    *line = (struct timeline){blocks, .mask = (1U << bits) - 1, .lowest_queue = QUEUE_SPARED};
    line->turns = mapping_reserve(mapped_bytes(line));
    line->is_queued = line->turns ? (uint64_t *)(line->turns + line->mask + 1) : NULL;
    return line->turns != NULL;
}

void timeline_free(struct timeline *line)
{
    if (line->turns)
        munmap(line->turns, mapped_bytes(line));
}

uint64_t timeline_bytes(const struct timeline *line)
{
    return MIN(line->now * sizeof(struct turn), mapped_bytes(line));
}

void timeline_enqueue(struct timeline *line, struct turn *turn, unsigned queue)
{
    uint32_t position = (uint32_t)(turn - line->turns);
    struct queue_ends *ends = &line->queues[turn->queue];
    if (turn->queue) {
        *(turn->before ? &line->turns[turn->before - 1].after : &ends->first) = turn->after;
        *(turn->after ? &line->turns[turn->after - 1].before : &ends->last) = turn->before;
    } else {
        set_bit(line->is_queued, position);
        line->oldest = MIN(line->oldest, line->now - timeline_age(line, turn));
    }
    turn->queue = queue & INT16_MAX;
    if (!queue) {
        clear_bit(line->is_queued, position);
        return;
    }
    ends = &line->queues[queue];
    turn->before = ends->last;
    turn->after = 0;
    *(ends->last ? &line->turns[ends->last - 1].after : &ends->first) = position + 1;
    ends->last = position + 1;
    if (queue >= QUEUE_LOWEST)
        line->lowest_queue = MIN(line->lowest_queue, queue);
}

struct turn *timeline_advance(struct timeline *line)
{
    struct turn *turn = &line->turns[(line->now + 1) & line->mask];
    if (turn->queue)
        timeline_enqueue(line, turn, QUEUE_NONE);
    if (turn->blocks.coldest) {
        order_link(line, &line->ancient, line->ancient.hottest, turn->blocks.coldest);
        line->ancient.hottest = turn->blocks.hottest;
    }
    line->now++;
    *turn = (struct turn){0};
    return turn;
}

struct block_order *timeline_oldest(struct timeline *line, int *budget)
{
    if (line->ancient.coldest)
        return &line->ancient;
    line->oldest = MAX(line->oldest, line->now - MIN(line->now, line->mask));
    for (; line->oldest <= line->now && *budget > 0; --*budget) {
        uint32_t from = (uint32_t)(line->oldest & line->mask);
        uint32_t end = (uint32_t)MIN(from + (line->now - line->oldest), line->mask) + 1;
        uint32_t position = find_bit(line->is_queued, from, end, true);
        line->oldest += position - from;
        if (position == end)
            continue;
        if (line->turns[position].blocks.coldest)
            return &line->turns[position].blocks;
        timeline_enqueue(line, &line->turns[position], QUEUE_NONE);
    }
    return NULL;
}
