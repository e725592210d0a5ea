#include "sidecar/sizing/miniatures.h"

#include <stdlib.h>

/* At the original's size. They bound the memory of all miniatures together. */
#define MAX_RAM_PAGES 16384
#define MAX_SSD_PAGES 65536
#define MAX_BLOCK_PAGES (8 * MAX_SSD_PAGES) /* fits none of them */
#define ROUNDING 1e-6                       /* of a page */
#define MIN_THINNED_BLOCKS 256
#define ANCHORS 8192

/* Those that change only the RAM come first. */
static const struct miniature_size sizes[MAX_MINIATURES] = {
    {0.5, 1}, {1, 1}, {2, 1}, {4, 1}, {1, 0.5}, {1, 2}, {1, 4}, {0.5, 0.5}, {2, 2}, {4, 4}};
#define RAM_SIZES 4

/* A save's parent is seldom sampled. This is the last sampled key up to a key that may be one. */
struct anchor {
    uint64_t key, sampled;
};

struct miniatures {
    struct miniature_scale scale;
    unsigned count;
    struct bare *stores[MAX_MINIATURES];
    struct anchor anchors[ANCHORS];
    struct key keys[1 + MAX_KEYS]; /* of the event that is played, after its parent */
};

unsigned miniature_count(const struct original *original)
{
    return original->ssd_bytes ? MAX_MINIATURES : RAM_SIZES;
}

struct miniature_size miniature_size(const struct original *original, unsigned number)
{
    return (struct miniature_size){sizes[number].ram, original->ssd_bytes ? sizes[number].ssd : 0};
}

struct miniature_scale miniature_choose_scale(const struct original *original, uint64_t key_bytes)
{
    uint64_t least = MAX(divide_up(original->pool_bytes, MAX_RAM_PAGES),
                         divide_up(original->ssd_bytes, MAX_SSD_PAGES));
    uint64_t pages = MIN(key_bytes / least, MAX_RAM_PAGES);
    return (struct miniature_scale){key_bytes,
                                    pages ? (double)key_bytes / (double)pages : (double)least, 1};
}

uint32_t miniature_max_thinning(const struct original *original, struct miniature_scale scale)
{
    double blocks = (double)original->pool_bytes / MAX(scale.page_bytes, (double)scale.key_bytes);
    uint32_t thinning = 1;
    while (blocks >= 2.0 * thinning * MIN_THINNED_BLOCKS)
        thinning *= 2;
    return thinning;
}

static uint32_t block_pages_of(double page_bytes, uint64_t key_bytes)
{
    return 1 + (uint32_t)MIN(MAX((double)key_bytes / page_bytes - ROUNDING, 0), MAX_BLOCK_PAGES);
}

uint64_t miniature_sample_rate(double page_bytes, uint64_t key_bytes)
{
    double share = (double)key_bytes / (block_pages_of(page_bytes, key_bytes) * page_bytes);
    return share > 1 - ROUNDING ? SAMPLE_ALL : MAX((uint64_t)(share * (double)SAMPLE_ALL), 1);
}

static uint32_t pages_for(uint64_t bytes, double scale)
{
    return (uint32_t)((double)bytes * scale + ROUNDING);
}

static struct bare *open_store(const struct original *original, struct miniature_size size,
                               struct miniature_scale scale)
{
    double page_bytes = scale.page_bytes * scale.thinning;
    double ram_scale = size.ram / page_bytes;
    /* A header would be out of all proportion, so the ring loses its part instead. */
    double ssd_scale =
        (double)scale.key_bytes / (double)(scale.key_bytes + PAGE_BYTES) / page_bytes;
    uint64_t ssd_room = bare_ssd_room((uint64_t)((double)original->ssd_bytes * size.ssd));
    struct tenant_config tenants[MAX_TENANTS] = {0};
    uint32_t least_pages = 1;
    for (uint32_t i = 0; i < original->tenant_count; i++) {
        const struct tenant_config *real = &original->tenants[i];
        memcpy(tenants[i].name, real->name, sizeof real->name);
        if (real->quota_pages)
            tenants[i].quota_pages =
                MAX(pages_for((uint64_t)real->quota_pages * PAGE_BYTES, ram_scale), 1);
        if (real->ssd_bytes) {
            uint64_t room = bare_ssd_room((uint64_t)((double)real->ssd_bytes * size.ssd));
            tenants[i].ssd_bytes = (uint64_t)MAX(pages_for(room, ssd_scale), 1) * PAGE_BYTES;
        }
        least_pages += tenants[i].quota_pages;
    }
    return bare_open(&(struct bare_plan){
        .page_count = MAX(pages_for(original->pool_bytes, ram_scale), least_pages),
        .ssd_bytes = (uint64_t)pages_for(ssd_room, ssd_scale) * PAGE_BYTES,
        .eviction = original->eviction,
        .write_mode = original->write_mode,
        .tenants = tenants,
        .tenant_count = original->tenant_count,
    });
}

struct miniatures *miniatures_open(const struct original *original, struct miniature_scale scale)
{
    struct miniatures *miniatures = calloc(1, sizeof *miniatures);
    if (!miniatures)
        return NULL;
    miniatures->scale = scale;
    miniatures->count = miniature_count(original);
    for (unsigned i = 0; i < miniatures->count; i++) {
        miniatures->stores[i] = open_store(original, miniature_size(original, i), scale);
        if (!miniatures->stores[i]) {
            miniatures_close(miniatures);
            return NULL;
        }
    }
    return miniatures;
}

void miniatures_close(struct miniatures *miniatures)
{
    for (unsigned i = 0; miniatures && i < miniatures->count; i++)
        bare_close(miniatures->stores[i]);
    free(miniatures);
}

static void thin(struct traffic_event *event, uint64_t *ids, uint32_t thinning)
{
    uint32_t kept = 0, kept_hits = 0;
    for (uint32_t i = 0; i < event->id_count; i++) {
        ids[kept] = ids[i];
        kept += (ids[i] >> 32 & (thinning - 1)) == 0;
        kept_hits = i < event->hit_ids ? kept : kept_hits;
    }
    event->id_count = kept;
    event->hit_ids = kept_hits;
}

/* Returns whether a save has a parent in the sample, which is then keys[0]. */
static bool follow_chain(struct miniatures *miniatures, const struct traffic_event *event,
                         const uint64_t *ids, bool is_sampled)
{
    const struct anchor *found = &miniatures->anchors[event->parent % ANCHORS];
    bool is_anchored = found->key == event->parent;
    bool is_chained = event->has_parent && (is_anchored || !is_sampled);
    uint64_t parent = is_sampled ? found->sampled : event->parent;
    miniatures->keys[0] = bare_key(parent);

    uint32_t stored = event->kind == TRAFFIC_SAVE ? event->id_count : event->hit_ids;
    if (stored > 0 || is_chained)
        miniatures->anchors[event->end % ANCHORS] =
            (struct anchor){event->end, stored > 0 ? ids[stored - 1] : parent};
    return is_chained;
}

int miniatures_play(struct miniatures *miniatures, struct traffic_event *event, uint64_t *ids,
                    double *missed, struct error *error)
{
    struct miniature_scale scale = miniatures->scale;
    struct bare_space space = {event->space, event->tenant,
                               block_pages_of(scale.page_bytes, event->key_bytes)};
    double weight = (double)(SAMPLE_ALL * scale.thinning) /
                    (double)miniature_sample_rate(scale.page_bytes, event->key_bytes);
    thin(event, ids, scale.thinning);
    bool is_chained = follow_chain(miniatures, event, ids, weight > 1);
    struct key *keys = miniatures->keys + 1;
    for (uint32_t i = 0; i < event->id_count; i++)
        keys[i] = bare_key(ids[i]);
    for (unsigned i = 0; i < miniatures->count; i++) {
        struct bare *bare = miniatures->stores[i];
        int code = bare_enter(bare, space, error);
        if (code != 0)
            return code;
        if (event->kind == TRAFFIC_SAVE) {
            bare_save(bare, keys, event->id_count, is_chained);
            continue;
        }
        uint32_t hit = bare_lookup(bare, keys, event->id_count, event->hit_ids, NULL);
        missed[i] = (event->id_count - hit) * weight;
    }
    return 0;
}

const struct bare *miniatures_store(const struct miniatures *miniatures, unsigned number)
{
    return miniatures->stores[number];
}
