/*
 * What the store asks of other hosts, and what they ask of it. The store calls `struct remote` on
 * its own thread, so nothing there may block. Whatever it hands over is answered once, by the
 * function of store.h that is named beside it, and is not touched by the store until then.
 */
#pragma once

#include <sys/queue.h>

#include "shmipc/protocol.h"
#include "sidecar/store/ops/tier.h"

#define READ_BATCH_BLOCKS 256
#define READ_BATCH_BYTES                                                                           \
    (2 * MIB) /* a batch is closed at this size; its last block may be larger */
#define QUERY_OWNERS 16

struct peer; /* the remote's own */

struct batch_block {
    struct key key;
    uint32_t group;
    uint32_t tier; /* in which the owner found it */
    bool lacking;  /* the owner does not hold it at all, as opposed to not having it ready */
    uint32_t at;   /* its place in the query's group */
};

/* Blocks of one namespace that cross between two hosts together. */
struct read_batch {
    struct namespace_id id;
    int64_t deadline_ns; /* after which nobody waits for it */
    uint64_t pages;
    uint32_t count;
    uint32_t delivered;       /* leading blocks that were lent, or that arrived */
    struct transfer transfer; /* their pages; `engine_block` is the store's number for each */
    struct block_shape shapes[MAX_GROUPS]; /* of the groups that occur */
    struct batch_block blocks[READ_BATCH_BLOCKS];
    /* Of a fetch, and the store's own. */
    struct source_query *query;
    uint32_t owner;
};

/* Which peers hold the blocks of a lookup? */
struct source_query {
    struct namespace_id id;
    int64_t deadline_ns;
    struct key *keys;
    uint32_t key_count;
    uint32_t group_count;
    struct query_group {
        uint32_t span;
        bool has_window;
        uint8_t *held;     /* for each block, the first tier in which this host has it, or 0 */
        uint8_t *sources;  /* the answer: 1 + the owner to fetch it from, or 0 */
        uint8_t *refusers; /* likewise, an owner that was found to lack it and must not be named */
    } groups[MAX_GROUPS];

    /* The remote adds to these each time that it is made, and keeps them valid until forget(). */
    struct peer *owners[QUERY_OWNERS];
    uint32_t owner_count;

    /* The store's own. */
    bool pending, abandoned;
    uint32_t batches_out;
    uint64_t pages_out[QUERY_OWNERS];
    struct read_batch *open_batches[QUERY_OWNERS];
};

/* A peer's pin on the leading blocks of a batch, from store_begin_remote_read() until
 * store_end_remote_read(). */
struct remote_read {
    struct read_batch batch;
    uint8_t tiers;                             /* that may be used */
    struct segment_list *segments[MAX_GROUPS]; /* what the batch's shapes point to */

    /* The store's own; zeroed at first. */
    TAILQ_ENTRY(remote_read) link;
    bool reading, answered, ended;
    uint32_t found, checked;
    uint32_t slots[READ_BATCH_BLOCKS];
};

struct remote {
    /* False while there is no use in a query. */
    bool (*is_reachable)(struct remote *remote);

    /* Both are false if it was not taken. */
    bool (*inquire)(struct remote *remote, struct source_query *query); /* store_query_done() */
    bool (*fetch)(struct remote *remote, struct peer *owner,
                  struct read_batch *batch); /* store_fetch_done() */
    void (*forget)(struct remote *remote, const struct source_query *query);

    /* The tiers that hold this block may have changed. */
    void (*changed)(struct remote *remote, const struct block_name *name);

    /* A loan's batch is ready; and after its end, its memory may be freed. */
    void (*lent)(struct remote *remote, struct remote_read *loan);
    void (*settled)(struct remote *remote, struct remote_read *loan);
};
