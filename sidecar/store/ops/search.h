/*
 * What probe, prefetch and lookup have in common. A search finds where each block of a prefix is,
 * works out the hit, and may fetch what of it is not in RAM. It keeps an entry for each block, in
 * what becomes a lookup's lease.
 */
#pragma once

#include "sidecar/store/ops/lease.h"
#include "sidecar/store/ops/stale.h"

/*
 * An entry is 0 for a block that is nowhere, or its id if it is in RAM. With COMING it is being
 * read into the block of that id; and COMING alone says that a source has it. Except in a probe,
 * each id in an entry is a pin.
 */
#define COMING (1U << 31)

#define MAX_CHECKPOINTS 64

enum verb {
    VERB_PROBE,
    VERB_PREFETCH,
    VERB_LOOKUP,
};

/* A place in the entries, by group or by key, whichever way the step goes through them. */
struct search_cursor {
    uint32_t group, position, checkpoint;
    struct chain chain;
    struct policy_cursor policy;
};

/* Where to read a block. */
struct choice {
    struct source_query *query; /* NULL if nobody has it */
    struct holder *holder;
    uint8_t source, number; /* of the query in the search, and of the holder in the query */
    uint8_t tier;
};

struct search {
    struct store *store;
    struct request *request;
    struct space *space;
    enum verb verb;
    struct lease *lease;
    uint32_t limit;      /* no hit is longer */
    uint64_t held_pages; /* of the entries' pins */
    struct search_cursor at;
    uint64_t turn; /* the policy's. A prefetch has none until it reads. */
    int64_t began_ns;
    uint32_t hoped_for;      /* the longest hit that it found */
    enum miss_cause setback; /* the last thing that went wrong with that */

    /* find.c */
    struct source_query *queries[MAX_SOURCES];
    unsigned answered; /* a bit for each source whose answer is of this round */
    struct finding {
        unsigned phase;
        uint32_t first_key, end_key; /* the chunk at hand */
        uint32_t source;
        uint64_t unverified_pages; /* in the chunk */
        bool is_asked, asks_remote, chunk_lacks, ram_lacks;
    } finding;
    uint32_t round;
    bool gave_up_on_remote;
    int64_t remote_deadline_ns; /* from then on local sources stand in; 0 if that does not apply */

    /* plan.c and fetch.c */
    unsigned fetch_phase;
    uint32_t checkpoints[MAX_CHECKPOINTS], checkpoint_count; /* the hit in RAM ... the target */
    struct read_stream stream;
    bool has_had_turn, has_read_all, needs_round, awaits_room, must_give_way;
    bool is_late;      /* it has ended its reads for lack of time */
    int64_t review_ns; /* when to look for overdue reads; 0 until it first waits */

    /* choice.c */
    bool has_choices;         /* some block had more than one holder */
    struct holder *favourite; /* that was last chosen in place of the one that a source named */
    struct trial {
        struct choice of; /* its `holder` is NULL unless a trial is to be made */
        uint32_t group, at;
    } trial;

    LIST_ENTRY(search) prefetch_link;
};

/* ---- search.c ---- */

/* Sets request->state.search. False if there is no namespace yet, or it is refused. */
bool search_begin(struct store *store, struct request *request, enum verb verb);

/* True once its answer no longer matters: it was cancelled, or its namespace was dropped. */
bool search_is_void(const struct search *search);

/* Unpins all but what a hit of `count` keys needs. */
enum step search_trim(struct search *search, uint32_t count, int *budget);

/* After search_trim(). Frees the search, and the lease unless that was taken out of it. */
void search_end(struct search *search);

void search_rewind(struct search *search);
void search_set_entry(struct search *search, uint32_t g, uint32_t at, uint32_t entry);

/* ---- hit_rule.c ---- */

/*
 * The largest number of keys up to `limit`, a multiple of every span, at which each group holds its
 * window. With `counts_coming`, blocks that have yet to be read count as held. Groups without a
 * window are known to hold their first `known` keys.
 */
uint32_t hit_length(const struct search *search, uint32_t limit, bool counts_coming,
                    uint32_t known);

/* The pages of a hit of so many keys. */
uint64_t hit_pages(const struct geometry *geometry, uint32_t key_count);

/* ---- find.c ---- */

/* Fills in the entries, up to `limit`, which it lowers to the first gap that nobody can fill. */
enum step search_find(struct search *search, int *budget);

/* ---- plan.c ---- */

/* Sets the checkpoints. False while it waits for prefetches to give way. */
bool search_plan(struct search *search);

/* Has the share's prefetches end, if a lookup needs their room. True if there are any. */
bool search_claim_room(struct search *search);

/* ---- fetch.c ---- */

/*
 * Within a turn of `stream`, and once there is room: reserves a block and adds its read. Returns
 * the block, which only the read pins, or 0.
 */
uint32_t search_add_read(struct search *search, struct read_stream *stream, uint32_t g, uint32_t at,
                         const struct choice *choice, bool is_indexed, int *budget);

/* After search_find(). Reads as much of the hit as time and room allow, and sets request->count. */
enum step search_fetch(struct search *search, int *budget);

static inline uint32_t entry_id(uint32_t entry)
{
    return entry & ~COMING;
}

static inline uint32_t window_start(const struct group_geometry *group, uint32_t end)
{
    return group->window && end > group->window ? end - group->window : 0;
}

static inline const struct group_geometry *search_group(const struct search *search, uint32_t g)
{
    return &search->space->geometry->groups[g];
}

static inline const struct key *search_key(const struct search *search, uint32_t g, uint32_t at)
{
    return &search->request->keys[(at + 1) * search_group(search, g)->span - 1];
}

/* Whether a block of the group ends with key `position`, within the window of a hit of `count`. */
static inline bool hit_needs_block(const struct group_geometry *group, uint32_t position,
                                   uint32_t count, uint32_t *at)
{
    *at = position;
    if (group->span > 1) {
        if ((position + 1) % group->span != 0)
            return false;
        *at /= group->span;
    }
    return !group->window || *at >= window_start(group, count / group->span);
}

static inline struct prompt search_prompt(const struct search *search)
{
    return (struct prompt){search->space, search->request->keys, search->request->key_count};
}
