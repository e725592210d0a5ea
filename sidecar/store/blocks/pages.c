#include "sidecar/store/blocks/pages.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/invariant.h"
#include "base/mapping.h"

#define CLASS_COUNT 128
#define PAGES_PER_BUCKET 8 /* free runs do not touch, so a bucket has four at most */
#define FIT_TRIES 8

enum edge {
    EDGE_START,
    EDGE_END,
};

/* Run 0 is never used, so 0 ends every list. */
struct run {
    struct extent extent;
    uint32_t previous, next; /* in its size class; `next` also links spare runs */
    uint32_t chain[2];       /* in the bucket of its start, and of its end */
};

struct zone {
    uint32_t classes[CLASS_COUNT];
    unsigned __int128 filled_classes;
    uint32_t free_pages;
};

struct pages {
    struct run *runs;
    size_t runs_bytes;
    uint32_t runs_made, spare;
    uint32_t (*buckets)[2]; /* find the run that starts, or ends, at a page */
    uint32_t page_count, free_pages, long_pages;
    uint32_t zone_count;
    struct zone zones[MAX_ZONES];
};

/* Exact below 16 pages, then eight classes for each power of two. */
static unsigned class_of(uint32_t count)
{
    if (count < 16)
        return count;
    unsigned shift = 28 - (unsigned)__builtin_clz(count);
    return 8 * shift + (count >> shift);
}

static unsigned lowest_class(unsigned __int128 classes)
{
    return (unsigned)((uint64_t)classes ? __builtin_ctzll((uint64_t)classes)
                                        : 64 + __builtin_ctzll((uint64_t)(classes >> 64)));
}

static unsigned highest_class(unsigned __int128 classes)
{
    return (unsigned)(classes >> 64 ? 127 - __builtin_clzll((uint64_t)(classes >> 64))
                                    : 63 - __builtin_clzll((uint64_t)classes));
}

static struct zone *zone_of(struct pages *pages, struct extent extent)
{
    return &pages->zones[extent.page / SLAB_PAGES % pages->zone_count];
}

static uint32_t edge_of(const struct run *run, enum edge edge)
{
    return run->extent.page + (edge == EDGE_END ? run->extent.count : 0);
}

static uint32_t *bucket_of(struct pages *pages, uint32_t page, enum edge edge)
{
    return &pages->buckets[page / PAGES_PER_BUCKET][edge];
}

/* The link that names the run with this edge at `page`. It holds 0 if there is none. */
static uint32_t *find_link(struct pages *pages, uint32_t page, enum edge edge)
{
    uint32_t *link = bucket_of(pages, page, edge);
    while (*link && edge_of(&pages->runs[*link], edge) != page)
        link = &pages->runs[*link].chain[edge];
    return link;
}

static void hash_run(struct pages *pages, uint32_t id)
{
    for (enum edge edge = EDGE_START; edge <= EDGE_END; edge++) {
        uint32_t *bucket = bucket_of(pages, edge_of(&pages->runs[id], edge), edge);
        pages->runs[id].chain[edge] = *bucket;
        *bucket = id;
    }
}

static void add_run(struct pages *pages, struct extent extent)
{
    uint32_t id = pages->spare ? pages->spare : ++pages->runs_made;
    pages->spare = pages->runs[id].next;

    struct zone *zone = zone_of(pages, extent);
    unsigned size_class = class_of(extent.count);
    pages->runs[id] = (struct run){.extent = extent, .next = zone->classes[size_class]};
    pages->runs[zone->classes[size_class]].previous = id;
    zone->classes[size_class] = id;
    zone->filled_classes |= (unsigned __int128)1 << size_class;
    hash_run(pages, id);
    zone->free_pages += extent.count;
    pages->free_pages += extent.count;
    pages->long_pages += extent.count >= LONG_RUN_PAGES ? extent.count : 0;
}

static struct extent remove_run(struct pages *pages, uint32_t id)
{
    struct run *run = &pages->runs[id];
    struct extent extent = run->extent;
    for (enum edge edge = EDGE_START; edge <= EDGE_END; edge++)
        *find_link(pages, edge_of(run, edge), edge) = run->chain[edge];

    struct zone *zone = zone_of(pages, extent);
    unsigned size_class = class_of(extent.count);
    *(run->previous ? &pages->runs[run->previous].next : &zone->classes[size_class]) = run->next;
    pages->runs[run->next].previous = run->previous;
    if (!zone->classes[size_class])
        zone->filled_classes &= ~((unsigned __int128)1 << size_class);
    zone->free_pages -= extent.count;
    pages->free_pages -= extent.count;
    pages->long_pages -= extent.count >= LONG_RUN_PAGES ? extent.count : 0;

    *run = (struct run){.next = pages->spare};
    pages->spare = id;
    return extent;
}

struct pages *pages_create(uint32_t page_count, uint32_t zone_count)
{
    struct pages *pages = calloc(1, sizeof *pages);
    if (!pages)
        return NULL;
    pages->zone_count = zone_count;
    pages->page_count = page_count;
    pages->buckets = calloc(page_count / PAGES_PER_BUCKET + 1, sizeof *pages->buckets);
    /* Free runs of one slab never touch, so at most every second page starts one. */
    pages->runs_bytes = (page_count / 2 + (size_t)2) * sizeof(struct run);
    pages->runs = mapping_reserve(pages->runs_bytes);
    if (pages->buckets && pages->runs)
        return pages;
    pages_destroy(pages);
    return NULL;
}

void pages_destroy(struct pages *pages)
{
    if (!pages)
        return;
    if (pages->runs)
        munmap(pages->runs, pages->runs_bytes);
    free(pages->buckets);
    free(pages);
}

void pages_give(struct pages *pages, struct extent extent)
{
    uint32_t end = extent.page + extent.count;
    INVARIANT(extent.count > 0 && end > extent.page && end <= pages->page_count,
              "pages outside the pool were freed");
    INVARIANT(extent.count <= pages->page_count - pages->free_pages &&
                  !*find_link(pages, extent.page, EDGE_START) && !*find_link(pages, end, EDGE_END),
              "pages were freed twice");
    uint32_t before = extent.page % SLAB_PAGES ? *find_link(pages, extent.page, EDGE_END) : 0;
    uint32_t after = end % SLAB_PAGES ? *find_link(pages, end, EDGE_START) : 0;
    uint32_t start = before ? remove_run(pages, before).page : extent.page;
    if (after)
        end += remove_run(pages, after).count;
    add_run(pages, (struct extent){start, end - start});
}

static struct zone *choose_zone(struct pages *pages, uint32_t count, uint32_t wanted)
{
    struct zone *best = &pages->zones[wanted % pages->zone_count];
    if (best->free_pages >= count)
        return best;
    for (struct zone *zone = pages->zones; zone < pages->zones + pages->zone_count; zone++) {
        if (zone->free_pages > best->free_pages)
            best = zone;
    }
    return best;
}

static uint32_t choose_run(const struct pages *pages, const struct zone *zone, uint32_t count)
{
    /* The run that an eviction just freed heads its class, and usually fits exactly. */
    unsigned size_class = class_of(count);
    uint32_t id = zone->classes[size_class];
    for (unsigned tries = 0; id && tries < FIT_TRIES; tries++, id = pages->runs[id].next) {
        if (pages->runs[id].extent.count >= count)
            return id;
    }
    unsigned __int128 larger = zone->filled_classes >> (size_class + 1) << (size_class + 1);
    return zone->classes[larger ? lowest_class(larger) : highest_class(zone->filled_classes)];
}

struct extent pages_take(struct pages *pages, uint32_t count, uint32_t zone)
{
    if (pages->free_pages == 0)
        return (struct extent){0};
    const struct zone *chosen = choose_zone(pages, count, zone);
    struct extent run = remove_run(pages, choose_run(pages, chosen, MIN(count, SLAB_PAGES)));
    if (run.count <= count)
        return run;
    add_run(pages, (struct extent){run.page + count, run.count - count});
    return (struct extent){run.page, count};
}

static uint32_t first_run_to_end_after(struct pages *pages, uint32_t page)
{
    uint32_t slab_end = MIN((uint32_t)round_down(page, SLAB_PAGES) + SLAB_PAGES, pages->page_count);
    uint32_t first = 0, first_end = slab_end + 1;
    for (uint32_t at = page / PAGES_PER_BUCKET; !first && at <= slab_end / PAGES_PER_BUCKET; at++) {
        for (uint32_t id = pages->buckets[at][EDGE_END]; id; id = pages->runs[id].chain[EDGE_END]) {
            uint32_t end = edge_of(&pages->runs[id], EDGE_END);
            if (end > page && end < first_end) {
                first = id;
                first_end = end;
            }
        }
    }
    return first;
}

struct extent pages_take_from(struct pages *pages, uint32_t page, uint32_t count)
{
    uint32_t id = first_run_to_end_after(pages, page);
    if (!id)
        return (struct extent){0};
    struct extent run = remove_run(pages, id);
    uint32_t start = MAX(page, run.page), run_end = run.page + run.count;
    uint32_t end = start + MIN(count, run_end - start);
    if (start > run.page)
        add_run(pages, (struct extent){run.page, start - run.page});
    if (end < run_end)
        add_run(pages, (struct extent){end, run_end - end});
    return (struct extent){start, end - start};
}

uint32_t pages_free(const struct pages *pages)
{
    return pages->free_pages;
}

uint32_t pages_free_in_long_runs(const struct pages *pages)
{
    return pages->long_pages;
}
