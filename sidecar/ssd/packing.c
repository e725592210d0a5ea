/* Which records a resize keeps, and where it puts them. */
#include <errno.h>
#include <stdlib.h>

#include "sidecar/ssd/resize.h"

/* Compacting may rewrite a whole ring, so it is done only to keep more than this part of it. */
#define WORTH_COMPACTING 256
/* Or to join this part of it, where the head would else write over records between the holes. */
#define WORTH_JOINING 8

struct picked {
    struct generation_entry **entries;
    size_t count, capacity;
    uint64_t bytes;
};

static uint64_t bytes_of(const struct generation_entry *entry)
{
    return kind_record_bytes(entry->kind);
}

static uint32_t share_of(const struct generation_entry *entry)
{
    const struct ssd_tenant *tenant = entry->kind->space->tenant;
    return tenant ? tenant->share : COMMON_SSD_SHARE;
}

static uint64_t capacity_of(const struct moving_ring *moving)
{
    return moving->limit ? layout_lap_bytes(&moving->target) : 0;
}

static uint64_t share_capacity(struct resize *resize, uint32_t share)
{
    uint64_t bytes = 0;
    FOR_EACH_RING(moving, resize)
    bytes += moving->ring->plan.share == share ? capacity_of(moving) : 0;
    return bytes;
}

/* ---- Picking records ---- */

enum picking {
    PICK_ALL,
    PICK_LEAVERS, /* they are in another share's ring, or past their ring's limit */
};

static int add(struct picked *picked, struct generation_entry *entry)
{
    if (picked->count == picked->capacity) {
        size_t capacity = MAX(2 * picked->capacity, 1024);
        void *grown = reallocarray((void *)picked->entries, capacity, sizeof(void *));
        if (!grown)
            return -ENOMEM;
        picked->entries = (struct generation_entry **)grown;
        picked->capacity = capacity;
    }
    picked->entries[picked->count++] = entry;
    picked->bytes += bytes_of(entry);
    return 0;
}

static int pick_in(const struct moving_ring *moving, uint32_t share, enum picking picking,
                   struct picked *picked)
{
    const struct log_entries *log_entries = &moving->ring->log_entries;
    int code = 0;
    for (struct generation_entry *entry = log_entries->entries.first; entry && code == 0;
         entry = entry->next) {
        bool leaves = moving->ring->plan.share != share || entry_end(entry) > moving->limit;
        if (share_of(entry) == share && (picking == PICK_ALL || leaves) &&
            log_entries_shows(log_entries, entry))
            code = add(picked, entry);
    }
    return code;
}

static int pick(struct resize *resize, uint32_t share, enum picking picking, struct picked *picked)
{
    int code = 0;
    FOR_EACH_RING(moving, resize)
    code = code ? code : pick_in(moving, share, picking, picked);
    return code;
}

typedef int entry_order(const struct generation_entry *left, const struct generation_entry *right);

#define ORDER(left, right) (((left) > (right)) - ((left) < (right)))

static int oldest_first(const struct generation_entry *left, const struct generation_entry *right)
{
    int order = ORDER(entry_written_ms(left), entry_written_ms(right));
    return order ? order : ORDER(left->begin, right->begin);
}

/* Small records fill the holes that large ones leave. */
static int largest_first(const struct generation_entry *left, const struct generation_entry *right)
{
    int order = ORDER(right->kind->pages, left->kind->pages);
    return order ? order : oldest_first(left, right);
}

static int in_file_order(const struct generation_entry *left, const struct generation_entry *right)
{
    return ORDER(left->offset, right->offset);
}

static int compare(const void *left, const void *right, void *order)
{
    return (*(entry_order **)order)(*(struct generation_entry *const *)left,
                                    *(struct generation_entry *const *)right);
}

static void sort(struct picked *picked, entry_order *order)
{
    if (picked->count > 1)
        qsort_r((void *)picked->entries, picked->count, sizeof(void *), compare, (void *)&order);
}

/* ---- Shedding ---- */

static uint64_t shed(struct resize *resize, const struct generation_entry *entry)
{
    struct ssd_ring *ring = resize->by_number[entry->kind->ring]->ring;
    bool was_visible = log_entries_hide(&ring->log_entries, entry);
    ring->counters.shed_records += was_visible;
    return was_visible ? bytes_of(entry) : 0;
}

/* At least `least` bytes go, and all that is beyond the share's capacity. */
static int shed_oldest(struct resize *resize, uint32_t share, uint64_t least)
{
    struct picked all = {0};
    uint64_t largest = 0, gone = 0;
    FOR_EACH_RING(moving, resize)
    largest = MAX(largest, moving->ring->plan.share == share ? capacity_of(moving) : 0);
    int code = pick(resize, share, PICK_ALL, &all);
    uint64_t excess = MAX(least, all.bytes - MIN(all.bytes, share_capacity(resize, share)));
    for (size_t i = 0; code == 0 && i < all.count; i++)
        gone += bytes_of(all.entries[i]) > largest ? shed(resize, all.entries[i]) : 0;
    if (gone < excess)
        sort(&all, oldest_first);
    for (size_t i = 0; code == 0 && i < all.count && gone < excess; i++)
        gone += shed(resize, all.entries[i]);
    free((void *)all.entries);
    return code;
}

int packing_shed_excess(struct resize *resize)
{
    int code = 0;
    for (uint32_t share = 0; code == 0 && share < resize->ssd->share_count; share++)
        code = shed_oldest(resize, share, 0);
    return code;
}

/* ---- Moving ---- */

static int flush_if_full(struct resize *resize)
{
    if (!mover_is_full(&resize->mover))
        return 0;
    int code = mover_flush(&resize->mover);
    return code ? code : resize_yield(resize);
}

/* The emptiest ring comes first, so that they all fill at the same time afterwards. */
static int place(struct resize *resize, uint32_t share, struct generation_entry *entry)
{
    struct moving_ring *from = resize->by_number[entry->kind->ring];
    int code = log_entries_shows(&from->ring->log_entries, entry) ? 0 : 1;
    while (code == 0) {
        struct moving_ring *to = NULL;
        FOR_EACH_RING(moving, resize)
        {
            if (moving->ring->plan.share == share && moving->cursor < moving->limit &&
                (!to || moving->free_bytes / BATCH_BYTES > to->free_bytes / BATCH_BYTES))
                to = moving;
        }
        if (!to)
            break;
        code = mover_move(&resize->mover, from, entry, to, to->limit);
    }
    return code;
}

static void rewind_cursors(struct resize *resize)
{
    FOR_EACH_RING(moving, resize)
    moving->cursor = moving->ring->file.head.layout.data_offset;
}

/* Adds to `*placed`, and gives the bytes of the records for which there was no hole. */
static int place_leavers(struct resize *resize, uint32_t share, uint64_t *placed, uint64_t *left)
{
    struct picked leavers = {0};
    int code = pick(resize, share, PICK_LEAVERS, &leavers);
    sort(&leavers, largest_first);
    *left = 0;
    for (size_t i = 0; code == 0 && i < leavers.count; i++) {
        struct generation_entry *entry = leavers.entries[i];
        if (i == 0 || bytes_of(entry) != bytes_of(leavers.entries[i - 1]))
            rewind_cursors(resize);
        int moved = place(resize, share, entry);
        *placed += moved == 1;
        *left += moved == 0 ? bytes_of(entry) : 0;
        code = moved < 0 ? moved : flush_if_full(resize);
    }
    free((void *)leavers.entries);
    return code ? code : mover_flush(&resize->mover);
}

/* Slides a record down to `*packed`. If the gap is smaller than it, it waits past the limit. */
static int slide(struct resize *resize, struct moving_ring *moving, struct generation_entry *entry,
                 uint64_t *packed)
{
    struct mover *mover = &resize->mover;
    int code = 0;
    if (entry->offset > *packed &&
        !page_map_find_hole(&moving->used, *packed, entry->offset, bytes_of(entry)) &&
        (code = mover_flush(mover)) != 0)
        return code;
    moving->cursor = *packed;
    if ((code = mover_move(mover, moving, entry, moving, entry->offset)) != 0) {
        *packed = moving->cursor;
        return code;
    }
    moving->cursor = moving->limit;
    if (page_map_next(&moving->used, *packed, entry->offset, false) < entry->offset)
        code = mover_move(mover, moving, entry, moving,
                          layout_data_end(&moving->ring->file.head.layout));
    if (code == 0)
        *packed = entry_end(entry);
    return code;
}

/* Joins the holes, when each is too small for the records that are left. */
static int compact(struct resize *resize, struct moving_ring *moving)
{
    struct picked all = {0};
    uint64_t largest = 0;
    int code = pick_in(moving, moving->ring->plan.share, PICK_ALL, &all);
    for (size_t i = 0; i < all.count; i++)
        largest = MAX(largest, bytes_of(all.entries[i]));
    sort(&all, in_file_order);
    if (code == 0 && (code = scrub_summaries(moving->ring, &resize->ssd->is_stopping)) == 0)
        code = resize_widen(moving, 4 * largest);
    uint64_t packed = moving->ring->file.head.layout.data_offset;
    for (size_t i = 0; code == 0 && i < all.count && entry_end(all.entries[i]) <= moving->limit;
         i++) {
        if (log_entries_shows(&moving->ring->log_entries, all.entries[i]))
            code = slide(resize, moving, all.entries[i], &packed);
        code = code < 0 ? code : flush_if_full(resize);
    }
    free((void *)all.entries);
    return code ? code : mover_flush(&resize->mover);
}

static int make_room(struct resize *resize, uint32_t share, uint64_t bytes, bool *was_compacted)
{
    bool compacts = !*was_compacted && bytes >= share_capacity(resize, share) / WORTH_COMPACTING;
    int code = compacts ? 0 : shed_oldest(resize, share, bytes);
    *was_compacted |= compacts;
    FOR_EACH_RING(moving, resize)
    {
        if (code == 0)
            code = scrub_summaries(moving->ring, &resize->ssd->is_stopping);
        if (code == 0)
            code = compacts && moving->ring->plan.share == share ? compact(resize, moving)
                                                                 : resize_widen(moving, 0);
    }
    return code;
}

/* The common share comes last, as the others' records leave holes for it. */
static int place_all(struct resize *resize)
{
    bool was_compacted[MAX_SSD_SHARES] = {0};
    for (;;) {
        uint64_t placed = 0, stuck_bytes = 0;
        uint32_t stuck_share = 0, named = resize->ssd->namespaces.named;
        int code = 0;
        for (uint32_t share = resize->ssd->share_count; code == 0 && share-- > 0;) {
            uint64_t left;
            code = place_leavers(resize, share, &placed, &left);
            if (stuck_bytes == 0) {
                stuck_bytes = left;
                stuck_share = share;
            }
        }
        if (code == 0 && named != resize->ssd->namespaces.named)
            continue; /* a namespace got its tenant, and so perhaps another share */
        /* Only a whole pass in which nothing was found to move proves that nothing is left. */
        if (code != 0 || (placed == 0 && stuck_bytes == 0))
            return code;
        if (placed == 0 &&
            (code = make_room(resize, stuck_share, stuck_bytes, &was_compacted[stuck_share])) != 0)
            return code;
    }
}

static bool is_full_of_holes(const struct moving_ring *moving)
{
    uint64_t free_bytes = 0, longest = 0;
    for (uint64_t at = moving->target.data_offset, used; at < moving->limit; at = used) {
        at = page_map_next(&moving->used, at, moving->limit, false);
        used = page_map_next(&moving->used, at, moving->limit, true);
        free_bytes += used - at;
        longest = MAX(longest, used - at);
    }
    return free_bytes - longest > capacity_of(moving) / WORTH_JOINING;
}

int packing_run(struct resize *resize)
{
    int code = place_all(resize);
    FOR_EACH_RING(moving, resize)
    {
        bool shrinks = layout_data_end(&moving->ring->file.head.layout) > moving->limit;
        if (code == 0 && shrinks && is_full_of_holes(moving) &&
            (code = compact(resize, moving)) == 0)
            code = place_all(resize);
    }
    return code;
}
