/*
 * Times the copy methods on a sample of an engine's blocks, on a stream of its own.
 *
 * The engine may be serving, and the pool holds blocks, so neither is written. The host side is a
 * buffer made for the purpose. Saves read the engine's memory. Loads make the calls that the
 * engine's addresses would give, and the copier aims them at a scratch allocation. No engine's
 * budget knows of that, so it is a small share of what is free, and is held only meanwhile.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/mapping.h"
#include "base/units.h"
#include "sidecar/copy/cuda/internal.h"

#define MAX_SAMPLE_BYTES (32 * MIB)
#define MIN_SAMPLE_BYTES MIB
#define MAX_SAMPLE_PIECES 4096
#define FREE_MEMORY_SHARE 16 /* the scratch takes at most one part in so many */
#define CLUSTER_BLOCKS 4     /* an engine's allocator gives short stretches of blocks */
#define LAYER_BLOCKS 64      /* of a load by layer */
#define SCATTERING_PRIME UINT64_C(2654435761)
#define MAX_ROUNDS 5
#define KIND_NS (250 * MILLISECOND) /* after which no round begins */
#define MARGIN_PERCENT 5            /* by which a method must beat one that makes fewer calls */
/* Added to a load's addresses, so that one that missed the scratch would be no memory at all. */
#define NOWHERE (UINT64_C(1) << 62)

struct calibration {
    const struct layout *layout;
    struct gpu *gpu;
    const struct cuda *cuda;
    struct activity *activity;
    CUevent event;
    char *buffer;
    bool pinned;
    struct cuda_copier copier;
};

/* ---- The sample ---- */

struct sample {
    char *host;
    uint64_t bytes;
    uint64_t block_gap_bytes;         /* in the pool, other layers lie between one layer's blocks */
    uint64_t bytes_left, pieces_left; /* of the group's share */
};

/* False once the share is used up. */
static bool add_run(struct calibration *calibration, struct sample *sample,
                    const struct run_spec *run, uint32_t block)
{
    if (sample->bytes_left <= SCRATCH_GAP_BYTES || sample->pieces_left == 0)
        return false;
    bool is_one_row = run_is_one_row(run);
    uint64_t bytes =
        MIN(is_one_row ? run_bytes(run) : run->length, sample->bytes_left - SCRATCH_GAP_BYTES);
    uint64_t rows = MIN(sample->bytes_left / (bytes + SCRATCH_GAP_BYTES), sample->pieces_left);
    rows = MIN(rows, is_one_row ? 1 : run->repeat);
    uint64_t address = calibration->layout->regions[run->region].address + run->offset +
                       (uint64_t)run->block_stride * block;
    struct cuda_rows added = {
        .host = sample->host,
        .device = address + (calibration->copier.to_device ? NOWHERE : 0),
        .bytes = bytes,
        .host_pitch = (int64_t)bytes,
        .device_pitch = run->repeat_stride,
        .rows = (uint32_t)rows,
        .domain = run->region,
    };
    cuda_copier_add(&calibration->copier, &added);
    sample->host += bytes * rows;
    sample->bytes += bytes * rows;
    sample->bytes_left -= (bytes + SCRATCH_GAP_BYTES) * rows;
    sample->pieces_left -= rows;
    return true;
}

/* Runs `first` up to `end` of the group's first `count` blocks, in a scattered order. */
static bool add_blocks(struct calibration *calibration, struct sample *sample,
                       const struct group_spec *group, uint32_t first, uint32_t end, uint64_t count)
{
    uint64_t clusters = divide_up(group->block_count, CLUSTER_BLOCKS);
    for (uint64_t i = 0; first < end && i < MIN(clusters * CLUSTER_BLOCKS, count); i++) {
        uint64_t block =
            i / CLUSTER_BLOCKS * SCATTERING_PRIME % clusters * CLUSTER_BLOCKS + i % CLUSTER_BLOCKS;
        for (uint32_t r = first; block < group->block_count && r < end; r++) {
            if (!add_run(calibration, sample, &group->runs[r], (uint32_t)block))
                return false;
        }
        sample->host += sample->block_gap_bytes * (block < group->block_count);
    }
    return true;
}

static void add_group(struct calibration *calibration, struct sample *sample,
                      const struct group_spec *group, enum copy_kind kind)
{
    if (kind != KIND_LOAD_BY_LAYER) {
        add_blocks(calibration, sample, group, 0, group->run_count, UINT64_MAX);
        return;
    }
    sample->block_gap_bytes = SCRATCH_GAP_BYTES;
    for (uint32_t first = 0, end = 0; first < group->run_count; first = end) {
        while (end < group->run_count && group->runs[end].layer == group->runs[first].layer)
            end++;
        if (!add_blocks(calibration, sample, group, first, end, LAYER_BLOCKS))
            return;
    }
}

/* Copies the sample once, by the copier's method. Each group has an equal share of it. */
static CUresult time_sample(struct calibration *calibration, enum copy_kind kind,
                            uint64_t *bytes_a_second)
{
    const struct attach_spec *spec = calibration->layout->spec;
    const struct cuda *cuda = calibration->cuda;
    struct cuda_copier *copier = &calibration->copier;
    struct sample sample = {calibration->buffer};
    /* Like a part of a copy, each sample has the whole timeout. */
    activity_end(calibration->activity);
    activity_begin(calibration->activity);
    int64_t start_ns = clock_now_ns();
    for (uint32_t g = 0; g < spec->group_count; g++) {
        sample.bytes_left =
            (copier->to_device ? copier->scratch_bytes : MAX_SAMPLE_BYTES) / spec->group_count;
        sample.pieces_left = MAX_SAMPLE_PIECES / spec->group_count;
        add_group(calibration, &sample, &spec->groups[g], kind);
    }
    CUresult result = cuda_copier_flush(copier, NULL);
    gpu_must(calibration->gpu, cuda->cuEventRecord(calibration->event, copier->stream),
             "cuEventRecord");
    gpu_must(calibration->gpu, cuda->cuEventSynchronize(calibration->event), "cuEventSynchronize");
    uint64_t took_ns = (uint64_t)(clock_now_ns() - start_ns);
    *bytes_a_second = divide_up(sample.bytes * SECOND, took_ns + 1);
    return result;
}

/* ---- Choosing ---- */

static void take_fastest(struct gpu_choice *choice)
{
    const uint64_t *rates = choice->bytes_a_second;
    uint64_t to_beat = 0;
    for (enum gpu_method method = GPU_COPY_BATCH; method < GPU_METHODS; method++) {
        if (rates[method] > to_beat) {
            choice->method = method;
            choice->is_timed = true;
            to_beat = rates[method] + rates[method] * MARGIN_PERCENT / 100;
        }
    }
}

/* The methods take turns and each keeps its best, since other work on the link only ever slows. */
static void time_kind(struct calibration *calibration, enum copy_kind kind,
                      struct gpu_choice *choice)
{
    struct cuda_copier *copier = &calibration->copier;
    bool left_out[GPU_METHODS] = {[GPU_COPY_BATCH] = calibration->gpu->batch_obstacle != NULL};
    int64_t end_ns = clock_now_ns() + KIND_NS;
    copier->to_device = kind != KIND_SAVE;
    for (unsigned round = 0; round == 0 || (round < MAX_ROUNDS && clock_now_ns() < end_ns);
         round++) {
        for (enum gpu_method method = GPU_COPY_BATCH; method < GPU_METHODS; method++) {
            if (left_out[method])
                continue;
            uint64_t rate;
            copier->method = method;
            CUresult result = time_sample(calibration, kind, &rate);
            left_out[method] = result != CUDA_SUCCESS;
            choice->bytes_a_second[method] =
                left_out[method] ? 0 : MAX(choice->bytes_a_second[method], rate);
            if (left_out[method])
                error_set(&choice->failure, "%s could not be timed for %s: the driver gave %s (%d)",
                          gpu_method_name(method), copy_kind_plural(kind),
                          cuda_error_name(calibration->cuda, result), (int)result);
        }
    }
    take_fastest(choice);
}

static void leave_untimed(struct gpu_choice *choice, enum copy_kind kind,
                          const struct error *reason)
{
    error_set(&choice->failure, "%s use %s, untimed: %s; or choose a method with --gpu-copy",
              copy_kind_plural(kind), gpu_method_name(choice->method), reason->text);
}

/* ---- What it borrows ---- */

static int allocate_scratch(struct calibration *calibration, struct error *error)
{
    struct cuda_copier *copier = &calibration->copier;
    size_t free_bytes, total_bytes;
    if (CUDA_TRY(calibration->cuda, error, cuMemGetInfo, &free_bytes, &total_bytes))
        return -EIO;
    copier->scratch_bytes = MIN(free_bytes / FREE_MEMORY_SHARE, MAX_SAMPLE_BYTES);
    if (copier->scratch_bytes < MIN_SAMPLE_BYTES)
        return FAIL(error, ENOMEM, "the GPU has %s free, and timing needs %s; leave it more",
                    units_format_size(free_bytes).text,
                    units_format_size(MIN_SAMPLE_BYTES * FREE_MEMORY_SHARE).text);
    return CUDA_TRY(calibration->cuda, error, cuMemAlloc, &copier->scratch, copier->scratch_bytes);
}

static void time_loads(struct calibration *calibration, struct gpu_choice *choices)
{
    struct error error;
    if (allocate_scratch(calibration, &error) != 0) {
        const struct gpu_choice *save = &choices[KIND_SAVE];
        if (save->is_timed && !save->bytes_a_second[choices[KIND_LOAD].method]) /* it was refused */
            choices[KIND_LOAD].method = choices[KIND_LOAD_BY_LAYER].method = save->method;
        leave_untimed(&choices[KIND_LOAD], KIND_LOAD, &error);
        leave_untimed(&choices[KIND_LOAD_BY_LAYER], KIND_LOAD_BY_LAYER, &error);
        return;
    }
    time_kind(calibration, KIND_LOAD, &choices[KIND_LOAD]);
    time_kind(calibration, KIND_LOAD_BY_LAYER, &choices[KIND_LOAD_BY_LAYER]);
    if (CUDA_TRY(calibration->cuda, &error, cuMemFree, calibration->copier.scratch))
        gpu_note_error(calibration->gpu, &error);
}

static int set_up(struct calibration *calibration, struct error *error)
{
    const struct cuda *cuda = calibration->cuda;
    calibration->copier.cuda = cuda;
    calibration->copier.max_pitch = calibration->gpu->max_pitch;
    if (!(calibration->buffer = mapping_reserve(MAX_SAMPLE_BYTES)))
        return FAIL_MEMORY(error);
    madvise(calibration->buffer, MAX_SAMPLE_BYTES, MADV_HUGEPAGE); /* as the pool mostly is */
    madvise(calibration->buffer, MAX_SAMPLE_BYTES, MADV_DONTDUMP);
    if (CUDA_TRY(cuda, error, cuMemHostRegister, calibration->buffer, MAX_SAMPLE_BYTES,
                 CU_MEMHOSTREGISTER_PORTABLE))
        return -EIO;
    calibration->pinned = true;
    if (CUDA_TRY(cuda, error, cuStreamCreate, &calibration->copier.stream, CU_STREAM_NON_BLOCKING))
        return -EIO;
    return CUDA_TRY(cuda, error, cuEventCreate, &calibration->event, CUDA_EVENT_FLAGS);
}

static void tear_down(const struct calibration *calibration)
{
    const struct cuda *cuda = calibration->cuda;
    if (calibration->event)
        cuda->cuEventDestroy(calibration->event);
    if (calibration->copier.stream)
        cuda->cuStreamDestroy(calibration->copier.stream);
    /* The address of a buffer that is still registered must not be used again. */
    if (calibration->buffer &&
        (!calibration->pinned || cuda->cuMemHostUnregister(calibration->buffer) == CUDA_SUCCESS))
        munmap(calibration->buffer, MAX_SAMPLE_BYTES);
}

static int time_all(const struct layout *layout, struct activity *activity,
                    struct gpu_choice *choices, struct error *error)
{
    struct calibration *calibration = calloc(1, sizeof *calibration);
    if (!calibration)
        return FAIL_MEMORY(error);
    calibration->layout = layout;
    calibration->activity = activity;
    calibration->gpu = layout->gpu;
    calibration->cuda = &layout->gpu->gpus->cuda;
    int code = set_up(calibration, error);
    if (code == 0) {
        time_kind(calibration, KIND_SAVE, &choices[KIND_SAVE]); /* before there is a scratch */
        time_loads(calibration, choices);
    }
    tear_down(calibration);
    free(calibration);
    return code;
}

void gpu_calibrate(const struct layout *layout, struct gpu_choice choices[static COPY_KINDS])
{
    const struct cuda *cuda = &layout->gpu->gpus->cuda;
    struct activity activity = {layout->gpu, "timing the copy methods", layout->spec->instance,
                                .has_timeout = true};
    CUstreamCaptureMode mode;
    struct error error;
    activity_begin(&activity);
    int code = cuda_enter(cuda, layout->gpu->context, &mode, &error);
    if (code == 0) {
        code = time_all(layout, &activity, choices, &error);
        cuda_leave(cuda, mode);
    }
    activity_end(&activity);
    for (enum copy_kind kind = 0; code != 0 && kind < COPY_KINDS; kind++)
        leave_untimed(&choices[kind], kind, &error);
}
