/* Blocks in a row that grows at its end and is taken from its start. One thread uses it. */
#pragma once

#include "sidecar/store/store.h"

/* Starts zeroed. Positions count on, so the queue holds those from `head` up to `tail`. */
struct ref_queue {
    struct block_ref *refs;
    uint64_t capacity, head, tail;
};

/* False if memory ran out. */
bool ref_queue_push(struct ref_queue *queue, struct block_ref ref);

/* Reverses all from that position on. */
void ref_queue_reverse(struct ref_queue *queue, uint64_t from);

/* Frees its memory. It can be used again. */
void ref_queue_clear(struct ref_queue *queue);

static inline struct block_ref *ref_queue_at(const struct ref_queue *queue, uint64_t position)
{
    return &queue->refs[position & (queue->capacity - 1)];
}

static inline uint64_t ref_queue_count(const struct ref_queue *queue)
{
    return queue->tail - queue->head;
}
