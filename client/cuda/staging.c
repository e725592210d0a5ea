/* The staged route's copies between the engine's GPU memory and the shared buffer. */
#include <errno.h>
#include <stdlib.h>

#include "base/cuda/copier.h"
#include "client/cuda/internal.h"

struct staging {
    char *pinned; /* the buffer, if it could be registered */
    CUevent carried;
    CUstreamCaptureMode thread_mode;
    struct cuda_copier copier;
    const struct run_spec *runs;
    uint64_t domains[]; /* of each run */
};

static uint64_t allocation_of(const struct cuda *cuda, uint64_t address)
{
    CUdeviceptr base;
    return cuda->cuMemGetAddressRange(&base, NULL, address) == CUDA_SUCCESS ? base : address;
}

/*
 * A run's domain is the allocation in which it starts. VMM memory is many, end to end, so a run
 * that starts in the one where the last ended has that run's domain.
 */
static void find_domains(const struct cuda *cuda, const struct attach_spec *engine,
                         uint64_t *domains)
{
    uint64_t last_start = 0, last_end = 0, domain = 0;
    for (uint32_t g = 0; g < engine->group_count; g++) {
        const struct group_spec *group = &engine->groups[g];
        for (const struct run_spec *run = group->runs; run < group->runs + group->run_count;
             run++) {
            int64_t low, high;
            run_reach(run, group->block_count, &low, &high);
            uint64_t start = allocation_of(cuda, run->offset + (uint64_t)low);
            if (start != last_start && start != last_end)
                domain = start;
            domains[run - engine->runs] = domain;
            last_start = start;
            last_end = allocation_of(cuda, run->offset + (uint64_t)high - 1);
        }
    }
}

static int set_up(struct device *device, const struct attach_spec *engine,
                  struct device_staging buffer, struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    struct staging *staging = device->staging;
    staging->runs = engine->runs;
    find_domains(cuda, engine, staging->domains);
    staging->copier.cuda = cuda;
    staging->copier.max_pitch = device->max_pitch;
    if (CUDA_TRY(cuda, error, cuStreamCreate, &staging->copier.stream, CU_STREAM_NON_BLOCKING) ||
        CUDA_TRY(cuda, error, cuEventCreate, &staging->carried, CUDA_EVENT_FLAGS))
        return -EIO;
    /* Unpinned, the driver stages each copy once more, and it is still right. */
    if (cuda->cuMemHostRegister(buffer.start, buffer.bytes, CU_MEMHOSTREGISTER_PORTABLE) ==
        CUDA_SUCCESS)
        staging->pinned = buffer.start;
    return 0;
}

/* Whether a 2D copy can span the pieces of a block. If not, it can only join consecutive blocks. */
static bool pieces_join(const struct device *device, const struct attach_spec *engine)
{
    const uint64_t *domains = device->staging->domains;
    for (uint32_t i = 0; i < engine->run_count; i++) {
        const struct run_spec *run = &engine->runs[i];
        bool is_next_layer = i > 0 && run->layer > run[-1].layer;
        if ((run->repeat > 1 && (uint64_t)run->repeat_stride > (uint64_t)device->max_pitch) ||
            (is_next_layer && (domains[i] != domains[i - 1] ||
                               run->offset - run[-1].offset > (uint64_t)device->max_pitch)))
            return false;
    }
    return true;
}

int device_prepare_staging(struct device *device, const struct attach_spec *engine,
                           struct device_staging buffer, struct error *slower, struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    CUstreamCaptureMode mode;
    device->staging = calloc(1, sizeof *device->staging + engine->run_count * sizeof(uint64_t));
    if (!device->staging)
        return FAIL_MEMORY(error);
    int code = cuda_enter(cuda, device->context, &mode, error);
    if (code == 0) {
        code = set_up(device, engine, buffer, error);
        cuda_leave(cuda, mode);
    }
    if (code != 0) {
        device_end_staging(device);
        return code;
    }
    const char *obstacle = device->staging->pinned
                               ? cuda_batch_obstacle(cuda, device->handle, false)
                               : "the driver cannot pin the staging buffer";
    device->staging->copier.method = obstacle ? GPU_COPY_2D : GPU_COPY_BATCH;
    if (obstacle)
        error_set(slower, "its copies are 2d and not batched, since %s%s", obstacle,
                  pieces_join(device, engine) ? "" : ", and scattered blocks take a call a piece");
    return 0;
}

void device_end_staging(struct device *device)
{
    const struct cuda *cuda = &device->cuda;
    struct staging *staging = device->staging;
    CUstreamCaptureMode mode;
    if (staging && cuda_enter(cuda, device->context, &mode, &(struct error){0}) == 0) {
        if (staging->carried)
            cuda->cuEventDestroy(staging->carried);
        if (staging->copier.stream)
            cuda->cuStreamDestroy(staging->copier.stream);
        if (staging->pinned)
            cuda->cuMemHostUnregister(staging->pinned);
        cuda_leave(cuda, mode);
    }
    free(staging);
    device->staging = NULL;
}

bool device_carry_begin(struct device *device, bool to_device)
{
    device->staging->copier.to_device = to_device;
    return cuda_enter(&device->cuda, device->context, &device->staging->thread_mode,
                      &(struct error){0}) == 0;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver writes through it
void device_carry(struct device *device, const struct run_spec *run, uint32_t block, char *staged)
{
    struct staging *staging = device->staging;
    struct cuda_rows rows = {
        .host = staged,
        .device = run->offset + (uint64_t)run->block_stride * block,
        .bytes = run->length,
        .host_pitch = (int64_t)run->length,
        .device_pitch = run->repeat_stride,
        .rows = run->repeat,
        .domain = staging->domains[run - staging->runs],
    };
    cuda_copier_add(&staging->copier, &rows);
}

/* Waits after a failure too: the copies before it are still under way. */
bool device_carry_end(struct device *device)
{
    const struct cuda *cuda = &device->cuda;
    struct staging *staging = device->staging;
    CUresult result = cuda_copier_flush(&staging->copier, NULL);
    bool ended = cuda->cuEventRecord(staging->carried, staging->copier.stream) == CUDA_SUCCESS &&
                 cuda->cuEventSynchronize(staging->carried) == CUDA_SUCCESS;
    cuda_leave(cuda, staging->thread_mode);
    return ended && result == CUDA_SUCCESS;
}
