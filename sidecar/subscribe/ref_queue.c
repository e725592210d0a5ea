#include "sidecar/subscribe/ref_queue.h"

#include <stdlib.h>

#define FIRST_CAPACITY 1024

bool ref_queue_push(struct ref_queue *queue, struct block_ref ref)
{
    if (ref_queue_count(queue) == queue->capacity) {
        struct ref_queue grown = *queue;
        grown.capacity = MAX(2 * queue->capacity, FIRST_CAPACITY);
        if (!(grown.refs = calloc(grown.capacity, sizeof ref)))
            return false;
        for (uint64_t at = queue->head; at < queue->tail; at++)
            *ref_queue_at(&grown, at) = *ref_queue_at(queue, at);
        free(queue->refs);
        *queue = grown;
    }
    *ref_queue_at(queue, queue->tail++) = ref;
    return true;
}

void ref_queue_reverse(struct ref_queue *queue, uint64_t from)
{
    for (uint64_t end = queue->tail; from + 1 < end; from++, end--) {
        struct block_ref first = *ref_queue_at(queue, from);
        *ref_queue_at(queue, from) = *ref_queue_at(queue, end - 1);
        *ref_queue_at(queue, end - 1) = first;
    }
}

void ref_queue_clear(struct ref_queue *queue)
{
    free(queue->refs);
    *queue = (struct ref_queue){0};
}
