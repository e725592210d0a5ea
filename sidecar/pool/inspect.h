/* Finding out, without changing anything, what a pool file holds and whether a start can use it. */
#pragma once

#include <sys/stat.h>
#include <sys/vfs.h>

#include "sidecar/pool/format.h"
#include "sidecar/pool/pool.h"

struct pool_file {
    const char *path;
    struct statfs system;
    bool on_hugetlb;
    struct stat status; /* zero if there is no file yet */
    struct pool_contents contents;
    bool is_truncated, devices_were_in_use;
};

/* Sets `system` and `on_hugetlb`. */
int inspect_file_system(struct pool_file *file, struct error *error);

/* Then the rest, for a pool of so many pages. `fd` is -1 if there is no file yet. */
int inspect_file(struct pool_file *file, int fd, uint32_t page_count, struct error *error);

/* hugetlbfs sizes and maps only in whole pages of its own. */
static inline uint64_t in_whole_pages(const struct pool_file *file, uint64_t bytes)
{
    return round_up(bytes, (uint64_t)file->system.f_bsize);
}
