/* The calls that copy and fill. Each checks all its arguments before it gives a stream any work. */
#include "base/util.h"
#include "tests/cuda/stand_in.h"

/* With the lock. `bytes` is all that the copy spans on that side. */
static struct side side_of(CUdeviceptr address, size_t bytes, CUmemorytype type, bool for_writing)
{
    enum place place = place_of(address, bytes, for_writing);
    bool as_said = type == CU_MEMORYTYPE_UNIFIED ||
                   type == (place == PLACE_DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    return (struct side){address, as_said ? place : PLACE_INVALID};
}

static struct work work_of(CUdeviceptr to, CUmemorytype to_type, CUdeviceptr from,
                           CUmemorytype from_type, size_t bytes)
{
    return (struct work){side_of(to, bytes, to_type, true), side_of(from, bytes, from_type, false),
                         bytes};
}

static bool is_sound(const struct work *work)
{
    return work->bytes == 0 || (work->to.place && work->from.place);
}

static bool is_pageable(const struct work *work)
{
    return work->to.place == PLACE_PAGEABLE || work->from.place == PLACE_PAGEABLE;
}

/* Lets go of the lock. The driver may copy pageable memory before it returns, and this one does. */
static CUresult finish(CUstream stream, bool pageable)
{
    if (!pageable)
        return unlock_with(CUDA_SUCCESS);
    log_call("pageable");
    return stream_drain(stream);
}

static CUresult copy_one(CUdeviceptr to, CUdeviceptr from, size_t bytes, bool to_device,
                         CUstream stream, bool waits)
{
    pthread_mutex_lock(&lock);
    struct work work = work_of(to, to_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST, from,
                               to_device ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, bytes);
    if (!(stream = stream_resolve(stream)))
        return unlock_with(CUDA_ERROR_INVALID_HANDLE);
    if (!is_sound(&work))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    stream_give(stream, work);
    return waits ? stream_drain(stream) : finish(stream, is_pageable(&work));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes)
{
    ENTER(true);
    return copy_one(to, (uintptr_t)from, bytes, true, NULL, true);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes)
{
    ENTER(true);
    return copy_one((uintptr_t)to, from, bytes, false, NULL, true);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    ENTER(true);
    return copy_one(to, (uintptr_t)from, bytes, true, stream, false);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    ENTER(true);
    return copy_one((uintptr_t)to, from, bytes, false, stream, false);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    struct side side = side_of(to, bytes, CU_MEMORYTYPE_DEVICE, true);
    if (!(stream = stream_resolve(stream)) || (bytes > 0 && !side.place))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    stream_give(stream, (struct work){.to = side, .bytes = bytes, .value = value});
    return unlock_with(CUDA_SUCCESS);
}

/* ---- 2D ---- */

/* One side of a CUDA_MEMCPY2D. */
struct plane {
    CUmemorytype type;
    const void *host;
    CUdeviceptr device;
    size_t x, y, pitch;
};

static struct side first_row(const CUDA_MEMCPY2D *copy, struct plane plane, bool for_writing)
{
    bool has_pitch = plane.pitch > 0 || copy->Height > 1 || plane.y > 0;
    if (plane.pitch > MAX_PITCH || (has_pitch && plane.pitch < plane.x + copy->WidthInBytes))
        return (struct side){0};
    CUdeviceptr start = plane.type == CU_MEMORYTYPE_HOST ? (uintptr_t)plane.host : plane.device;
    return side_of(start + plane.y * plane.pitch + plane.x,
                   (copy->Height - 1) * plane.pitch + copy->WidthInBytes, plane.type, for_writing);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream)
{
    ENTER(true);
    if (copy->Height == 0 || copy->WidthInBytes == 0)
        return CUDA_SUCCESS;
    struct plane to = {copy->dstMemoryType, copy->dstHost, copy->dstDevice,
                       copy->dstXInBytes,   copy->dstY,    copy->dstPitch};
    struct plane from = {copy->srcMemoryType, copy->srcHost, copy->srcDevice,
                         copy->srcXInBytes,   copy->srcY,    copy->srcPitch};
    pthread_mutex_lock(&lock);
    struct work row = {first_row(copy, to, true), first_row(copy, from, false), copy->WidthInBytes};
    if (!(stream = stream_resolve(stream)))
        return unlock_with(CUDA_ERROR_INVALID_HANDLE);
    if (!is_sound(&row))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < copy->Height; i++) {
        stream_give(stream, row);
        row.to.address += to.pitch;
        row.from.address += from.pitch;
    }
    return finish(stream, is_pageable(&row));
}

/* ---- Batches ---- */

static bool are_attributes_sound(const CUmemcpyAttributes *attributes, const size_t *starts,
                                 size_t attribute_count, size_t count, bool *reads_in_call)
{
    if (attribute_count == 0 || attribute_count > count || starts[0] != 0)
        return false;
    for (size_t i = 0; i < attribute_count; i++) {
        CUmemcpySrcAccessOrder order = attributes[i].srcAccessOrder;
        *reads_in_call |= order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
        if ((i > 0 && starts[i] <= starts[i - 1]) || starts[i] >= count ||
            order < CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || order > CU_MEMCPY_SRC_ACCESS_ORDER_ANY)
            return false;
    }
    return true;
}

CUresult batch_copy_12080(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                          size_t count, const CUmemcpyAttributes *attributes, const size_t *starts,
                          size_t attribute_count, size_t *failed, CUstream stream)
{
    CUresult result = admit("cuMemcpyBatchAsync", true);
    bool reads_in_call = false, pageable = false;
    if (failed)
        *failed = SIZE_MAX;
    if (result != CUDA_SUCCESS)
        return result;
    if (!stream || stream == CU_STREAM_LEGACY ||
        !are_attributes_sound(attributes, starts, attribute_count, count, &reads_in_call))
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    if (!(stream = stream_resolve(stream)))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        struct work work =
            work_of(to[i], CU_MEMORYTYPE_UNIFIED, from[i], CU_MEMORYTYPE_UNIFIED, sizes[i]);
        if (!is_sound(&work)) {
            if (failed)
                *failed = i;
            return unlock_with(CUDA_ERROR_INVALID_VALUE);
        }
        pageable |= is_pageable(&work);
        if (!host_pointers_work() &&
            (work.to.place == PLACE_REGISTERED || work.from.place == PLACE_REGISTERED))
            sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    while (count-- > 0)
        stream_give(stream, work_of(to[count], CU_MEMORYTYPE_UNIFIED, from[count],
                                    CU_MEMORYTYPE_UNIFIED, sizes[count]));
    return reads_in_call ? stream_drain(stream) : finish(stream, pageable);
}

CUresult batch_copy_13000(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                          size_t count, const CUmemcpyAttributes *attributes, const size_t *starts,
                          size_t attribute_count, CUstream stream)
{
    return batch_copy_12080(to, from, sizes, count, attributes, starts, attribute_count, NULL,
                            stream);
}
