/*
 * A model of one SSD ring, which keeps only where each block lies. Its memory grows with the
 * records that the ring holds. For one thread.
 */
#pragma once

#include "sidecar/store/store.h"

/* Starts zeroed, but for `bytes`. */
struct bare_ring {
    uint64_t bytes, head;
    uint64_t written, capacity;  /* in records; the second is a power of two, or 0 */
    struct bare_record *records; /* circular, by number. The first has the number 1 */
    uint64_t *latest;            /* for each bucket of hashes, a record's number, or 0 */
};

struct bare_record {
    uint64_t hash, begin;
    uint32_t pages;
    uint32_t before; /* how far back the bucket's previous record is, or 0 */
};

/* The latest record of the block, unless the ring has passed over it. */
const struct bare_record *bare_ring_find(const struct bare_ring *ring,
                                         const struct block_name *name);

/* False if memory ran out. */
bool bare_ring_append(struct bare_ring *ring, const struct block_name *name, uint32_t pages,
                      uint64_t bytes);

uint64_t bare_ring_memory_bytes(const struct bare_ring *ring);
void bare_ring_free(struct bare_ring *ring);
