/*
 * A block is stale once it has expired, its tag was erased, or its size turns out not to be its
 * namespace's. It is a miss from that moment, and a sweep removes it later. Whoever takes a block
 * from the index must ask first.
 */
#pragma once

#include "sidecar/store/ops/lifecycle.h"

/* In place of the expiry of an erased block that is still pinned. It can no longer be loaded. */
#define ERASED_MS 1

static inline struct block_stamp *block_stamp(const struct store *store, uint32_t id)
{
    return &table_extra(&store->blocks.table, id)->stamp;
}

/* While this is false, no lookup reads a stamp. */
static inline bool space_may_be_stale(const struct store *store, const struct space *space)
{
    return store->date_ms >= space->first_expiry_ms ||
           (space->has_tags && store->swept_era < store->tag_era);
}

/* For a block that is filling or published, or for 0. */
bool block_check_stale(const struct store *store, const struct space *space, uint32_t id);

static inline bool block_is_stale(const struct store *store, const struct space *space, uint32_t id)
{
    return space_may_be_stale(store, space) && block_check_stale(store, space, id);
}

/* Like block_find_published(), but never a stale one. */
static inline uint32_t block_find_fresh(const struct store *store, const struct space *space,
                                        uint32_t group, struct key key)
{
    uint32_t id = block_find_published(&store->blocks, space, group, key);
    return id && block_is_stale(store, space, id) ? 0 : id;
}

static inline uint32_t block_find_named(const struct store *store, const struct block_name *name)
{
    return block_find_fresh(store, space_find(&store->blocks, name->id), name->group, name->key);
}

bool block_is_erased(const struct store *store, uint32_t id);
bool block_is_misshapen(const struct store *store, const struct space *space, uint32_t id);

/* False if it is pinned, and so must stay in the index for now. */
bool block_remove_stale(struct store *store, uint32_t id);

/* A namespace from the pool file has got its geometry. */
void space_check_shapes(struct store *store, struct space *space);

/* After its stamp was written. */
void block_note_stamp(struct store *store, struct space *space, uint32_t id);

/* The stamp of a save that begins now. */
struct block_stamp stamp_new(struct store *store, const struct space *space, uint64_t tag,
                             int64_t ttl_ms);

/* Whether a block from the pool file was erased or has expired. */
bool stamp_is_stale_on_file(const struct store *store, const struct space *space,
                            const struct block_stamp *stamp);

/*
 * Whether a block that a source has delivered may be kept. If so its stamp is completed. `space`
 * may be NULL.
 */
bool stamp_accept(struct store *store, const struct space *space, const struct read_batch *batch,
                  struct block_stamp *stamp);
