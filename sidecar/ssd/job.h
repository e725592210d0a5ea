/*
 * Reads and writes of blocks, and their batches. The control thread makes a job and frees it. In
 * between, from its posting to its answer, it belongs to its SSD ring's thread.
 */
#pragma once

#include "sidecar/ssd/generations.h"
#include "sidecar/ssd/summary.h"

#define BATCH_BYTES MIB /* small records that lie side by side go in one request of this size */
#define BATCH_RECORDS 64

struct ssd_job_spec {
    bool is_write;
    struct block_name name;
    const struct segment_list *segments; /* may be NULL; lives until the job is answered */
    uint32_t extent_count;
    uint32_t pages;
    bool has_generation;
    struct generation generation; /* to read, or for a write to replace */
    uint64_t offset;              /* of that generation, for a read */
    struct block_stamp stamp;
    const char *label;  /* of a write; the job has its own copy */
    struct key parent;  /* of a write, or as a read has found it */
    struct annex annex; /* of a write, likewise copied */
    uint8_t annex_pages;
};

/* A block to read or write. It comes to the ring by event, and goes back the same way. */
struct ssd_job {
    struct event event;
    struct ssd_ring *ring;
    struct ssd_job_spec spec; /* its name points to the id below */
    struct summary_space space;
    struct read_batch *batch; /* of a read; may be NULL */
    uint32_t block;           /* its place in that batch, or the store's number for a write */
    bool succeeded;
    unsigned char *annex; /* that a read has brought, or NULL; it is freed with the job */
    uint32_t annex_bytes;
    TAILQ_ENTRY(ssd_job) link;

    uint32_t era; /* of its ring, when it came there */

    /* Of a write, once it has a place. */
    struct generation_entry *entry;
    struct open_summary *summary;
    uint32_t summary_slot;
    TAILQ_ENTRY(ssd_job) by_position;

    struct iovec pieces[];
};

TAILQ_HEAD(job_list, ssd_job);

static inline uint64_t job_record_bytes(const struct ssd_job *job)
{
    return record_bytes(job->spec.pages, job->spec.annex_pages);
}

/* Records that lie end to end in the file, as one I/O. */
struct io_batch {
    struct io io;
    struct ssd_job *jobs[BATCH_RECORDS];
    uint32_t job_count;
    uint64_t bytes;
    struct record_header *headers[BATCH_RECORDS]; /* each with room for its annex */
    struct iovec pieces[];
};

/* NULL if memory ran out. The caller fills in the headers of a write, and submits its `io`. */
struct io_batch *io_batch_create(struct ssd_job *const *jobs, uint32_t count, uint64_t offset,
                                 void (*done)(struct io *));
void io_batch_free(struct io_batch *batch);
