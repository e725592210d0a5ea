/* Taking what is dead out of a paused ring's file: from its summaries, and then its bytes. */
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "sidecar/ssd/maintenance.h"

#define CHUNK_BYTES MIB

/* ---- The map of pages ---- */

void page_map_mark(struct page_map *map, uint64_t offset, uint64_t bytes, bool is_used)
{
    for (uint64_t page = offset / PAGE_BYTES; page < (offset + bytes) / PAGE_BYTES; page++) {
        uint64_t bit = UINT64_C(1) << page % 64, *word = &map->words[page / 64];
        *word = is_used ? *word | bit : *word & ~bit;
    }
}

int page_map_build(struct page_map *map, const struct ssd_ring *ring)
{
    const struct ring_layout *layout = &ring->file.head.layout;
    page_map_free(map);
    if (!(map->words = calloc(layout->erasures_offset / PAGE_BYTES / 64 + 1, sizeof *map->words)))
        return -ENOMEM;
    page_map_mark(map, 0, HEAD_BYTES, true);
    page_map_mark(map, layout->summaries_offset, layout->extent_count * PAGE_BYTES, true);
    for (const struct generation_entry *entry = ring->log_entries.entries.first; entry;
         entry = entry->next) {
        if (log_entries_shows(&ring->log_entries, entry))
            page_map_mark(map, entry->offset, kind_record_bytes(entry->kind), true);
    }
    return 0;
}

uint64_t page_map_next(const struct page_map *map, uint64_t from, uint64_t end, bool is_used)
{
    for (uint64_t page = from / PAGE_BYTES; page < end / PAGE_BYTES; page += 64 - page % 64) {
        uint64_t bits = (is_used ? map->words[page / 64] : ~map->words[page / 64]) >> page % 64;
        if (bits)
            return MIN((page + (uint64_t)__builtin_ctzll(bits)) * PAGE_BYTES, end);
    }
    return end;
}

uint64_t page_map_find_hole(const struct page_map *map, uint64_t from, uint64_t end, uint64_t bytes)
{
    while ((from = page_map_next(map, from, end, false)) + bytes <= end) {
        uint64_t used = page_map_next(map, from, from + bytes, true);
        if (used == from + bytes)
            return from;
        from = used;
    }
    return 0;
}

void page_map_free(struct page_map *map)
{
    free(map->words);
    map->words = NULL;
}

/* ---- Records ---- */

int scrub_read_record(struct ssd_ring *ring, const struct generation_entry *entry,
                      struct record_header *record)
{
    const struct record_kind *kind = entry->kind;
    struct block_name name = entry_name(entry);
    int code =
        ring->file.transfer(&ring->file, IO_READ, entry->offset, record, kind_record_bytes(kind));
    if (code == 0 && header_is_of(record, &name, entry->begin, ring->seed) &&
        record->pages == kind->pages &&
        record_payload_checksum(record, kind->annex_pages, ring->seed) == record->payload_checksum)
        return 1;
    if (ring->health == HEALTH_DOWN || ring->abandoned_transfers || ring->refuses_transfers)
        return -EIO; /* that says nothing of the record */
    *(code ? &ring->counters.read_errors : &ring->counters.checksum_failures) +=
        log_entries_hide(&ring->log_entries, entry);
    return 0;
}

/* Recovery takes up records that were written over or lost, and erased bytes may lie there. */
static int hide_unsound_records(struct ssd_ring *ring, const _Atomic bool *stopping)
{
    int code = 0;
    for (const struct generation_entry *entry = ring->log_entries.entries.first; entry && code >= 0;
         entry = entry->next) {
        if (!log_entries_shows(&ring->log_entries, entry))
            continue;
        struct record_header *record = malloc(kind_record_bytes(entry->kind));
        code = *stopping ? -ECANCELED : record ? scrub_read_record(ring, entry, record) : -ENOMEM;
        free(record);
    }
    return MIN(code, 0);
}

/* ---- Summaries ---- */

static void keep_visible(const struct ssd_ring *ring, struct summary *summary)
{
    uint64_t kept = 0;
    for (uint32_t i = 0; i < summary->count; i++) {
        struct listing listing;
        if (!summary_read(summary, i, &ring->file, &listing))
            continue;
        struct block_name name = listing_name(&listing);
        struct generation generation = {ring->setup.number, listing_begin(summary, &listing)};
        kept |= (uint64_t)generations_holds(ring->setup.generations, &name, generation) << i;
    }
    if (kept != (UINT64_C(1) << summary->count) - 1)
        summary_keep(summary, kept, &ring->file);
}

void scrub_summary(const struct ssd_ring *ring, struct summary *summary)
{
    keep_visible(ring, summary);
    if (summary->count > 0)
        format_seal(summary, sizeof *summary, ring->seed);
    else
        memset(summary, 0, sizeof *summary);
}

/* Returns whether it changed. */
static bool scrub_page(const struct ssd_ring *ring, struct summary *summary)
{
    uint64_t checksum = summary->checksum;
    if (summary_is_sound(summary, ring->seed)) {
        scrub_summary(ring, summary);
        return summary->checksum != checksum;
    }
    bool was_blank = sodium_is_zero((const void *)summary, sizeof *summary);
    memset(summary, 0, sizeof *summary);
    return !was_blank;
}

int scrub_summaries(struct ssd_ring *ring, const _Atomic bool *stopping)
{
    struct ssd_ring_file *file = &ring->file;
    uint64_t offset = file->head.layout.summaries_offset;
    uint64_t end = offset + file->head.layout.extent_count * PAGE_BYTES;
    struct summary *chunk = malloc(CHUNK_BYTES), *open = writer_open_summary(ring);
    if (open)
        keep_visible(ring, open);
    int code = chunk ? 0 : -ENOMEM;
    for (; code == 0 && offset < end; offset += CHUNK_BYTES) {
        uint64_t bytes = MIN(CHUNK_BYTES, end - offset);
        bool has_changed = false;
        code = *stopping ? -ECANCELED : file->transfer(file, IO_READ, offset, chunk, bytes);
        for (uint64_t i = 0; code == 0 && i < bytes / sizeof *chunk; i++)
            has_changed |= scrub_page(ring, &chunk[i]);
        if (has_changed)
            code = file->transfer(file, IO_WRITE, offset, chunk, bytes);
    }
    free(chunk);
    return code ? code : ssd_ring_file_sync(file);
}

/* ---- Bytes ---- */

/* Reading first spares the disk what is zero already, as most is after an earlier overwrite. */
static int zero_unused(struct ssd_ring_file *file, const struct page_map *map,
                       const _Atomic bool *stopping)
{
    uint64_t end = file->head.layout.erasures_offset;
    unsigned char *chunk = malloc(CHUNK_BYTES);
    int code = chunk ? 0 : -ENOMEM;
    for (uint64_t at = 0, bytes; code == 0 && (at = page_map_next(map, at, end, false)) < end;
         at += bytes) {
        bytes = page_map_next(map, at, MIN(at + CHUNK_BYTES, end), true) - at;
        if (*stopping)
            code = -ECANCELED;
        else if (file->transfer(file, IO_READ, at, chunk, bytes) != 0 || chunk[0] != 0 ||
                 memcmp(chunk, chunk + 1, bytes - 1) != 0)
            code = file->transfer(file, IO_WRITE, at, memset(chunk, 0, bytes), bytes);
    }
    free(chunk);
    return code ? code : ssd_ring_file_sync(file);
}

static int settle_debt(struct ssd_ring_file *file)
{
    struct ring_head head = file->head;
    if (!(head.flags & RING_OWES_OVERWRITE))
        return 0;
    head.flags &= ~RING_OWES_OVERWRITE;
    pthread_mutex_lock(&file->head_lock);
    int code = ssd_ring_file_store_head(file, head);
    pthread_mutex_unlock(&file->head_lock);
    return code;
}

int ssd_ring_overwrite(struct ssd_ring *ring, const _Atomic bool *stopping)
{
    struct page_map map = {0};
    int code = ssd_ring_pause(ring, stopping);
    if (code != 0)
        return code;
    if ((code = hide_unsound_records(ring, stopping)) == 0 &&
        (code = scrub_summaries(ring, stopping)) == 0 && (code = page_map_build(&map, ring)) == 0 &&
        (code = zero_unused(&ring->file, &map, stopping)) == 0)
        code = settle_debt(&ring->file);
    page_map_free(&map);
    ssd_ring_unpause(ring);
    return code;
}
