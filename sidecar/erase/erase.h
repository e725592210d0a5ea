/*
 * Carries out erasures on this host, and remembers them for good. README.md has the rules. Other
 * folders include this header and no other of erase/.
 */
#pragma once

#include <pthread.h>

#include "shmipc/event_queue.h"
#include "sidecar/erase/log.h"

#define MAX_ERASE_TARGETS 4

/* Whatever must hear of an erasure besides the store. Each function may be NULL. */
struct erase_target {
    /* On the control thread, in the same step as the store's. It must not block. */
    void (*hide)(struct erase_target *target, const struct erasure *erasure);

    /* On the thread that adds an erasure, under the eraser's lock. It touches no disk. */
    void (*begin_era)(struct erase_target *target, uint32_t era);

    /* On the eraser's thread. Returns once the first `era` erasures would outlast a power cut. */
    int (*persist)(struct erase_target *target, uint32_t era, int64_t deadline_ns,
                   struct error *error);

    /*
     * On a thread of its own, after `persist`. Destroys every byte that belongs to no live block.
     * It gives up when `*stopping` is set, or when it has made no progress for long.
     */
    int (*overwrite)(struct erase_target *target, const _Atomic bool *stopping,
                     struct error *error);
};

struct erase_progress {
    uint32_t known;     /* erasures that were added */
    uint32_t applied;   /* of which so many are in the list, and their blocks are misses */
    uint32_t confirmed; /* and so many are lasting, and overwritten if they asked for that */
    uint32_t tried;     /* if more than `confirmed`, `problem` says why */
    struct error problem;
};

struct eraser {
    /* The main thread may add to `list` until eraser_start(). Then it is under the lock. */
    struct erasure_list list;
    struct erasure_log log;
    struct store *store;
    struct event_queue *store_events;
    struct erase_target *targets[MAX_ERASE_TARGETS];

    pthread_mutex_t lock; /* the control thread never takes it */
    pthread_cond_t changed;
    STAILQ_HEAD(, pending_erasure) pending;
    struct erase_progress progress;
    pthread_t thread;
    bool is_running;
    _Atomic bool stopping;
};

/* ---- For the main thread ---- */

/*
 * Reads the log, and changes nothing. With a NULL path it lies beside the admin socket. After a
 * failure too, call eraser_close().
 */
int eraser_open(struct eraser *eraser, const char *log_path, const char *admin_socket,
                struct error *error);

/* The store and the targets have been given `list`, and the control thread runs. */
int eraser_start(struct eraser *eraser, struct store *store, struct event_queue *store_events,
                 struct error *error);

/* Before the control thread stops. False if a disk has not answered by the deadline. */
bool eraser_stop(struct eraser *eraser, int64_t deadline_ns);
void eraser_close(struct eraser *eraser);

/* ---- For any thread but the control thread ---- */

/*
 * Begins a sound erasure, unless it is known. It does not wait. Gives an era that covers it, for
 * eraser_wait().
 */
int eraser_add(struct eraser *eraser, const struct erasure *erasure, uint32_t *era,
               struct error *error);

/* 0 once that era is confirmed. Fails at the deadline, or as soon as a try has failed. */
int eraser_wait(struct eraser *eraser, uint32_t era, int64_t deadline_ns, struct error *error);

struct erase_progress eraser_progress(struct eraser *eraser);

/* Copies up to `most` applied erasures, from position `first` on. Returns how many. */
uint32_t eraser_list(struct eraser *eraser, uint32_t first, struct erasure *erasures,
                     uint32_t most);
