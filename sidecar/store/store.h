/*
 * The store: which block is where, who pins it, and what goes next.
 *
 * It is a state machine that knows no file, socket, thread or clock: the caller brings events and
 * the time, and takes away lists of pages to copy. One thread calls it. Long requests advance in
 * steps, each of which spends from a budget of blocks, so that the caller can take turns.
 */
#pragma once

#include "shmipc/attach.h"
#include "sidecar/store/blocks/geometry.h"
#include "sidecar/store/blocks/table.h"
#include "sidecar/store/ops/miss.h"
#include "sidecar/store/reads/source.h"

#define MAX_POOL_BYTES (4096 * GIB)
#define MAX_TENANTS 32
#define MAX_LEASES_PER_MEMBER 65536
#define MAX_LEASED_BLOCKS_PER_MEMBER (1U << 24)

/* Totals since the start. */
#define STORE_COUNTERS(X)                                                                          \
    X(lookups)                                                                                     \
    X(refused_lookups)  /* the client holds too many leases */                                     \
    X(late_lookups)     /* answered at their deadline, with reads unfinished */                    \
    X(late_inquiries)   /* the lookup went on without the directory's answer */                    \
    X(unfetched_blocks) /* asked of a peer in vain */                                              \
    X(lent_ram_blocks)                                                                             \
    X(lent_ssd_blocks)                                                                             \
    X(reclaim_hints)                                                                               \
    X(expired_leases)                                                                              \
    X(saves)                                                                                       \
    X(saved_blocks) /* counted once per shard */                                                   \
    X(duplicate_blocks)                                                                            \
    X(dropped_saves) /* cut short for lack of room */                                              \
    X(published_blocks)                                                                            \
    X(expired_blocks) /* a shard never came */                                                     \
    X(loads)                                                                                       \
    X(loaded_blocks)                                                                               \
    X(failed_loads)                                                                                \
    X(evicted_blocks)                                                                              \
    X(evicted_bytes)                                                                               \
    X(ssd_dropped_writes)                                                                          \
    X(restored_blocks) /* from the pool file */                                                    \
    X(damaged_blocks)  /* in the pool file, and left out */

/* The present state. */
#define STORE_GAUGES(X)                                                                            \
    X(pool_bytes)                                                                                  \
    X(used_bytes)                                                                                  \
    X(blocks)                                                                                      \
    X(incomplete_blocks)                                                                           \
    X(pins)                                                                                        \
    X(leases)                                                                                      \
    X(instances)                                                                                   \
    X(namespaces)                                                                                  \
    X(ssd_pending_reads)                                                                           \
    X(ssd_pending_writes)                                                                          \
    X(peer_pending_blocks)                                                                         \
    X(loans)                                                                                       \
    X(staged_bytes)                                                                                \
    X(bookkeeping_bytes)

struct store_stats {
#define X(name) uint64_t name;
    STORE_COUNTERS(X)
    STORE_GAUGES(X)
#undef X
};

#define EVICTION_NAMES "lru|reuse"
#define DEFAULT_EVICTION "reuse"

enum eviction {
    EVICT_BY_RECENCY,
    EVICT_BY_REUSE,
};

static inline const char *eviction_name(unsigned eviction)
{
    return eviction == EVICT_BY_REUSE ? "reuse" : "lru";
}

struct tenant_config {
    char name[TENANT_NAME_BYTES];
    uint32_t quota_pages; /* 0 for none. All together leave some of the pool. */
};

struct store_config {
    const struct tenant_config *tenants; /* their places here are their numbers */
    uint32_t tenant_count;
    struct table_memory table;
    uint32_t page_count;
    uint32_t zone_count;
    unsigned eviction;
    int64_t lease_timeout_ns;
    int64_t shard_timeout_ns;
    uint64_t seed;
    struct tier *tier;     /* may be NULL */
    struct remote *remote; /* likewise */
};

struct store;

/* Takes up the blocks that the table holds as published. NULL if memory ran out. */
struct store *store_create(const struct store_config *config);

/* Every member has left. */
void store_destroy(struct store *store);

/* Sets the time and does a step of housekeeping. Returns when to call it again, at the latest. */
int64_t store_tick(struct store *store, int64_t now_ns);

struct store_stats store_stats(const struct store *store);

/* The end of an order that the tier took. */
void store_tier_done(struct store *store, uint32_t block, bool is_write, bool succeeded);

/* No further order goes to the tier. Those that it has taken are still answered. */
void store_forget_tier(struct store *store);

/* Evicts up to `most` blocks that are not in use. Returns how many it found. */
uint32_t store_evict(struct store *store, uint32_t most);

/*
 * Makes a namespace's blocks misses, and fails its saves and leases in flight. Returns how many of
 * the blocks were published.
 */
uint64_t store_drop(struct store *store, const struct namespace_id *id);

/* ---- Other hosts ---- */

void store_query_done(struct store *store, struct source_query *query);

/* No byte can land in its pages any more. Frees the batch. */
void store_fetch_done(struct store *store, struct read_batch *batch);

/* Answered by remote.lent(), at the batch's deadline at the latest. End it only after that. */
void store_begin_remote_read(struct store *store, struct remote_read *loan);
void store_end_remote_read(struct store *store, struct remote_read *loan);

/* The most that all loans together stage from the tier. Any thread may ask. */
uint64_t store_staging_bytes(const struct store *store);

uint8_t store_tiers_of(const struct store *store, const struct block_name *name);
void store_hint_reclaimable(struct store *store, const struct block_name *name);

/* Reports a step's worth of the blocks of every tier as changed. True until all have been. */
bool store_announce(struct store *store, bool from_start);

/* ---- Members: the workers and schedulers of instances ---- */

struct member;

int store_join(struct store *store, uint32_t tenant, const struct attach_spec *spec,
               struct member **member, struct error *error);

/* Its requests have ended. Its leases end here. */
void store_leave(struct store *store, struct member *member);

/* ---- Looking in. A view is valid until the store next changes. ---- */

struct instance_view {
    const char *name;
    const char *model; /* its name, or else the factor "model", or else NULL */
    uint32_t tenant;
    const struct namespace_id *namespace_id; /* NULL until the last shard has attached */
    const struct geometry *geometry;
    uint64_t missing_shards; /* a bit each */
    uint64_t lookups, asked_keys, hit_keys;
    const struct misses *misses;
};

struct member_view {
    struct instance_view instance;
    uint32_t leases;
};

struct member_view store_view_member(const struct member *member);
void store_visit_instances(const struct store *store,
                           void (*visit)(void *context, const struct instance_view *view),
                           void *context);

/* How many of the blocks that an instance never found saved are in another namespace. */
uint32_t store_count_misses_held(const struct store *store, const struct misses *misses,
                                 const struct namespace_id *id);

struct namespace_view {
    const struct namespace_id *id;
    const char *tenant;
    const char *label;
    const struct geometry *geometry; /* NULL if no instance has used it since the start */
    uint64_t blocks, bytes;
    uint32_t instances;
};

/* False if there is no namespace at this position, of MAX_NAMESPACES. */
bool store_view_namespace(const struct store *store, uint32_t position,
                          struct namespace_view *view);

struct tenant_view {
    uint64_t room_bytes; /* its quota, or what the tenants without one have in common */
    uint64_t used_bytes, blocks, evicted_blocks;
    uint32_t namespaces;
    const struct miss_counts *misses;
};

struct tenant_view store_view_tenant(const struct store *store, uint32_t number);

/* ---- Requests ---- */

enum step {
    STEP_AGAIN, /* the budget ran out */
    STEP_COPY,  /* move `transfer`, set `outcome` if that failed, then step again */
    STEP_WAIT,  /* step again once store_changes() is different, or at request_wake_ns() */
    STEP_DONE,
};

/* The caller zeroes it, fills in the question, and keeps it in place until STEP_DONE. */
struct request {
    struct member *member;
    const struct key *keys;   /* lookup, save */
    const struct key *parent; /* save; may be NULL */
    const uint32_t *blocks;   /* save, load: per group, key_count / span of them, or NO_BLOCK */
    uint32_t key_count;
    uint32_t first_key;  /* load */
    uint32_t zone;       /* where new blocks should go */
    uint64_t lease;      /* a load's question; a lookup's answer */
    int64_t deadline_ns; /* lookup: it answers with what has arrived by then */

    struct transfer transfer;
    enum outcome outcome;
    uint32_t count; /* leading keys hit, stored or loaded */
    uint32_t found; /* lookup: the hit if every read had succeeded in time */
    uint32_t hit_blocks[HIT_SOURCES];

    /* The store's own. */
    struct {
        unsigned phase;
        uint32_t group, position;
        uint32_t previous[2];       /* the block used last, and the reclaimable one */
        uint32_t chain;             /* the last of those that are chained */
        uint32_t ancestor;          /* of that one, as high as is known; or 0 */
        bool fetches;               /* lookup: the hit as it stands needs a round of reads */
        bool read_failed;           /* lookup: in this round */
        uint64_t began_at;          /* lookup: in requests */
        uint32_t hoped_for;         /* lookup: the longest hit that it began to fetch */
        enum miss_cause setback;    /* lookup: the last thing that went wrong with that */
        uint32_t rounds_with_peers; /* that are left */
        int64_t remote_deadline_ns; /* with other hosts, while the SSD could do instead; else 0 */
        struct source_query *query;
        struct lease *lease;
        struct save *save;
    } state;
};

static inline int64_t request_wake_ns(const struct request *request)
{
    int64_t sooner_ns = request->state.remote_deadline_ns;
    return sooner_ns ? MIN(sooner_ns, request->deadline_ns) : request->deadline_ns;
}

enum step store_lookup(struct store *store, struct request *request, int *budget);
enum step store_save(struct store *store, struct request *request, int *budget);
enum step store_load(struct store *store, struct request *request, int *budget);

/* Does nothing unless the member holds that lease. */
void store_release(struct store *store, struct member *member, uint64_t lease);

/* Counts the events that a waiting request may be waiting for. */
uint64_t store_changes(const struct store *store);
