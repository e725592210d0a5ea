/*
 * The SSD tier: its rings, which the store writes to as its tier and reads as a source. README.md
 * has the rules. Other folders include this header and no other of ssd/. Each call says who may
 * make it.
 */
#pragma once

#include "base/options.h"
#include "sidecar/pool/pool.h"
#include "sidecar/ssd/drain.h"
#include "sidecar/ssd/headers.h"
#include "sidecar/ssd/report.h"
#include "sidecar/ssd/ring.h"
#include "sidecar/store/store.h"

#define SSD_IO_NAMES "auto|uring|threads"
#define MAX_SSD_RINGS 256
#define MAX_SSD_SHARES (MAX_TENANTS + 1)
#define FORMER_SSD_SHARE MAX_SSD_SHARES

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
    struct ssd_namespaces namespaces;
    /* Share by share, one for each disk. Then come those of former shares. */
    struct ssd_ring *rings[MAX_SSD_RINGS];
    uint32_t ring_count, disk_count, share_count;
    uint32_t opening_era;
    int64_t (*date_ms)(void *ssd);
    uint64_t data_bytes;
    /* Set before the store first calls the tier. */
    struct store *store;
    struct event_queue *store_events;

    /* The control thread's own. */
    struct holder holders[OPTION_LIST_MAX]; /* one for each disk */
    uint64_t max_pinned_bytes;              /* by the writes of one ring */
    uint64_t submitted_bytes, submitted_by_share[MAX_SSD_SHARES];
    struct stripe {
        uint32_t disk;
        uint64_t bytes; /* sent there since it was chosen */
    } stripes[MAX_SSD_SHARES];
    struct erasure_list erasures;
    bool has_unswept; /* a ring may still show what they erase */
    uint32_t announcing_ring;
    bool announcing_has_begun;

    /* It resizes the rings after a start, and overwrites those that were away. */
    pthread_t upkeep_thread;
    bool has_upkeep_thread;
    _Atomic bool is_in_upkeep, is_stopping;
};

/*
 * For the main thread, before any page of the pool is reused: it locks the rings, and so returns
 * once an earlier process's reads have all landed. Refuses whatever ssd_open() would, and changes
 * nothing on any disk. Adds the erasures that the rings know and `erasures` lacks. After a success,
 * call ssd_close().
 */
int ssd_check(struct ssd *ssd, const struct ssd_config *config, struct erasure_list *erasures,
              struct error *error);

/* The same checks without the locks, for another process. A disk that fails is an error too. */
int ssd_check_beside(const struct ssd_config *config, struct error *error);

/*
 * For the main thread, after ssd_check(). A disk that fails only leaves its rings unusable. After a
 * failure too, call ssd_stop().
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
