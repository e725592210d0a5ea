/*
 * The read scheduler, which stands between the store's operations and the sources. It bounds what
 * is in flight at each holder, and lets the operations that want more take turns. README.md in the
 * folder above has its rules. For the control thread.
 */
#pragma once

#include "sidecar/store/reads/forecast.h"

#define PEER_LANE MAX_TENANTS

/* One operation's reads, in order. The owner zeroes it and fills in the first five. */
struct read_stream {
    /*
     * Adds blocks while reads_may_add() allows. Returns the holder at which to wait for the next
     * turn, or NULL to leave the queues.
     */
    struct holder *(*take_turn)(struct read_stream *stream, int *budget);
    const struct namespace_id *id;
    uint32_t lane; /* its tenant's number, or PEER_LANE */
    enum read_priority priority;
    int64_t deadline_ns;
    uint64_t pages_left; /* about what it has yet to read; it may set this in a turn */

    struct holder *waits_at;
    TAILQ_ENTRY(read_stream) link;
    LIST_HEAD(, read_batch) batches;
};

/*
 * A block that reads_add() took has been answered. `arrived` is NULL if it did not come. Returns
 * whether its bytes were accepted.
 */
typedef bool read_ending(struct reads *reads, uint32_t id, const struct read_batch *batch,
                         const struct batch_block *arrived);

struct reads {
    struct blocks *blocks;
    int64_t now_ns;
    uint32_t era;
    read_ending *ended;
    uint64_t answered_queries;
    int64_t next_trial_ns;
    uint64_t pending_blocks[2], failed_blocks[2]; /* of local sources, and of remote ones */

    TAILQ_HEAD(, holder) ready; /* they have room, and streams that wait */
    /* Of the turn that is being taken. */
    struct holder *granted, *open;
    uint64_t turn_pages;
    uint32_t turn_blocks;
};

void reads_init(struct reads *reads, struct blocks *blocks, read_ending *ended);

/* ---- Locating ---- */

/* For up to `key_count` keys, with no block held or refused. NULL if memory ran out. */
struct source_query *query_create(struct reads *reads, struct source *source,
                                  const struct space *space, uint32_t key_count);

/* `held` is filled in for these keys. The answer is there once `is_pending` is false. */
void query_send(struct source_query *query, const struct key *keys, uint32_t first_key,
                uint32_t end_key, int64_t deadline_ns);

/* It is freed once it and its batches have been answered. NULL is ignored. */
void query_release(struct source_query *query);

/* The holder that the answer names for a block, or NULL. */
static inline struct holder *query_holder(const struct source_query *query, uint32_t g, uint32_t at)
{
    uint8_t number = query->groups[g].holders[at];
    INVARIANT(number <= query->holder_count, "a source named a holder that it has not numbered");
    return number && number != query->groups[g].refusers[at] ? query->holders[number - 1] : NULL;
}

/* For a holder's number, or 0 for none. */
static inline uint32_t holder_bit(uint8_t number)
{
    return number ? 1U << (number - 1) : 0;
}

/* All who may be asked for a block. */
static inline struct holder_sets query_holders(const struct source_query *query, uint32_t g,
                                               uint32_t at)
{
    const struct query_group *group = &query->groups[g];
    struct holder_sets sets = group->choices ? group->choices[at] : (struct holder_sets){0};
    uint32_t named = holder_bit(group->holders[at]), refuser = holder_bit(group->refusers[at]);
    *(group->tiers[at] == IN_RAM ? &sets.in_ram : &sets.on_ssd) |= named;
    INVARIANT((uint64_t)(sets.in_ram | sets.on_ssd) >> query->holder_count == 0,
              "a source named a holder that it has not numbered");
    return (struct holder_sets){sets.in_ram & ~refuser, sets.on_ssd & ~sets.in_ram & ~refuser};
}

/* These holders, a bit for each, are not asked for the block until the query is put again. */
void query_strike(struct source_query *query, uint32_t g, uint32_t at, uint32_t holders);

/* ---- The budget ---- */

/* The most pages that a hit which needs reads may hold, if it holds `held_pages` already. */
uint64_t reads_allowance(const struct share *share, uint64_t held_pages);

/* Whether such a hit may read a block of `pages` now. */
bool reads_can_afford(const struct share *share, uint64_t held_pages, uint32_t pages);

/* ---- Taking turns ---- */

/* Gives a stream that is in no queue a turn, in which it cannot pass anybody who waits. */
void reads_start(struct reads *reads, struct read_stream *stream, int *budget);

/* Gives turns while holders have room. True if the budget ran out first. */
bool reads_dispatch(struct reads *reads, int *budget);

/* It gets no further turn, until it is started again. */
void reads_dequeue(struct reads *reads, struct read_stream *stream);

/*
 * The stream may be freed. With `cancels`, its batches are cancelled unless a block of theirs has a
 * pin besides the read's own.
 */
void reads_end(struct reads *reads, struct read_stream *stream, bool cancels);

/* ---- Within a turn ---- */

struct wanted_block {
    uint32_t id; /* a slot with its pages, which the caller keeps until `ended` */
    struct batch_block name;
    struct block_shape shape;
    struct holder *holder;
    struct source_query *query; /* that named the holder; may be NULL */
};

/* Whether a read would be taken there, were it the stream's turn. */
bool reads_has_room(const struct holder *holder, enum read_priority priority);

bool reads_may_add(struct reads *reads, const struct read_stream *stream, struct holder *holder);

/* False if memory ran out. */
bool reads_add(struct reads *reads, struct read_stream *stream, const struct wanted_block *wanted);
