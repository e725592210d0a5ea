/*
 * A write takes its place at the head, is written, is listed in its extent's summary, and only then
 * is committed. So whatever is visible is also found after a kill.
 */
#include <stdalign.h>
#include <stdlib.h>

#include "base/background.h"
#include "base/clock.h"
#include "sidecar/ssd/ring.h"

#define MAX_WRITING_BYTES (32 * MIB)
#define SUMMARY_DELAY_NS (20 * MILLISECOND) /* waiting for the rest of its extent's records */
#define SUMMARY_TRIES 3
#define SYNC_EVERY_NS (5 * SECOND)

/* Kept while records of its extent are unanswered, or more may still come. */
struct open_summary {
    alignas(PAGE_BYTES) struct summary sent;
    struct summary page;
    struct io io;
    struct iovec piece;
    bool in_flight;
    unsigned tries;
    uint32_t records_writing;
    struct job_list to_list, being_listed;
    int64_t due_ns;
    TAILQ_ENTRY(open_summary) link;
};

static void finish(struct ssd_job *job, bool succeeded)
{
    TAILQ_REMOVE(&job->ring->writes_placed, job, by_position);
    ssd_ring_answer(job, succeeded);
}

/* ---- Summaries ---- */

static void commit(struct ssd_job *job)
{
    struct ssd_ring *ring = job->ring;
    const struct ssd_job_spec *spec = &job->spec;
    if (!ssd_ring_commit(ring, job->entry, spec->has_generation ? &spec->generation : NULL))
        ring->counters.late_completions_discarded++;
    finish(job, true);
}

static void summary_done(struct io *io)
{
    struct open_summary *summary = CONTAINER_OF(io, struct open_summary, io);
    io->ring->counters.write_errors += io->error != 0;
    if (io->error && ++summary->tries < SUMMARY_TRIES) {
        ssd_ring_submit(io->ring, io);
        return;
    }
    summary->in_flight = false;
    for (struct ssd_job *job; (job = TAILQ_FIRST(&summary->being_listed));) {
        TAILQ_REMOVE(&summary->being_listed, job, link);
        if (io->error)
            finish(job, false);
        else
            commit(job);
    }
}

static void send_summary(struct ssd_ring *ring, struct open_summary *summary)
{
    summary->sent = summary->page;
    format_seal(&summary->sent, sizeof summary->sent, ring->seed);
    TAILQ_CONCAT(&summary->being_listed, &summary->to_list, link);
    summary->piece = (struct iovec){&summary->sent, sizeof summary->sent};
    const struct ring_layout *layout = &ring->file.head.layout;
    summary->io = (struct io){
        .kind = IO_WRITE,
        .offset =
            layout->summaries_offset + summary->page.extent % layout->extent_count * PAGE_BYTES,
        .pieces = &summary->piece,
        .piece_count = 1,
        .done = summary_done,
    };
    summary->in_flight = true;
    summary->tries = 0;
    ssd_ring_submit(ring, &summary->io);
}

static int64_t tend_summaries(struct ssd_ring *ring)
{
    int64_t wake_ns = NEVER;
    for (struct open_summary *summary = TAILQ_FIRST(&ring->summaries), *next; summary;
         summary = next) {
        next = TAILQ_NEXT(summary, link);
        if (summary->in_flight)
            continue;
        if (TAILQ_EMPTY(&summary->to_list)) {
            if (summary->records_writing == 0 && next) {
                TAILQ_REMOVE(&ring->summaries, summary, link);
                free(summary);
            }
        } else if (summary->records_writing == 0 || ring->now_ns >= summary->due_ns) {
            send_summary(ring, summary);
        } else {
            wake_ns = MIN(wake_ns, summary->due_ns);
        }
    }
    return wake_ns;
}

static struct open_summary *summary_for(struct ssd_ring *ring, uint64_t position)
{
    struct open_summary *summary = TAILQ_LAST(&ring->summaries, summary_list);
    if (summary && summary->page.extent == position / SSD_EXTENT_BYTES)
        return summary;
    summary = aligned_alloc(PAGE_BYTES, sizeof *summary);
    if (!summary)
        return NULL;
    memset(summary, 0, sizeof *summary);
    summary_init(&summary->page, position / SSD_EXTENT_BYTES);
    TAILQ_INIT(&summary->to_list);
    TAILQ_INIT(&summary->being_listed);
    TAILQ_INSERT_TAIL(&ring->summaries, summary, link);
    return summary;
}

struct summary *writer_open_summary(struct ssd_ring *ring)
{
    struct open_summary *summary = TAILQ_LAST(&ring->summaries, summary_list);
    return summary && summary->page.extent == ring->head / SSD_EXTENT_BYTES ? &summary->page : NULL;
}

/* ---- Records ---- */

static void record_ended(struct ssd_job *job, bool written)
{
    struct ssd_ring *ring = job->ring;
    struct open_summary *summary = job->summary;
    summary->records_writing--;
    if (!written) {
        finish(job, false);
        return;
    }
    ring->counters.written_bytes += job->spec.pages * PAGE_BYTES;
    summary->page.entries[job->summary_slot].pages = job->spec.pages;
    if (TAILQ_EMPTY(&summary->to_list))
        summary->due_ns = ring->now_ns + SUMMARY_DELAY_NS;
    TAILQ_INSERT_TAIL(&summary->to_list, job, link);
}

static void fill_header(struct record_header *header, const struct ssd_job *job)
{
    const struct ssd_job_spec *spec = &job->spec;
    uint64_t seed = job->ring->seed;
    *header = (struct record_header){
        .payload_checksum = format_payload_checksum(job->pieces, spec->extent_count, seed),
        .begin = job->entry->begin,
        .id = job->space.id,
        .key = spec->name.key,
        .group = spec->name.group,
        .pages = spec->pages,
        .parent = spec->parent,
        .version = SSD_VERSION,
    };
    if (spec->segments)
        memcpy(header->segments, spec->segments, sizeof header->segments);
    memcpy(header->label, spec->label, strlen(spec->label));
    header_write_annex(header, spec->annex);
    format_seal(header, sizeof *header, seed);
}

static void write_done(struct io *io);

static void start_batch(struct ssd_ring *ring, struct ssd_job *const *jobs, uint32_t count)
{
    struct io_batch *batch = io_batch_create(jobs, count, jobs[0]->entry->offset, write_done);
    for (uint32_t i = 0; i < count; i++) {
        if (batch)
            fill_header(batch->headers[i], jobs[i]);
        else
            record_ended(jobs[i], false);
    }
    if (!batch)
        return;
    ring->writing_bytes += batch->bytes;
    ring->counters.write_batches++;
    ssd_ring_submit(ring, &batch->io);
    ring->engine->turn(ring->engine); /* the disk need not wait for the next batch's checksums */
    background_yield();
}

/* After an error each record of a batch is written alone, so a bad place costs no neighbour. */
static void write_done(struct io *io)
{
    struct io_batch *batch = CONTAINER_OF(io, struct io_batch, io);
    struct ssd_ring *ring = io->ring;
    ring->writing_bytes -= batch->bytes;
    ring->counters.write_errors += io->error != 0;
    for (uint32_t i = 0; i < batch->job_count; i++) {
        if (io->error && batch->job_count > 1 && ring->health == HEALTH_UP)
            start_batch(ring, &batch->jobs[i], 1);
        else
            record_ended(batch->jobs[i], !io->error);
    }
    io_batch_free(batch);
}

/* A record begins where a summary can list it, and never straddles the end of the file. */
static uint64_t next_position(struct ssd_ring *ring, const struct ssd_job *job)
{
    const struct summary *open = writer_open_summary(ring);
    uint64_t position = ring->head, lap_bytes = ring->lap_bytes;
    if (open && !summary_has_room(open, &job->space))
        position = round_up(position + 1, SSD_EXTENT_BYTES);
    return position % lap_bytes + job_record_bytes(job) > lap_bytes ? round_up(position, lap_bytes)
                                                                    : position;
}

/*
 * An unfinished write can still land at any time, so its bytes wait for it, and so does its
 * summary's page: that is why the limit is the start of its extent.
 */
static bool is_clear_to_write(const struct ssd_ring *ring, uint64_t end)
{
    const struct ssd_job *oldest = TAILQ_FIRST(&ring->writes_placed);
    return !oldest || end <= round_down(oldest->entry->begin, SSD_EXTENT_BYTES) + ring->lap_bytes;
}

static bool place(struct ssd_job *job, uint64_t position)
{
    struct ssd_ring *ring = job->ring;
    const struct ssd_job_spec *spec = &job->spec;
    int64_t waited_ms = ring->setup.date_ms(ring->setup.context) - spec->stamp.saved_ms;
    struct listing listing = {
        job->space,
        {.key = spec->name.key,
         .stamp = spec->stamp,
         .written_after_ms = (uint32_t)MIN(MAX(waited_ms, 0), UINT32_MAX),
         .era = job->era,
         .pages = spec->pages,
         .page = (uint8_t)(position % SSD_EXTENT_BYTES / PAGE_BYTES),
         .group = (uint8_t)spec->name.group,
         .annex_pages = spec->annex_pages},
    };
    if (job_record_bytes(job) > ring->lap_bytes || !(job->summary = summary_for(ring, position)) ||
        !(job->entry = log_entries_make(&ring->log_entries, &listing, position,
                                        layout_offset(&ring->file.head.layout, position))))
        return false;
    namespace_set_label(ring->setup.namespaces, job->entry->kind->space, spec->label);
    entry_list_append(&ring->log_entries.entries, job->entry);
    ssd_ring_advance_head(ring, position + job_record_bytes(job));
    TAILQ_INSERT_TAIL(&ring->writes_placed, job, by_position);

    /* An era that the disk does not know could be given to other erasures after a kill. */
    uint32_t stored_era = ring->file.stored_era;
    listing.entry.era = MIN(job->era, stored_era);
    listing.entry.pages = 0;
    job->summary->records_writing++;
    job->summary_slot = job->summary->page.count;
    summary_add(&job->summary->page, &listing);
    return true;
}

static uint32_t gather(struct ssd_ring *ring, struct ssd_job **jobs)
{
    uint32_t count = 0;
    uint64_t batch_bytes = 0;
    for (struct ssd_job *job;
         count < BATCH_RECORDS && (job = TAILQ_FIRST(&ring->writes_waiting));) {
        uint64_t bytes = job_record_bytes(job);
        uint64_t position = next_position(ring, job);
        bool adjoins = position == ring->head && position % ring->lap_bytes != 0;
        if ((count > 0 && (!adjoins || batch_bytes + bytes > BATCH_BYTES)) ||
            !is_clear_to_write(ring, position + bytes))
            break;
        TAILQ_REMOVE(&ring->writes_waiting, job, link);
        if (ssd_ring_has_erased(ring, &job->space.id, job->space.tenant, job->spec.stamp.tag,
                                job->era)) {
            ssd_ring_answer(job, true); /* nobody wants it written any more */
        } else if (place(job, position)) {
            jobs[count++] = job;
            batch_bytes += bytes;
        } else {
            ssd_ring_answer(job, false);
        }
    }
    return count;
}

/* ---- Syncing, which bounds what a power cut takes ---- */

static void sync_done(struct io *io)
{
    io->ring->syncing = false;
    io->ring->counters.write_errors += io->error != 0;
}

static int64_t tend_sync(struct ssd_ring *ring)
{
    if (!TAILQ_EMPTY(&ring->writes_placed) && !ring->unsynced) {
        ring->unsynced = true;
        ring->sync_due_ns = ring->now_ns + SYNC_EVERY_NS;
    }
    if (!ring->unsynced || ring->syncing)
        return NEVER;
    if (ring->stopping ? !TAILQ_EMPTY(&ring->writes_placed) : ring->now_ns < ring->sync_due_ns)
        return ring->stopping ? NEVER : ring->sync_due_ns;
    ring->unsynced = !TAILQ_EMPTY(&ring->writes_placed);
    ring->sync_due_ns = ring->now_ns + SYNC_EVERY_NS;
    ring->syncing = true;
    ring->sync = (struct io){.kind = IO_SYNC, .done = sync_done};
    ssd_ring_submit(ring, &ring->sync);
    return NEVER;
}

/* Reads go first: while there are any, only one write is under way. */
static bool may_start_batch(const struct ssd_ring *ring)
{
    return ring->health == HEALTH_UP && ring->pause == PAUSE_NONE && !ring->abandoned_transfers &&
           ring->writing_bytes < (ring->reading_bytes > 0 ? 1 : MAX_WRITING_BYTES);
}

int64_t writer_pump(struct ssd_ring *ring)
{
    struct ssd_job *jobs[BATCH_RECORDS];
    for (uint32_t count; may_start_batch(ring) && (count = gather(ring, jobs));)
        start_batch(ring, jobs, count);
    int64_t summaries_ns = tend_summaries(ring);
    int64_t sync_ns = tend_sync(ring);
    return MIN(summaries_ns, sync_ns);
}

void writer_free(struct ssd_ring *ring)
{
    for (struct open_summary *summary = TAILQ_FIRST(&ring->summaries), *next; summary;
         summary = next) {
        next = TAILQ_NEXT(summary, link);
        free(summary);
    }
}
