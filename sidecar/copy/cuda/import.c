/* Mapping an engine's GPU memory into this process, measuring it, and letting go of it. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "sidecar/copy/cuda/internal.h"

#define HANDLE_WAIT_NS (5 * SECOND)

/*
 * One close may unmap every open of a handle, so each is opened once and counted here. Its bytes
 * may also recur for other memory, such as a restarted engine's: the driver would then give the old
 * mapping again, so the newcomer waits until that has gone.
 */
struct ipc_mapping {
    struct region_spec spec;
    CUdeviceptr address;
    uint64_t bytes;
    uint32_t users; /* 0 while it is being opened or closed */
    LIST_ENTRY(ipc_mapping) link;
};

static struct ipc_mapping *find_mapping(const struct gpu *gpu, const struct region_spec *spec)
{
    struct ipc_mapping *mapping;
    LIST_FOREACH (mapping, &gpu->mappings, link) {
        if (memcmp(mapping->spec.handle, spec->handle, sizeof spec->handle) == 0)
            break;
    }
    return mapping;
}

/* An open mapping with one more user, or a new one with none, which the caller must open. */
static struct ipc_mapping *claim_mapping(struct gpu *gpu, const struct region_spec *spec,
                                         bool *is_new)
{
    struct gpus *gpus = gpu->gpus;
    int64_t deadline_ns = clock_now_ns() + HANDLE_WAIT_NS;
    struct ipc_mapping *mapping;
    bool in_time = true;
    pthread_mutex_lock(&gpus->lock);
    while (in_time && (mapping = find_mapping(gpu, spec)) &&
           (!mapping->users || memcmp(mapping->spec.owner, spec->owner, sizeof spec->owner) != 0))
        in_time = thread_wait_until(&gpus->changed, &gpus->lock, deadline_ns);
    *is_new = !mapping;
    if (!in_time) {
        mapping = NULL;
    } else if (mapping) {
        mapping->users++;
    } else if ((mapping = calloc(1, sizeof *mapping))) {
        mapping->spec = *spec;
        LIST_INSERT_HEAD(&gpu->mappings, mapping, link);
    }
    pthread_mutex_unlock(&gpus->lock);
    return mapping;
}

static void settle_mapping(struct gpu *gpu, struct ipc_mapping *mapping, bool is_open)
{
    pthread_mutex_lock(&gpu->gpus->lock);
    mapping->users = is_open;
    if (!is_open) {
        LIST_REMOVE(mapping, link);
        free(mapping);
    }
    pthread_cond_broadcast(&gpu->gpus->changed);
    pthread_mutex_unlock(&gpu->gpus->lock);
}

static int open_mapping(const struct cuda *cuda, struct ipc_mapping *mapping, struct error *error)
{
    CUipcMemHandle handle;
    CUdeviceptr base;
    size_t bytes;
    memcpy(&handle, mapping->spec.handle, sizeof handle);
    CUresult opened =
        cuda->cuIpcOpenMemHandle(&mapping->address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (cuda_check(cuda, opened, "cuIpcOpenMemHandle", error))
        return FAIL(error, EIO, "%s%s", error->text,
                    opened == CUDA_ERROR_INVALID_CONTEXT
                        ? "; it does so between equal PID numbers, so run kvringd in the host's "
                          "PID namespace"
                        : "");
    if (CUDA_TRY(cuda, error, cuMemGetAddressRange, &base, &bytes, mapping->address)) {
        cuda->cuIpcCloseMemHandle(mapping->address);
        return -EIO;
    }
    mapping->bytes = base + bytes - mapping->address;
    return 0;
}

/* A mapping keeps even a dead engine's memory allocated, and the end of this process frees it. */
static struct activity unmapping_for(const struct gpu *gpu, const char *instance)
{
    return (struct activity){gpu, "unmapping memory", instance, .has_timeout = true};
}

static void unimport_ipc(struct gpu *gpu, const struct region_spec *spec, const char *instance)
{
    struct activity activity = unmapping_for(gpu, instance);
    struct error error;
    pthread_mutex_lock(&gpu->gpus->lock);
    struct ipc_mapping *mapping = find_mapping(gpu, spec);
    bool last = mapping && --mapping->users == 0;
    pthread_mutex_unlock(&gpu->gpus->lock);
    if (!last)
        return;
    activity_begin(&activity);
    if (CUDA_TRY(&gpu->gpus->cuda, &error, cuIpcCloseMemHandle, mapping->address))
        gpu_give_up(gpu, error.text); /* or the engine's memory would stay allocated for good */
    activity_end(&activity);
    settle_mapping(gpu, mapping, false);
}

static int import_ipc(struct gpu *gpu, const struct region_spec *spec, const char *instance,
                      struct region *region, struct error *error)
{
    bool is_new;
    struct ipc_mapping *mapping = claim_mapping(gpu, spec, &is_new);
    if (!mapping)
        return FAIL(error, EIO, "an earlier engine's memory is still mapped under the same handle");
    int code = is_new ? open_mapping(&gpu->gpus->cuda, mapping, error) : 0;
    struct region measured = {mapping->address, mapping->bytes};
    if (is_new)
        settle_mapping(gpu, mapping, code == 0);
    if (code == 0 && measured.bytes < spec->bytes) {
        unimport_ipc(gpu, spec, instance);
        return FAIL(error, EINVAL, "it has %" PRIu64 " bytes, not the %" PRIu64 " claimed",
                    measured.bytes, spec->bytes);
    }
    *region = code ? (struct region){0} : measured;
    return code;
}

static void unmap_chunks(const struct gpu *gpu, const struct chunk_spec *chunks, uint32_t count,
                         const struct region *region, const char *instance)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    struct activity activity = unmapping_for(gpu, instance);
    activity_begin(&activity);
    for (uint32_t i = 0; i < count; i++)
        gpu_must(gpu, cuda->cuMemUnmap(region->address + chunks[i].offset, chunks[i].bytes),
                 "cuMemUnmap");
    cuda->cuMemAddressFree(region->address, region->bytes);
    activity_end(&activity);
}

/* The driver refuses to map more than an allocation has, which measures the chunk. */
static int map_chunk(const struct cuda *cuda, const struct chunk_spec *chunk, CUdeviceptr start,
                     const struct message *message, struct error *error)
{
    CUmemGenericAllocationHandle handle;
    if (chunk->fd >= message->fd_count)
        return FAIL(error, EINVAL, "a chunk came without its descriptor");
    if (CUDA_TRY(cuda, error, cuMemImportFromShareableHandle, &handle,
                 (void *)(intptr_t)message->fds[chunk->fd],
                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
        return -EIO;
    int code = CUDA_TRY(cuda, error, cuMemMap, start + chunk->offset, chunk->bytes, 0, handle, 0);
    cuda->cuMemRelease(handle); /* the mapping keeps the memory */
    return code;
}

static int import_vmm(const struct gpu *gpu, const struct attach_spec *spec,
                      const struct region_spec *wanted, const struct message *message,
                      struct region *region, struct error *error)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    const struct chunk_spec *chunks = spec->chunks + wanted->first_chunk;
    CUdeviceptr start;
    if (CUDA_TRY(cuda, error, cuMemAddressReserve, &start, wanted->bytes, 0, 0, 0))
        return -EIO;
    struct region reserved = {start, wanted->bytes};
    uint32_t mapped = 0;
    int code = 0;
    while (mapped < wanted->chunk_count &&
           (code = map_chunk(cuda, &chunks[mapped], start, message, error)) == 0)
        mapped++;
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                              .location.id = gpu->handle,
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (code == 0)
        code = CUDA_TRY(cuda, error, cuMemSetAccess, start, wanted->bytes, &access, 1);
    if (code != 0)
        unmap_chunks(gpu, chunks, mapped, &reserved, spec->instance);
    else
        *region = reserved;
    return code;
}

int gpu_import(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
               const struct message *message, struct region *region, struct error *error)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    const struct region_spec *wanted = &spec->regions[number];
    struct activity activity = {gpu, "mapping memory", spec->instance};
    CUstreamCaptureMode mode;
    if (cuda_enter(cuda, gpu->context, &mode, error))
        return -ENXIO;
    activity_begin(&activity);
    int code = wanted->kind == REGION_CUDA_IPC
                   ? import_ipc(gpu, wanted, spec->instance, region, error)
                   : import_vmm(gpu, spec, wanted, message, region, error);
    activity_end(&activity);
    if (code == -EIO)
        gpu_note_error(gpu, error);
    cuda_leave(cuda, mode);
    return code == -EIO ? -ENXIO : code;
}

void gpu_unimport(struct gpu *gpu, const struct attach_spec *spec, uint32_t number,
                  const struct region *region)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    const struct region_spec *held = &spec->regions[number];
    CUstreamCaptureMode mode;
    struct error error;
    if (cuda_enter(cuda, gpu->context, &mode, &error))
        gpu_give_up(gpu, error.text);
    if (held->kind == REGION_CUDA_IPC)
        unimport_ipc(gpu, held, spec->instance);
    else
        unmap_chunks(gpu, spec->chunks + held->first_chunk, held->chunk_count, region,
                     spec->instance);
    cuda_leave(cuda, mode);
}
