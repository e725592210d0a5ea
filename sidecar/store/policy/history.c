#include "sidecar/store/policy/history.h"

#include <sys/mman.h>

#include "base/mapping.h"

#define WAYS (CACHE_LINE_BYTES / sizeof(struct history_entry))
/* Between these, an entry for each page: 0.2% of the pool. */
#define MIN_ENTRIES (1U << 18)
#define MAX_ENTRIES (1U << 24)
#define MARK_MASK ((1U << 29) - 1)

static size_t mapped_bytes(const struct history *history)
{
    return (size_t)history->bucket_count * CACHE_LINE_BYTES;
}

bool history_init(struct history *history, uint32_t page_count)
{
    *history = (struct history){
        .bucket_count = (uint32_t)(MIN(MAX(page_count, MIN_ENTRIES), MAX_ENTRIES) / WAYS)};
    history->entries = mapping_reserve(mapped_bytes(history));
    if (history->entries) /* each lookup reads it at random places */
        madvise(history->entries, mapped_bytes(history), MADV_HUGEPAGE);
    return history->entries != NULL;
}

void history_free(struct history *history)
{
    if (history->entries)
        munmap(history->entries, mapped_bytes(history));
}

static struct history_entry *bucket_of(const struct history *history, uint64_t hash)
{
    return &history->entries[((hash >> 32) * history->bucket_count >> 32) * WAYS];
}

static uint32_t mark_of(uint64_t hash)
{
    return MAX((uint32_t)hash & MARK_MASK, 1);
}

struct history_entry *history_find(const struct history *history, uint64_t hash)
{
    struct history_entry *bucket = bucket_of(history, hash);
    for (size_t way = 0; history->is_used && way < WAYS; way++) {
        if (bucket[way].mark == mark_of(hash))
            return &bucket[way];
    }
    return NULL;
}

static struct history_entry *oldest_of(struct history_entry *bucket, uint32_t now)
{
    struct history_entry *oldest = bucket;
    for (struct history_entry *entry = bucket; entry < bucket + WAYS; entry++) {
        if (!entry->mark)
            return entry;
        if (now - entry->used_at > now - oldest->used_at)
            oldest = entry;
    }
    return oldest;
}

void history_put(struct history *history, uint64_t hash, struct history_entry added, uint32_t now)
{
    struct history_entry *entry = history_find(history, hash);
    added.mark = mark_of(hash) & MARK_MASK;
    *(entry ? entry : oldest_of(bucket_of(history, hash), now)) = added;
    history->is_used = true;
}

uint64_t history_bytes(const struct history *history)
{
    return history->is_used ? mapped_bytes(history) : 0;
}
