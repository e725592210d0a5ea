/* A source that keeps blocks on the heap, and reads one each time that a test tells it to. */
#pragma once

#include "sidecar/store/store.h"

#define MAX_QUEUED_BATCHES 1024

struct memory_source {
    struct source source;
    struct holder holder;
    uint8_t *pool;
    void *blocks; /* a tree */
    struct read_batch *queue[MAX_QUEUED_BATCHES];
    uint32_t queue_head, queue_tail;
};

void memory_source_init(struct memory_source *memory, uint8_t *pool);
void memory_source_free(struct memory_source *memory);

/* Returns the block's bytes, for the caller to fill in. */
uint8_t *memory_source_add(struct memory_source *memory, struct block_name name, uint32_t pages);

/* Reads the block that has waited longest, and gives its key. False if none waits. */
bool memory_source_read_one(struct memory_source *memory, struct key *key);
