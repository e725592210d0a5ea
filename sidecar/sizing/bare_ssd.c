#include "sidecar/sizing/bare_ssd.h"

#include <stdlib.h>

#define MIN_RECORDS 64

static uint64_t hash_of(const struct block_name *name)
{
    uint64_t id;
    memcpy(&id, name->id->bytes, sizeof id);
    return name->key.low ^ id;
}

/* NULL if the ring has passed over it. So no record needs to be taken out of its bucket. */
static const struct bare_record *live_record(const struct bare_ring *ring, uint64_t number)
{
    if (number == 0 || ring->written - number >= ring->capacity)
        return NULL;
    const struct bare_record *record = &ring->records[number & (ring->capacity - 1)];
    return ring->head - record->begin <= ring->bytes ? record : NULL;
}

const struct bare_record *bare_ring_find(const struct bare_ring *ring,
                                         const struct block_name *name)
{
    uint64_t hash = hash_of(name);
    uint64_t number = ring->capacity ? ring->latest[hash & (ring->capacity - 1)] : 0;
    const struct bare_record *record;
    while ((record = live_record(ring, number)) && record->hash != hash)
        number = record->before ? number - record->before : 0;
    return record;
}

static void put(struct bare_ring *ring, uint64_t number, struct bare_record record)
{
    uint64_t *latest = &ring->latest[record.hash & (ring->capacity - 1)];
    record.before = *latest && number - *latest <= UINT32_MAX ? (uint32_t)(number - *latest) : 0;
    ring->records[number & (ring->capacity - 1)] = record;
    *latest = number;
}

static bool grow(struct bare_ring *ring)
{
    struct bare_ring old = *ring;
    uint64_t capacity = MAX(2 * old.capacity, MIN_RECORDS);
    struct bare_record *records = calloc(capacity, sizeof *records);
    uint64_t *latest = calloc(capacity, sizeof *latest);
    if (!records || !latest) {
        free(records);
        free(latest);
        return false;
    }
    ring->capacity = capacity;
    ring->records = records;
    ring->latest = latest;
    for (uint64_t number = old.written - old.capacity + 1; number <= old.written; number++)
        put(ring, number, old.records[number & (old.capacity - 1)]);
    bare_ring_free(&old);
    return true;
}

bool bare_ring_append(struct bare_ring *ring, const struct block_name *name, uint32_t pages,
                      uint64_t bytes)
{
    struct bare_record record = {hash_of(name), ring->head, pages};
    ring->head += bytes;
    bool is_full = ring->capacity == 0 || (ring->written >= ring->capacity &&
                                           live_record(ring, ring->written - ring->capacity + 1));
    if (is_full && !grow(ring))
        return false;
    put(ring, ++ring->written, record);
    return true;
}

uint64_t bare_ring_memory_bytes(const struct bare_ring *ring)
{
    return ring->capacity * (sizeof *ring->records + sizeof *ring->latest);
}

void bare_ring_free(struct bare_ring *ring)
{
    free(ring->records);
    free(ring->latest);
}
