/* Blocks of several shards: which have come, which are claimed, and when the wait ends. */
#pragma once

#include "sidecar/store/ops/state.h"

/* A block of several shards that has not got them all. */
struct fill {
    uint64_t claimed, filled; /* a bit per shard */
    int64_t expires_ns;
    uint32_t block;
    TAILQ_ENTRY(fill) link;
};

enum shard_state {
    SHARD_ABSENT,
    SHARD_COMING,
    SHARD_HELD,
};

bool fills_init(struct store *store);
void fills_free(struct store *store);

/* For a new block. Without this call, whoever reserved the block fills all of it. */
void fill_begin(struct store *store, uint32_t id);
void fill_end(struct store *store, struct block *block);

enum shard_state fill_shard_state(const struct store *store, uint32_t id, uint32_t shard);

/* True if the caller must now copy the shard, and then call fill_finish(). */
bool fill_claim(struct store *store, uint32_t id, uint32_t shard);

/* Publishes the block with its last shard; drops it if no shard is left. */
void fill_finish(struct store *store, uint32_t id, uint32_t shard, bool copied);

/* Returns when to be called again. */
int64_t fills_expire(struct store *store);
