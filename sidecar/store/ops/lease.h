/* Leases: the pins of a hit, from its lookup until its release or expiry and its last load. */
#pragma once

#include "sidecar/store/ops/state.h"

/* The pinned blocks of one group: blocks[first] to blocks[end - 1]. */
struct lease_group {
    uint32_t *blocks;
    uint32_t first, end;
};

struct lease {
    uint64_t number;
    struct member *owner; /* NULL once released */
    uint32_t loads;       /* each keeps the pins, even past the release */
    uint32_t key_count;
    uint32_t capacity;
    uint32_t drops; /* of its namespace, when it was made */
    int64_t expires_ns;
    LIST_ENTRY(lease) by_number, by_owner;
    TAILQ_ENTRY(lease) by_age; /* also in the queue of leases being unpinned */
    uint32_t group_count;
    struct lease_group groups[];
};

/* With room for `key_count` keys and no block yet. NULL if the member holds too much. */
struct lease *lease_create(struct member *member, uint32_t key_count);

/* Gives it a number and a lifetime. */
void lease_grant(struct store *store, struct lease *lease, struct member *member);

/* A lease that `member` may load from, with its lifetime renewed. NULL if there is none. */
struct lease *lease_begin_load(struct store *store, const struct member *member, uint64_t number);
void lease_end_load(struct store *store, struct lease *lease);

/* What the budget does not pay for is unpinned in later ticks. */
void lease_release(struct store *store, struct lease *lease, int *budget);

/* Returns when to be called again. */
int64_t leases_expire(struct store *store);
