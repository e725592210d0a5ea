/*
 * A share's latest turns, and the lists that its blocks are in. A block belongs to the turn that
 * used it last, whose number is its `used_at`. In that turn's list the prefix's tail is coldest.
 *
 * No block is evicted before its children. When a block with children or pins is next to be evicted
 * it leaves its list, and comes back at the cold end once it has none. So a prefix is worth as much
 * as its tail, at a constant cost per block however it was saved. Reclaimable blocks do not wait
 * for their children, since the gap can be fetched again. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/policy/eviction.h"

/* A block's `place`. The lists of the last two, and the reclaimable one, are evicted first. */
enum place {
    PLACE_TURN,
    PLACE_LEAVING,  /* it was chosen ahead of its eviction, so that it can be written */
    PLACE_FINISHED, /* its conversation is over */
    PLACE_EVICTED,  /* only while it is dropped */
};

/* A turn with listed blocks is in one queue. Those of values have eight to each doubling. */
enum turn_queue {
    QUEUE_NONE,
    QUEUE_UNVALUED,
    QUEUE_LOWEST,
    QUEUE_SPARED = QUEUE_LOWEST + 256,
    QUEUES,
};

struct block_order {
    uint32_t coldest, hottest; /* 0 if it is empty */
};

struct turn {
    struct block_order blocks;
    uint32_t before, after;        /* in its queue: a position + 1, or 0 */
    uint32_t pages;                /* all that it was given */
    uint32_t waiting_pages;        /* that have not come back, evicted or not */
    uint32_t returned_pages;       /* in its present age step */
    uint32_t key_count, last_mark; /* of its prompt, as far as that has been saved */
    uint16_t queue : 15;
    uint16_t is_declined : 1; /* the rest of its prompt is not stored */
    uint8_t valued_step,
        last_step; /* its queue is exact in the first, and a floor up to the last */
    struct reuse_class reuse_class;
};

struct timeline {
    struct blocks *blocks;
    struct turn *turns; /* by number, modulo their count */
    uint32_t mask;
    uint64_t now; /* the newest turn's number. The first is 1. */
    struct block_order reclaimable, finished, leaving;
    struct block_order ancient; /* of turns that the ring has forgotten */
    uint64_t expendable_pages;  /* in the first three */

    struct queue_ends {
        uint32_t first, last;
    } queues[QUEUES];
    unsigned lowest_queue; /* none of a lower value has a turn */
    uint64_t *is_queued;   /* a bit for each position */
    uint64_t oldest;       /* no older turn is queued */
};

/* It takes memory only as it fills. False if there is none. */
bool timeline_init(struct timeline *line, struct blocks *blocks, uint32_t page_count);
void timeline_free(struct timeline *line);
uint64_t timeline_bytes(const struct timeline *line);

/* The next turn, zeroed. It takes the place of the oldest. */
struct turn *timeline_advance(struct timeline *line);

/* Moves the turn to the end of that queue. */
void timeline_enqueue(struct timeline *line, struct turn *turn, unsigned queue);

/* The list that LRU evicts from. NULL if there is none, or if the budget ran out first. */
struct block_order *timeline_oldest(struct timeline *line, int *budget);

/* NULL if the ring has forgotten it. */
static inline struct turn *timeline_turn(const struct timeline *line, uint64_t number)
{
    return number && line->now - number <= line->mask ? &line->turns[number & line->mask] : NULL;
}

static inline uint64_t timeline_age(const struct timeline *line, const struct turn *turn)
{
    return (line->now - (uint64_t)(turn - line->turns)) & line->mask;
}

/* ---- Lists of blocks ---- */

static inline bool is_reclaimable(const struct block *block)
{
    return block->flags & BLOCK_RECLAIMABLE;
}

static inline bool is_expendable(const struct block *block)
{
    return is_reclaimable(block) || block->place == PLACE_LEAVING || block->place == PLACE_FINISHED;
}

static inline bool waits_for_children(const struct block *block)
{
    return block->children && !is_reclaimable(block);
}

static inline struct block_order *order_of(struct timeline *line, const struct block *block)
{
    if (is_expendable(block))
        return is_reclaimable(block)
                   ? &line->reclaimable
                   : (block->place == PLACE_LEAVING ? &line->leaving : &line->finished);
    struct turn *turn = timeline_turn(line, block->used_at);
    return turn ? &turn->blocks : &line->ancient;
}

/* Makes two blocks neighbours. 0 stands for an end. */
static inline void order_link(const struct timeline *line, struct block_order *order,
                              uint32_t colder, uint32_t hotter)
{
    *(colder ? &block_at(line->blocks, colder)->hotter : &order->coldest) = hotter;
    *(hotter ? &block_at(line->blocks, hotter)->colder : &order->hottest) = colder;
}

static inline void order_remove(struct timeline *line, uint32_t id)
{
    struct block *block = block_at(line->blocks, id);
    if (!(block->flags & BLOCK_LISTED))
        return;
    order_link(line, order_of(line, block), block->colder, block->hotter);
    block->flags &= (uint8_t)~BLOCK_LISTED;
    if (is_expendable(block))
        line->expendable_pages -= block_pages(line->blocks, id);
}

/* For a block that is in no list. With 0 it becomes the hottest. */
static inline void order_insert_colder_than(struct timeline *line, uint32_t id, uint32_t hotter)
{
    struct block *block = block_at(line->blocks, id);
    struct block_order *order = order_of(line, block);
    order_link(line, order, hotter ? block_at(line->blocks, hotter)->colder : order->hottest, id);
    order_link(line, order, id, hotter);
    block->flags |= BLOCK_LISTED;
    if (is_expendable(block))
        line->expendable_pages += block_pages(line->blocks, id);
    else if (order != &line->ancient && !CONTAINER_OF(order, struct turn, blocks)->queue)
        timeline_enqueue(line, CONTAINER_OF(order, struct turn, blocks), QUEUE_UNVALUED);
}

static inline void order_insert_coldest(struct timeline *line, uint32_t id)
{
    order_insert_colder_than(line, id, order_of(line, block_at(line->blocks, id))->coldest);
}

/* Moves the neighbours from `hottest` to `coldest` out of `from`, to just colder than `hotter`. */
static inline void order_move_run(struct timeline *line, struct block_order *from, uint32_t hottest,
                                  uint32_t coldest, uint32_t hotter)
{
    const struct block *above = block_at(line->blocks, hotter);
    struct block_order *to = order_of(line, above);
    order_link(line, from, block_at(line->blocks, coldest)->colder,
               block_at(line->blocks, hottest)->hotter);
    order_link(line, to, above->colder, coldest);
    order_link(line, to, hottest, hotter);
}
