/*
 * Rebuilding a ring's entries from its summaries, in file order, while it already serves reads.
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

struct recovery {
    struct io io;
    struct iovec piece;
    uint64_t next;         /* the summary to read */
    uint64_t singly_until; /* after an error, so that a bad page costs only its own records */
    int64_t started_ns;
    /* Live records lie in the newest lap and the one before, and each lap is in file order. */
    uint64_t newest_lap;
    struct entry_list laps[2];
};

static void begin_lap(struct ssd_ring *ring, uint64_t lap)
{
    struct recovery *recovery = ring->recovery;
    for (uint64_t step = 0; step < MIN(lap - recovery->newest_lap, 2); step++)
        log_entries_retire_before(&ring->log_entries, &recovery->laps[(lap - step) % 2],
                                  UINT64_MAX);
    recovery->newest_lap = lap;
}

static void take_up_record(struct ssd_ring *ring, const struct summary_entry *listed,
                           uint64_t begin)
{
    uint64_t lap_bytes = ring_file_data_bytes(&ring->file);
    uint64_t end = begin + record_bytes(listed->pages);
    if (listed->pages == 0 || listed->page >= RING_EXTENT_BYTES / PAGE_BYTES ||
        (end - 1) / lap_bytes != begin / lap_bytes)
        return;
    ring->head = MAX(ring->head, end);
    if (state_has_buried(&ring->state, &listed->id, listed->era))
        return;
    struct block_name name = {&listed->id, listed->group, listed->key};
    struct generation_entry *entry =
        log_entries_make(&ring->log_entries, &name, listed->pages, begin);
    if (!entry)
        return;
    entry_list_append(&ring->recovery->laps[begin / lap_bytes % 2],
                      (struct entry_list){entry, entry});
    generations_commit(ring->setup.generations, entry, NULL);
}

static void take_up_summary(struct ssd_ring *ring, const struct summary *summary, uint64_t place)
{
    uint64_t lap = summary->extent / ring->file.extent_count;
    if (summary->count - 1 >= SUMMARY_ENTRIES ||
        summary->extent % ring->file.extent_count != place ||
        !format_is_intact(summary, sizeof *summary, ring->file.seed) ||
        lap + 1 < ring->recovery->newest_lap)
        return;
    if (lap > ring->recovery->newest_lap)
        begin_lap(ring, lap);
    for (const struct summary_entry *at = summary->entries; at < summary->entries + summary->count;
         at++)
        take_up_record(ring, at, summary->extent * RING_EXTENT_BYTES + at->page * PAGE_BYTES);
}

static void finish(struct ssd_ring *ring)
{
    struct recovery *recovery = ring->recovery;
    struct log_entries *log_entries = &ring->log_entries;
    entry_list_append(&log_entries->entries, recovery->laps[(recovery->newest_lap + 1) % 2]);
    entry_list_append(&log_entries->entries, recovery->laps[recovery->newest_lap % 2]);
    /* A summary is written whole, so the one that was open is not continued. */
    ring->head = round_up(ring->head, RING_EXTENT_BYTES);
    log_entries_retire_before(log_entries, &log_entries->entries, ring_tail(ring));
    ring->counters.recovered_records = ring->counters.commits - ring->counters.retirements;
    log_info("%s: found %" PRIu64 " records in %.2f s", ring->file.path,
             (uint64_t)ring->counters.recovered_records,
             clock_seconds(clock_now_ns() - recovery->started_ns));
    free(recovery->piece.iov_base);
    free(recovery);
    ring->recovery = NULL;
    if (ring->health == HEALTH_RECOVERING)
        ring->health = HEALTH_UP;
}

static void read_chunk(struct ssd_ring *ring)
{
    struct recovery *recovery = ring->recovery;
    uint64_t count = MIN(recovery->next < recovery->singly_until ? 1 : CHUNK_SUMMARIES,
                         ring->file.extent_count - recovery->next);
    recovery->piece.iov_len = count * sizeof(struct summary);
    recovery->io.offset = SUMMARIES_OFFSET + recovery->next * sizeof(struct summary);
    ring_submit(ring, &recovery->io);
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
    if (recovery->next < ring->file.extent_count && !ring->stopping)
        read_chunk(ring);
    else
        finish(ring);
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
    recovery->started_ns = clock_now_ns();
    ring->recovery = recovery;
    read_chunk(ring);
    return true;
}

uint64_t recovery_drop(struct ssd_ring *ring, const struct namespace_id *id)
{
    const struct recovery *recovery = ring->recovery;
    return recovery ? log_entries_hide(&ring->log_entries, &recovery->laps[0], id) +
                          log_entries_hide(&ring->log_entries, &recovery->laps[1], id)
                    : 0;
}
