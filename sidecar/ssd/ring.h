/*
 * One SSD ring and its thread: an endless log of records, laid over a file lap after lap.
 *
 * Other threads post to its event queue and read what is atomic here. The rest is the thread's own,
 * and is shared by its files: ring.c (the loop and health), writer.c, reader.c, recovery.c and
 * sweep.c. maintenance.h lets another thread take over for a while.
 */
#pragma once

#include "sidecar/ssd/counters.h"
#include "sidecar/ssd/file.h"
#include "sidecar/ssd/job.h"
#include "sidecar/ssd/log_entries.h"

enum ssd_ring_health {
    HEALTH_UNUSABLE, /* it could not be opened, and has no thread */
    HEALTH_RECOVERING,
    HEALTH_UP,
    HEALTH_DOWN, /* for now */
};

struct ssd_ring_setup {
    uint32_t number;
    struct generations *generations;
    int64_t io_timeout_ns;
    void (*answer)(struct ssd_job *job);
    void *context;
    struct ssd_namespaces *namespaces;
    int64_t (*date_ms)(void *context);
    _Atomic uint64_t *erased_records;
};

/* What the flags ask of a ring. */
struct ring_plan {
    uint32_t disk; /* the number of its folder */
    uint32_t share;
    char tenant[TENANT_NAME_BYTES]; /* empty for the common share */
    uint64_t max_bytes;             /* 0 if its share is gone */
};

enum ssd_ring_pause {
    PAUSE_NONE,
    PAUSE_ASKED,
    PAUSE_GRANTED,
};

/* A walk over the entries that hides the erased and the expired ones. */
struct ring_sweep {
    bool is_running;
    uint32_t era, named;  /* when the last one began */
    bool repeats_unnamed; /* a tenant became known, so the directory may now hear of them */
    bool has_unnamed;
    int64_t first_expiry_ms;
    int64_t ended_ns; /* it rests from then, and expiry alone begins no other meanwhile */
    uint64_t walked;
};

enum announcing {
    ANNOUNCE_FROM_START,
    ANNOUNCE_MORE,
    ANNOUNCE_DONE,
};

struct ssd_ring {
    struct event_queue events;
    struct ssd_ring_setup setup;
    struct ssd_ring_file file;
    struct io_engine *engine;
    pthread_t thread;
    bool running;
    struct event stop_event;
    struct error unusable_because;

    /* Constant once it runs. */
    uint64_t seed;
    struct ring_plan plan;

    /* The control thread's own. */
    uint64_t pinned_bytes; /* by writes */
    uint32_t writes;

    /* The ring's while `announce_posted`, and else the control thread's. */
    struct event announce_event;
    enum announcing announcing;
    _Atomic bool announce_posted;

    _Atomic enum ssd_ring_health health;
    _Atomic bool reads_stalled;
    _Atomic int down_because;                /* an errno value */
    _Atomic uint64_t head;                   /* where the next record goes */
    _Atomic uint64_t lap_bytes, data_offset; /* as its layout has them */
    _Atomic uint64_t free_bytes;             /* ahead of the head */
    _Atomic uint32_t known_era, swept_era;
    _Atomic enum ssd_ring_pause pause;
    _Atomic uint32_t abandoned_transfers;
    _Atomic bool is_recovered, is_resizing, is_removed;
    _Atomic bool is_out_of_order; /* a resize broke off, so it must not write */
    _Atomic bool refuses_transfers, wake_posted;
    struct event wake_event;
    struct {
#define X(name) _Atomic uint64_t name;
        SSD_COUNTERS(X)
#undef X
    } counters;

    bool stopping;
    int64_t now_ns;
    uint64_t start; /* records that begin before it lie where a resize left them */
    struct ring_sweep sweep;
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

/* ---- ring.c. The first six are for other threads. ---- */

/* The file is open and the engine is made. */
int ssd_ring_start(struct ssd_ring *ring, struct error *error);

/* Every job is answered first. False if some I/O had not ended by the deadline. */
bool ssd_ring_stop(struct ssd_ring *ring, int64_t deadline_ns);

void ssd_ring_post_job(struct ssd_job *job);
void ssd_ring_post_erasure(struct ssd_ring *ring, const struct erasure *erasure);
void ssd_ring_wake(struct ssd_ring *ring);
void ssd_ring_post_announce(struct ssd_ring *ring);

/* What its thread does, with no clock and no waiting. A turn returns when the next is due. */
void ssd_ring_init(struct ssd_ring *ring);
int64_t ssd_ring_take_turn(struct ssd_ring *ring, int64_t now_ns);
void ssd_ring_free(struct ssd_ring *ring);

static inline bool ssd_ring_has_stopped(const struct ssd_ring *ring)
{
    return ring->stopping && TAILQ_EMPTY(&ring->ios_by_age);
}

void ssd_ring_submit(struct ssd_ring *ring, struct io *io);
void ssd_ring_answer(struct ssd_job *job, bool succeeded);

/* Takes the log up at `head`, with entries that are in the file's order. */
void ssd_ring_resume_log(struct ssd_ring *ring, uint64_t head);

/* Moves the head on, and retires what is about to be written over. */
void ssd_ring_advance_head(struct ssd_ring *ring, uint64_t head);

/* ---- sweep.c ---- */

/* By the ring's own erasures. `tenant` is empty if it is not known. */
bool ssd_ring_has_erased(const struct ssd_ring *ring, const struct namespace_id *id,
                         const char *tenant, uint64_t tag, uint32_t era);

/* Makes the entry visible unless it is erased or expired; see generations_commit(). */
bool ssd_ring_commit(struct ssd_ring *ring, struct generation_entry *entry,
                     const struct generation *expected);

/* Returns when to be called again, if nothing happens before. */
int64_t sweep_pump(struct ssd_ring *ring);

/* ---- reader.c and writer.c: each starts what it can ---- */

void reader_pump(struct ssd_ring *ring);

/* Returns when to be called again, if nothing happens before. */
int64_t writer_pump(struct ssd_ring *ring);

/* The summary of the extent at the head, if records were placed there. */
struct summary *writer_open_summary(struct ssd_ring *ring);
void writer_free(struct ssd_ring *ring);

/* ---- recovery.c ---- */

/* Sets the health to HEALTH_UP when it is done. False if memory ran out. */
bool recovery_start(struct ssd_ring *ring);

static inline bool ssd_ring_serves_reads(const struct ssd_ring *ring)
{
    return ring->health != HEALTH_DOWN && !ring->reads_stalled;
}

/* Records that begin before this have been retired. */
static inline uint64_t ssd_ring_tail(const struct ssd_ring *ring)
{
    uint64_t head = ring->head;
    return head - MIN(head, (uint64_t){ring->lap_bytes});
}
