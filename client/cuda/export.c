/* From GPU addresses to regions that the sidecar can import: IPC handles, or VMM chunks by fd. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "client/cuda/internal.h"

/* The addresses that a run touches in all its blocks. */
struct reach {
    uint64_t start, end;
    struct run_spec *run;
};

struct exporting {
    struct device *device;
    struct attach_spec *wire;
    uint32_t first_fd;
    uint64_t region_start; /* of the last region */
    bool unshareable;      /* the runs are still checked against their allocations */
    struct error *error;
};

void device_close_chunks(struct device *device)
{
    while (device->chunk_fd_count > 0)
        close(device->chunk_fds[--device->chunk_fd_count]);
    free(device->chunk_fds);
    device->chunk_fds = NULL;
}

/* Handle bytes can repeat between processes; with this the sidecar tells their owners apart. */
static uint64_t process_token(void)
{
    static _Atomic uint64_t token;
    uint64_t none = 0;
    uint64_t fresh = 0;
    if (!token && getrandom(&fresh, sizeof fresh, 0) == sizeof fresh)
        atomic_compare_exchange_strong(&token, &none, fresh);
    return token + (uint64_t)getpid();
}

static void give_up_sharing(struct exporting *exporting, const struct error *reason)
{
    if (!exporting->unshareable)
        *exporting->error = *reason;
    exporting->unshareable = true;
}

static void export_handle(struct exporting *exporting, struct region_spec *region,
                          uint64_t buffer_id)
{
    CUipcMemHandle handle = {0};
    struct error error;
    _Static_assert(sizeof handle == sizeof region->handle, "the protocol carries a whole handle");
    if (CUDA_TRY(&exporting->device->cuda, &error, cuIpcGetMemHandle, &handle,
                 exporting->region_start))
        give_up_sharing(exporting, &error);
    else
        memcpy(region->handle, &handle, sizeof handle);
    region->owner[0] = process_token();
    region->owner[1] = buffer_id;
}

static int export_fd(const struct cuda *cuda, uint64_t address, int *fd, struct error *error)
{
    CUmemGenericAllocationHandle handle;
    if (CUDA_TRY(cuda, error, cuMemRetainAllocationHandle, &handle, (void *)address))
        return FAIL(error, EIO,
                    "the GPU memory is managed or pooled, and has no handle to share: %s",
                    error->text);
    int code = CUDA_TRY(cuda, error, cuMemExportToShareableHandle, fd, handle,
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cuda->cuMemRelease(handle);
    if (code != 0)
        return FAIL(error, EIO, "the GPU memory is VMM that cannot be exported as a descriptor: %s",
                    error->text);
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return 0;
}

static void export_chunk(struct exporting *exporting, struct region_spec *region, uint64_t bytes)
{
    struct device *device = exporting->device;
    struct attach_spec *wire = exporting->wire;
    struct error error = {"the GPU memory has more VMM chunks than can be shared"};
    if (exporting->unshareable || wire->chunk_count == MAX_CHUNKS ||
        export_fd(&device->cuda, exporting->region_start + region->bytes,
                  &device->chunk_fds[device->chunk_fd_count], &error)) {
        give_up_sharing(exporting, &error);
        return;
    }
    wire->chunks[wire->chunk_count++] =
        (struct chunk_spec){.fd = exporting->first_fd + device->chunk_fd_count++,
                            .offset = region->bytes,
                            .bytes = bytes};
    region->chunk_count++;
}

/* For VMM memory the driver gives the one mapped chunk around an address. */
static bool allocation_at(const struct cuda *cuda, uint64_t address, uint64_t *start,
                          uint64_t *bytes)
{
    CUdeviceptr base;
    size_t size;
    if (cuda->cuMemGetAddressRange(&base, &size, address) != CUDA_SUCCESS)
        return false;
    *start = base;
    *bytes = size;
    return true;
}

static bool begin_region(struct exporting *exporting, uint64_t address)
{
    const struct cuda *cuda = &exporting->device->cuda;
    struct attach_spec *wire = exporting->wire;
    uint64_t bytes;
    if (!allocation_at(cuda, address, &exporting->region_start, &bytes))
        return false;
    if (wire->region_count == MAX_REGIONS) {
        give_up_sharing(exporting, &(struct error){"the GPU memory lies in too many allocations"});
        wire->region_count--;
    }
    struct pointer_facts facts = device_pointer_facts(cuda, address);
    struct region_spec *region = &wire->regions[wire->region_count++];
    *region = (struct region_spec){.kind = REGION_CUDA_VMM, .first_chunk = wire->chunk_count};
    if (facts.ipc_capable) {
        *region = (struct region_spec){.kind = REGION_CUDA_IPC, .bytes = bytes};
        export_handle(exporting, region, facts.buffer_id);
    }
    return true;
}

/* Runs come in order of address, so each lies in the last region, extends it, or begins one. */
static bool place(struct exporting *exporting, struct reach reach)
{
    struct attach_spec *wire = exporting->wire;
    if ((wire->region_count == 0 ||
         reach.start >= exporting->region_start + wire->regions[wire->region_count - 1].bytes) &&
        !begin_region(exporting, reach.start))
        return false;
    struct region_spec *region = &wire->regions[wire->region_count - 1];
    for (uint64_t end; (end = exporting->region_start + region->bytes) < reach.end;) {
        uint64_t start;
        uint64_t bytes;
        if (region->kind != REGION_CUDA_VMM ||
            !allocation_at(&exporting->device->cuda, end, &start, &bytes) || start != end)
            return false;
        export_chunk(exporting, region, bytes);
        region->bytes += bytes;
    }
    reach.run->region = wire->region_count - 1;
    reach.run->offset -= exporting->region_start;
    return true;
}

static int lower_first(const void *left, const void *right)
{
    uint64_t left_start = ((const struct reach *)left)->start;
    uint64_t right_start = ((const struct reach *)right)->start;
    return (left_start > right_start) - (left_start < right_start);
}

static int place_all(struct exporting *exporting, struct reach *reaches)
{
    struct attach_spec *wire = exporting->wire;
    uint32_t count = 0;
    bool inside = true;
    for (const struct group_spec *group = wire->groups; group < wire->groups + wire->group_count;
         group++) {
        for (struct run_spec *run = group->runs; run < group->runs + group->run_count; run++) {
            int64_t low;
            int64_t high;
            inside &= run_reach(run, group->block_count, &low, &high);
            reaches[count++] =
                (struct reach){run->offset + (uint64_t)low, run->offset + (uint64_t)high, run};
        }
    }
    qsort(reaches, count, sizeof *reaches, lower_first);
    for (uint32_t i = 0; inside && i < count; i++)
        inside = place(exporting, reaches[i]);
    if (!inside)
        return FAIL(exporting->error, ERANGE,
                    "a run leaves its GPU allocation; check its start, strides and length");
    return exporting->unshareable ? -ENOTSUP : 0;
}

int device_export(struct device *device, struct attach_spec *wire, int *fds, uint32_t *fd_count,
                  struct error *error)
{
    const struct cuda *cuda = &device->cuda;
    struct exporting exporting = {device, wire, *fd_count, .error = error};
    CUstreamCaptureMode mode;
    if (CUDA_TRY(cuda, error, cuDeviceGetUuid, (CUuuid *)wire->gpu, device->handle) ||
        cuda_enter(cuda, device->context, &mode, error))
        return -EIO;
    struct reach *reaches = calloc(wire->run_count, sizeof *reaches);
    device->chunk_fds = calloc(MAX_CHUNKS, sizeof *device->chunk_fds);
    int code = reaches && device->chunk_fds ? place_all(&exporting, reaches) : FAIL_MEMORY(error);
    cuda_leave(cuda, mode);
    free(reaches);
    if (code != 0)
        device_close_chunks(device);
    for (uint32_t i = 0; i < device->chunk_fd_count; i++)
        fds[(*fd_count)++] = device->chunk_fds[i];
    return code;
}
