/*
 * A hash table from a namespace's blocks to a few bytes each. Its entries are the caller's structs,
 * which begin with a struct ref_entry. They move at each addition and removal. One thread uses it.
 */
#pragma once

#include "sidecar/store/store.h"

struct ref_entry {
    struct key key;
    uint8_t group;
    bool is_used;
    uint8_t bits; /* the caller's */
};

/* Starts zeroed, but for the first two. */
struct ref_table {
    size_t entry_bytes;
    struct key seed;
    char *entries;
    uint64_t capacity, count;
};

/* NULL if it is not there. */
void *ref_table_find(const struct ref_table *table, struct block_ref ref);

/* A new entry is zeroed. NULL if memory ran out. */
void *ref_table_find_or_add(struct ref_table *table, struct block_ref ref);

void ref_table_remove(struct ref_table *table, struct ref_entry *entry);

/* Frees its memory. It can be used again. */
void ref_table_clear(struct ref_table *table);
