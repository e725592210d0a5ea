/*
 * What a subscription needs of the store. A change only marks a block, and the subscription asks
 * later where that block is. For the control thread, and each call is one short step.
 */
#pragma once

#include "sidecar/store/ops/marks.h"
#include "sidecar/store/ops/tier.h"

/* The caller keeps it in place while it watches. A drop of the namespace overruns its marks. */
struct watcher {
    struct namespace_id id;
    const char *tenant; /* whose namespace it is; NULL if that is not known */
    struct marks marks;
    LIST_ENTRY(watcher) link;
};

void store_watch(struct store *store, struct watcher *watcher);
void store_unwatch(struct store *store, struct watcher *watcher);

/* NULL unless that instance is attached, and has all its shards. */
const struct namespace_id *store_instance_namespace(const struct store *store, uint32_t tenant,
                                                    const char *instance);

/* Where a block is. The caller fills in the first two. A stale block is nowhere. */
struct sighting {
    struct block_ref ref;
    unsigned char *annex; /* room for MAX_ANNEX_BYTES, to get the annex in RAM; may be NULL */
    uint32_t annex_bytes;
    uint8_t tiers, annexed_tiers;
    struct key parent;            /* if it is in RAM */
    struct generation generation; /* if it is on the SSD */
};

void store_sight(struct store *store, const struct watcher *watcher, struct sighting *sightings,
                 uint32_t count);

/*
 * Appends some blocks in RAM, with their refs and parents, while `*count` is below `most`. `*slot`
 * starts as 0. False once every slot has been passed.
 */
bool store_list_watched(const struct store *store, const struct watcher *watcher, uint32_t *slot,
                        struct sighting *sightings, uint32_t *count, uint32_t most);
