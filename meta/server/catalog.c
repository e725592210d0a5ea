#include "meta/server/catalog.h"

#include <stdlib.h>

#include "base/clock.h"
#include "meta/back_end.h"
#include "meta/server/kinds.h"
#include "meta/server/listings.h"

#define LOOKAHEAD 16 /* keys whose slots are on their way from memory */
#define SWEEP_STEP 8192
#define SWEEP_PER_UPDATE 16 /* so that refills cannot outrun the sweep */

/* Its number is free once it is dead and its last copy has been swept. */
struct epoch {
    uint64_t serial; /* 0 when dead */
    int64_t dies_ns, lifetime_ns;
    uint64_t entries, copies;
    uint32_t features;
};

struct catalog {
    struct listings listings;
    struct catalog_stats stats;
    uint64_t max_entries;
    uint64_t last_serial;
    uint16_t epochs_ever_used;
    struct epoch epochs[MAX_OWNERS];
    struct address owners[MAX_OWNERS];
    struct claim claims[MAX_OWNERS];
    struct kinds kinds;
};

struct catalog *catalog_create(struct key seed, uint64_t max_entries)
{
    struct catalog *catalog = calloc(1, sizeof *catalog);
    if (!catalog)
        return NULL;
    catalog->max_entries = max_entries;
    catalog->kinds.seed = seed;
    if (listings_init(&catalog->listings, seed))
        return catalog;
    catalog_destroy(catalog);
    return NULL;
}

void catalog_destroy(struct catalog *catalog)
{
    listings_free(&catalog->listings);
    free(catalog);
}

struct catalog_stats catalog_stats(const struct catalog *catalog)
{
    struct catalog_stats stats = catalog->stats;
    stats.table_bytes = catalog->listings.segment_count * HUGE_PAGE_BYTES;
    return stats;
}

/* ---- Epochs ---- */

static bool is_alive(const struct epoch *epoch, int64_t now_ns)
{
    return epoch->serial && now_ns < epoch->dies_ns;
}

static struct epoch *epoch_of(struct catalog *catalog, struct epoch_handle handle)
{
    struct epoch *epoch = &catalog->epochs[handle.number];
    return handle.serial && epoch->serial == handle.serial ? epoch : NULL;
}

static void bury(struct catalog *catalog, struct epoch *epoch)
{
    epoch->serial = 0;
    catalog->stats.entries -= epoch->entries;
    catalog->stats.dead_copies += epoch->copies;
}

bool catalog_begin_epoch(struct catalog *catalog, const struct address *owner, int64_t lifetime_ns,
                         int64_t now_ns, struct epoch_handle *handle)
{
    uint16_t number = catalog->epochs_ever_used;
    for (uint16_t i = catalog->epochs_ever_used; i-- > 0;) {
        struct epoch *epoch = &catalog->epochs[i];
        if (epoch->serial && strcmp(catalog->owners[i].text, owner->text) == 0)
            bury(catalog, epoch);
        if (!epoch->serial && epoch->copies == 0)
            number = i;
    }
    if (number == MAX_OWNERS)
        return false;
    if (number == catalog->epochs_ever_used)
        catalog->epochs_ever_used++;
    *handle = (struct epoch_handle){number, ++catalog->last_serial};
    catalog->owners[number] = *owner;
    catalog->claims[number] = (struct claim){0};
    catalog->epochs[number] =
        (struct epoch){handle->serial, clock_after(now_ns, lifetime_ns), lifetime_ns};
    return true;
}

void catalog_set_features(struct catalog *catalog, struct epoch_handle handle, uint32_t features)
{
    catalog->epochs[handle.number].features = features;
}

void catalog_set_claim(struct catalog *catalog, struct epoch_handle handle,
                       const struct claim *claim)
{
    catalog->claims[handle.number] = *claim;
}

struct claim catalog_find_claim(const struct catalog *catalog, const struct address *owner,
                                int64_t now_ns)
{
    for (uint16_t i = 0; i < catalog->epochs_ever_used; i++) {
        if (is_alive(&catalog->epochs[i], now_ns) &&
            strcmp(catalog->owners[i].text, owner->text) == 0)
            return catalog->claims[i];
    }
    return (struct claim){0};
}

uint32_t catalog_list_hosts(const struct catalog *catalog, uint32_t *place, int64_t now_ns,
                            struct directory_host *hosts, uint32_t most)
{
    uint32_t count = 0, i = *place;
    for (; i < catalog->epochs_ever_used && count < most; i++) {
        const struct epoch *epoch = &catalog->epochs[i];
        if (is_alive(epoch, now_ns))
            hosts[count++] = (struct directory_host){catalog->owners[i], epoch->features};
    }
    *place = i < catalog->epochs_ever_used ? i : 0;
    return count;
}

bool catalog_heartbeat(struct catalog *catalog, struct epoch_handle handle, int64_t now_ns)
{
    struct epoch *epoch = epoch_of(catalog, handle);
    if (!epoch || !is_alive(epoch, now_ns))
        return false;
    epoch->dies_ns = clock_after(now_ns, epoch->lifetime_ns);
    return true;
}

void catalog_end_epoch(struct catalog *catalog, struct epoch_handle handle)
{
    struct epoch *epoch = epoch_of(catalog, handle);
    if (epoch)
        bury(catalog, epoch);
}

bool catalog_expire_one(struct catalog *catalog, int64_t now_ns, struct address *owner)
{
    for (uint16_t i = 0; i < catalog->epochs_ever_used; i++) {
        if (catalog->epochs[i].serial && !is_alive(&catalog->epochs[i], now_ns)) {
            bury(catalog, &catalog->epochs[i]);
            *owner = catalog->owners[i];
            return true;
        }
    }
    return false;
}

/* ---- The sweep ---- */

static bool forget_if_dead(void *context, uint16_t copy)
{
    struct catalog *catalog = context;
    struct epoch *epoch = &catalog->epochs[copy_owner(copy)];
    if (epoch->serial)
        return false;
    epoch->copies--;
    catalog->stats.dead_copies--;
    return true;
}

static void sweep_listing(void *context, struct listing *listing)
{
    struct catalog *catalog = context;
    listing_remove_if(listing, forget_if_dead, catalog);
    if (listing->count == 0)
        kinds_release(&catalog->kinds, listing->kind);
}

bool catalog_sweep(struct catalog *catalog)
{
    /* A segment that was begun is finished, since only then can it merge. */
    if (catalog->stats.dead_copies == 0 && catalog->listings.walked_slot == 0)
        return false;
    listings_walk(&catalog->listings, SWEEP_STEP, sweep_listing, catalog);
    return true;
}

/* ---- Updates ---- */

struct publisher {
    struct catalog *catalog;
    uint16_t number, kind;
    int64_t now_ns;
};

static uint32_t tiers_of(const struct listing *listing, uint16_t owner)
{
    struct copies copies = listing_copies(listing);
    return (copies_include(copies, copy_of(owner, IN_RAM)) ? IN_RAM : 0) |
           (copies_include(copies, copy_of(owner, ON_SSD)) ? ON_SSD : 0);
}

static bool has_enough_in_ram(const struct publisher *publisher, const struct listing *listing)
{
    struct copies copies = listing_copies(listing);
    uint32_t live = 0;
    for (uint32_t i = 0; i < copies.count && copies.at[i] < COPY_ON_SSD; i++) {
        live += is_alive(&publisher->catalog->epochs[copies.at[i]], publisher->now_ns);
        if (live == RECLAIM_FROM_OWNER)
            return true;
    }
    return false;
}

/* Returns the tiers that the listing has in the end: fewer than wanted if memory ran out. */
static uint32_t change_tiers(const struct publisher *publisher, struct listing *listing,
                             uint32_t had, uint32_t wanted)
{
    struct catalog *catalog = publisher->catalog;
    struct epoch *epoch = &catalog->epochs[publisher->number];
    uint32_t has = had & wanted;
    for (uint32_t tier = IN_RAM; tier <= ON_SSD; tier *= 2) {
        if (had & ~wanted & tier) {
            listing_remove(listing, copy_of(publisher->number, tier));
            epoch->copies--;
        } else if ((wanted & ~had & tier) &&
                   listing_add(listing, copy_of(publisher->number, tier))) {
            has |= tier;
            epoch->copies++;
        }
    }
    uint64_t change = (uint64_t)(has != 0) - (had != 0);
    epoch->entries += change;
    catalog->stats.entries += change;
    return has;
}

/* False if there was no room. */
static bool apply(const struct publisher *publisher, struct directory_update *update)
{
    struct catalog *catalog = publisher->catalog;
    uint64_t hash = listings_hash(&catalog->listings, publisher->kind, update->key);
    struct listing *listing = listings_find(&catalog->listings, hash, publisher->kind, update->key);
    uint32_t had = listing ? tiers_of(listing, publisher->number) : 0;
    update->reclaimable = false;
    if (had == update->tiers)
        return true;
    if (!had && (!publisher->kind || catalog->stats.entries >= catalog->max_entries))
        return false;
    if (!listing) {
        if (!(listing = listings_add(&catalog->listings, hash, publisher->kind, update->key)))
            return false;
        kinds_retain(&catalog->kinds, publisher->kind);
    }
    uint32_t has = change_tiers(publisher, listing, had, update->tiers);
    update->reclaimable = (has & ~had & IN_RAM) && has_enough_in_ram(publisher, listing);
    if (listing->count == 0) {
        listings_remove(&catalog->listings, listing);
        kinds_release(&catalog->kinds, publisher->kind);
    }
    return has == update->tiers;
}

static void apply_run(struct publisher *publisher, struct directory_update *updates, uint32_t count)
{
    struct catalog *catalog = publisher->catalog;
    const struct listings *listings = &catalog->listings;
    publisher->kind = kinds_acquire(&catalog->kinds, &updates->id, updates->group);
    for (uint32_t i = 0; i < count + LOOKAHEAD; i++) {
        if (i < count)
            listings_prefetch(listings, listings_hash(listings, publisher->kind, updates[i].key));
        if (i >= LOOKAHEAD)
            catalog->stats.refused_entries += !apply(publisher, &updates[i - LOOKAHEAD]);
    }
    if (publisher->kind)
        kinds_release(&catalog->kinds, publisher->kind);
}

bool catalog_publish(struct catalog *catalog, struct epoch_handle handle,
                     struct directory_update *updates, uint32_t count, int64_t now_ns)
{
    const struct epoch *epoch = epoch_of(catalog, handle);
    if (!epoch || !is_alive(epoch, now_ns))
        return false;
    struct publisher publisher = {catalog, handle.number, .now_ns = now_ns};
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && updates_share_kind(&updates[first], &updates[end]))
            end++;
        apply_run(&publisher, updates + first, end - first);
    }
    if (catalog->stats.dead_copies > catalog->stats.entries / 8)
        listings_walk(&catalog->listings, count * SWEEP_PER_UPDATE, sweep_listing, catalog);
    return true;
}

/* ---- Plans ---- */

struct moment {
    const struct catalog *catalog;
    int64_t now_ns;
};

static const char *address_if_alive(const void *context, uint16_t owner)
{
    const struct moment *moment = context;
    const struct catalog *catalog = moment->catalog;
    return is_alive(&catalog->epochs[owner], moment->now_ns) ? catalog->owners[owner].text : NULL;
}

/* Returns how many keys a plan could cover at most. */
static uint32_t look_up(const struct catalog *catalog, const struct plan_question *question,
                        struct copies *copies)
{
    const struct listings *listings = &catalog->listings;
    uint16_t kind = kinds_find(&catalog->kinds, question->id, question->group);
    uint64_t hashes[LOOKAHEAD];
    for (uint32_t ahead = 0; ahead < question->key_count + LOOKAHEAD; ahead++) {
        uint64_t *hash = &hashes[ahead % LOOKAHEAD];
        if (ahead >= LOOKAHEAD) {
            uint32_t key = ahead - LOOKAHEAD;
            const struct listing *found = listings_find(listings, *hash, kind, question->keys[key]);
            copies[key] = found ? listing_copies(found) : (struct copies){0};
            if (plan_ends_at(question, key, copies[key]))
                return key;
            __builtin_prefetch(copies[key].at);
        }
        if (ahead < question->key_count) {
            *hash = listings_hash(listings, kind, question->keys[ahead]);
            listings_prefetch(listings, *hash);
        }
    }
    return question->key_count;
}

void catalog_plan(const struct catalog *catalog, const struct plan_question *question,
                  uint64_t salt, int64_t now_ns, struct plan *plan)
{
    struct copies copies[PLAN_KEYS];
    struct plan_facts facts = {
        .copies = copies,
        .key_count = look_up(catalog, question, copies),
        .owner_count = catalog->epochs_ever_used,
        .address_of = address_if_alive,
        .context = &(struct moment){catalog, now_ns},
        .salt = salt,
    };
    planner_run(question, &facts, plan);
}
