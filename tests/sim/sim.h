/*
 * A cluster in one thread. The store, the SSD rings, the copy planner, locating, fetching, serving
 * and the directory's catalog are the real ones. The clock, the disks, the copier, the network and
 * the engines are simulated, and a seed decides all that they do.
 */
#pragma once

#include "base/clock.h"
#include "meta/server/catalog.h"
#include "sidecar/peer/dirty.h"
#include "sidecar/peer/locating.h"
#include "sidecar/subscribe/subscribe.h"

#define HOSTS 3
#define RINGS 2
#define POOL_PAGES 64 /* at most, so that a set of pages is one word */
#define WATCHED_SLOTS 512
#define TENANTS 3
#define SHARDS 2
#define GROUPS 2
#define CHAINS 16
#define CHAIN_KEYS 32
#define CLASSES 4 /* of chains: they share their first keys, their tag and their time to live */
#define TIMEOUT_NS (300 * MILLISECOND) /* of leases, shards and remote reads */
#define LONGEST_STALL_NS (3 * SECOND)

/* ---- world.c: the clock and the random numbers ---- */

struct host;
struct op;

struct sim_event {
    void (*happen)(struct sim_event *event);
    struct host *host; /* whose process it runs in; may be NULL */
    bool is_work;      /* it must come to an end, unlike a thread's next turn */
    uint32_t place;
};

struct world {
    uint64_t seed, event_limit, random, events, digest;
    int64_t now_ns;
    bool is_calm; /* nothing new begins, and nothing fails */
    bool is_verbose;
    /* One chance in so many, or 0 for never. Each seed has its own. */
    struct {
        uint32_t stall, disk_error, rot, copy_error, lost_message, crash, drop, drain;
    } odds;
    uint32_t read_latency_ns; /* of disks and peers. A long one makes searches queue. */
    uint32_t host_count, ring_count, eviction;
    struct write_config writes;
    bool has_quota, has_annexes, has_pool_file, has_tags, resizes, damages_pool;
    int64_t save_ttl_ms, tenant_ttl_ms; /* 0 for none. The tenant is that of MODEL_LARGE. */
    uint32_t spread_erasures;
};

// clang-format off
#define SIM_COUNTS(X) \
    X(checked_loads) X(ram_hits) X(ssd_hits) X(peer_ram_hits) X(peer_ssd_hits) X(evictions) \
    X(late_lookups) X(expired_leases) X(failed_copies) X(disk_errors) X(stale_reads) \
    X(damaged_records) X(disk_outages) X(lost_pins) X(kills) X(power_cuts) X(drops) X(epochs) \
    X(probed_keys) X(prefetched_batches) X(ram_only_lookups) X(hits_beyond_the_pool) \
    X(cancelled_probes) X(cancelled_prefetches) X(cancelled_lookups) X(cancelled_loads) \
    X(cancelled_saves) X(cancelled_reads) X(reads_left_running) X(shared_reads) \
    X(saves_beside_reads) X(waiting_saves) X(retirements) X(turns_within_a_tenant) \
    X(turns_between_tenants) X(passed_prefetches) X(prefetches_that_gave_way) X(ssd_trials) \
    X(peer_trials) X(large_read_trials) X(retire_trials) X(kept_keys) X(cut_keeps) \
    X(expired_keeps) X(keep_trials) X(stored_events) X(removed_events) X(resets) \
    X(annexes_from_ram) X(annexes_from_ssd) X(parents_from_ssd) X(one_sided_reads) \
    X(chunks_before_grants) X(overtaken_chunks) X(chunks_after_a_part) X(abandoned_chunks) \
    X(silent_peers) X(excluded_owners) X(erased_tags) X(remote_erasures) X(pool_overwrites) \
    X(ring_overwrites) X(loads_after_an_erasure) X(outlived_blocks) X(verified_blocks) \
    X(awaited_checks) X(damaged_blocks) X(damaged_annexes) X(skipped_writes) X(limited_writes) \
    X(grown_pools) X(shrunk_pools) X(ring_resizes) X(broken_resizes) X(moved_records) \
    X(shed_records) X(records_in_an_ssd_share) X(blocks_drained_to_ssd) \
    X(blocks_drained_to_peers) X(drain_trials) X(handover_trials) X(resize_trials)
// clang-format on

struct counts {
#define X(name) uint64_t name;
    SIM_COUNTS(X)
#undef X
};

extern struct world world;
extern struct counts counts;

/* Returns after so many events, and after all has come to rest and been checked. */
void world_run(uint64_t seed, uint64_t events);

/* The next event. False if none is due by then. */
bool world_step(int64_t until_ns);

/* An event happens once each time that it is scheduled, and may then remove itself. */
void event_add(struct sim_event *event, struct sim_event what, int64_t due_ns);
void event_remove(struct sim_event *event);
void event_schedule(const struct sim_event *event, int64_t due_ns);
void event_hasten(const struct sim_event *event, int64_t due_ns);

/* Has all of a host's work take its next step now. False if there is none. */
bool events_rush(const struct host *host);

static inline uint32_t below(uint64_t bound)
{
    return random_below(&world.random, bound);
}

static inline bool strikes(uint32_t odds)
{
    return odds && !world.is_calm && below(odds) == 0;
}

static inline int64_t soon(void)
{
    return world.now_ns + below(100 * MICROSECOND);
}

static inline int64_t soon_unless_stalled(void)
{
    return strikes(world.odds.stall) ? world.now_ns + below(LONGEST_STALL_NS >> below(12)) : soon();
}

static inline int64_t after_read_latency(void)
{
    return soon_unless_stalled() + world.read_latency_ns;
}

static inline uint32_t choose_page_count(void)
{
    return 24 + below(POOL_PAGES - 24 + 1);
}

static inline uint64_t extent_pages(struct extent extent)
{
    return UINT64_MAX >> (64 - extent.count) << extent.page;
}

void *must_calloc(size_t bytes);

/* ---- host.c: a sidecar's process, and what outlives it ---- */

#define MAX_ERASURES 1024 /* for which a disk has room */

struct disk {
    struct io_engine engine;
    struct host *host;
    struct ssd_ring *ring;
    struct sim_event turn;
    char *bytes, *synced;           /* `synced` has the old contents of the unsynced pages */
    bool *unsynced, *being_written; /* for each page */
    uint64_t seed, length;
    uint32_t extent_count;    /* as the flags ask */
    bool is_new, is_pristine; /* pristine: no record on it can be damaged */
    uint64_t discarded;       /* as of the last retirement */
};

enum model_number {
    MODEL_PLAIN,
    MODEL_HYBRID,
    MODEL_LARGE, /* its tenant may have a quota */
    MODEL_SMALL,
    MODELS,
};

/* For each model and class, the last erasure that ended its blocks at one host. */
struct erased {
    struct last_erasure {
        int64_t applied_ns;
        uint32_t era;
    } last[MODELS][CLASSES];
};

enum task_kind {
    TASK_ERASER,
    TASK_UPKEEP,
    TASK_DRAIN,
    TASK_TAKEOVER,
    TASK_KINDS,
};

struct host {
    struct address address;
    struct tenant_config tenants[TENANTS];
    char *pool, *learnt;
    uint32_t page_count;
    struct table_image *image;
    struct disk disks[RINGS];
    bool has_ssd_share, owes_resize; /* the share is the second ring, and the second tenant's */
    struct erasure_list erasures;    /* as its log has them */
    struct erased erased;
    uint32_t confirmed_era, overwriting_era, heard_erasures, overwrites;

    struct store *store; /* NULL while the process is dead */
    bool is_dying;
    struct event_queue events;
    struct ssd ssd;
    struct page_worker worker;
    struct source cluster;
    struct cluster_hooks hooks;
    struct known_owners owners;
    struct holder peers[HOSTS];
    struct sim_event control, faults, user;
    uint64_t changes_seen, last_lease;

    struct member *members[MODELS][SHARDS]; /* NULL while that engine is away */
    uint32_t op_counts[MODELS];
    TAILQ_HEAD(, op) ops;

    struct publisher_state *publisher;
    struct feeds feeds;
    struct subscriber *subscriber;

    uint16_t movers[POOL_PAGES];       /* copies, I/Os and transfers that may touch each page */
    uint64_t moving_pages, lent_pages; /* the latter to the worker, for zeroing */
};

extern struct host hosts[HOSTS];

void host_begin(struct host *host);
void host_end(struct host *host);
void host_kill(struct host *host);
void host_lose_power(struct host *host);
void host_boot(struct host *host, uint32_t page_count);

/* The hosts' clocks are hours apart. */
int64_t host_date_ms(const struct host *host);

/* What the control thread does around each event of its host. */
void host_tick(struct host *host);
void host_wake_threads(struct host *host);

/* ---- pool.c ---- */

void pool_make(struct host *host);

/* With no source, tier, cluster or worker. */
struct store_config pool_config(struct host *host);
void pool_set_table_aside(const struct host *host);
void pool_put_table_back(struct host *host);

/* The rest are for while the process is dead. */
void pool_wipe(struct host *host);
void pool_damage(struct host *host);

/* A kill before the switch leaves the old size. */
void pool_change_size(struct host *host, uint32_t page_count, bool is_killed);

struct survivors {
    uint64_t least, most;
};

/* How many blocks a start at the same size must find, and may find. */
struct survivors pool_count_survivors(const struct host *host);

/* ---- eraser.c ---- */

void eraser_erase(struct host *host);

/* Applies the cluster's erasures that it has not heard of. */
void eraser_hear(struct host *host);

/* Goes on with those that are not confirmed. */
void eraser_resume(struct host *host);

/* ---- models.c; engines.c and ops.c: what users do ---- */

struct model {
    const char *name;
    uint32_t tenant, shard_count, group_count;
    struct model_group {
        uint32_t span, window, segments, segment_bytes;
    } groups[GROUPS];
    struct namespace_id id; /* once an engine has attached */
};

extern struct model models[MODELS];

uint32_t model_key_step(const struct model *model);

/* The pages of all the blocks of so many keys, and of those that a hit of that length needs. */
uint32_t model_pages(const struct model *model, uint32_t keys);
uint32_t model_hit_pages(const struct model *model, uint32_t keys);

struct key chain_key(uint32_t chain, uint32_t at);

/* A worker's memory, for one request. */
struct engine_memory {
    struct attach_spec *spec;
    uint64_t bytes;
};

struct engine_memory model_memory(const struct model *model, uint32_t shard);

void engine_attach(struct host *host, uint32_t model);
void engine_retire(struct host *host, uint32_t model);
void engines_attach(struct host *host);
void engines_detach(struct host *host);
void engines_act(struct sim_event *user);
void ops_wake_waiting(struct host *host);

/* ---- disk.c ---- */

void disks_make(struct host *host);

/* Chooses other sizes for the next start. */
void disks_plan(struct host *host, bool changes_shares);
void disks_open(struct host *host);
void disks_close(struct host *host);
void disks_lose_power(struct host *host);
void disks_free(struct host *host);

/* ---- directory.c and network.c ---- */

void directory_begin(void);
void directory_end(void);
void publisher_start(struct host *host);
void publisher_stop(struct host *host);
void publisher_mark(struct host *host, const struct block_name *name);
void directory_locate_blocks(struct source *source, struct source_query *query);

/* The tiers in which the directory says that a host has a block. */
uint8_t directory_tiers_of(const struct host *host, const struct block_name *name);

void network_start(struct host *host);

/* Closes all its connections. */
void network_stop(struct host *host);

/* Whether the host's plans go round that owner now. */
bool network_excludes(const struct host *host, const struct host *owner);

/* ---- subscriber.c ---- */

#define LONGEST_ANNEX_BYTES 6000

/* The annex that saves give with a key. Returns its length. */
uint32_t annex_of_key(struct key key, unsigned char *data);

void subscriber_start(struct host *host);
void subscriber_stop(struct host *host);

/* Its view must equal the store, and so must that of a new snapshot. This takes time. */
void subscriber_check_rest(struct host *host);

/* ---- batches.c and trials.c ---- */

/* For each batch that a source is given, and after each event. */
void batches_check(struct host *host, const struct read_batch *batch);
void batches_note_waits(struct host *host);

void trials_run(void);

/* ---- promises.c ---- */

__attribute__((noreturn, format(printf, 2, 3))) void rule_broken(const char *rule,
                                                                 const char *format, ...);

#define RULE(rule, holds, ...) ((holds) ? (void)0 : rule_broken(rule, __VA_ARGS__))
#define PROMISE(number, ...) RULE("promise " #number, __VA_ARGS__)

/* The rules of the verbs and of the read scheduler, which sidecar/store/README.md states. */
#define SAFETY(...) RULE("safety", __VA_ARGS__)
#define FAIRNESS(...) RULE("fairness", __VA_ARGS__)
#define PROGRESS(...) RULE("progress", __VA_ARGS__)

/* From now until the same call with -1, these pages may be read or written. */
void promises_hold_pages(struct host *host, const struct extent *extents, uint32_t count, int step);

/* The next step looks at the whole table and every byte again. */
void promises_forget(const struct host *host);
void promises_check_step(struct host *host);
void promises_check_rest(struct host *host);
void promises_check_exit(const struct host *host);

/* How many errors the real parts have logged. */
extern uint64_t logged_errors;
