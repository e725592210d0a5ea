/* What the files of the store share. Nothing outside this folder includes it. */
#pragma once

#include <sys/queue.h>

#include "sidecar/store/blocks/index.h"
#include "sidecar/store/blocks/label.h"
#include "sidecar/store/blocks/pages.h"
#include "sidecar/store/policy/history.h"
#include "sidecar/store/policy/recency.h"
#include "sidecar/store/policy/reuse.h"
#include "sidecar/store/store.h"

#define LEASE_BUCKETS 4096
#define REMEMBERED_SAVES 64
#define COMMON_SHARE 0

_Static_assert(MAX_GROUPS == 1 << GROUP_BITS && MAX_NAMESPACES << GROUP_BITS <= UINT16_MAX + 1,
               "a kind fits 16 bits");

struct share {
    struct lru lru;
    struct history history;
    uint32_t pages, page_limit;
    struct reuse *reuse;                /* NULL under LRU */
    uint64_t chosen_at, chosen_used_at; /* the last victim: when, and its last use */
    unsigned chosen_class;
    uint64_t admitted_pages;
};

struct tenant {
    const char *name;
    struct share *share;
    uint32_t spaces;
    uint64_t evicted_blocks;
    struct miss_counts misses;
};

/* It lives while an instance uses it or a slot of the table names it. */
struct space {
    struct namespace_record *record;
    struct tenant *tenant; /* NULL if it is from a pool file, and no longer has a socket */
    struct share *share;
    struct geometry *geometry;
    uint16_t first_kind;
    uint32_t instances;
    uint32_t slots;
    uint64_t blocks, pages; /* published */
    uint32_t drops;
    uint64_t active_at; /* its last hit or new block, in its share's `admitted_pages` */
    uint64_t left_at;   /* when its last instance went, in requests */
    /* The last keys of saves that found no room: what follows them could never hit. */
    struct key cut_saves[REMEMBERED_SAVES];
    /* The first blocks of saves that came before their parents. */
    struct orphan {
        struct key parent, key;
        uint16_t kind;
    } orphans[REMEMBERED_SAVES];
};

struct instance {
    LIST_ENTRY(instance) link;
    struct tenant *tenant;
    uint32_t tenant_number;
    char name[MAX_NAME_BYTES + 1];
    char model_name[LABEL_VALUE_BYTES + 1]; /* the first that a member gave, or empty */
    uint32_t members;
    struct geometry *draft; /* until it is sealed */
    struct space *space;    /* from then on */
    uint64_t lookups, asked_keys, hit_keys;
    struct misses misses;
};

struct member {
    struct instance *instance;
    uint32_t shard;
    uint32_t lease_count;
    uint64_t leased_blocks;
    LIST_HEAD(, lease) leases;
};

/* The pinned blocks of one group: blocks[first] to blocks[end - 1]. */
struct lease_group {
    uint32_t *blocks;
    uint32_t first, end;
};

struct lease {
    uint64_t number;
    struct member *owner; /* NULL once released */
    uint32_t loads;       /* each keeps the pins, even past the release */
    uint32_t key_count;
    uint32_t capacity;
    int64_t expires_ns;
    LIST_ENTRY(lease) by_number, by_owner;
    TAILQ_ENTRY(lease) by_age; /* also in the queue of leases being unpinned */
    uint32_t group_count;
    struct lease_group groups[];
};

/* A block of several shards that has not got them all. */
struct fill {
    uint64_t claimed, filled; /* a bit per shard */
    int64_t expires_ns;
    uint32_t block;
    TAILQ_ENTRY(fill) link;
};

struct spill {
    uint32_t *queue;
    uint32_t first, length;
    uint32_t clock;      /* the tier's, as of the last tick */
    uint32_t sweep_from; /* the slots from here down have yet to be looked at */
    struct transfer scratch;
};

struct loans {
    TAILQ_HEAD(, remote_read) waiting; /* for room to stage */
    TAILQ_HEAD(, remote_read) reading;
    int64_t due_ns;
};

struct store {
    struct store_config config;
    struct store_stats stats;
    int64_t now_ns;
    uint64_t requests;
    uint64_t changes;

    struct table table;
    struct index index;
    struct pages *pages;

    struct tenant tenants[MAX_TENANTS];
    struct share shares[1 + MAX_TENANTS];
    uint32_t share_count;

    struct space *spaces[MAX_NAMESPACES];
    uint32_t spaces_end; /* no position from here on was ever taken */
    LIST_HEAD(, instance) instances;

    uint64_t last_lease;
    LIST_HEAD(, lease) leases_by_number[LEASE_BUCKETS];
    TAILQ_HEAD(, lease) leases_by_age, unpinning;

    struct fill *fills; /* block.fill indexes it; 0 is none */
    uint32_t fills_made;
    TAILQ_HEAD(, fill) fills_by_age, spare_fills;

    struct spill spill;
    struct loans loans;
    uint32_t announce_from; /* the slots from here down have yet to be announced */
};

static inline struct block *block_at(const struct store *store, uint32_t id)
{
    return table_block(&store->table, id);
}

static inline struct space *space_of(const struct store *store, const struct block *block)
{
    return store->spaces[block->kind >> GROUP_BITS];
}

static inline struct lru *lru_of(const struct store *store, const struct block *block)
{
    return &space_of(store, block)->share->lru;
}

/* For the history, which outlasts the namespace's position. */
static inline uint64_t space_hash(const struct store *store, const struct space *space,
                                  uint32_t group, struct key key)
{
    uint64_t id;
    memcpy(&id, space->record->id.bytes, sizeof id);
    return mix64(key_hash(key, (uint16_t)group, store->index.seed) ^ id);
}

static inline uint16_t space_kind(const struct space *space, uint32_t group)
{
    return (uint16_t)(space->first_kind + group);
}

static inline struct space *request_space(const struct request *request)
{
    return request->member->instance->space;
}

static inline struct block_name block_name_of(const struct store *store, const struct block *block)
{
    return (struct block_name){&space_of(store, block)->record->id, block->kind % MAX_GROUPS,
                               block->key};
}

/* ---- restore.c ---- */

/* False if memory ran out. */
bool store_restore(struct store *store);

/* ---- tenant.c ---- */

bool tenants_init(struct store *store);
void tenants_free(struct store *store);
struct tenant *tenant_find(struct store *store, const char *name);

/* ---- miss.c ---- */

/* For a lookup that has its answer. `known` is MISS_CAUSES if the cause has yet to be found. */
void miss_note(struct store *store, const struct request *request, enum miss_cause known);

/* ---- hit.c ---- */

/*
 * Records that a lookup uses `ids[0]`, and perhaps some that follow it in the same chain, of
 * `count` in all. Returns how many.
 */
uint32_t hit_use_blocks(struct store *store, struct request *request, const uint32_t *ids,
                        uint32_t count, bool chained, bool is_final);

/* ---- policy.c ---- */

/* For a block that was just reserved. */
void policy_admit(struct store *store, uint32_t id, unsigned traits_if_unknown);

/* For a block in RAM that a lookup is about to use. Not under LRU. */
void policy_note_hit(struct store *store, uint32_t id);
void policy_restore(struct store *store, struct block *block);

/* The next block to evict. 0 if every block is in use. */
uint32_t policy_victim(struct store *store, struct share *share);

/* ---- spill.c: the slower tier ---- */

bool spill_init(struct store *store);
void spill_free(struct store *store);
void spill_consider(struct store *store, uint32_t id);
void spill_forget(struct store *store, struct block *block);

/* Returns when to be called again. */
int64_t spill_some(struct store *store);

bool tier_find_readable(const struct store *store, const struct block_name *name,
                        struct tier_copy *copy);

/* Gives the tier a slot's pages until store_tier_done(). `copy` is what it holds, or NULL. */
bool tier_order(struct store *store, uint32_t id, const struct block_name *name,
                const struct segment_list *segments, bool is_write, const struct tier_copy *copy);

/* The same for a block, which it pins. */
bool tier_submit(struct store *store, uint32_t id, bool is_write, const struct tier_copy *copy);

/* ---- query.c: fetching from other hosts ---- */

/* With `held` and `sources` yet to be filled in. NULL if memory ran out. */
struct source_query *query_create(const struct request *request);

/* Frees it, once it and its batches are answered. This and the last three ignore NULL. */
void query_forget(struct store *store, struct source_query *query);

/* Adds a reserved block to its source's batch, which pins it. A batch leaves when it is full. */
bool query_fetch(struct store *store, const struct request *request, uint32_t at, uint32_t id);
void query_send_batches(struct store *store, struct source_query *query);

/* True while enough is under way that no more should be reserved. */
bool query_is_full(const struct store *store, const struct source_query *query);

/* Drops the blocks that this lookup asked of peers and that have not come. True if any. */
bool query_give_up(struct store *store, const struct request *request, bool only_if_on_ssd);

/* ---- loan.c: served to other hosts ---- */

void loan_read_done(struct store *store, uint32_t id, bool succeeded);

/* Returns when to be called again. */
int64_t loans_advance(struct store *store);

/* ---- block.c: a block from reservation to reuse ---- */

/* A slot with so many pages and nothing else, or 0. block_free() undoes it. */
uint32_t block_allocate(struct store *store, struct share *share, uint32_t pages, uint32_t zone,
                        int *budget);
void block_free(struct store *store, struct share *share, uint32_t id);

/* A block that is filling, with one pin, or 0 if there is no room. Evictions spend the budget. */
uint32_t block_reserve(struct store *store, struct space *space, uint32_t group, struct key key,
                       uint32_t zone, int *budget);
void block_publish(struct store *store, uint32_t id);

/* Publishes or drops a block that the tier or a peer was filling, and ends the reader's pin. */
void block_end_read(struct store *store, uint32_t id, bool succeeded);

/* `space` may be NULL. 0 if there is none. */
uint32_t block_find_published(const struct store *store, const struct space *space, uint32_t group,
                              struct key key);

/* Tells the directory's publisher that the block has come or gone. */
void block_announce(const struct store *store, const struct block *block);

/* Makes it a miss at once. Its pages are reused when its pins have gone. */
void block_drop(struct store *store, uint32_t id);

/* The same, and remembers why. */
void block_dismiss(struct store *store, uint32_t id, enum fate fate);

/* Frees what the block no longer needs, after it lost its last pin or child. */
void block_settle(struct store *store, uint32_t id);

uint32_t block_pages(const struct store *store, uint32_t id);
bool block_evict_one(struct store *store, struct share *share);

/* Appends the block's pages. False if memory ran out. */
bool block_add_to_transfer(const struct store *store, uint32_t id, struct transfer_block block,
                           struct transfer *transfer);
void transfer_free(struct transfer *transfer);

static inline bool block_is_being_read(const struct block *block)
{
    return block_state(block) == BLOCK_FILLING && block->flags & BLOCK_FROM_TIER;
}

static inline void block_pin(struct store *store, uint32_t id)
{
    block_at(store, id)->pins++;
    store->stats.pins++;
}

static inline void block_unpin(struct store *store, uint32_t id)
{
    struct block *block = block_at(store, id);
    store->stats.pins--;
    if (--block->pins == 0 && !(block->flags & BLOCK_LISTED))
        block_settle(store, id);
}

/* Makes a block recent, though less so than `previous`. */
static inline void block_touch(struct store *store, uint32_t id, uint32_t previous)
{
    struct block *block = block_at(store, id);
    block->used_at = store->requests & USED_AT_MASK;
    lru_use(lru_of(store, block), id, previous);
    if (store->config.tier && block_state(block) == BLOCK_PUBLISHED &&
        block->spill_checked != store->spill.clock)
        spill_consider(store, id);
}

/* Makes a block that has no parent the child of the last block of the request's chain. */
void block_adopt(struct store *store, struct request *request, uint32_t id);

/*
 * Records that a request used a block that it pins. Requests go through their keys in order, all
 * groups abreast, and the blocks of groups without a window form one chain in that order. A
 * window's old blocks are the least useful, so they are not kept for their successors.
 */
static inline void block_use(struct store *store, struct request *request, uint32_t id,
                             bool chained)
{
    struct block *block = block_at(store, id);
    if (block_state(block) == BLOCK_DROPPED)
        return;
    if (chained) {
        if (!block->parent && request->state.chain)
            block_adopt(store, request, id);
        if (block->parent != request->state.chain)
            request->state.ancestor = 0;
        request->state.chain = id;
    }
    uint32_t *previous = &request->state.previous[lru_is_reclaimable(block)];
    block_touch(store, id, *previous);
    *previous = id;
}

/* ---- fill.c: the shards of a block that is filling ---- */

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

/* ---- lease.c ---- */

/* With room for `key_count` keys and no block yet. NULL if the member holds too much. */
struct lease *lease_create(struct member *member, uint32_t key_count);

/* Gives it a number and a lifetime. */
void lease_grant(struct store *store, struct lease *lease, struct member *member);

/* A lease that `member` may load from, with its lifetime renewed. NULL if there is none. */
struct lease *lease_borrow(struct store *store, const struct member *member, uint64_t number);
void lease_return(struct store *store, struct lease *lease);
void lease_release(struct store *store, struct lease *lease);
/* Returns when to be called again. */
int64_t leases_expire(struct store *store);

/* In a lease being built: the block can be fetched, and is not pinned. */
#define ELSEWHERE UINT32_MAX

static inline bool lease_is_reading(const struct store *store, uint32_t id)
{
    return id && id != ELSEWHERE && block_is_being_read(block_at(store, id));
}

/* ---- space.c: namespaces ---- */

struct space *space_find(const struct store *store, const struct namespace_id *id);

/* Takes the sealed geometry. NULL if there is no room for another namespace. */
struct space *space_enter(struct store *store, struct tenant *tenant, const struct namespace_id *id,
                          struct geometry *geometry);
uint32_t spaces_per_tenant(const struct store *store);
bool spaces_restore(struct store *store);
void space_name(struct space *space, const char *model_name);
void space_leave(struct store *store, struct space *space);
void space_free_if_unused(struct store *store, struct space *space);
void space_free(struct store *store, struct space *space);
