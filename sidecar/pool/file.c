#include "sidecar/pool/file.h"

#include <sys/mman.h>

#include "base/file_lock.h"
#include "base/log.h"
#include "base/units.h"
#include "shmipc/protocol.h"
#include "sidecar/pool/reshape.h"

/* Each step leaves a file that the next start recognises as ours and as not laid out. */
static int start_empty(struct pool *pool, struct pool_file *file, struct error *error)
{
    int code = pool_map(pool, file, POOL_PAGES_OFFSET, error);
    if (code != 0)
        return code;
    if (fallocate(pool->fd, 0, 0, sizeof(struct pool_front)) != 0)
        return FAIL_ERRNO(error, "cannot create the pool in %s", file->path);
    front_clear(pool_front(pool));
    struct pool_layout layout = file->contents.layout = layout_for(pool->page_count);
    if ((code = pool_map(pool, file, layout_end(layout), error)) != 0 ||
        (code = pool_punch(pool, file, POOL_PAGES_OFFSET, layout_end(layout), error)) != 0)
        return code;
    front_write(pool_front(pool), layout);
    return 0;
}

/* Mapping without MAP_NORESERVE has hugetlbfs set the pages aside, or say that it cannot. */
static int reserve_huge_pages(const struct pool *pool, const struct pool_file *file,
                              struct error *error)
{
    uint64_t bytes = in_whole_pages(file, file->contents.layout.table_offset);
    void *probe = mmap(NULL, bytes, PROT_READ, MAP_SHARED, pool->fd, 0);
    if (probe == MAP_FAILED)
        return FAIL_ERRNO(error, "--pool-file %s needs %s of huge pages; raise vm.nr_hugepages",
                          file->path, units_format_size(bytes).text);
    munmap(probe, bytes);
    return 0;
}

static void report_damage(const struct pool_file *file)
{
    bool is_lost = file->contents.state == POOL_UNREADABLE;
    if (file->is_truncated)
        log_warning("%s was cut short to %s, so %s. Keep other programs away from it", file->path,
                    units_format_size((uint64_t)file->status.st_size).text,
                    is_lost ? "the pool starts empty" : "some of its blocks may be lost");
    else if (is_lost)
        log_warning("%s was cut short or extended, or its header is damaged, so the pool starts "
                    "empty. Keep other programs away from it",
                    file->path);
    else if (file->contents.is_damaged && file->contents.state == POOL_PRESENT)
        log_warning("a copy of the header of %s was torn or damaged, and is written anew",
                    file->path);
}

static int lay_out(struct pool *pool, struct pool_file *file, struct error *error)
{
    if (file->contents.state < POOL_OF_0_1)
        return start_empty(pool, file, error);
    int code = file->contents.state == POOL_OF_0_1 ? pool_migrate(pool, file, error) : 0;
    return code ? code : pool_resize(pool, file, error);
}

static bool back_learnt(void *context, uint64_t offset, uint64_t bytes)
{
    const struct pool *pool = context;
    return fallocate(pool->fd, 0, (off_t)(POOL_LEARNT_OFFSET + offset), (off_t)bytes) == 0;
}

void pool_mark_devices(struct pool *pool, bool in_use)
{
    if (pool->config.file)
        pool_front(pool)->devices_in_use = in_use;
}

int pool_file_open(struct pool *pool, struct error *error)
{
    struct pool_file file = {.path = pool->config.file};
    int code = inspect_file_system(&file, error);
    if (code != 0)
        return code;
    pool->on_hugetlb = file.on_hugetlb;
    pool->fd = open(file.path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (pool->fd < 0)
        return FAIL_ERRNO(error, "cannot open --pool-file %s", file.path);
    /* A dead process gives its locks back before its memory, so the room is looked at again. */
    if ((code = file_lock_after_predecessor(pool->fd, file.path, error)) != 0 ||
        (code = inspect_file_system(&file, error)) != 0 ||
        (code = inspect_file(&file, pool->fd, pool->page_count, error)) != 0)
        return code;
    if (file.devices_were_in_use) {
        log_info("%s: waiting for the last process's GPU and RDMA copies to land", file.path);
        clock_sleep(DEVICE_GRACE_NS);
    }
    report_damage(&file);
    if ((code = lay_out(pool, &file, error)) != 0)
        return code;
    pool_mark_devices(pool, false);
    pool->table = pool_table_at(&pool->table_backing, pool, file.contents.layout.table_offset);
    pool->learnt = (struct learnt_memory){pool->mapping + POOL_LEARNT_OFFSET, back_learnt, pool};
    return pool->on_hugetlb ? reserve_huge_pages(pool, &file, error) : 0;
}
