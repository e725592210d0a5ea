/* Reading records straight into their pool pages, and believing them only after every check. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/background.h"
#include "base/log.h"
#include "sidecar/ssd/ring.h"

#define MAX_READING_BYTES (32 * MIB)

/* A record that failed is not tried again. */
static void discard_record(struct ssd_job *job, _Atomic uint64_t *counter, const char *reason)
{
    struct ssd_ring *ring = job->ring;
    ++*counter;
    log_write(LOG_WARNING, ring->file.path, "%s: the record at %" PRIu64 " is a miss: %s",
              ring->file.path, job->spec.generation.begin, reason);
    generations_retire(ring->setup.generations, &job->spec.name, job->spec.generation);
    ssd_ring_answer(job, false);
}

/* A damaged annex is left out, and costs no block. */
static void take_annex(struct ssd_job *job, const struct record_header *header)
{
    if (!job->spec.annex_pages ||
        !(job->annex = malloc(MIN(header->annex_bytes, MAX_ANNEX_BYTES) + 1)))
        return;
    if (header_read_annex(header, job->spec.annex_pages, job->annex))
        job->annex_bytes = header->annex_bytes;
    else
        job->ring->counters.checksum_failures++;
}

static void verify(struct ssd_job *job, const struct record_header *header)
{
    struct ssd_ring *ring = job->ring;
    const struct ssd_job_spec *spec = &job->spec;
    /* The ring retires a generation before it writes over it, so this read may be half of each. */
    if (!generations_holds(ring->setup.generations, &spec->name, spec->generation)) {
        ring->counters.stale_reads++;
        ssd_ring_answer(job, false);
    } else if (!header_is_of(header, &spec->name, spec->generation.begin, ring->seed)) {
        discard_record(job, &ring->counters.checksum_failures,
                       "its header is damaged or is another's");
    } else if (header->pages != spec->pages || !header_has_segments(header, spec->segments)) {
        discard_record(job, &ring->counters.shape_mismatches,
                       "its segments are not its namespace's");
    } else if (format_payload_checksum(job->pieces, spec->extent_count, ring->seed) !=
               header->payload_checksum) {
        discard_record(job, &ring->counters.checksum_failures, "its payload is damaged");
    } else {
        ring->counters.read_records++;
        ring->counters.read_bytes += spec->pages * PAGE_BYTES;
        job->spec.parent = header_parent(header);
        take_annex(job, header);
        ssd_ring_answer(job, true);
    }
}

/* Answers it, if it is not worth reading. */
static bool is_readable(struct ssd_job *job)
{
    struct ssd_ring *ring = job->ring;
    struct found_record found;
    if ((job->batch && job->batch->is_cancelled) ||
        !generations_find(ring->setup.generations, &job->spec.name, &found) ||
        !generation_equal(found.generation, job->spec.generation))
        ssd_ring_answer(job, false);
    else if (found.pages != job->spec.pages)
        discard_record(job, &ring->counters.shape_mismatches, "its size is not its namespace's");
    else
        return true;
    return false;
}

static void read_done(struct io *io);

static void start_batch(struct ssd_ring *ring, struct ssd_job *const *jobs, uint32_t count)
{
    struct io_batch *batch = io_batch_create(jobs, count, jobs[0]->spec.offset, read_done);
    for (uint32_t i = 0; !batch && i < count; i++)
        ssd_ring_answer(jobs[i], false);
    if (!batch)
        return;
    ring->reading_bytes += batch->bytes;
    ssd_ring_submit(ring, &batch->io);
}

/* After an error each record of a batch is read alone, so that a bad one costs no neighbour. */
static void read_done(struct io *io)
{
    struct io_batch *batch = CONTAINER_OF(io, struct io_batch, io);
    struct ssd_ring *ring = io->ring;
    ring->reading_bytes -= batch->bytes;
    for (uint32_t i = 0; i < batch->job_count; i++) {
        if (!io->error)
            verify(batch->jobs[i], batch->headers[i]);
        else if (batch->job_count == 1)
            discard_record(batch->jobs[i], &ring->counters.read_errors, strerror(io->error));
        else if (is_readable(batch->jobs[i])) /* a resize may have cut its place off meanwhile */
            start_batch(ring, &batch->jobs[i], 1);
    }
    io_batch_free(batch);
    background_yield();
}

static uint32_t gather(struct ssd_ring *ring, struct ssd_job **jobs)
{
    uint32_t count = 0;
    uint64_t bytes = 0;
    for (struct ssd_job *job; count < BATCH_RECORDS && (job = TAILQ_FIRST(&ring->reads_waiting));) {
        if (count > 0 && (job->spec.offset != jobs[0]->spec.offset + bytes ||
                          bytes + job_record_bytes(job) > BATCH_BYTES))
            break;
        TAILQ_REMOVE(&ring->reads_waiting, job, link);
        if (is_readable(job)) {
            jobs[count++] = job;
            bytes += job_record_bytes(job);
        }
    }
    return count;
}

void reader_pump(struct ssd_ring *ring)
{
    struct ssd_job *jobs[BATCH_RECORDS];
    for (uint32_t count; ring->reading_bytes < MAX_READING_BYTES && (count = gather(ring, jobs));)
        start_batch(ring, jobs, count);
}
