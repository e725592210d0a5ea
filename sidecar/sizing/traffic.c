#include "sidecar/sizing/traffic.h"

#include <sys/mman.h>

#include "base/mapping.h"

#define EVENT_WORDS (sizeof(struct traffic_event) / sizeof(uint64_t))

int traffic_open(struct traffic_queue *queue, uint64_t bytes, struct error *error)
{
    void *words = mapping_reserve(bytes);
    if (!words)
        return FAIL_MEMORY(error);
    madvise(words, bytes, MADV_NOHUGEPAGE); /* zeroing one would hold the control thread up */
    *queue = (struct traffic_queue){words, bytes / sizeof(uint64_t)};
    return 0;
}

void traffic_close(struct traffic_queue *queue)
{
    if (queue->words)
        munmap(queue->words, queue->word_count * sizeof(uint64_t));
    queue->words = NULL;
}

/* Returns the position after the ids. */
static uint64_t put_ids(const struct traffic_queue *queue, uint64_t at, const struct key *keys,
                        const struct key *end, uint64_t sample_rate)
{
    uint64_t *words = queue->words;
    const uint64_t mask = queue->word_count - 1, highest = (sample_rate << 32) - 1;
    /* Without a branch, which no processor could predict. */
#pragma GCC unroll 4
    for (; keys < end; keys++) {
        words[at & mask] = keys->low;
        at += keys->high <= highest;
    }
    return at;
}

bool traffic_push(struct traffic_queue *queue, struct traffic_event event, const struct key *keys,
                  uint64_t sample_rate)
{
    uint64_t at = atomic_load_explicit(&queue->written, memory_order_relaxed);
    /* Pairs with the reader's release, before which it has copied those words. */
    uint64_t used = at - atomic_load_explicit(&queue->read, memory_order_acquire);
    if (used + EVENT_WORDS + event.key_count > queue->word_count) {
        queue->lost++;
        return false;
    }
    if (used == 0)
        queue->base = at;
    at -= queue->base;
    uint64_t first = at + EVENT_WORDS;
    uint64_t hit_end = put_ids(queue, first, keys, keys + event.hit_count, sample_rate);
    uint64_t end =
        put_ids(queue, hit_end, keys + event.hit_count, keys + event.key_count, sample_rate);
    event.hit_ids = (uint32_t)(hit_end - first);
    event.id_count = (uint32_t)(end - first);
    event.lost = atomic_load_explicit(&queue->lost, memory_order_relaxed);
    uint64_t words[EVENT_WORDS];
    memcpy(words, &event, sizeof event);
    for (size_t i = 0; i < EVENT_WORDS; i++)
        queue->words[(at + i) & (queue->word_count - 1)] = words[i];
    /* Pairs with the reader's acquire. */
    atomic_store_explicit(&queue->written, queue->base + end, memory_order_release);
    return true;
}

static uint64_t take(const struct traffic_queue *queue, uint64_t at, uint64_t *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        words[i] = queue->words[(at - queue->base + i) & (queue->word_count - 1)];
    return at + count;
}

bool traffic_pop(struct traffic_queue *queue, struct traffic_event *event, uint64_t *ids)
{
    uint64_t words[EVENT_WORDS], at = atomic_load_explicit(&queue->read, memory_order_relaxed);
    if (at == atomic_load_explicit(&queue->written, memory_order_acquire))
        return false;
    at = take(queue, at, words, EVENT_WORDS);
    memcpy(event, words, sizeof *event);
    atomic_store_explicit(&queue->read, take(queue, at, ids, event->id_count),
                          memory_order_release);
    return true;
}
