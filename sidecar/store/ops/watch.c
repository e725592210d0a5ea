#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/stale.h"

#define SLOTS_PER_STEP 256

void store_watch(struct store *store, struct watcher *watcher)
{
    LIST_INSERT_HEAD(&store->watchers, watcher, link);
    store->stats.subscriptions++;
}

void store_unwatch(struct store *store, struct watcher *watcher)
{
    LIST_REMOVE(watcher, link);
    store->stats.subscriptions--;
}

void watchers_mark(const struct store *store, const struct block *block)
{
    struct watcher *watcher;
    LIST_FOREACH (watcher, &store->watchers, link) {
        const struct space *space = space_of(&store->blocks, block);
        if (!space->is_dropping && namespace_id_equal(&watcher->id, &space->record->id))
            marks_put(&watcher->marks, (struct block_ref){block->key, block_group(block)});
    }
}

void watchers_reset(const struct store *store, const struct space *space)
{
    struct watcher *watcher;
    LIST_FOREACH (watcher, &store->watchers, link) {
        if (namespace_id_equal(&watcher->id, &space->record->id))
            watcher->marks.is_overrun = true;
    }
}

static void sight_in_ram(struct store *store, uint32_t id, struct sighting *sighting)
{
    sighting->tiers |= IN_RAM;
    sighting->parent = block_parent_key(store, id);
    if (sighting->annex)
        sighting->annex_bytes = block_read_annex(store, id, sighting->annex);
    if (annex_slot(&store->blocks, id))
        sighting->annexed_tiers |= IN_RAM;
}

/* Like a lookup, it tells whose a record of release 0.1 is. */
static void sight_in_tier(struct tier *tier, const struct watcher *watcher,
                          struct sighting *sighting)
{
    struct block_name name = {&watcher->id, sighting->ref.group, sighting->ref.key};
    struct tier_copy copy;
    if (watcher->tenant && tier->claim)
        tier->claim(tier, &name, watcher->tenant);
    if (!tier->find(tier, &name, &copy))
        return;
    sighting->tiers |= ON_SSD;
    sighting->generation = copy.generation;
    if (copy.has_annex)
        sighting->annexed_tiers |= ON_SSD;
}

void store_sight(struct store *store, const struct watcher *watcher, struct sighting *sightings,
                 uint32_t count)
{
    const struct space *space = space_find(&store->blocks, &watcher->id);
    for (struct sighting *at = sightings; at < sightings + count; at++) {
        *at = (struct sighting){at->ref, at->annex};
        uint32_t id = block_find_fresh(store, space, at->ref.group, at->ref.key);
        if (id)
            sight_in_ram(store, id, at);
        if (store->config.tier)
            sight_in_tier(store->config.tier, watcher, at);
    }
}

bool store_list_watched(const struct store *store, const struct watcher *watcher, uint32_t *slot,
                        struct sighting *sightings, uint32_t *count, uint32_t most)
{
    const struct blocks *blocks = &store->blocks;
    const struct space *space = space_find(blocks, &watcher->id);
    uint32_t slot_count = space && space->blocks ? blocks_slot_count(blocks) : 0;
    for (uint32_t end = MIN(*slot + SLOTS_PER_STEP, slot_count); *slot < end && *count < most;
         ++*slot) {
        const struct block *block = block_at(blocks, *slot);
        if (block_is_published(block) && space_of(blocks, block) == space)
            sightings[(*count)++] = (struct sighting){.ref = {block->key, block_group(block)},
                                                      .tiers = IN_RAM,
                                                      .parent = block_parent_key(store, *slot)};
    }
    return *slot < slot_count;
}
