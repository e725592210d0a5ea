#include "sidecar/ssd/resize.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

/* ---- Pausing ---- */

static void unpause_all(struct resize *resize)
{
    FOR_EACH_RING(moving, resize)
    {
        if (moving->is_paused)
            ssd_ring_unpause(moving->ring);
        moving->is_paused = false;
    }
}

int resize_yield(struct resize *resize)
{
    int code = 0;
    unpause_all(resize);
    FOR_EACH_RING(moving, resize)
    {
        int own = ssd_ring_pause(moving->ring, &resize->ssd->is_stopping);
        moving->is_paused = own == 0;
        code = code ? code : own;
    }
    return resize->ssd->is_stopping ? -ECANCELED : code;
}

/* ---- Layouts ---- */

static void aim(struct moving_ring *moving)
{
    const struct ssd_ring *ring = moving->ring;
    if (ring->plan.max_bytes == 0)
        return;
    moving->target =
        layout_within(&ring->file.head.layout, ring->plan.max_bytes, ring->file.opening_era);
    moving->limit = layout_data_end(&moving->target);
}

/* A ring that cannot be paused keeps its size until the next start. */
static void enlist(struct resize *resize, struct ssd_ring *ring)
{
    if (ssd_ring_pause(ring, &resize->ssd->is_stopping) != 0) {
        if (!resize->ssd->is_stopping)
            log_warning("%s is down, and is left out of the resize", ring->file.path);
        return;
    }
    struct moving_ring *moving = &resize->rings[resize->ring_count++];
    *moving = (struct moving_ring){.ring = ring, .is_paused = true};
    resize->by_number[ring->setup.number] = moving;
    aim(moving);
}

static int switch_layout(struct ssd_ring_file *file, struct ring_layout layout)
{
    if (memcmp(&layout, &file->head.layout, sizeof layout) == 0)
        return 0;
    pthread_mutex_lock(&file->head_lock);
    int code = ssd_ring_file_switch_layout(file, layout);
    pthread_mutex_unlock(&file->head_lock);
    return code;
}

static int store_state(struct ssd_ring_file *file, bool is_resizing, uint64_t start)
{
    struct ring_head head = file->head;
    head.flags = is_resizing ? head.flags | RING_IS_RESIZING : head.flags & ~RING_IS_RESIZING;
    head.start = start;
    pthread_mutex_lock(&file->head_lock);
    int code = ssd_ring_file_store_head(file, head);
    pthread_mutex_unlock(&file->head_lock);
    return code;
}

int resize_widen(struct moving_ring *moving, uint64_t spare_bytes)
{
    struct ssd_ring_file *file = &moving->ring->file;
    const struct ring_layout *layout = &file->head.layout;
    uint64_t end = MAX(layout_data_end(layout), moving->limit) + spare_bytes;
    bool is_wide = end == layout_data_end(layout) &&
                   (!moving->limit || moving->target.data_offset == layout->data_offset);
    int code = is_wide ? 0 : switch_layout(file, layout_on_grid(layout, end));
    if (code != 0 || (code = page_map_build(&moving->used, moving->ring)) != 0)
        return code;
    aim(moving);
    moving->free_bytes = 0;
    for (uint64_t at = layout->data_offset, used; at < moving->limit; at = used) {
        at = page_map_next(&moving->used, at, moving->limit, false);
        used = page_map_next(&moving->used, at, moving->limit, true);
        moving->free_bytes += used - at;
    }
    return 0;
}

/* ---- Taking the log up again ---- */

/* Merges runs of doubling length, and needs no memory, as it must not fail. */
static struct entry_list in_file_order(struct entry_list list)
{
    for (size_t length = 1, runs = 2; runs > 1; length *= 2) {
        struct generation_entry *left = list.first;
        list = (struct entry_list){0};
        for (runs = 0; left; runs++) {
            struct generation_entry *right = left;
            size_t lefts = 0, rights = length;
            for (; right && lefts < length; lefts++)
                right = right->next;
            while ((lefts && left) || (rights && right)) {
                bool is_left =
                    lefts && left && (!rights || !right || left->offset <= right->offset);
                struct generation_entry **from = is_left ? &left : &right, *entry = *from;
                --*(is_left ? &lefts : &rights);
                *from = entry->next;
                entry_list_append(&list, entry);
            }
            left = right;
        }
    }
    return list;
}

static void keep_visible_entries(struct log_entries *log_entries)
{
    struct entry_list *all = &log_entries->entries, visible = {0};
    bool is_announcing = log_entries->next_to_announce != NULL;
    for (struct generation_entry *entry; (entry = all->first);) {
        if (log_entries_shows(log_entries, entry)) {
            all->first = entry->next;
            entry_list_append(&visible, entry);
        } else {
            log_entries_retire_first(log_entries, all);
        }
    }
    *all = in_file_order(visible);
    log_entries->next_to_announce = is_announcing ? all->first : NULL;
}

/* Where writing costs least: at the longest stretch that is free, or else at the oldest record. */
static uint64_t best_place(const struct ssd_ring *ring)
{
    const struct ring_layout *layout = &ring->file.head.layout;
    const struct generation_entry *oldest = NULL;
    uint64_t free_from = layout->data_offset, best = free_from, longest = 0;
    for (const struct generation_entry *entry = ring->log_entries.entries.first;;
         entry = entry->next) {
        uint64_t free_end = entry ? entry->offset : layout_data_end(layout);
        if (free_end > free_from + longest) {
            best = free_from;
            longest = free_end - free_from;
        }
        if (!entry)
            break;
        free_from = entry_end(entry);
        if (!oldest || entry_written_ms(entry) < entry_written_ms(oldest))
            oldest = entry;
    }
    if (oldest && longest < SSD_EXTENT_BYTES)
        best = oldest->offset;
    return divide_up(best - layout->data_offset, SSD_EXTENT_BYTES) % layout->extent_count;
}

static int resume(struct ssd_ring *ring, bool is_done)
{
    if (!(ring->file.head.flags & RING_IS_RESIZING))
        return 0; /* the resize failed before it changed this ring */
    keep_visible_entries(&ring->log_entries);
    uint64_t head = ring->head;
    ring->start = round_up(head, layout_lap_bytes(&ring->file.head.layout)) +
                  best_place(ring) * SSD_EXTENT_BYTES;
    ssd_ring_resume_log(ring, ring->start);
    return is_done ? store_state(&ring->file, false, ring->start) : 0;
}

static int remove_ring(struct ssd_ring *ring)
{
    pthread_mutex_lock(&ring->file.head_lock);
    ring->is_removed = true;
    int code = unlink(ring->file.path) == 0 && ftruncate(ring->file.fd, 0) == 0 ? 0 : -errno;
    pthread_mutex_unlock(&ring->file.head_lock);
    return code;
}

/* ---- The whole ---- */

static int repack(struct resize *resize)
{
    int code = packing_shed_excess(resize);
    FOR_EACH_RING(moving, resize)
    {
        struct ssd_ring *ring = moving->ring;
        if (code == 0 && (code = scrub_summaries(ring, &resize->ssd->is_stopping)) == 0)
            code = store_state(&ring->file, true, ring->start);
        /* A record may move to where its own dead copy was, and must not be taken for that. */
        if (code == 0)
            keep_visible_entries(&ring->log_entries);
    }
    FOR_EACH_RING(moving, resize)
    code = code ? code : resize_widen(moving, 0);
    if (code == 0)
        code = packing_run(resize);
    /* What died meanwhile may lie across the limit, or be written over without a lap to say so. */
    FOR_EACH_RING(moving, resize)
    {
        if (code == 0 && (code = scrub_summaries(moving->ring, &resize->ssd->is_stopping)) == 0)
            code = moving->limit ? switch_layout(&moving->ring->file, moving->target)
                                 : remove_ring(moving->ring);
    }
    return code;
}

/* Once every file has shrunk, the others can take their space. */
static void set_space_aside(struct ssd_ring *ring)
{
    pthread_mutex_lock(&ring->file.head_lock);
    int code = ssd_ring_file_allocate(&ring->file);
    pthread_mutex_unlock(&ring->file.head_lock);
    if (code != 0)
        log_warning("cannot set aside the space of %s, so writes may fail: %s", ring->file.path,
                    strerror(-code));
}

static void run(struct resize *resize)
{
    struct ssd *ssd = resize->ssd;
    int64_t started_ns = clock_now_ns();
    uint64_t moved = 0, shed = 0, kept = 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (ssd->rings[i]->is_resizing)
            enlist(resize, ssd->rings[i]);
    }
    /* Without one of the rings, blocks that fit would be given up. */
    int code = ssd->is_stopping                       ? -ECANCELED
               : resize->ring_count < ssd->ring_count ? -EIO
                                                      : repack(resize);
    FOR_EACH_RING(moving, resize)
    {
        struct ssd_ring *ring = moving->ring;
        /* With its entries out of order, a ring must not write. */
        ring->is_out_of_order = !moving->is_paused;
        if (moving->is_paused && !ring->is_removed) {
            int own = resume(ring, code == 0);
            if ((code = code ? code : own) == 0)
                set_space_aside(ring);
        }
        moved += ring->counters.moved_records;
        shed += ring->counters.shed_records;
        kept += ring->counters.commits - ring->counters.retirements;
        page_map_free(&moving->used);
    }
    unpause_all(resize);
    if (code == 0)
        log_info("the SSD was resized in %.2f s: %" PRIu64 " blocks were kept, of which %" PRIu64
                 " moved, and the oldest %" PRIu64 " did not fit",
                 clock_seconds(clock_now_ns() - started_ns), kept, moved, shed);
    else if (!ssd->is_stopping)
        log_error("the SSD's resize stopped, and goes on at the next start: %s; %" PRIu64
                  " blocks did not fit so far",
                  strerror(-code), shed);
}

void ssd_resize(struct ssd *ssd)
{
    struct resize *resize = calloc(1, sizeof *resize);
    if (resize) {
        resize->ssd = ssd;
        run(resize);
    } else {
        log_error("the SSD keeps its old size until the next start: out of memory");
    }
    free(resize);
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        ssd->rings[i]->is_resizing = false;
}
