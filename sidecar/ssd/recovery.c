/*
 * Rebuilding a ring's entries from its summaries, in file order, while it already serves reads.
 * Then one record's header is read for each namespace, for its label.
 *
 * It may take up a record that was since overwritten, or lost in a power cut: that costs one read,
 * which fails its checks. Writes wait, as the head is known only at the end.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "sidecar/ssd/ring.h"

#define CHUNK_SUMMARIES 256U
#define LABEL_TRIES 3

struct recovery {
    struct io io;
    struct iovec piece;
    uint64_t next;         /* the summary to read */
    uint64_t singly_until; /* after an error, so that a bad page costs only its own records */
    uint64_t head;
    int64_t started_ns;
    const struct generation_entry *labelling;
};

static void finish(struct ssd_ring *ring)
{
    struct recovery *recovery = ring->recovery;
    ring->counters.recovered_records = ring->counters.commits - ring->counters.retirements;
    log_info("%s: found %" PRIu64 " records in %.2f s", ring->file.path,
             (uint64_t)ring->counters.recovered_records,
             clock_seconds(clock_now_ns() - recovery->started_ns));
    free(recovery->piece.iov_base);
    free(recovery);
    ring->recovery = NULL;
    ring->is_recovered = true;
    if (ring->health == HEALTH_RECOVERING)
        ring->health = HEALTH_UP;
}

/* ---- Labels ---- */

static bool may_give_label(const struct ssd_ring *ring, const struct generation_entry *entry)
{
    const struct record_kind *kind = entry->kind;
    return !kind->space->has_label && !kind->is_unnamed && kind->label_tries < LABEL_TRIES &&
           log_entries_shows(&ring->log_entries, entry);
}

static void read_next_label(struct ssd_ring *ring, const struct generation_entry *entry)
{
    struct recovery *recovery = ring->recovery;
    while (entry && !may_give_label(ring, entry))
        entry = entry->next;
    if (!entry || ring->stopping) {
        finish(ring);
        return;
    }
    entry->kind->label_tries++;
    recovery->labelling = entry;
    recovery->piece.iov_len = sizeof(struct record_header);
    recovery->io.offset = entry->offset;
    ssd_ring_submit(ring, &recovery->io);
}

static void label_done(struct io *io)
{
    struct ssd_ring *ring = io->ring;
    const struct generation_entry *entry = ring->recovery->labelling;
    struct record_header *header = ring->recovery->piece.iov_base;
    ring->counters.recovery_read_bytes += sizeof *header;
    if (!io->error && format_is_intact(header, sizeof *header, ring->seed) &&
        header->version == SSD_VERSION && namespace_id_equal(&header->id, &entry->kind->id)) {
        header->label[sizeof header->label - 1] = '\0';
        namespace_set_label(ring->setup.namespaces, entry->kind->space, header->label);
    }
    read_next_label(ring, entry->next);
}

/* ---- Summaries ---- */

static void take_up_record(struct ssd_ring *ring, const struct listing *listing, uint64_t begin,
                           uint64_t offset)
{
    uint64_t bytes = listing_bytes(listing);
    if (offset + bytes > layout_data_end(&ring->file.head.layout))
        return;
    if (begin >= ring->start)
        ring->recovery->head = MAX(ring->recovery->head, begin + bytes);
    struct generation_entry *entry =
        listing->is_dropped ? NULL : log_entries_make(&ring->log_entries, listing, begin, offset);
    if (!entry)
        return;
    entry->era = MIN(entry->era, ring->file.opening_era);
    entry_list_append(&ring->log_entries.entries, entry);
    ssd_ring_commit(ring, entry, NULL);
}

/* A resize adds entries out of order, so they are taken by where they begin. */
static void take_up_summary(struct ssd_ring *ring, const struct summary *summary, uint64_t place)
{
    const struct ring_head *head = &ring->file.head;
    bool is_by_lap =
        !(head->flags & RING_IS_RESIZING) && summary->extent >= ring->start / SSD_EXTENT_BYTES;
    if (!summary_is_sound(summary, ring->seed) ||
        (is_by_lap && summary->extent % head->layout.extent_count != place))
        return;
    struct listing listings[SUMMARY_ENTRIES];
    const struct listing *by_page[SSD_EXTENT_BYTES / PAGE_BYTES] = {0};
    for (uint32_t i = 0; i < summary->count; i++) {
        if (summary_read(summary, i, &ring->file, &listings[i]))
            by_page[listings[i].entry.page] = &listings[i];
    }
    for (uint64_t page = 0; page < COUNT_OF(by_page); page++) {
        if (by_page[page])
            take_up_record(ring, by_page[page], listing_begin(summary, by_page[page]),
                           head->layout.data_offset + place * SSD_EXTENT_BYTES + page * PAGE_BYTES);
    }
}

static void end_summaries(struct ssd_ring *ring)
{
    /* A summary is written whole, so the one that was open is not continued. */
    uint64_t head = round_up(ring->recovery->head, SSD_EXTENT_BYTES);
    if (ring->file.head.flags & RING_IS_RESIZING)
        head = ring->start = round_up(head, ring->lap_bytes);
    ssd_ring_resume_log(ring, head);
    ring->recovery->io.done = label_done;
    read_next_label(ring, ring->log_entries.entries.first);
}

static void read_chunk(struct ssd_ring *ring)
{
    struct recovery *recovery = ring->recovery;
    const struct ring_layout *layout = &ring->file.head.layout;
    uint64_t count = MIN(recovery->next < recovery->singly_until ? 1 : CHUNK_SUMMARIES,
                         layout->extent_count - recovery->next);
    recovery->piece.iov_len = count * sizeof(struct summary);
    recovery->io.offset = layout->summaries_offset + recovery->next * sizeof(struct summary);
    ssd_ring_submit(ring, &recovery->io);
}

static void chunk_done(struct io *io)
{
    struct ssd_ring *ring = io->ring;
    struct recovery *recovery = ring->recovery;
    const struct summary *summaries = recovery->piece.iov_base;
    ring->counters.recovery_read_bytes += recovery->piece.iov_len;
    ring->counters.read_errors += io->error != 0;
    if (io->error && recovery->next >= recovery->singly_until) {
        recovery->singly_until = recovery->next + CHUNK_SUMMARIES;
        read_chunk(ring);
        return;
    }
    for (size_t i = 0; i < recovery->piece.iov_len / sizeof *summaries; i++, recovery->next++) {
        if (!io->error)
            take_up_summary(ring, &summaries[i], recovery->next);
    }
    if (recovery->next < ring->file.head.layout.extent_count && !ring->stopping)
        read_chunk(ring);
    else
        end_summaries(ring);
}

bool recovery_start(struct ssd_ring *ring)
{
    struct recovery *recovery = calloc(1, sizeof *recovery);
    void *chunk = aligned_alloc(PAGE_BYTES, CHUNK_SUMMARIES * sizeof(struct summary));
    if (!recovery || !chunk) {
        free(recovery);
        free(chunk);
        return false;
    }
    recovery->io = (struct io){
        .kind = IO_READ, .pieces = &recovery->piece, .piece_count = 1, .done = chunk_done};
    recovery->piece.iov_base = chunk;
    recovery->head = ring->start;
    recovery->started_ns = clock_now_ns();
    ring->recovery = recovery;
    read_chunk(ring);
    return true;
}
