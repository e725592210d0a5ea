/* Looking into the store. A view is valid until the store next changes. For the control thread. */
#pragma once

#include "sidecar/store/blocks/blocks.h"
#include "sidecar/store/ops/miss.h"

struct store;
struct member;

/* Totals since the start. */
#define STORE_COUNTERS(X)                                                                          \
    X(lookups)                                                                                     \
    X(refused_lookups)  /* the client holds too many leases */                                     \
    X(late_lookups)     /* answered at their deadline, with reads unfinished */                    \
    X(late_inquiries)   /* the lookup went on without the directory's answer */                    \
    X(unfetched_blocks) /* asked of a peer in vain */                                              \
    X(lent_ram_blocks)                                                                             \
    X(lent_ssd_blocks)                                                                             \
    X(taken_over_blocks)                                                                           \
    X(reclaim_hints)                                                                               \
    X(expired_leases)                                                                              \
    X(hints)                                                                                       \
    X(cut_keeps) /* they hold less than was in RAM, for lack of budget or room */                  \
    X(expired_keeps)                                                                               \
    X(saves)                                                                                       \
    X(saved_blocks) /* counted once per shard */                                                   \
    X(duplicate_blocks)                                                                            \
    X(dropped_saves)  /* cut short for lack of room */                                             \
    X(declined_saves) /* cut short, as worth less than what they would evict */                    \
    X(published_blocks)                                                                            \
    X(expired_blocks)  /* a shard never came */                                                    \
    X(erased_blocks)   /* in RAM */                                                                \
    X(outlived_blocks) /* their time to live ended */                                              \
    X(loads)                                                                                       \
    X(loaded_blocks)                                                                               \
    X(failed_loads)                                                                                \
    X(evicted_blocks)                                                                              \
    X(evicted_bytes)                                                                               \
    X(ssd_skipped_writes) /* as unlikely to come back */                                           \
    X(ssd_limited_writes) /* because of the daily limit */                                         \
    X(ssd_dropped_writes)                                                                          \
    X(restored_blocks)  /* from the pool file */                                                   \
    X(damaged_blocks)   /* in the pool file, and left out */                                       \
    X(unchecked_blocks) /* restored, from before they had a checksum */                            \
    X(verified_blocks)                                                                             \
    X(dropped_annexes)  /* for lack of room */                                                     \
    X(damaged_annexes)  /* in the pool */                                                          \
    X(oversized_blocks) /* larger than their share of the pool */                                  \
    X(displaced_namespaces)

/* The present state. */
#define STORE_GAUGES(X)                                                                            \
    X(pool_bytes)                                                                                  \
    X(used_bytes)                                                                                  \
    X(blocks)                                                                                      \
    X(incomplete_blocks)                                                                           \
    X(pins) /* other than those of keeps */                                                        \
    X(leases)                                                                                      \
    X(keeps)                                                                                       \
    X(kept_blocks)                                                                                 \
    X(kept_bytes)                                                                                  \
    X(annex_bytes) /* of the pages that they take */                                               \
    X(subscriptions)                                                                               \
    X(instances)                                                                                   \
    X(namespaces)                                                                                  \
    X(pending_checksums)                                                                           \
    X(unverified_blocks)                                                                           \
    X(ssd_pending_reads)                                                                           \
    X(ssd_daily_limit_bytes) /* 0 for none */                                                      \
    X(ssd_daily_rate_bytes)  /* of the last hour's writes, over a day */                           \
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

struct store_stats store_stats(const struct store *store);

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
    uint64_t kept_bytes, keep_budget_bytes;
    uint32_t namespaces;
    const struct miss_counts *misses;
};

/* False if all of the tenant's namespaces are in use, and it may have no more. */
bool store_can_add_namespace(const struct store *store, uint32_t tenant);

struct tenant_view store_view_tenant(const struct store *store, uint32_t number);
