#include "base/cuda/copier.h"

#include <stdlib.h>

#define MIN_STRIDED_ROWS 3
#define LARGE_PIECE_BYTES (512 * KIB) /* takes longer to move than a call takes to make */

/*
 * The batched copy takes device pointers, and a registered host pointer is not one everywhere.
 * Other projects report crashes and hangs in it from compute capability 10, so there it is opt-in.
 */
const char *cuda_batch_obstacle(const struct cuda *cuda, CUdevice device, bool asked_for)
{
    int host_pointers_work = 0, capability = 0;
    if (!cuda->cuMemcpyBatchAsync)
        return "the driver is older than 12.8";
    cuda->cuDeviceGetAttribute(&host_pointers_work,
                               CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device);
    if (!host_pointers_work)
        return "the GPU cannot use registered host pointers";
    cuda->cuDeviceGetAttribute(&capability, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (!asked_for && (capability == 0 || capability >= 10))
        return "others report crashes in the batched call from compute capability 10";
    return NULL;
}

static struct cuda_rows row_of(const struct cuda_rows *rows, uint32_t row)
{
    return (struct cuda_rows){rows->host + rows->host_pitch * row,
                              rows->device + (uint64_t)rows->device_pitch * row, rows->bytes,
                              .rows = 1, .domain = rows->domain};
}

/* ---- The calls ---- */

/* False if the rows are not to be copied. The gaps keep a driver from joining pieces. */
static inline bool aim(struct cuda_copier *copier, struct cuda_rows *rows)
{
    copier->counts.pieces += rows->rows;
    if (copier->scratch) {
        uint64_t pitch = round_up(rows->bytes + 1, SCRATCH_GAP_BYTES);
        rows->device = copier->scratch + copier->scratch_used_bytes;
        rows->device_pitch = (int64_t)pitch;
        copier->scratch_used_bytes += pitch * rows->rows;
        if (copier->scratch_used_bytes > copier->scratch_bytes)
            copier->result = CUDA_ERROR_INVALID_VALUE;
    }
    return copier->result == CUDA_SUCCESS;
}

static CUresult copy_2d(const struct cuda_copier *copier, const struct cuda_rows *rows)
{
    bool to_device = copier->to_device;
    CUDA_MEMCPY2D copy = {
        .srcMemoryType = to_device ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
        .dstMemoryType = to_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
        .srcPitch = (size_t)(to_device ? rows->host_pitch : rows->device_pitch),
        .dstPitch = (size_t)(to_device ? rows->device_pitch : rows->host_pitch),
        .WidthInBytes = rows->bytes,
        .Height = rows->rows,
    };
    if (to_device) {
        copy.srcHost = rows->host;
        copy.dstDevice = rows->device;
    } else {
        copy.srcDevice = rows->device;
        copy.dstHost = rows->host;
    }
    return copier->cuda->cuMemcpy2DAsync(&copy, copier->stream);
}

static void call_once(struct cuda_copier *copier, struct cuda_rows rows)
{
    const struct cuda *cuda = copier->cuda;
    if (!aim(copier, &rows))
        return;
    copier->counts.calls++;
    if (rows.rows > 1)
        copier->result = copy_2d(copier, &rows);
    else if (copier->to_device)
        copier->result =
            cuda->cuMemcpyHtoDAsync(rows.device, rows.host, rows.bytes, copier->stream);
    else
        copier->result =
            cuda->cuMemcpyDtoHAsync(rows.host, rows.device, rows.bytes, copier->stream);
}

/* ---- batch ---- */

static void flush_batch(struct cuda_copier *copier)
{
    CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                     .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
    size_t from_first = 0;
    size_t failed;
    if (copier->batch_count > 0 && copier->result == CUDA_SUCCESS) {
        copier->counts.calls++;
        copier->result = copier->cuda->cuMemcpyBatchAsync(
            copier->to_device ? copier->devices : copier->hosts,
            copier->to_device ? copier->hosts : copier->devices, copier->sizes, copier->batch_count,
            &attributes, &from_first, 1, &failed, copier->stream);
    }
    copier->batch_count = 0;
}

static void add_to_batch(struct cuda_copier *copier, struct cuda_rows rows)
{
    if (!aim(copier, &rows))
        return;
    for (uint32_t row = 0; row < rows.rows; row++) {
        copier->hosts[copier->batch_count] = (uintptr_t)(rows.host + rows.host_pitch * row);
        copier->devices[copier->batch_count] = rows.device + (uint64_t)rows.device_pitch * row;
        copier->sizes[copier->batch_count] = rows.bytes;
        if (++copier->batch_count == MAX_BATCH_PIECES)
            flush_batch(copier);
    }
}

/*
 * ---- 2d ----
 *
 * Pieces are first joined in the order in which they come, which is along the layers of a block.
 * That fails if the layers are separate allocations, or further apart than the largest pitch. The
 * pieces that are left are then joined in order of address, which is along the blocks of a layer.
 */

static bool are_pitches(struct cuda_copier *copier, int64_t host, int64_t device, uint64_t bytes)
{
    if (MIN(host, device) < (int64_t)bytes)
        return false;
    copier->counts.pitch_exceeded |= MAX(host, device) > copier->max_pitch;
    return MAX(host, device) <= copier->max_pitch;
}

static bool extend(struct cuda_copier *copier, struct cuda_rows *rows, const struct cuda_rows *next)
{
    if (rows->rows == 0 || next->bytes != rows->bytes || next->domain != rows->domain)
        return false;
    int64_t host_step = next->host - rows->host;
    int64_t device_step = (int64_t)(next->device - rows->device);
    int64_t host_pitch = rows->rows > 1 ? rows->host_pitch : host_step;
    int64_t device_pitch = rows->rows > 1 ? rows->device_pitch : device_step;
    if (host_step != host_pitch * rows->rows || device_step != device_pitch * rows->rows ||
        (next->rows > 1 &&
         (next->host_pitch != host_pitch || next->device_pitch != device_pitch)) ||
        !are_pitches(copier, host_pitch, device_pitch, rows->bytes))
        return false;
    rows->host_pitch = host_pitch;
    rows->device_pitch = device_pitch;
    rows->rows += next->rows;
    return true;
}

static int compare_places(const void *left_rows, const void *right_rows)
{
    const struct cuda_rows *left = left_rows, *right = right_rows;
    if (left->domain != right->domain)
        return left->domain < right->domain ? -1 : 1;
    if (left->bytes != right->bytes)
        return left->bytes < right->bytes ? -1 : 1;
    return (left->device > right->device) - (left->device < right->device);
}

static void flush_loose(struct cuda_copier *copier)
{
    uint32_t count = copier->loose_count;
    qsort(copier->loose, count, sizeof *copier->loose, compare_places);
    for (uint32_t i = 0; i < count;) {
        struct cuda_rows rows = copier->loose[i++];
        while (i < count && extend(copier, &rows, &copier->loose[i]))
            i++;
        if (count >= MIN_STRIDED_ROWS && rows.rows < MIN_STRIDED_ROWS &&
            rows.bytes < LARGE_PIECE_BYTES)
            copier->counts.fallback_pieces += rows.rows;
        call_once(copier, rows);
    }
    copier->loose_count = 0;
}

static void add_loose(struct cuda_copier *copier, const struct cuda_rows *rows)
{
    for (uint32_t row = 0; row < rows->rows; row++) {
        copier->loose[copier->loose_count] = row_of(rows, row);
        if (++copier->loose_count == MAX_LOOSE_PIECES)
            flush_loose(copier);
    }
}

static void flush_strided(struct cuda_copier *copier)
{
    if (copier->strided.rows >= MIN_STRIDED_ROWS)
        call_once(copier, copier->strided);
    else
        add_loose(copier, &copier->strided);
    copier->strided.rows = 0;
}

static void add_to_strided(struct cuda_copier *copier, const struct cuda_rows *rows)
{
    if (rows->rows > 1 && !are_pitches(copier, rows->host_pitch, rows->device_pitch, rows->bytes)) {
        add_loose(copier, rows);
    } else if (!extend(copier, &copier->strided, rows)) {
        flush_strided(copier);
        copier->strided = *rows;
    }
}

/* ---- Adding ---- */

static void pass_on(struct cuda_copier *copier, const struct cuda_rows *rows)
{
    if (copier->method == GPU_COPY_BATCH)
        add_to_batch(copier, *rows);
    else if (copier->method == GPU_COPY_2D)
        add_to_strided(copier, rows);
    else
        for (uint32_t row = 0; row < rows->rows; row++)
            call_once(copier, row_of(rows, row));
}

void cuda_copier_add(struct cuda_copier *copier, const struct cuda_rows *rows)
{
    struct cuda_rows *growing = &copier->growing;
    bool is_solid = rows->rows == 1 || (rows->host_pitch == (int64_t)rows->bytes &&
                                        rows->device_pitch == (int64_t)rows->bytes);
    if (is_solid && growing->rows == 1 && rows->domain == growing->domain &&
        rows->host == growing->host + growing->bytes &&
        rows->device == growing->device + growing->bytes) {
        growing->bytes += rows->bytes * rows->rows;
        return;
    }
    if (growing->rows > 0)
        pass_on(copier, growing);
    *growing = *rows;
    if (is_solid) {
        growing->bytes *= rows->rows;
        growing->rows = 1;
    }
}

CUresult cuda_copier_flush(struct cuda_copier *copier, struct cuda_copy_counts *counts)
{
    if (copier->growing.rows > 0)
        pass_on(copier, &copier->growing);
    flush_batch(copier);
    flush_strided(copier);
    flush_loose(copier);
    CUresult result = copier->result;
    if (counts)
        *counts = copier->counts;
    copier->growing.rows = 0;
    copier->scratch_used_bytes = 0;
    copier->counts = (struct cuda_copy_counts){0};
    copier->result = CUDA_SUCCESS;
    return result;
}
