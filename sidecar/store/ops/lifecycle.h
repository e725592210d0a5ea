/*
 * A block from its reservation to the reuse of its slot. Each change here is made to the blocks,
 * and told to the policy, the cluster and the watchers.
 */
#pragma once

#include "sidecar/store/ops/state.h"

enum room {
    ROOM_READY,
    ROOM_LATER, /* the budget ran out */
    ROOM_NONE,
    ROOM_DECLINED, /* to a save, by the policy */
};

/* Evicts until the share has so many pages free. */
enum room block_make_room(struct store *store, struct share *share, uint32_t pages, int *budget);

/* For an unpinned block of that share. */
void block_evict(struct store *store, struct share *share, uint32_t id, int *budget);

/* False if every block is in use, or if the budget ran out first. */
bool block_evict_one(struct store *store, struct share *share, int *budget);

/* After block_make_room(). A block that is filling, with one pin and in no index; or 0. */
uint32_t block_reserve(struct store *store, struct space *space, uint32_t group, struct key key,
                       uint32_t zone, int *budget);

/* Before a save's copies: the bytes that none of them writes must not stay an earlier block's. */
void block_zero_padding(struct store *store, uint32_t id);

/* Enters it in the index, which has no block under its key. False, and dropped, without memory. */
bool block_enter(struct store *store, uint32_t id);
void block_publish(struct store *store, uint32_t id);

/* Publishes or drops a block that a source was filling, and ends the read's pin. */
void block_end_read(struct store *store, uint32_t id, bool has_arrived, uint32_t tier);

/* Tells the cluster that the block has come or gone. */
void block_tell_cluster(const struct store *store, const struct block *block);

/* Makes it a miss at once. Its pages are reused when its pins have gone. */
void block_drop(struct store *store, uint32_t id);

/* The same, and remembers why. */
void block_dismiss(struct store *store, uint32_t id, enum loss loss);

/* Frees what the block no longer needs, after it lost its last pin or child. */
void block_settle(struct store *store, uint32_t id);

/* Goes on with what block_settle() has left. Returns when to be called again. */
int64_t blocks_settle_some(struct store *store);

static inline void block_unpin(struct store *store, uint32_t id)
{
    if (block_remove_pin(&store->blocks, id) &&
        !(block_at(&store->blocks, id)->flags & BLOCK_LISTED))
        block_settle(store, id);
}

/*
 * Requests go through their keys in order, all groups abreast, and the blocks of groups without a
 * window form one chain in that order. A window's old blocks are the least useful, so they are not
 * kept for their successors. Starts zeroed.
 */
struct chain {
    uint32_t last;     /* pinned, or 0 */
    uint32_t ancestor; /* of that one, as high as is known; or 0 */
    uint64_t relinks;  /* the store's, when that was known */
};

void block_leave_parent(struct store *store, uint32_t id);

/* Makes a block the child of the chain's last, unless it has a parent that is still there. */
void block_adopt(struct store *store, struct chain *chain, uint32_t id);

/* For a block that the request pins. */
static inline void chain_append(struct store *store, struct chain *chain, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    if (chain->last && block->parent != chain->last)
        block_adopt(store, chain, id);
    if (block->parent != chain->last)
        chain->ancestor = 0;
    chain->last = id;
}
