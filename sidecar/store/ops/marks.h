/*
 * The blocks of a namespace that may have changed, as a bounded queue from one thread to another.
 * Neither ever waits. A full queue is overrun, and its reader must then look at every block.
 */
#pragma once

#include <stdatomic.h>

#include "base/block_name.h"
#include "base/util.h"

/* A block of a namespace that is known. */
struct block_ref {
    struct key key;
    uint32_t group;
};

/* Starts zeroed, but for the first two. */
struct marks {
    struct block_ref *refs;
    uint32_t capacity; /* a power of two */
    _Atomic bool is_overrun;
    _Atomic uint64_t tail;
    _Atomic uint64_t head;
};

static inline void marks_put(struct marks *marks, struct block_ref ref)
{
    uint64_t tail = atomic_load_explicit(&marks->tail, memory_order_relaxed);
    if (marks->is_overrun)
        return;
    if (tail - atomic_load_explicit(&marks->head, memory_order_acquire) == marks->capacity) {
        marks->is_overrun = true;
        return;
    }
    marks->refs[tail & (marks->capacity - 1)] = ref;
    atomic_store_explicit(&marks->tail, tail + 1, memory_order_release); /* for marks_take() */
}

/* The oldest, at most `most`. Returns how many. */
static inline uint32_t marks_take(struct marks *marks, struct block_ref *refs, uint32_t most)
{
    uint64_t head = marks->head;
    uint64_t waiting = marks->tail - head;
    uint32_t count = (uint32_t)MIN(waiting, most);
    for (uint32_t i = 0; i < count; i++)
        refs[i] = marks->refs[(head + i) & (marks->capacity - 1)];
    if (count > 0)
        marks->head = head + count;
    return count;
}

/* For the reader, before it looks at every block. */
static inline void marks_clear(struct marks *marks)
{
    marks->head = marks->tail;
    marks->is_overrun = false;
}
