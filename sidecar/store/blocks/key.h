/* From an engine's keys to the store's, and from a namespace's id to text. */
#pragma once

#include <stddef.h>

#include "base/block_name.h"

struct namespace_text {
    char text[2 * sizeof(struct namespace_id) + 1];
};

/* Folds `count` keys of `bytes` each, which lie end to end. */
void key_fold(struct key *folded, const void *keys, size_t bytes, size_t count);

struct namespace_text namespace_id_text(const struct namespace_id *id);
