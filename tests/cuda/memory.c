/* Device memory is a memfd, reached through a hidden mapping; its device address maps nothing. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/cuda/stand_in.h"

#define MEMFD_NAME "stand-in-gpu"
#define READ_WRITE CU_MEM_ACCESS_FLAGS_PROT_READWRITE
#define HOST_PAGE_BYTES 4096

enum origin {
    ALLOCATED,
    OPENED,
    MAPPED,
    REGISTERED, /* host memory */
};

struct ipc_handle {
    int pid, fd, device;
};

struct range {
    enum origin origin;
    CUdeviceptr address;
    size_t bytes;
    char *hidden;
    int fd;
    int device;
    CUcontext context;
    CUmemAccess_flags access;
    struct physical *physical; /* that it maps */
    unsigned opens;            /* beyond the first */
    bool one_context;          /* registered, and not as portable */
    uint64_t inode;
    struct ipc_handle handle; /* that it was opened by */
    LIST_ENTRY(range) link;
};

/* What a CUmemGenericAllocationHandle points to. */
struct physical {
    int fd;
    int device;
    bool exportable;
    int64_t charged_bytes; /* 0 if it was imported */
    unsigned references;   /* handles and mappings */
};

static LIST_HEAD(, range) ranges;

static struct range *range_at(CUdeviceptr address, bool on_host)
{
    struct range *range;
    LIST_FOREACH (range, &ranges, link) {
        if ((range->origin == REGISTERED) == on_host && address - range->address < range->bytes)
            break;
    }
    return range;
}

static CUdeviceptr reserve(size_t bytes)
{
    /* With a gap after it, so that two allocations never continue each other. */
    char *start = mmap(NULL, bytes + 2 * GRANULARITY, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? 0 : round_up((uintptr_t)start, GRANULARITY);
}

static int create_memfd(size_t bytes)
{
    int fd = memfd_create(MEMFD_NAME, MFD_CLOEXEC);
    return ftruncate(fd, (off_t)bytes) == 0 ? fd : -1;
}

/* Takes the descriptor. */
static CUresult add(struct range wanted)
{
    struct stat file = {0};
    if (wanted.origin != REGISTERED) {
        if (!wanted.address || fstat(wanted.fd, &file) != 0 ||
            (size_t)file.st_size < wanted.bytes) {
            close(wanted.fd);
            return CUDA_ERROR_INVALID_VALUE;
        }
        wanted.hidden = mmap(NULL, wanted.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, wanted.fd, 0);
    }
    struct range *range = malloc(sizeof *range);
    *range = wanted;
    range->inode = file.st_ino;
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&ranges, range, link);
    if (range->physical)
        range->physical->references++;
    return unlock_with(CUDA_SUCCESS);
}

/* With the lock, as is the next. */
static void release(struct physical *physical)
{
    if (--physical->references > 0)
        return;
    budget_charge(physical->device, -physical->charged_bytes);
    close(physical->fd);
    free(physical);
}

static void discard(struct range *range)
{
    LIST_REMOVE(range, link);
    if (range->origin != REGISTERED) {
        munmap(range->hidden, range->bytes);
        close(range->fd);
    }
    if (range->origin == ALLOCATED)
        budget_charge(range->device, -(int64_t)range->bytes);
    if (range->physical)
        release(range->physical);
    free(range);
}

static CUresult remove_range(CUdeviceptr address, enum origin origin)
{
    pthread_mutex_lock(&lock);
    struct range *range = range_at(address, origin == REGISTERED);
    if (!range && origin == REGISTERED)
        return unlock_with(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    if (!range || range->address != address || range->origin != origin)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    if (range->opens > 0)
        range->opens--;
    else
        discard(range);
    return unlock_with(CUDA_SUCCESS);
}

static bool charge(int device, size_t bytes)
{
    pthread_mutex_lock(&lock);
    bool fits = bytes <= INT64_MAX && budget_charge(device, (int64_t)bytes);
    pthread_mutex_unlock(&lock);
    return fits;
}

/* A copy of the range around an address; its `bytes` is 0 if there is none. */
static struct range look_up(CUdeviceptr address)
{
    pthread_mutex_lock(&lock);
    const struct range *range = range_at(address, false);
    struct range copy = range ? *range : (struct range){0};
    pthread_mutex_unlock(&lock);
    return copy;
}

/* With the lock. */
static bool overlaps_any(CUdeviceptr address, size_t bytes, bool on_host)
{
    const struct range *range;
    LIST_FOREACH (range, &ranges, link) {
        if ((range->origin == REGISTERED) == on_host && range->address < address + bytes &&
            address < range->address + range->bytes)
            return true;
    }
    return false;
}

enum place place_of(CUdeviceptr address, size_t bytes, bool for_writing)
{
    const struct range *range = range_at(address, true);
    if (range && range->one_context && range->context != current_context())
        return PLACE_PAGEABLE;
    if (range)
        return address + bytes <= range->address + range->bytes &&
                       (!for_writing || range->access == READ_WRITE)
                   ? PLACE_REGISTERED
                   : PLACE_INVALID;
    if (!range_at(address, false)) {
        size_t before = address % HOST_PAGE_BYTES;
        bool is_mapped = msync((void *)(address - before), before + bytes, MS_ASYNC) == 0;
        return is_mapped && !overlaps_any(address, bytes, true) ? PLACE_PAGEABLE : PLACE_INVALID;
    }
    for (CUdeviceptr end = address + bytes; address < end;
         address = range->address + range->bytes) {
        range = range_at(address, false);
        if (!range || !range->access || (for_writing && range->access != READ_WRITE) ||
            range->device != current_context()->device)
            return PLACE_INVALID;
    }
    return PLACE_DEVICE;
}

/* Where the host reaches a side, for at most `*bytes`. NULL if its memory has gone. */
static char *reach(struct side side, size_t *bytes)
{
    if (side.place == PLACE_PAGEABLE)
        return (char *)side.address;
    const struct range *range = range_at(side.address, side.place == PLACE_REGISTERED);
    if (!range)
        return NULL;
    *bytes = MIN(*bytes, range->address + range->bytes - side.address);
    return range->hidden ? range->hidden + (side.address - range->address) : (char *)side.address;
}

bool move_bytes(struct work work)
{
    pthread_mutex_lock(&lock);
    for (size_t step; (step = work.bytes) > 0; work.bytes -= step) {
        char *to = reach(work.to, &step);
        const char *from = work.from.place ? reach(work.from, &step) : NULL;
        if (!to || (work.from.place && !from))
            break;
        if (from)
            memmove(to, from, step);
        else
            memset(to, work.value, step);
        work.to.address += step;
        work.from.address += step;
    }
    pthread_mutex_unlock(&lock);
    return work.bytes == 0;
}

/* ---- Plain allocations and their IPC handles ---- */

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    ENTER(true);
    CUcontext context = current_context();
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (!charge(context->device, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = reserve(bytes);
    return add((struct range){ALLOCATED, *address, bytes, NULL, create_memfd(bytes),
                              context->device, context, READ_WRITE});
}

CUresult cuMemFree(CUdeviceptr address)
{
    ENTER(true);
    return remove_range(address, ALLOCATED);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    ENTER(true);
    struct range range = look_up(address);
    if (base)
        *base = range.address;
    if (bytes)
        *bytes = range.bytes;
    return range.bytes ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static bool tell_attribute(CUpointer_attribute name, void *place, const struct range *range,
                           CUdeviceptr address)
{
    bool on_host = range->origin == REGISTERED;
    switch (name) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)place = range->context;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)place = on_host ? CU_MEMORYTYPE_HOST : range->bytes ? CU_MEMORYTYPE_DEVICE : 0;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)place = range->bytes ? ordinal_of(range->device) : -2;
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(bool *)place = range->bytes && range->origin == ALLOCATED;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(uint64_t *)place = range->inode;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
        *(bool *)place = false;
        break;
    case CU_POINTER_ATTRIBUTE_MAPPED:
        *(bool *)place = range->bytes;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *(CUdeviceptr *)place = range->bytes ? address : 0;
        break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        *(void **)place = on_host ? (void *)address : NULL;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)place = range->address;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)place = range->bytes;
        break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        *(uint64_t *)place = range->physical && range->physical->exportable
                                 ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                 : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *(CUmemoryPool *)place = NULL;
        break;
    default:
        return false;
    }
    return true;
}

CUresult
cuPointerGetAttributes(unsigned count,
                       CUpointer_attribute *names, // NOLINT(readability-non-const-parameter)
                       void **places, CUdeviceptr address)
{
    static const struct range unknown;
    ENTER(false);
    pthread_mutex_lock(&lock);
    const struct range *range = range_at(address, false);
    range = range ? range : range_at(address, true);
    for (unsigned i = 0; i < count; i++) {
        if (!tell_attribute(names[i], places[i], range ? range : &unknown, address))
            return unlock_with(CUDA_ERROR_INVALID_VALUE);
    }
    return unlock_with(CUDA_SUCCESS);
}

/* A handle names a descriptor, so its bytes recur once that number is used again. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    ENTER(true);
    struct range range = look_up(address);
    if (range.origin != ALLOCATED || range.address != address)
        return CUDA_ERROR_INVALID_VALUE;
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &(struct ipc_handle){getpid(), range.fd, range.device},
           sizeof(struct ipc_handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    ENTER(true);
    struct ipc_handle named;
    memcpy(&named, &handle, sizeof named);
    if (named.pid == getpid())
        return CUDA_ERROR_INVALID_CONTEXT;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || named.device != current_context()->device)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    struct range *open_already;
    LIST_FOREACH (open_already, &ranges, link) {
        if (open_already->origin == OPENED &&
            memcmp(&open_already->handle, &named, sizeof named) == 0) {
            open_already->opens++;
            *address = open_already->address;
            return unlock_with(CUDA_SUCCESS);
        }
    }
    pthread_mutex_unlock(&lock);

    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", named.pid, named.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fstat(fd, &file) != 0)
        return CUDA_ERROR_INVALID_HANDLE;
    *address = reserve((size_t)file.st_size);
    return add((struct range){OPENED, *address, (size_t)file.st_size, NULL, fd, named.device,
                              current_context(), READ_WRITE, .handle = named});
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    ENTER(true);
    return remove_range(address, OPENED);
}

/* ---- Virtual memory management ---- */

static CUresult make_physical(CUmemGenericAllocationHandle *handle, struct physical physical)
{
    if (physical.fd < 0)
        return CUDA_ERROR_INVALID_VALUE;
    physical.references = 1;
    *handle = (uintptr_t)memcpy(malloc(sizeof physical), &physical, sizeof physical);
    return CUDA_SUCCESS; // NOLINT(clang-analyzer-unix.Malloc): cuMemRelease() frees it
}

static int duplicate(int fd)
{
    return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    ENTER(false);
    int device = device_of(properties->location.id);
    if (flags || bytes == 0 || bytes % GRANULARITY)
        return CUDA_ERROR_INVALID_VALUE;
    if (device < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    if (!charge(device, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    bool exportable = properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return make_physical(
        handle, (struct physical){create_memfd(bytes), device, exportable, (int64_t)bytes});
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    ENTER(false);
    pthread_mutex_lock(&lock);
    const struct range *range = range_at((uintptr_t)address, false);
    if (!range || !range->physical)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    range->physical->references++;
    *handle = (uintptr_t)range->physical;
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    ENTER(false);
    const struct physical *physical = (const struct physical *)handle;
    if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !physical->exportable)
        return CUDA_ERROR_INVALID_VALUE;
    *(int *)fd = duplicate(physical->fd);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type)
{
    ENTER(false);
    int device = current_context() ? current_context()->device : device_of(0);
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_INVALID_VALUE;
    return make_physical(handle, (struct physical){duplicate((int)(intptr_t)fd), device});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(false);
    pthread_mutex_lock(&lock);
    release((struct physical *)handle);
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    ENTER(false);
    if (flags || bytes == 0 || (bytes | hint) % HOST_PAGE_BYTES || (alignment & (alignment - 1)))
        return CUDA_ERROR_INVALID_VALUE;
    *address = round_up(reserve(bytes + alignment), MAX(alignment, 1));
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes)
{
    ENTER(false);
    return look_up(address).bytes || munmap((void *)address, bytes) != 0 ? CUDA_ERROR_INVALID_VALUE
                                                                         : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    ENTER(false);
    struct physical *physical = (struct physical *)handle;
    pthread_mutex_lock(&lock);
    bool taken = overlaps_any(address, bytes, false);
    pthread_mutex_unlock(&lock);
    if (offset || flags || (address | bytes) % GRANULARITY || taken)
        return CUDA_ERROR_INVALID_VALUE;
    return add((struct range){MAPPED, address, bytes, NULL, duplicate(physical->fd),
                              physical->device, NULL, CU_MEM_ACCESS_FLAGS_PROT_NONE, physical});
}

/* With the lock: true for one or more whole mappings, end to end. */
static bool is_whole_mappings(CUdeviceptr address, size_t bytes)
{
    CUdeviceptr end = address + bytes;
    for (const struct range *range; address < end; address += range->bytes) {
        range = range_at(address, false);
        if (!range || range->origin != MAPPED || range->address != address)
            return false;
    }
    return bytes > 0 && address == end;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
    ENTER(false);
    pthread_mutex_lock(&lock);
    if (!is_whole_mappings(address, bytes))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    for (struct range *range = LIST_FIRST(&ranges), *next; range; range = next) {
        next = LIST_NEXT(range, link);
        if (range->origin == MAPPED && range->address - address < bytes)
            discard(range);
    }
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    ENTER(false);
    pthread_mutex_lock(&lock);
    if (count == 0 || !is_whole_mappings(address, bytes))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    for (const CUmemAccessDesc *wanted = access; wanted < access + count; wanted++) {
        struct range *range;
        LIST_FOREACH (range, &ranges, link) {
            if (range->origin != MAPPED || range->address - address >= bytes)
                continue;
            if (device_of(wanted->location.id) != range->device)
                return unlock_with(CUDA_ERROR_INVALID_DEVICE);
            range->access = wanted->flags;
        }
    }
    return unlock_with(CUDA_SUCCESS);
}

/* ---- Host memory ---- */

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags)
{
    ENTER(true);
    unsigned known = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                     CU_MEMHOSTREGISTER_IOMEMORY | CU_MEMHOSTREGISTER_READ_ONLY;
    if (bytes == 0 || flags & ~known)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    bool taken = overlaps_any((uintptr_t)start, bytes, true);
    pthread_mutex_unlock(&lock);
    if (taken)
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    return add((struct range){
        REGISTERED, (uintptr_t)start, bytes, .device = current_context()->device,
        .context = current_context(), .one_context = !(flags & CU_MEMHOSTREGISTER_PORTABLE),
        .access =
            flags & CU_MEMHOSTREGISTER_READ_ONLY ? CU_MEM_ACCESS_FLAGS_PROT_READ : READ_WRITE});
}

CUresult cuMemHostUnregister(void *start)
{
    ENTER(true);
    return remove_range((uintptr_t)start, REGISTERED);
}
