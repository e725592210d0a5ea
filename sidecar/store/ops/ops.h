/* The store as its caller drives it: starting it, members joining, and their operations. */
#pragma once

#include <errno.h>

#include "sidecar/store/ops/cluster.h"
#include "sidecar/store/ops/intake.h"
#include "sidecar/store/ops/notice.h"
#include "sidecar/store/ops/page_worker.h"
#include "sidecar/store/ops/request.h"
#include "sidecar/store/ops/tier.h"
#include "sidecar/store/ops/views.h"
#include "sidecar/store/ops/watch.h"
#include "sidecar/store/ops/write_out.h"

#define MAX_POOL_BYTES (4096 * GIB)
#define MAX_LEASES_PER_MEMBER 65536
#define MAX_LEASED_BLOCKS_PER_MEMBER (1U << 24)

struct store_config {
    const struct tenant_config *tenants; /* their places here are their numbers */
    uint32_t tenant_count;
    struct table_memory table;
    uint32_t page_count;
    char *pages; /* their bytes, for annexes; with NULL a save's are left out */
    uint32_t zone_count;
    uint32_t usable_pages; /* if not 0, the shares are those of a pool of this size */
    unsigned eviction;
    struct write_config writes;
    struct learnt_memory learnt;
    int64_t lease_timeout_ns;
    int64_t shard_timeout_ns;
    uint64_t seed;
    int64_t date_ms;
    int64_t ttl_ms;                      /* the sidecar's; 0 for none */
    const struct erasure_list *erasures; /* of earlier processes; may be NULL */
    struct source *sources[MAX_SOURCES]; /* in the order of asking; any may be NULL */
    struct tier *tier;                   /* where blocks are written; may be NULL */
    struct cluster_hooks *cluster;       /* likewise */
    struct page_worker *worker;          /* likewise; without one no page is hashed or zeroed */
    void (*notice)(const struct store_notice *notice); /* likewise; it may not block */
    uint64_t damaged_blocks;                           /* that were found before this restore */
};

/* NULL if memory ran out. Until store_restore() has ended, it may only be destroyed. */
struct store *store_create(const struct store_config *config);

/*
 * Takes up a slice of the blocks that the table holds as published. Returns -EAGAIN until all have
 * been, and then 0; or -ENOMEM.
 */
int store_restore(struct store *store);

/* Both of those, for a caller with nothing to do meanwhile. */
struct store *store_open(const struct store_config *config);

/* Copies pages within the pool. */
typedef void page_mover(void *context, uint32_t to, struct extent from);

/*
 * For a store that was just opened, and may then only be destroyed. Writes its blocks to an empty
 * table for a pool of `page_count` pages, which they fit. Those beyond that are copied to free
 * pages, so the store's own table stays true. False if the new table cannot be backed.
 */
bool store_rewrite_table(struct store *store, struct table_memory to, uint32_t page_count,
                         page_mover *move, void *context);

/* Every member has left. */
void store_destroy(struct store *store);

/* Sets the time and does a step of housekeeping. Returns when to call it again, at the latest. */
int64_t store_tick(struct store *store, int64_t now_ns);

/* Has ticks write what only RAM holds. `ssd_pending_writes` is 0 once they have. */
void store_flush(struct store *store, int64_t until_ns);

/* Evicts blocks that are not in use, and adds them to `*count`. True while there may be more. */
bool store_evict_some(struct store *store, uint64_t *count);

/* Blocks expire by this Unix time. */
void store_set_date(struct store *store, int64_t date_ms);

/*
 * Begins an era, and sets the erasure's `applied_ms`. Its blocks are misses at once, and their
 * saves, reads and leases in flight fail. Ticks then remove the blocks. Until they have, nothing is
 * saved to an erased namespace or tenant.
 */
void store_erase(struct store *store, struct erasure *erasure);

/* The blocks of so many erasures have been removed or marked in the table. Any thread may ask. */
uint32_t store_swept_era(const struct store *store);

/*
 * Has the worker zero every page that belongs to no live block, and scrubs the table. It waits for
 * erased blocks to lose their pins. A call while that goes on starts it afresh.
 */
void store_begin_overwrite(struct store *store, uint32_t number);

struct overwrite_progress {
    uint32_t ended; /* the number of the last one that has */
    uint64_t steps; /* it grows while one gets on */
};

/* Any thread may ask. */
struct overwrite_progress store_overwrite_progress(const struct store *store);

/* ---- Members: the workers and schedulers of instances ---- */

/* -EAGAIN while an idle namespace is being removed to make room for this one: call it again. */
int store_join(struct store *store, uint32_t tenant, const struct attach_spec *spec,
               struct member **member, struct error *error);

/* No engine will enter its namespace again. If its instance is the last there, its blocks then go
 * first. */
void store_retire(struct store *store, struct member *member);

/* Its requests have ended. Its leases end here. */
void store_leave(struct store *store, struct member *member);
