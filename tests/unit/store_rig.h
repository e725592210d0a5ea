/* The real store with no pool behind it. The high half of a key is its chain and its place. */
#pragma once

#include "base/clock.h"
#include "sidecar/store/store.h"
#include "tests/unit/suites.h"

#define RIG_TIMEOUT_NS (30 * SECOND)
#define RIG_MAX_GROUPS 3

struct rig {
    struct store_config config;
    struct store *store;
    int64_t now_ns;
    int budget_spent;
};

struct rig_group {
    uint32_t span, window;
    uint64_t bytes;
};

struct rig_engine {
    const char *instance;
    uint32_t shard, shard_count;
    struct rig_group groups[RIG_MAX_GROUPS]; /* ends at a span of 0 */
    uint32_t tenant;
};

/* A request and the arrays that it points to. */
struct rig_request {
    struct request request;
    enum step (*step)(struct store *, struct request *, int *);
    struct key *keys;
    uint32_t *blocks;
};

/* Of every rig that is started from then on. */
extern unsigned rig_eviction;

void rig_start(struct rig *rig, uint32_t page_count);

/* Opens the same table again, after `config` was changed. */
void rig_reopen(struct rig *rig);

/* Checks that no pin or lease is left. */
void rig_stop(struct rig *rig);

void rig_pass_time(struct rig *rig, int64_t ns);
struct member *rig_join(struct rig *rig, struct rig_engine engine);

/* One shard, one group of full attention. */
struct member *rig_join_plain(struct rig *rig, const char *instance, uint64_t block_bytes);

struct key rig_key(uint64_t chain, uint32_t place);

/* For keys `first` to `first + count` of a chain. Every group's block list counts up from 0. */
struct rig_request *rig_request(enum step (*step)(struct store *, struct request *, int *),
                                struct member *member, uint64_t chain, uint32_t first,
                                uint32_t count);

/* Steps in small slices until the request needs a copy, must wait, or is done. */
enum step rig_advance(struct rig *rig, struct rig_request *request);

void rig_free(struct rig_request *request);

/* Runs it to its end, with every copy succeeding, and frees it. */
struct request rig_finish(struct rig *rig, struct rig_request *request);

uint32_t rig_save(struct rig *rig, struct member *member, uint64_t chain, uint32_t first,
                  uint32_t count);

/* Releases the lease at once. */
uint32_t rig_hit(struct rig *rig, struct member *member, uint64_t chain, uint32_t count);
