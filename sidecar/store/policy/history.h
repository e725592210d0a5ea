/*
 * What became of blocks that are no longer in RAM, in a fixed amount of memory. It is a hint: the
 * oldest entries make way, and about one unknown key in sixty million is taken for another.
 * For the control thread.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct history_entry {
    uint32_t mark : 29;        /* of its hash; 0 is an empty entry */
    uint32_t loss : 2;         /* an enum loss */
    uint32_t was_given_up : 1; /* before the eviction policy chose it */
    uint32_t used_at;          /* the low bits of the block's */
};

struct history {
    struct history_entry *entries;
    uint32_t bucket_count;
    bool is_used;
};

/* For so many pages of blocks. It takes no memory until it is used. False if there is none. */
bool history_init(struct history *history, uint32_t page_count);
void history_free(struct history *history);

/* `now` counts as `used_at` does. */
void history_put(struct history *history, uint64_t hash, struct history_entry added, uint32_t now);

/* NULL if it is not remembered. */
struct history_entry *history_find(const struct history *history, uint64_t hash);

uint64_t history_bytes(const struct history *history);
