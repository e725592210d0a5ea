#include "sidecar/pool/memory.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"

#define BACKING_RETRY_NS SECOND
#define LAST_WORDS_SECONDS 3

/* ---- Faults ---- */

static struct pool *_Atomic watched;
static struct sigaction earlier_action;

static const char *remedy(const struct pool *pool)
{
    return pool->on_hugetlb ? "raise vm.nr_hugepages or the mount's size, or lower --pool-size"
                            : "enlarge it (mount -o remount,size=...), remove other files from it, "
                              "or lower --pool-size";
}

static void explain_fault(const struct pool *pool, int code)
{
    struct stat status;
    if (fstat(pool->fd, &status) == 0 && (uint64_t)status.st_size < pool->mapping_bytes)
        log_error("--pool-file %s was cut short to %s while it was in use, so kvringd stops. Keep "
                  "other programs away from it, and start kvringd again",
                  pool->config.file, units_format_size((uint64_t)status.st_size).text);
    else if (code == BUS_MCEERR_AR)
        log_error("the memory of --pool-file %s has a hardware error, so kvringd stops. Remove the "
                  "file, and see the kernel's log (dmesg)",
                  pool->config.file);
    else
        log_error("the file system of --pool-file %s is full, so kvringd stops; %s",
                  pool->config.file, remedy(pool));
}

/*
 * The fault is the thread's own, in the middle of a copy or a change of the table, where it holds
 * no lock of the log's. Should it all the same, the alarm ends the process.
 */
// NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c)
static void end_on_fault(int number, siginfo_t *info, void *context)
{
    static atomic_flag is_ending = ATOMIC_FLAG_INIT;
    const struct pool *pool = watched;
    (void)context;
    if (!pool || info->si_code <= 0 ||
        (uintptr_t)info->si_addr - (uintptr_t)pool->mapping >= pool->mapping_bytes) {
        sigaction(number, &earlier_action, NULL);
        raise(number);
        return;
    }
    while (atomic_flag_test_and_set(&is_ending))
        pause();
    alarm(LAST_WORDS_SECONDS);
    explain_fault(pool, info->si_code);
    log_stop_writer();
    _exit(EXIT_FAILURE);
}
// NOLINTEND(bugprone-signal-handler,cert-sig30-c)

/* ---- Mapping ---- */

void pool_unmap(struct pool *pool)
{
    if (watched == pool) {
        sigaction(SIGBUS, &earlier_action, NULL);
        watched = NULL;
    }
    if (pool->mapping)
        munmap(pool->mapping, pool->mapping_bytes);
    pool->pages = pool->mapping = NULL;
}

int pool_map(struct pool *pool, const struct pool_file *file, uint64_t bytes, struct error *error)
{
    bytes = in_whole_pages(file, bytes);
    if (pool->mapping && pool->mapping_bytes == bytes)
        return 0;
    pool_unmap(pool);
    if (ftruncate(pool->fd, (off_t)bytes) != 0)
        return FAIL_ERRNO(error, "cannot make --pool-file %s %s long", file->path,
                          units_format_size(bytes).text);
    char *mapping = pool->on_hugetlb ? mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                                            MAP_SHARED | MAP_NORESERVE, pool->fd, 0)
                                     : mapping_share(pool->fd, 0, bytes);
    if (!mapping || mapping == MAP_FAILED)
        return FAIL_ERRNO(error, "cannot map %s", file->path);
    pool->mapping = mapping;
    pool->mapping_bytes = bytes;
    pool->pages = mapping + POOL_PAGES_OFFSET;
    if (!watched) {
        watched = pool;
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = end_on_fault, .sa_flags = SA_SIGINFO},
                  &earlier_action);
    }
    return 0;
}

int pool_punch(struct pool *pool, const struct pool_file *file, uint64_t start, uint64_t end,
               struct error *error)
{
    uint64_t first = MIN(in_whole_pages(file, start), end);
    uint64_t last = MAX(round_down(end, (uint64_t)file->system.f_bsize), first);
    if (last > first && fallocate(pool->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                  (off_t)first, (off_t)(last - first)) != 0)
        return FAIL_ERRNO(error, "cannot free a part of %s", file->path);
    memset(pool->mapping + start, 0, first - start);
    memset(pool->mapping + last, 0, end - last);
    return 0;
}

/* ---- The table ---- */

/* It fails, where a plain touch would raise SIGBUS, if the file system has filled up. */
static bool back_table(void *context, uint64_t offset, uint64_t bytes)
{
    struct table_backing *backing = context;
    const struct pool *pool = backing->pool;
    if (backing->retry_ns && clock_now_ns() < backing->retry_ns)
        return false;
    if (mapping_prefault(pool->mapping + backing->offset + offset, bytes,
                         pool->config.huge_pages && !pool->on_hugetlb) >= 0) {
        backing->retry_ns = 0;
        return true;
    }
    backing->retry_ns = clock_now_ns() + BACKING_RETRY_NS;
    log_warning("the table in --pool-file %s cannot grow, so the pool holds fewer blocks than it "
                "has pages for. The table takes up to %s, and its file system is full; %s",
                pool->config.file, units_format_size(table_bytes(pool->page_count)).text,
                remedy(pool));
    return false;
}

struct table_memory pool_table_at(struct table_backing *backing, struct pool *pool, uint64_t offset)
{
    *backing = (struct table_backing){pool, offset};
    return (struct table_memory){(struct table_image *)(pool->mapping + offset), back_table,
                                 backing, .is_sealed = true};
}
