/*
 * A source is anywhere but the pool that a block can come from. To add one, fill in a struct source
 * and list it in the store's configuration; tests/unit/memory_source.c is a whole example.
 *
 * The store calls a source on the control thread, so no call may block. The source answers on that
 * thread too, within the call or later by an event. Until then the query or batch is the source's,
 * on any thread, but for the fields that are the scheduler's own.
 */
#pragma once

#include <sys/queue.h>

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/reads/meter.h"

#define MAX_SOURCES 4
#define MAX_QUERY_HOLDERS 32
#define READ_BATCH_BLOCKS 256
/* A batch is closed at this size. Its last block may pass it. */
#define READ_BATCH_BYTES (2 * MIB)
#define READ_PRIORITIES 2
#define READ_LANES (MAX_TENANTS + 1) /* the last is for peers */

/* A holder's reads are measured apart, by what they wait for. */
enum read_path {
    PATH_DIRECT, /* a local disk, or a peer's RAM */
    PATH_BEHIND, /* a peer's SSD, and then its link */
    READ_PATHS,
};

/*
 * One place of a source with a queue and a speed of its own, such as a disk or a peer. The source
 * zeroes it, sets `source`, and keeps it while a query names it. The rest is the scheduler's.
 */
struct holder {
    struct source *source;
    struct meter meters[READ_PATHS];
    uint64_t pages_out, depth_pages, batch_pages;
    uint32_t blocks_out;
    uint64_t sent_pages[READ_PATHS]; /* those of `pages_out` that are in no open batch */
    enum read_path last_path;        /* of the last batch */
    struct turns {
        uint64_t waiting; /* a bit for each lane that has a stream */
        uint64_t waiting_pages;
        uint32_t waiting_streams;
        uint32_t last_lane;
        TAILQ_HEAD(, read_stream) lanes[READ_LANES];
    } turns[READ_PRIORITIES];
    bool is_ready;
    TAILQ_ENTRY(holder) ready_link;
    struct read_batch *open_batch;
    struct holder *next_open;
};

/* Bit n - 1 stands for holder number n. */
struct holder_sets {
    uint32_t in_ram, on_ssd;
};

/* Block `at` of a group is named by keys[(at + 1) * span - 1]. The arrays have an item for each. */
struct query_group {
    uint32_t span;
    bool has_window;   /* if not, nothing after a gap can hit */
    uint8_t *held;     /* IN_RAM, ON_SSD if an earlier source has it, or 0 */
    uint8_t *refusers; /* the number of a holder that was found to lack it, or 0 */
    uint8_t *holders;  /* the answer, 0 at first: the number of the holder to read it from */
    uint8_t *tiers;    /* with it: IN_RAM or ON_SSD, as the holder has it */
    /* Only for a remote source, which may leave them empty: all who hold it. */
    struct holder_sets *choices;
};

/*
 * Where are these blocks? Name a holder if `held` is 0, or if it should be faster than a local
 * disk. The store takes that one until it has measured that another is faster.
 */
struct source_query {
    struct namespace_id id;
    const char *tenant;  /* whose namespace it is; only for the call of `locate` */
    int64_t deadline_ns; /* after which nobody waits for it */
    struct key *keys;
    uint32_t first_key, end_key; /* multiples of every span; a remote source is asked from 0 */
    bool is_last_asked;          /* so it may stop at the first gap in a group without a window */
    /* Holder number n is holders[n - 1]. They are kept each time that the query is put again. */
    struct holder *holders[MAX_QUERY_HOLDERS];
    uint32_t holder_count;
    bool is_unanswered; /* the source could not find out, so it may have blocks that it did not name
                         */

    /* The scheduler's own. */
    struct reads *reads;
    struct source *source;
    uint32_t references;
    bool is_pending;

    uint32_t group_count;
    struct query_group groups[];
};

struct batch_block {
    struct key key;
    uint32_t group;
    uint32_t tier; /* as located; the source corrects it if the block has moved */
    bool lacking;  /* the holder does not have it at all, as opposed to not having it ready */
    uint32_t at;   /* its place in the query's group */
    struct block_stamp stamp; /* the source fills it in before it delivers the block */
    struct annex annex;       /* likewise, if it has one; only for that call */
    struct key parent;        /* likewise, if it knows the block before it */
};

/* Blocks of one namespace to be read from one holder, in the order in which they are needed. */
struct read_batch {
    struct namespace_id id;
    int64_t deadline_ns;
    uint64_t pages;
    uint32_t count;
    struct transfer transfer;              /* each block's pages in the pool */
    struct block_shape shapes[MAX_GROUPS]; /* of the groups that occur */
    struct batch_block blocks[READ_BATCH_BLOCKS];
    struct holder *holder;

    /* For the source to use. */
    uint32_t delivered;
    _Atomic bool is_cancelled;

    /* The scheduler's own. */
    struct reads *reads;
    struct source_query *query; /* may be NULL */
    uint8_t holder_number;
    uint32_t era; /* in which it was sent */
    uint32_t unanswered;
    enum read_path path;
    int64_t sent_ns, overdue_ns;
    struct read_stream *stream; /* NULL once that has ended, as a trial's does at once */
    LIST_ENTRY(read_batch) link;
};

struct source {
    /*
     * It is another host's. Such a source is asked once for a whole request, after the others, and
     * gets half of the time. What it gives is evicted first, and is not written to the SSD.
     */
    bool is_remote;

    /* Answer with source_located(). */
    void (*locate)(struct source *source, struct source_query *query);

    /* Answer each block with source_deliver(). */
    void (*read)(struct source *source, struct read_batch *batch);

    /* Nobody waits for it. Blocks that have not been started should be answered as not arrived. */
    void (*cancel)(struct source *source, struct read_batch *batch);

    /* Of PATH_DIRECT: meter_speed() of that meter, unless the source knows better. */
    struct read_speed (*estimate)(const struct holder *holder, int64_t now_ns);

    /* These may be NULL. */
    bool (*is_reachable)(struct source *source); /* false while a query would be in vain */
    void (*forget)(struct source *source, const struct source_query *query); /* it is being freed */
};

/* Returns the holder's number in this query, or 0 if it has too many. For whoever has the query. */
uint8_t source_query_number(struct source_query *query, struct holder *holder);

void source_located(struct source_query *query);

/*
 * No byte can land in the pages of block `i` any more. If it has arrived, the source vouches for
 * every byte. The last answer frees the batch.
 */
void source_deliver(struct read_batch *batch, uint32_t i, bool has_arrived);

/* Before an answer: until then the source was connecting, which says nothing of its speed. */
static inline void source_note_connecting(const struct read_batch *batch, int64_t until_ns)
{
    struct meter *meter = &batch->holder->meters[batch->path];
    if (until_ns > meter->noted_ns)
        meter_skip(meter, until_ns);
}

/* Answers all its blocks, of which the first `count` have arrived. */
void source_deliver_leading(struct read_batch *batch, uint32_t count);

/* A `cancel` for a source that looks at `is_cancelled` before it starts a block. */
void source_mark_cancelled(struct source *source, struct read_batch *batch);

/* An `estimate` that takes the measured speed as it is. */
struct read_speed source_measured_speed(const struct holder *holder, int64_t now_ns);
