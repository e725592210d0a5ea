/* The store's state, for the files of this folder. */
#pragma once

#include "sidecar/store/ops/ops.h"

#define LEASE_BUCKETS 4096
/* What a step of housekeeping may spend. A unit is about what finding one block costs. */
#define TICK_BUDGET 2048

struct instance {
    LIST_ENTRY(instance) link;
    struct tenant *tenant;
    uint32_t tenant_number;
    char name[MAX_NAME_BYTES + 1];
    char model_name[LABEL_VALUE_BYTES + 1]; /* the first that a member gave, or empty */
    uint32_t members;
    bool retires;           /* its namespace, if it is the last to leave */
    struct geometry *draft; /* until it is sealed */
    struct space *space;    /* from then on */
    uint64_t lookups, asked_keys, hit_keys;
    struct misses misses;
};

struct member {
    struct instance *instance;
    uint32_t shard;
    uint32_t lease_count;
    uint64_t leased_blocks;
    LIST_HEAD(, lease) leases;
};

struct store {
    struct store_config config;
    struct store_stats stats;
    int64_t now_ns;
    uint64_t changes;

    struct blocks blocks;
    struct policy *policy;
    struct reads reads;
    struct restoring *restoring; /* until that has ended */
    struct checks *checks;       /* NULL unless blocks get checksums */
    struct overwrite *overwrite; /* NULL without a page worker */
    uint32_t transfers;          /* saves and loads under way */
    int64_t transferred_ns;      /* when the last one ended */

    LIST_HEAD(, instance) instances;
    struct miss_counts tenant_misses[MAX_TENANTS];
    LIST_HEAD(, search) prefetches;

    uint64_t last_lease;
    LIST_HEAD(, lease) leases_by_number[LEASE_BUCKETS];
    TAILQ_HEAD(, lease) leases_by_age, unpinning;
    struct keeps *keeps; /* NULL until the first keep */

    struct fill *fills; /* block.fill indexes it; 0 is none */
    uint32_t fills_made;
    TAILQ_HEAD(, fill) fills_by_age, spare_fills;

    uint32_t unsettled; /* dropped blocks that have yet to be freed, linked by `colder` */
    uint64_t relinks;   /* how often a block has left its parent */

    struct erasure_list erasures;
    uint32_t tag_era; /* that the last erasure of a tag began */
    uint32_t swept_era, sweeping_era;
    _Atomic uint32_t shown_swept_era;
    int64_t date_ms, last_saved_ms, last_applied_ms;
    int64_t first_expiry_ms; /* over all namespaces */
    int64_t expiry_due_ns;   /* no sweep for that begins before, unless somebody watches */
    int64_t sweep_began_ns;

    bool wants_sweep;
    uint32_t sweep_from;    /* the slots from here down have yet to be swept */
    uint32_t announce_from; /* likewise, to be announced */

    LIST_HEAD(, watcher) watchers;

    unsigned char write_annex[MAX_ANNEX_BYTES];
    struct transfer write_pages; /* of the write that is being handed over */
    uint64_t writes_out;

    TAILQ_HEAD(, remote_read) remote_waiting; /* for room for their buffers */
    TAILQ_HEAD(, remote_read) remote_reading;
    int64_t remote_due_ns;
};

static inline struct space *request_space(const struct request *request)
{
    return request->member->instance->space;
}

static inline void store_notify(const struct store *store, struct store_notice notice)
{
    if (store->config.notice)
        store->config.notice(&notice);
}

static inline void store_end_transfer(struct store *store)
{
    store->transfers--;
    store->transferred_ns = store->now_ns;
}

/* For a lookup that has its answer. `known` is MISS_CAUSES if the cause has yet to be found. */
void miss_note(struct store *store, const struct request *request, enum miss_cause known);

/* False if memory ran out. */
bool store_take_past_erasures(struct store *store);

void restoring_free(struct restoring *restoring);

/* Has every block of the namespace looked at, because it is dropped, dead or no longer dead. */
void sweep_request(struct store *store, struct space *space);
void drop_begin(struct store *store, struct space *space, bool is_displaced);

/* Tells the namespace's watchers that the block may have changed, or that all may have. */
void watchers_mark(const struct store *store, const struct block *block);
void watchers_reset(const struct store *store, const struct space *space);

/* A buffer of a remote read has been answered. */
void remote_read_note_buffer(struct store *store, uint32_t id, bool has_arrived);

/* ---- Steps of housekeeping. Each returns when to be called again. ---- */

int64_t sweep_some(struct store *store);
int64_t write_some(struct store *store);
int64_t remote_reads_advance(struct store *store);
