#include "sidecar/copy/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/mapping.h"
#include "sidecar/copy/gpu.h"

#define WARM_STEP_BYTES (32 * MIB)

/*
 * Touching a page that the client has cut off would kill the sidecar with SIGBUS. The seal rules
 * out truncation; on hugetlbfs a punched hole could do the same, so only tmpfs will do.
 */
static int map_host_region(struct region *region, int fd, uint64_t bytes, struct error *error)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &system) != 0 ||
        system.f_type != TMPFS_MAGIC)
        return FAIL(error, EINVAL, "it is not a memfd sealed against shrinking; use kvr_alloc()");
    if (fstat(fd, &file) != 0 || (uint64_t)file.st_size < bytes)
        return FAIL(error, EINVAL, "it is shorter than the %" PRIu64 " bytes claimed", bytes);
    void *start = mapping_share(fd, 0, bytes);
    if (!start)
        return FAIL_ERRNO(error, "its %" PRIu64 " bytes cannot be mapped", bytes);
    madvise(start, bytes, MADV_DONTDUMP);
    *region = (struct region){(uintptr_t)start, bytes};
    return 0;
}

static int open_region(struct layout *layout, uint32_t number, const struct message *message,
                       struct error *error)
{
    const struct region_spec *spec = &layout->spec->regions[number];
    if (layout->gpu)
        return gpu_import(layout->gpu, layout->spec, number, message, &layout->regions[number],
                          error);
    if (spec->fd >= message->fd_count)
        return FAIL(error, EINVAL, "it came without a descriptor");
    return map_host_region(&layout->regions[number], message->fds[spec->fd], spec->bytes, error);
}

int layout_open(struct layout *layout, const struct attach_spec *spec, struct gpu *gpu,
                const struct message *message, struct error *error)
{
    *layout = (struct layout){
        .spec = spec,
        .regions = calloc(spec->region_count + 1, sizeof *layout->regions),
        .layer_count = attach_layer_count(spec),
        .gpu = gpu,
    };
    if (!layout->regions)
        return FAIL_MEMORY(error);
    for (uint32_t i = 0; i < spec->region_count; i++) {
        int code = open_region(layout, i, message, error);
        if (code != 0) {
            layout_close(layout);
            return FAIL(error, -code, "kvringd cannot map region %u: %s", i, error->text);
        }
    }
    if (gpu && !(layout->gpu_profile = gpu_profile_open(layout))) {
        layout_close(layout);
        return FAIL_MEMORY(error);
    }
    return 0;
}

void layout_close(struct layout *layout)
{
    if (layout->gpu_profile)
        gpu_profile_close(layout->gpu_profile);
    layout->gpu_profile = NULL;
    for (uint32_t i = 0; layout->regions && layout->regions[i].bytes; i++) {
        if (layout->gpu)
            gpu_unimport(layout->gpu, layout->spec, i, &layout->regions[i]);
        else
            munmap((void *)layout->regions[i].address, layout->regions[i].bytes);
    }
    free(layout->regions);
    layout->regions = NULL;
}

bool layout_warm(const struct layout *layout, uint64_t *done_bytes)
{
    uint64_t offset = *done_bytes;
    for (const struct region *region = layout->regions; region->bytes && !layout->gpu; region++) {
        if (offset < region->bytes) {
            uint64_t bytes = MIN(region->bytes - offset, WARM_STEP_BYTES);
            mapping_adopt_resident((void *)(region->address + offset), bytes);
            *done_bytes += bytes;
            return true;
        }
        offset -= region->bytes;
    }
    return false;
}

uint64_t layout_mapped_bytes(const struct layout *layout)
{
    uint64_t bytes = 0;
    for (const struct region *region = layout->regions; region->bytes; region++)
        bytes += region->bytes;
    return bytes;
}
