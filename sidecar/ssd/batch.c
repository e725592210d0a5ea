/* Records that lie end to end in the file, as one read or write. */
#include <stdlib.h>

#include "sidecar/ssd/ring.h"

struct io_batch *io_batch_create(struct ssd_job *const *jobs, uint32_t count, uint64_t offset,
                                 void (*done)(struct io *))
{
    uint32_t piece_count = count;
    uint64_t header_bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        piece_count += jobs[i]->spec.extent_count;
        header_bytes += record_bytes(0, jobs[i]->spec.annex_pages);
    }
    struct io_batch *batch = malloc(sizeof *batch + piece_count * sizeof *batch->pieces);
    struct record_header *headers = aligned_alloc(PAGE_BYTES, header_bytes);
    if (!batch || !headers) {
        free(batch);
        free(headers);
        return NULL;
    }
    *batch = (struct io_batch){
        .io = {.kind = jobs[0]->spec.is_write ? IO_WRITE : IO_READ,
               .offset = offset,
               .pieces = batch->pieces,
               .piece_count = piece_count,
               .done = done},
        .job_count = count,
        .headers = {headers},
    };
    struct iovec *piece = batch->pieces;
    for (uint32_t i = 0; i < count; i++) {
        batch->jobs[i] = jobs[i];
        batch->bytes += job_record_bytes(jobs[i]);
        batch->headers[i] = headers;
        *piece = (struct iovec){headers, record_bytes(0, jobs[i]->spec.annex_pages)};
        headers += piece++->iov_len / sizeof *headers;
        piece = mempcpy(piece, jobs[i]->pieces, jobs[i]->spec.extent_count * sizeof *piece);
    }
    return batch;
}

void io_batch_free(struct io_batch *batch)
{
    free(batch->headers[0]);
    free(batch);
}
