#include "sidecar/pool/inspect.h"

#include <libgen.h>
#include <linux/magic.h>

#include "base/fd.h"
#include "base/file_lock.h"
#include "base/sysfs.h"
#include "base/text.h"
#include "base/units.h"

int inspect_file_system(struct pool_file *file, struct error *error)
{
    char copy[PATH_MAX];
    text_copy(copy, sizeof copy, file->path);
    const char *folder = dirname(copy);
    bool exists = statfs(file->path, &file->system) == 0;
    if (!exists && (errno != ENOENT || statfs(folder, &file->system) != 0))
        return FAIL_ERRNO(error, "--pool-file %s: cannot use its folder", file->path);
    file->on_hugetlb = file->system.f_type == HUGETLBFS_MAGIC;
    if (file->system.f_type != TMPFS_MAGIC && !file->on_hugetlb)
        return FAIL(error, EINVAL,
                    "--pool-file %s is not on tmpfs or hugetlbfs, so it could be stale after a "
                    "reboot; put it in a folder such as /dev/shm",
                    file->path);
    if (!exists && faccessat(AT_FDCWD, folder, W_OK | X_OK, AT_EACCESS) != 0)
        return FAIL_ERRNO(error, "--pool-file %s: cannot create a file in its folder", file->path);
    return 0;
}

/* ---- Room ---- */

/* On hugetlbfs the pages are reserved too, and the file system counts them before they are touched.
 */
static uint64_t held_bytes(const struct pool_file *file)
{
    bool has_reserved = file->on_hugetlb && file->contents.state >= POOL_OF_0_1;
    return MAX((uint64_t)file->status.st_blocks * S_BLKSIZE,
               has_reserved ? layout_for(file->contents.layout.page_count).table_offset : 0);
}

/* The most that the file takes on its way to a pool of that size, and once all pages are backed. */
static uint64_t needed_bytes(const struct pool_file *file, uint32_t page_count)
{
    struct pool_layout present = file->contents.layout, wanted = layout_for(page_count);
    uint64_t table = table_backed_bytes(page_count, 1), held = held_bytes(file);
    if (file->contents.state < POOL_OF_0_1)
        return wanted.table_offset + table;
    uint64_t held_table = held - MIN(held, layout_for(present.page_count).table_offset);
    if (file->contents.state == POOL_OF_0_1) {
        uint64_t extras = round_up(held_table / sizeof(union slot) * sizeof(struct block_extra) + 1,
                                   TABLE_STEP_BYTES);
        held_table += extras;
        held += extras;
    }
    table = MAX(table, MIN(held_table, table_bytes(page_count)));
    if (layout_equal(present, wanted))
        return wanted.table_offset + table;
    /* The old table stays until the new one is whole. */
    bool goes_aside = !layout_equal(layout_next(present, wanted), wanted);
    return MAX(wanted.table_offset + table * (goes_aside ? 2 : 1), held + table);
}

static int64_t huge_page_count(const struct pool_file *file, const char *name)
{
    return sysfs_number(-1, "/sys/kernel/mm/hugepages/hugepages-%lldkB/%s_hugepages",
                        (long long)file->system.f_bsize / 1024, name);
}

static int check_huge_pages(const struct pool_file *file, uint64_t needed, struct error *error)
{
    int64_t count = huge_page_count(file, "free");
    if (count < 0)
        return 0;
    count -= huge_page_count(file, "resv");
    count += MAX(huge_page_count(file, "nr_overcommit") - huge_page_count(file, "surplus"), 0);
    uint64_t room = (uint64_t)MAX(count, 0) * (uint64_t)file->system.f_bsize + held_bytes(file);
    if (room < needed)
        return FAIL(error, ENOSPC,
                    "--pool-file %s needs %s of huge pages, and %s are to be had; raise "
                    "vm.nr_hugepages or lower --pool-size",
                    file->path, units_format_size(needed).text, units_format_size(room).text);
    return 0;
}

/* Pages are backed later, and touching one that the file system cannot give would be SIGBUS. */
static int check_room(const struct pool_file *file, uint32_t page_count, struct error *error)
{
    uint64_t needed = in_whole_pages(file, needed_bytes(file, page_count));
    uint64_t room = file->system.f_bavail * (uint64_t)file->system.f_bsize + held_bytes(file);
    bool shrinks =
        file->contents.state >= POOL_OF_0_1 && file->contents.layout.page_count > page_count;
    if (file->system.f_blocks > 0 && room < needed)
        return FAIL(error, ENOSPC,
                    "--pool-file %s needs %s%s, and its file system has room for %s; %s",
                    file->path, units_format_size(needed).text, shrinks ? " while it shrinks" : "",
                    units_format_size(room).text,
                    shrinks ? "enlarge the file system, or remove the file to start empty"
                            : "lower --pool-size or enlarge the file system");
    return file->on_hugetlb ? check_huge_pages(file, needed, error)
                            : memory_limit_check(page_count * PAGE_BYTES, error);
}

/* ---- Contents ---- */

static int read_contents(struct pool_file *file, int fd, struct error *error)
{
    struct pool_front front = {0};
    struct pool_contents *contents = &file->contents;
    if (fstat(fd, &file->status) != 0)
        return FAIL_ERRNO(error, "cannot read %s", file->path);
    if (!S_ISREG(file->status.st_mode))
        return FAIL(error, EINVAL, "--pool-file %s is not a regular file; choose another path",
                    file->path);
    if (pread(fd, &front, sizeof front, 0) < 0)
        return FAIL_ERRNO(error, "cannot read %s", file->path);
    uint64_t bytes = (uint64_t)file->status.st_size;
    int code =
        front_read(&front, bytes, (uint64_t)file->system.f_bsize, file->path, contents, error);
    file->devices_were_in_use = front.devices_in_use;
    file->is_truncated = contents->state == POOL_PRESENT && bytes < layout_end(contents->layout);
    if (file->is_truncated && bytes <= layout_slots_end(contents->layout))
        contents->state = POOL_UNREADABLE;
    return code;
}

int inspect_file(struct pool_file *file, int fd, uint32_t page_count, struct error *error)
{
    int code = fd < 0 ? 0 : read_contents(file, fd, error);
    return code ? code : check_room(file, page_count, error);
}

/* ---- Before a start ---- */

/* A killed process keeps its lock for a moment. */
static bool is_in_use(int fd)
{
    for (int64_t deadline_ns = clock_now_ns() + PREDECESSOR_EXIT_NS;;
         clock_sleep(5 * MILLISECOND)) {
        struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
        if (fcntl(fd, F_GETLK, &whole) != 0 || whole.l_type == F_UNLCK)
            return false;
        if (clock_now_ns() >= deadline_ns)
            return true;
    }
}

int pool_check_file(const struct pool_config *config, bool may_be_in_use, struct error *error)
{
    struct pool_file file = {.path = config->file};
    int code = inspect_file_system(&file, error);
    if (code != 0)
        return code;
    int fd = open(file.path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0 && errno != ENOENT)
        return FAIL_ERRNO(error, "cannot open --pool-file %s", file.path);
    if (fd >= 0 && !may_be_in_use && is_in_use(fd))
        code = FAIL(error, EADDRINUSE,
                    "another kvringd is using %s; stop it or choose another path", file.path);
    else
        code = inspect_file(&file, fd, (uint32_t)(config->bytes / PAGE_BYTES), error);
    fd_close(&fd);
    return code;
}
