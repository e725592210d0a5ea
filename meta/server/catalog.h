/*
 * All that kvring-meta knows, as a state machine: it has no socket, thread, log or clock, and the
 * same seed and calls give the same results. Calls that take it as const may run together. Time
 * never goes back from one call that changes it to the next.
 */
#pragma once

#include "meta/claim.h"

struct catalog;

/* Zeroed, it is an epoch that has died. */
struct epoch_handle {
    uint16_t number;
    uint64_t serial;
};

struct catalog_stats {
    uint64_t entries;         /* a block at one live owner */
    uint64_t refused_entries; /* so far, for lack of room */
    uint64_t dead_copies;     /* still to be swept */
    uint64_t table_bytes;
};

/* NULL if there is no memory. */
struct catalog *catalog_create(struct key seed, uint64_t max_entries);
void catalog_destroy(struct catalog *catalog);

/* False if MAX_OWNERS epochs are alive or not yet swept. */
bool catalog_begin_epoch(struct catalog *catalog, const struct address *owner, int64_t lifetime_ns,
                         int64_t now_ns, struct epoch_handle *handle);

/* What the owner of a new epoch can do, for catalog_list_hosts(). */
void catalog_set_features(struct catalog *catalog, struct epoch_handle handle, uint32_t features);

/* Whose a new epoch is, for catalog_find_claim(). */
void catalog_set_claim(struct catalog *catalog, struct epoch_handle handle,
                       const struct claim *claim);

/* That of the address's live epoch. Zeroed if there is no such epoch, or it has none. */
struct claim catalog_find_claim(const struct catalog *catalog, const struct address *owner,
                                int64_t now_ns);

/* Up to `most` live owners from `*place` on, which becomes 0 at the end. Returns how many. */
uint32_t catalog_list_hosts(const struct catalog *catalog, uint32_t *place, int64_t now_ns,
                            struct directory_host *hosts, uint32_t most);

/* False if the epoch has died. */
bool catalog_heartbeat(struct catalog *catalog, struct epoch_handle handle, int64_t now_ns);
void catalog_end_epoch(struct catalog *catalog, struct epoch_handle handle);

/* False if the epoch has died. New entries for which there is no room are left out and counted. */
bool catalog_publish(struct catalog *catalog, struct epoch_handle handle,
                     struct directory_update *updates, uint32_t count, int64_t now_ns);

void catalog_plan(const struct catalog *catalog, const struct plan_question *question,
                  uint64_t salt, int64_t now_ns, struct plan *plan);

/*
 * Answers leave an epoch out from the moment its time is up. This hands one such epoch to the
 * sweep, and names its owner. False if there is none.
 */
bool catalog_expire_one(struct catalog *catalog, int64_t now_ns, struct address *owner);

/* A short step of freeing what dead epochs left. True if there is more. */
bool catalog_sweep(struct catalog *catalog);

struct catalog_stats catalog_stats(const struct catalog *catalog);
