/*
 * What a client says of itself when it attaches: its instance, its factors and its layout.
 * Both sides run the same checks: the client to report a mistake at once, even with no sidecar,
 * and the sidecar because it trusts no client.
 */
#pragma once

#include <stdbool.h>

#include "base/bytes.h"
#include "base/error.h"
#include "shmipc/protocol.h"

#define NO_FD UINT32_MAX
#define NAME_FACTOR "kvring.name" /* KVR_NAME_FACTOR: shown to people, and in no namespace */

struct factor {
    const char *name;
    const char *value;
};

enum region_kind {
    REGION_HOST = 1, /* a memfd sealed against shrinking */
    REGION_CUDA_IPC, /* a whole allocation */
    REGION_CUDA_VMM, /* chunks that lie end to end */
};

/* The regions of a layout are all of the host, or all of one GPU. */
struct region_spec {
    uint32_t kind;
    uint32_t fd; /* host: its position among the message's descriptors */
    uint64_t bytes;
    uint32_t first_chunk, chunk_count; /* VMM */
    uint8_t handle[64];                /* IPC */
    uint64_t owner[2];                 /* IPC: differs if equal handles name different memory */
};

struct chunk_spec {
    uint32_t fd;
    uint32_t unused;
    uint64_t offset; /* within its region */
    uint64_t bytes;
};

/*
 * One segment of every block: `repeat` pieces of `length` bytes. Piece r of block b starts at
 * offset + b * block_stride + r * repeat_stride.
 */
struct run_spec {
    uint64_t offset;
    int64_t block_stride;
    int64_t repeat_stride;
    uint64_t length;
    uint32_t repeat;
    uint32_t region;
    uint32_t layer;
    uint32_t staged_piece_bytes; /* staged GPU memory: the engine's mean piece; else 0 */
};

struct group_spec {
    const char *format; /* what the bytes mean: element type, shape, axis order */
    uint32_t span;
    uint32_t window;
    uint32_t block_count;
    uint32_t run_count;
    struct run_spec *runs; /* within attach_spec.runs */
};

/* Texts are borrowed. The three arrays belong to the struct; attach_spec_free() frees them. */
struct attach_spec {
    const char *instance;
    const char *note; /* why the memory is staged, or empty */
    uint32_t shard;
    uint32_t shard_count;
    uint32_t bell_fd;    /* positions among the message's descriptors */
    uint32_t process_fd; /* may be NO_FD */
    uint32_t factor_count;
    uint32_t group_count; /* 0 for a scheduler */
    uint32_t region_count;
    uint32_t run_count;
    uint32_t chunk_count;
    uint32_t staged_kv_mib; /* staged: the engine's own KV memory; 0 from release 0.1 */
    uint8_t gpu[16];        /* its UUID, since ordinals differ from process to process */
    struct factor factors[MAX_FACTORS]; /* sorted by name */
    struct group_spec groups[MAX_GROUPS];
    struct region_spec *regions;
    struct run_spec *runs;
    struct chunk_spec *chunks;
};

/* Refuses counts beyond the limits, then allocates the arrays for them, zeroed. */
int attach_spec_allocate(struct attach_spec *spec, struct error *error);
void attach_spec_free(struct attach_spec *spec);

/* Checks everything but where the runs lie. */
int attach_check_description(const struct attach_spec *spec, struct error *error);

/* Checks that every piece of every block lies inside its region. */
int attach_check_bounds(const struct attach_spec *spec, struct error *error);

void attach_encode(const struct attach_spec *spec, struct writer *writer);

/* Decodes into a zeroed spec, and runs both checks. The spec borrows from the payload. */
int attach_decode(const char *payload, size_t bytes, struct attach_spec *spec, struct error *error);

/* The bytes that a run touches in all blocks are [offset + *low, offset + *high). */
bool run_reach(const struct run_spec *run, uint32_t block_count, int64_t *low, int64_t *high);

static inline bool attach_is_on_gpu(const struct attach_spec *spec)
{
    return spec->region_count > 0 && spec->regions[0].kind != REGION_HOST;
}

static inline uint64_t run_bytes(const struct run_spec *run)
{
    return run->length * run->repeat;
}

static inline bool run_is_one_row(const struct run_spec *run)
{
    return run->repeat == 1 || run->repeat_stride == (int64_t)run->length;
}

/* The least common multiple of the spans: hits and saves come in steps of this many keys. */
uint64_t attach_key_step(const struct attach_spec *spec);

/* How many block indices a request for `key_count` keys carries, over all groups. */
uint64_t attach_block_count(const struct attach_spec *spec, uint32_t key_count);

uint32_t attach_layer_count(const struct attach_spec *spec);
