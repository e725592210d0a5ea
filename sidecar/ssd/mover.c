#include "sidecar/ssd/mover.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "base/text.h"

#define BATCH_MOVED_BYTES (64 * MIB)

/* ---- Summaries ---- */

static int hold_summary(struct mover *mover, struct ssd_ring *ring, uint64_t offset,
                        struct summary **summary)
{
    const struct ring_layout *layout = &ring->file.head.layout;
    uint64_t place = layout_place(layout, offset);
    struct held_summary *held = mover->summaries + mover->summary_count;
    for (struct held_summary *at = held; at-- > mover->summaries;) {
        *summary = &at->summary;
        if (at->ring == ring && at->place == place)
            return 0;
    }
    held->ring = ring;
    held->place = place;
    *summary = &held->summary;
    int code = ring->file.transfer(
        &ring->file, IO_READ, layout->summaries_offset + place * PAGE_BYTES, *summary, PAGE_BYTES);
    if (code != 0)
        return code;
    if (!summary_is_sound(*summary, ring->seed))
        summary_init(*summary, atomic_fetch_add(&ring->head, SSD_EXTENT_BYTES) / SSD_EXTENT_BYTES);
    else if ((*summary)->version != SSD_VERSION)
        summary_keep(*summary, UINT64_MAX, &ring->file);
    mover->summary_count++;
    return 0;
}

static int sync_rings(const struct mover *mover)
{
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < mover->summary_count; i++) {
        uint32_t first = 0;
        while (mover->summaries[first].ring != mover->summaries[i].ring)
            first++;
        if (first == i)
            code = ssd_ring_file_sync(&mover->summaries[i].ring->file);
    }
    return code;
}

static int write_summaries(struct mover *mover)
{
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < mover->summary_count; i++) {
        struct held_summary *held = &mover->summaries[i];
        struct ssd_ring_file *file = &held->ring->file;
        format_seal(&held->summary, sizeof held->summary, held->ring->seed);
        code = file->transfer(file, IO_WRITE,
                              file->head.layout.summaries_offset + held->place * PAGE_BYTES,
                              &held->summary, PAGE_BYTES);
    }
    if (code == 0)
        code = sync_rings(mover);
    mover->summary_count = 0;
    return code;
}

/* ---- Copying ---- */

static int write_record(struct ssd_ring *ring, const struct generation_entry *entry,
                        struct record_header *record)
{
    const struct ssd_namespace *space = entry->kind->space;
    if (record->version != SSD_VERSION) {
        size_t kept = offsetof(struct record_header, label);
        memset((char *)record + kept, 0, sizeof *record - kept);
        record->version = SSD_VERSION;
    }
    if (space->has_label)
        text_copy(record->label, sizeof record->label, space->label);
    record->begin = entry->begin;
    record->payload_checksum =
        record_payload_checksum(record, entry->kind->annex_pages, ring->seed);
    format_seal(record, sizeof *record, ring->seed);
    return ring->file.transfer(&ring->file, IO_WRITE, entry->offset, record,
                               kind_record_bytes(entry->kind));
}

/*
 * Nothing is written while rings are resized, so the record has outlived all that they knew at
 * their opening, and no more. Without its tenant it has not even been judged by that.
 */
static struct listing list_anew(const struct generation_entry *entry, const struct ssd_ring *ring)
{
    const struct ssd_tenant *tenant = entry->kind->space->tenant;
    struct listing listing = {.space.id = entry->kind->id,
                              .entry = {.key = entry->key,
                                        .stamp = entry->stamp,
                                        .written_after_ms = entry->written_after_ms,
                                        .era = entry->kind->is_unnamed ? 0 : ring->file.opening_era,
                                        .pages = entry->kind->pages,
                                        .group = (uint8_t)entry->kind->group,
                                        .annex_pages = entry->kind->annex_pages}};
    if (tenant)
        memcpy(listing.space.tenant, tenant->name, sizeof listing.space.tenant);
    return listing;
}

/* Sets the cursor to the hole. 0 if there is none whose summary can list the record. */
static int find_place(struct mover *mover, struct moving_ring *to, uint64_t end,
                      const struct listing *listing, struct summary **summary)
{
    const struct ring_layout *layout = &to->ring->file.head.layout;
    uint64_t bytes = listing_bytes(listing);
    for (uint64_t hole; (hole = page_map_find_hole(&to->used, to->cursor, end, bytes));) {
        uint32_t held = mover->summary_count;
        int code = hold_summary(mover, to->ring, hole, summary);
        to->cursor = hole;
        if (code != 0 || summary_has_room(*summary, &listing->space))
            return code ? code : 1;
        mover->summary_count = held;
        to->cursor = layout->data_offset + (layout_place(layout, hole) + 1) * SSD_EXTENT_BYTES;
    }
    to->cursor = MAX(to->cursor, end);
    return 0;
}

static int copy(struct mover *mover, struct move move, struct listing *listing,
                struct summary *summary, struct record_header *record)
{
    struct ssd_ring *ring = move.to->ring;
    uint64_t offset = move.to->cursor, bytes = listing_bytes(listing);
    listing->entry.page =
        (uint8_t)((offset - ring->file.head.layout.data_offset) % SSD_EXTENT_BYTES / PAGE_BYTES);
    move.fresh =
        log_entries_make(&ring->log_entries, listing, listing_begin(summary, listing), offset);
    if (!move.fresh)
        return -ENOMEM;
    entry_list_append(&ring->log_entries.entries, move.fresh);
    int code = write_record(ring, move.fresh, record);
    if (code != 0)
        return code;
    summary_add(summary, listing);
    page_map_mark(&move.to->used, offset, bytes, true);
    move.to->cursor += bytes;
    move.to->free_bytes -= MIN(bytes, move.to->free_bytes);
    mover->moves[mover->move_count++] = move;
    mover->bytes += bytes;
    return 1;
}

int mover_move(struct mover *mover, struct moving_ring *from, struct generation_entry *entry,
               struct moving_ring *to, uint64_t end)
{
    struct listing listing = list_anew(entry, to->ring);
    struct summary *summary;
    int code = find_place(mover, to, end, &listing, &summary);
    if (code != 1)
        return code;
    struct record_header *record = malloc(kind_record_bytes(entry->kind));
    if (!record)
        return -ENOMEM;
    code = scrub_read_record(from->ring, entry, record);
    if (code >= 0)
        code = code ? copy(mover, (struct move){from, to, entry}, &listing, summary, record) : 1;
    free(record);
    return code;
}

/* ---- Ending a batch ---- */

bool mover_is_full(const struct mover *mover)
{
    return MAX(mover->move_count, mover->summary_count) == MOVES_PER_BATCH ||
           mover->bytes >= BATCH_MOVED_BYTES;
}

static void commit(const struct move *move)
{
    struct ssd_ring *ring = move->to->ring;
    struct generation old = entry_generation(move->old);
    pthread_mutex_lock(&ring->file.erasures_lock);
    ring->counters.moved_records += ssd_ring_commit(ring, move->fresh, &old);
    pthread_mutex_unlock(&ring->file.erasures_lock);
    log_entries_hide(&move->from->ring->log_entries, move->old);
}

/* Another file takes the space now, and the disk may have none to spare. */
static void give_up_place(const struct move *move)
{
    uint64_t bytes = kind_record_bytes(move->old->kind);
    page_map_mark(&move->from->used, move->old->offset, bytes, false);
    if (move->from != move->to)
        (void)fallocate(move->from->ring->file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                        (off_t)move->old->offset, (off_t)bytes);
}

int mover_flush(struct mover *mover)
{
    const struct move *end = mover->moves + mover->move_count;
    mover->move_count = 0;
    mover->bytes = 0;
    int code = sync_rings(mover);
    if (code != 0 || (code = write_summaries(mover)) != 0)
        return code;
    for (const struct move *move = mover->moves; code == 0 && move < end; move++) {
        struct summary *summary;
        commit(move);
        code = hold_summary(mover, move->from->ring, move->old->offset, &summary);
    }
    for (uint32_t i = 0; i < mover->summary_count; i++)
        scrub_summary(mover->summaries[i].ring, &mover->summaries[i].summary);
    if (code == 0)
        code = write_summaries(mover);
    for (const struct move *move = mover->moves; code == 0 && move < end; move++)
        give_up_place(move);
    return code;
}
