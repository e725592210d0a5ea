/*
 * Turns pieces into as few driver calls as a method allows. They use the DMA engines: a copy kernel
 * would take turns on the GPU with the engine. For one thread, with the context current.
 *
 * The pieces between two flushes must not depend on each other, since they are copied in any order.
 */
#pragma once

#include "base/cuda/driver.h"
#include "base/gpu_method.h"
#include "base/util.h"

#define MAX_BATCH_PIECES 1024 /* far larger batches have hung some drivers */
#define MAX_LOOSE_PIECES 4096
#define SCRATCH_GAP_BYTES 256 /* a piece takes at most this much of a scratch beyond its size */

/* `rows` pieces of `bytes`, a pitch apart. */
struct cuda_rows {
    char *host;
    CUdeviceptr device;
    uint64_t bytes;
    int64_t host_pitch, device_pitch;
    uint32_t rows;
    /* One call may span pieces of equal domain: they lie in one allocation and one registration. */
    uint64_t domain;
};

struct cuda_copy_counts {
    uint64_t calls, pieces;
    uint64_t fallback_pieces; /* 2D: small pieces that went one or two to a call */
    bool pitch_exceeded;      /* 2D: some pieces were too far apart for one call */
};

/* Zero it, and set the first five fields. `method` and `to_device` may change after a flush. */
struct cuda_copier {
    const struct cuda *cuda;
    CUstream stream;
    enum gpu_method method; /* not GPU_COPY_AUTO */
    bool to_device;
    int64_t max_pitch;
    /* If set, the calls are the same, but every piece's device side is a place of its own in it. */
    CUdeviceptr scratch;
    uint64_t scratch_bytes;

    CUresult result;
    struct cuda_copy_counts counts;
    uint64_t scratch_used_bytes;
    struct cuda_rows growing; /* the last piece, which the next may continue */
    struct cuda_rows strided; /* 2D: the last pieces, which lie at regular strides */
    uint32_t loose_count;     /* 2D: pieces that found too few such neighbours */
    struct cuda_rows loose[MAX_LOOSE_PIECES];
    size_t batch_count;
    CUdeviceptr hosts[MAX_BATCH_PIECES], devices[MAX_BATCH_PIECES];
    size_t sizes[MAX_BATCH_PIECES];
};

/* Why the batched call is not to be used on this device, or NULL. */
const char *cuda_batch_obstacle(const struct cuda *cuda, CUdevice device, bool asked_for);

void cuda_copier_add(struct cuda_copier *copier, const struct cuda_rows *rows);

/*
 * Gives the stream all that was added, and tells of it in `counts`, which may be NULL. After an
 * error, the copies before it are still under way.
 */
CUresult cuda_copier_flush(struct cuda_copier *copier, struct cuda_copy_counts *counts);
