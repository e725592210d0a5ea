/*
 * From (kind, key) to a block: open addressing over 8-byte entries, which hold the block's number
 * and 32 bits of its hash. It doubles a few entries at a time, so no request waits for a rehash.
 * Private, and rebuilt at start. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/table.h"

struct index_entry {
    uint32_t hash;
    uint32_t block; /* 0 is empty */
};

struct index_array {
    struct index_entry *entries;
    uint32_t mask;
    uint32_t shift; /* the top bits of a hash pick its place, so moving goes in address order */
};

struct index {
    const struct table *table;
    struct key seed;
    struct index_array current;
    struct index_array old; /* while doubling; its entries below `moved` are stale */
    uint64_t moved;
    uint32_t count;
    char *spent; /* what is left to unmap of an old array */
    size_t spent_bytes;
};

bool index_init(struct index *index, const struct table *table, struct key seed,
                uint32_t expected_count);
void index_free(struct index *index);

uint32_t index_find(const struct index *index, uint16_t kind, struct key key);

/*
 * For walking keys[0], keys[stride], ... up to `end`: finds `*key`, and starts the cache misses of
 * the keys that come after it.
 */
uint32_t index_find_in_sequence(const struct index *index, uint16_t kind, const struct key *key,
                                size_t stride, const struct key *end);

#define INDEX_WALK_KEYS 64U

/* A walk over key[0], key[key_step], ... of one kind. */
struct index_walk {
    const struct key *key;
    size_t key_step;
    uint16_t kind;
    uint32_t before_last, last; /* the blocks of the keys before; only a hint, and 0 if unknown */
};

/* Finds the next keys as index_find() would: at least one, and at most `most`. Returns how many. */
uint32_t index_find_next(const struct index *index, struct index_walk *walk,
                         uint32_t ids[static INDEX_WALK_KEYS], uint32_t most);

/* False if memory ran out. */
bool index_insert(struct index *index, uint32_t id);

/* False if the index has another block under that key, or none. */
bool index_remove(struct index *index, uint32_t id);

/* Carries on a doubling. True while there is more to do. */
bool index_tidy(struct index *index);

uint64_t index_bytes(const struct index *index);
