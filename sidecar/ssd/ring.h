/*
 * One SSD ring and its thread: an endless log of records, laid over a file lap after lap.
 *
 * Other threads post to its event queue and read what is atomic here. The rest is the thread's own,
 * and is shared by its files: ring.c (the loop and health), writer.c, reader.c and recovery.c.
 */
#pragma once

#include <semaphore.h>

#include "sidecar/ssd/file.h"
#include "sidecar/ssd/job.h"
#include "sidecar/ssd/log_entries.h"

#define SSD_COUNTERS(X)                                                                            \
    X(commits)                                                                                     \
    X(retirements)                                                                                 \
    X(written_bytes)                                                                               \
    X(write_batches)                                                                               \
    X(write_errors)                                                                                \
    X(late_completions_discarded)                                                                  \
    X(read_records)                                                                                \
    X(read_bytes)                                                                                  \
    X(read_errors)                                                                                 \
    X(stale_reads) /* the generation went while it was being read */                               \
    X(checksum_failures)                                                                           \
    X(shape_mismatches)                                                                            \
    X(recovered_records)                                                                           \
    X(recovery_read_bytes)

enum ring_health {
    HEALTH_UNUSABLE, /* it could not be opened, and has no thread */
    HEALTH_RECOVERING,
    HEALTH_UP,
    HEALTH_DOWN, /* for now */
};

struct ring_setup {
    uint32_t number;
    struct generations *generations;
    int64_t io_timeout_ns;
    void (*answer)(struct ssd_job *job);
    void *context;
};

/* Asks the ring to forget a namespace. `stored` says whether its tombstone reached the disk. */
struct ring_drop {
    struct event event;
    struct ssd_ring *ring;
    struct namespace_id id;
    bool stored;
    uint64_t hidden_records;
    _Atomic uint32_t *rings_left;
    sem_t done;
};

static inline void ring_drop_done(struct ring_drop *drop)
{
    --*drop->rings_left;
    sem_post(&drop->done);
}

/* A drop's write of the state, which may outlast the drop. For whoever holds the drop lock. */
struct state_store {
    struct drop_state state;
    pthread_t thread;
    bool running;
    int code;
    struct error error;
};

enum announcing {
    ANNOUNCE_FROM_START,
    ANNOUNCE_MORE,
    ANNOUNCE_DONE,
};

struct ssd_ring {
    struct event_queue events;
    struct ring_setup setup;
    struct ring_file file;
    struct io_engine *engine;
    pthread_t thread;
    bool running;
    struct event stop_event;
    struct error unusable_because;
    struct state_store state_store;

    /* The ring's while `announce_posted`, and else the control thread's. */
    struct event announce_event;
    enum announcing announcing;
    _Atomic bool announce_posted;

    _Atomic enum ring_health health;
    _Atomic bool reads_stalled;
    _Atomic int down_because; /* an errno value */
    _Atomic uint64_t head;    /* where the next record goes */
    struct {
#define X(name) _Atomic uint64_t name;
        SSD_COUNTERS(X)
#undef X
    } counters;

    bool stopping;
    int64_t now_ns;
    struct drop_state state;
    uint32_t era; /* of new records: never one that the disk does not know */
    struct log_entries log_entries;
    TAILQ_HEAD(, io) ios_by_age;
    uint32_t failures_in_a_row[2]; /* of reads, and of writes */
    int64_t retry_ns;

    struct job_list reads_waiting;
    uint64_t reading_bytes;

    struct job_list writes_waiting;
    struct job_list writes_placed; /* by_position, until each is answered */
    uint64_t writing_bytes;
    TAILQ_HEAD(summary_list, open_summary) summaries;
    struct io sync;
    bool syncing, unsynced;
    int64_t sync_due_ns;

    struct recovery *recovery;
};

/* ---- ring.c. The first five are for other threads. ---- */

/* The file is open and the engine is made. */
int ring_start(struct ssd_ring *ring, struct error *error);

/* Every job is answered first. False if some I/O had not ended by the deadline. */
bool ring_stop(struct ssd_ring *ring, int64_t deadline_ns);

void ring_post_job(struct ssd_job *job);
void ring_post_drop(struct ring_drop *drop);
void ring_post_announce(struct ssd_ring *ring);

/* What its thread does, with no clock and no waiting. A turn returns when the next is due. */
void ring_init(struct ssd_ring *ring);
int64_t ring_take_turn(struct ssd_ring *ring, int64_t now_ns);
void ring_free(struct ssd_ring *ring);

static inline bool ring_has_stopped(const struct ssd_ring *ring)
{
    return ring->stopping && TAILQ_EMPTY(&ring->ios_by_age);
}

void ring_submit(struct ssd_ring *ring, struct io *io);
void ring_answer(struct ssd_job *job, bool succeeded);
void ring_fail_all(struct job_list *jobs, const struct namespace_id *only);

/* ---- drop.c ---- */

/* False if such a write still runs after the timeout. */
bool ring_state_is_stored(struct ssd_ring *ring, int64_t timeout_ns);

/* ---- reader.c and writer.c: each starts what it can ---- */

void reader_pump(struct ssd_ring *ring);

/* Returns when to be called again, if nothing happens before. */
int64_t writer_pump(struct ssd_ring *ring);
void writer_drop(struct ssd_ring *ring, const struct namespace_id *id);
void writer_free(struct ssd_ring *ring);

/* ---- recovery.c ---- */

/* Sets the health to HEALTH_UP when it is done. False if memory ran out. */
bool recovery_start(struct ssd_ring *ring);
uint64_t recovery_drop(struct ssd_ring *ring, const struct namespace_id *id);

/* Records that begin before this have been retired. */
static inline uint64_t ring_tail(const struct ssd_ring *ring)
{
    uint64_t head = ring->head;
    return head - MIN(head, ring_file_data_bytes(&ring->file));
}
