/*
 * The SSD tier: its rings, which the store writes to as its tier and reads as a source. README.md
 * has the rules. Other folders include this header and no other of ssd/. Each call says who may
 * make it.
 */
#pragma once

#include "base/options.h"
#include "sidecar/pool/pool.h"
#include "sidecar/ssd/report.h"
#include "sidecar/ssd/ring.h"
#include "sidecar/store/store.h"

#define SSD_IO_NAMES "auto|uring|threads"
#define MAX_RINGS OPTION_LIST_MAX

enum ssd_io {
    SSD_IO_AUTO,
    SSD_IO_URING,
    SSD_IO_THREADS,
};

struct ssd_config {
    struct option_list directories;
    uint64_t bytes; /* over all of them */
    unsigned io;
    bool direct;
    uint64_t timeout_ns;
    const struct tenant_config *tenants;
    uint32_t tenant_count;
    int64_t ttl_ms; /* of the blocks of tenants that are gone */
};

/* Is told, on a ring's thread, that the SSD may have gained or lost a block. */
struct ssd_watcher {
    void (*changed)(void *context, const struct block_name *name);
    void *context;
};

struct ssd {
    struct tier tier;
    struct source source;
    struct erase_target erase_target;
    _Atomic uint64_t erased_records;
    struct ssd_watcher watcher;
    struct generations generations;
    struct ssd_ring *rings[MAX_RINGS];
    uint32_t ring_count;
    uint64_t data_bytes;
    /* Set before the store first calls the tier. */
    struct store *store;
    struct event_queue *store_events;

    /* The control thread's own. */
    struct holder holders[MAX_RINGS];
    uint64_t pinned_bytes[MAX_RINGS], max_pinned_bytes; /* by writes */
    uint32_t writes[MAX_RINGS];
    uint64_t submitted_bytes;
    uint32_t writing_to;
    uint64_t stripe_bytes; /* sent to that ring since it was chosen */
    uint32_t announcing_ring;
    bool announcing_has_begun;

    pthread_mutex_t drop_lock;
    struct ring_drop drops[MAX_RINGS];
    _Atomic bool hiding;             /* `drops` were posted, and nobody has seen them all done */
    _Atomic uint32_t rings_dropping; /* while any is, `hidden` is not found */
    struct namespace_id hidden;
};

/*
 * For the main thread. Refuses whatever ssd_open() would, and changes nothing on any disk. Adds the
 * erasures that the rings know and `erasures` lacks.
 */
int ssd_check(struct ssd *ssd, const struct ssd_config *config, struct erasure_list *erasures,
              struct error *error);

/*
 * For the main thread, before any page of the pool is reused: it returns once an earlier process's
 * reads have all landed. A disk that fails only leaves its ring unusable. After a failure too,
 * call ssd_stop() and ssd_close().
 */
int ssd_open(struct ssd *ssd, const struct ssd_config *config, const struct pool *pool,
             const struct erasure_list *erasures, struct ssd_watcher watcher, struct error *error);

/*
 * Answers every job; a second call does nothing. False if some I/O had not ended by the deadline;
 * then do not close.
 */
bool ssd_stop(struct ssd *ssd, int64_t deadline_ns);
void ssd_close(struct ssd *ssd);

/* For the control thread: writes that rings which are down have not answered. */
uint64_t ssd_stuck_writes(const struct ssd *ssd);

/*
 * A drop, in four steps. One thread locks, begins and waits, all of which block. ssd_drop_now() is
 * for the control thread, in the same step as dropping from RAM.
 *
 * Once the lock is taken, the other steps follow in any case. ssd_drop_begin() gives an error if
 * the drop may not hold across a restart. If ssd_drop_wait() times out, the rings finish the drop
 * by themselves, and the next one waits for them.
 */
int ssd_drop_lock(struct ssd *ssd, int64_t deadline_ns, struct error *error);
int ssd_drop_begin(struct ssd *ssd, const struct namespace_id *id, struct error *error);
void ssd_drop_now(struct ssd *ssd);
int ssd_drop_wait(struct ssd *ssd, int64_t deadline_ns, uint64_t *records, struct error *error);

/* ssd_drop_wait(), for a caller who knows that every ring is done. Returns the records dropped. */
uint64_t ssd_drop_end(struct ssd *ssd);
