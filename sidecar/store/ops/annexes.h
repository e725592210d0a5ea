/* Giving blocks their annexes and reading them, and the parents that blocks are known by. */
#pragma once

#include "sidecar/store/ops/state.h"

/* For a pinned block. It evicts if it must, and does nothing if the block has an annex already. */
void block_give_annex(struct store *store, uint32_t id, struct annex annex);

/* Returns its length, or 0 if the block has none. A damaged one is removed. */
uint32_t block_read_annex(struct store *store, uint32_t id,
                          unsigned char data[static MAX_ANNEX_BYTES]);

/* Only before the block is published, since its seal and its checksum cover this. */
static inline void block_set_parent_key(struct store *store, uint32_t id, struct key parent)
{
    table_extra(&store->blocks.table, id)->parent = parent;
}

/* The key of the block before it in its group, or zeros. */
static inline struct key block_parent_key(const struct store *store, uint32_t id)
{
    return table_extra(&store->blocks.table, id)->parent;
}
