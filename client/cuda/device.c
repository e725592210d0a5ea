/* Finding the engine's GPU, and fencing its streams. */
#include <errno.h>
#include <stdlib.h>

#include "client/cuda/internal.h"

struct pointer_facts device_pointer_facts(const struct cuda *cuda, uint64_t address)
{
    /* The driver writes fields of several widths; on a little-endian host each reads back whole. */
    struct pointer_facts facts = {0};
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,
    };
    void *places[] = {&facts.context, &facts.memory_type, &facts.ordinal,
                      &facts.managed, &facts.ipc_capable, &facts.buffer_id};
    if (cuda->cuPointerGetAttributes(COUNT_OF(names), names, places, address) != CUDA_SUCCESS)
        return (struct pointer_facts){0};
    return facts;
}

static bool is_on_gpu(struct pointer_facts facts)
{
    return facts.memory_type == CU_MEMORYTYPE_DEVICE || facts.managed;
}

static int check_one_place(const struct cuda *cuda, const struct attach_spec *engine,
                           struct pointer_facts first, struct error *error)
{
    for (uint32_t i = 1; i < engine->run_count; i++) {
        struct pointer_facts facts = device_pointer_facts(cuda, engine->runs[i].offset);
        if (is_on_gpu(facts) != is_on_gpu(first) ||
            (is_on_gpu(first) && facts.ordinal != first.ordinal))
            return FAIL(error, EINVAL,
                        "runs 0 and %u lie on different devices; attach each GPU's memory, and the "
                        "host's, as a shard of its own",
                        i);
    }
    return 0;
}

static int take_context(struct device *device, struct pointer_facts facts, struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    if (CUDA_TRY(cuda, error, cuDeviceGet, &device->handle, (int)facts.ordinal) ||
        CUDA_TRY(cuda, error, cuDeviceGetAttribute, &device->max_pitch,
                 CU_DEVICE_ATTRIBUTE_MAX_PITCH, device->handle))
        return -EIO;
    device->context = facts.context;
    if (device->context)
        return 0;
    int code = CUDA_TRY(cuda, error, cuDevicePrimaryCtxRetain, &device->context, device->handle);
    device->retained = code == 0;
    return code;
}

int device_find(const struct attach_spec *engine, struct device **found, struct error *error)
{
    /* A process that has not loaded the driver has no GPU memory, and is spared the loading. */
    struct cuda cuda;
    struct error no_driver;
    *found = NULL;
    if (engine->run_count == 0 || cuda_load(&cuda, true, &no_driver) != 0)
        return 0;
    struct pointer_facts facts = device_pointer_facts(&cuda, engine->runs[0].offset);
    int code = check_one_place(&cuda, engine, facts, error);
    if (code != 0 || !is_on_gpu(facts))
        return code;
    *found = calloc(1, sizeof **found);
    if (!*found)
        return FAIL_MEMORY(error);
    (*found)->cuda = cuda;
    return take_context(*found, facts, error);
}

void device_free(struct device *device)
{
    if (!device)
        return;
    device_end_staging(device);
    const struct cuda *cuda = &device->cuda;
    CUstreamCaptureMode mode;
    if (device->context && cuda_enter(cuda, device->context, &mode, &(struct error){0}) == 0) {
        for (uint32_t slot = 0; slot < IPC_RING_SLOTS; slot++) {
            if (device->fences[slot])
                cuda->cuEventDestroy(device->fences[slot]);
        }
        cuda_leave(cuda, mode);
    }
    if (device->retained)
        cuda->cuDevicePrimaryCtxRelease(device->handle);
    device_close_chunks(device);
    free(device);
}

/* ---- Fences ---- */

static int record(struct device *device, CUevent *fence, CUstream stream, struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult asked = cuda->cuStreamIsCapturing(stream, &capture);
    /* A captured event would become a node of the graph, and would never be reached. */
    if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return FAIL(error, EINVAL,
                    "the stream is capturing a graph; save or load outside the capture");
    if (cuda_check(cuda, asked, "cuStreamIsCapturing", error) ||
        (!*fence && CUDA_TRY(cuda, error, cuEventCreate, fence, CUDA_EVENT_FLAGS)))
        return -EIO;
    return CUDA_TRY(cuda, error, cuEventRecord, *fence, stream);
}

int device_record_fence(struct device *device, uint32_t slot, void *stream, struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    CUstreamCaptureMode mode;
    if (cuda_enter(cuda, device->context, &mode, error))
        return -EIO;
    int code = record(device, &device->fences[slot], stream, error);
    cuda_leave(cuda, mode);
    return code;
}

int device_fence_reached(struct device *device, uint32_t slot)
{
    CUstreamCaptureMode mode;
    if (cuda_enter(&device->cuda, device->context, &mode, &(struct error){0}) != 0)
        return -EIO;
    CUresult result = device->cuda.cuEventQuery(device->fences[slot]);
    cuda_leave(&device->cuda, mode);
    if (result == CUDA_ERROR_NOT_READY)
        return 0;
    return result == CUDA_SUCCESS ? 1 : -EIO;
}
