#include "sidecar/pool/pool.h"

#include <errno.h>
#include <inttypes.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/mapping.h"
#include "base/thread.h"
#include "base/units.h"
#include "sidecar/pool/file.h"
#include "sidecar/pool/memory.h"
#include "sidecar/pool/memory_limit.h"
#include "sidecar/pool/worker.h"

#define SLAB_TIMEOUT_NS (10 * SECOND)
#define MEMFD_NAME "kvring-pool"
#define MEMFD_HUGE_2MIB (MFD_HUGETLB | 21U << 26)
#define PROGRESS_EVERY_NS (5 * SECOND)

/* Mapping once reserves them for the file. */
int pool_create_on_hugetlb(uint64_t bytes)
{
    struct error ignored;
    int fd = mapping_create_sealed(MEMFD_NAME, bytes, MEMFD_HUGE_2MIB, &ignored);
    void *probe = fd < 0 ? MAP_FAILED : mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, 0);
    if (probe == MAP_FAILED)
        fd_close(&fd);
    else
        munmap(probe, bytes);
    return fd < 0 ? -1 : fd;
}

static int open_anonymous(struct pool *pool, struct error *error)
{
    pool->mapping_bytes = round_up(pool_bytes(pool), HUGE_PAGE_BYTES);
    if (pool->config.huge_pages)
        pool->fd = pool_create_on_hugetlb(pool->mapping_bytes);
    pool->on_hugetlb = pool->fd >= 0;
    if (!pool->on_hugetlb) {
        int code = memory_limit_check(pool_bytes(pool), error);
        pool->fd = code ? code : mapping_create_sealed(MEMFD_NAME, pool->mapping_bytes, 0, error);
        if (pool->fd < 0)
            return pool->fd;
    }
    pool->pages = pool->mapping = mapping_share(pool->fd, 0, pool->mapping_bytes);
    pool->table.image = mapping_reserve(table_bytes(pool->page_count));
    if (!pool->mapping || !pool->table.image)
        return FAIL_ERRNO(error, "cannot map a pool of %s",
                          units_format_size(pool_bytes(pool)).text);
    madvise(pool->table.image, table_bytes(pool->page_count), MADV_HUGEPAGE);
    return 0;
}

static void place_slabs(struct pool *pool)
{
    pool->zone_count = 0;
    for (int node = 0; numa_available() == 0 && node <= numa_max_node(); node++) {
        /* A node without processors is a device's memory, or a slower tier. */
        struct bitmask *cpus = numa_allocate_cpumask();
        if (numa_bitmask_isbitset(numa_all_nodes_ptr, (unsigned)node) &&
            numa_node_to_cpus(node, cpus) == 0 && numa_bitmask_weight(cpus) > 0 &&
            pool->zone_count < MAX_ZONES)
            pool->nodes[pool->zone_count++] = node;
        numa_free_cpumask(cpus);
    }
    pool->zone_count = MAX(pool->zone_count, 1);
    for (uint64_t at = 0; pool->zone_count > 1 && at < pool_bytes(pool); at += SLAB_BYTES) {
        struct bitmask *mask = numa_allocate_nodemask();
        numa_bitmask_setbit(mask, (unsigned)pool->nodes[at / SLAB_BYTES % pool->zone_count]);
        if (mbind(pool->pages + at,
                  MIN(SLAB_BYTES, round_up(pool_bytes(pool) - at, HUGE_PAGE_BYTES)), MPOL_PREFERRED,
                  mask->maskp, mask->size + 1, 0) != 0) {
            log_warning("the pool is not placed by NUMA node: mbind: %m");
            pool->zone_count = 1;
        }
        numa_free_nodemask(mask);
    }
}

static void lock_slab(struct pool *pool, char *start, uint64_t bytes)
{
    if (!pool->config.lock || pool->locked_bytes < pool->ready_bytes)
        return;
    if (pool->on_hugetlb || mlock(start, bytes) == 0)
        pool->locked_bytes += bytes;
    else
        log_warning("only %s of the pool is locked in memory, and the rest can be swapped out: %m; "
                    "raise the memlock limit (ulimit -l) or grant CAP_IPC_LOCK",
                    units_format_size(pool->locked_bytes).text);
}

static int prepare_next_slab(struct pool *pool, struct error *error)
{
    char *start = pool->pages + pool->ready_bytes;
    uint64_t bytes = MIN(SLAB_BYTES, pool_bytes(pool) - pool->ready_bytes);
    int huge = mapping_prefault(start, bytes, pool->config.huge_pages && !pool->on_hugetlb);
    if (huge < 0) {
        errno = -huge;
        return FAIL(error, -huge, "cannot prefault the pool beyond %s: %m; lower --pool-size%s",
                    units_format_size(pool->ready_bytes).text,
                    pool->config.file ? ", or make room in the file system of --pool-file" : "");
    }
    pool->huge_bytes += huge || pool->on_hugetlb ? bytes : 0;
    lock_slab(pool, start, bytes);
    pool->ready_bytes += bytes;
    return 0;
}

static void *prepare_other_slabs(void *argument)
{
    struct pool *pool = argument;
    int64_t report_ns = clock_now_ns() + PROGRESS_EVERY_NS;
    struct error error;
    while (pool->ready_bytes < pool_bytes(pool)) {
        if (pool->stopping)
            return NULL;
        if (prepare_next_slab(pool, &error) != 0) {
            log_error("%s", error.text);
            return NULL;
        }
        if (clock_now_ns() >= report_ns) {
            log_info("pool: %s of %s ready", units_format_size(pool->ready_bytes).text,
                     units_format_size(pool_bytes(pool)).text);
            report_ns += PROGRESS_EVERY_NS;
        }
    }
    log_info("pool ready: %s on huge pages, %s locked, %u NUMA node(s)",
             units_format_size(pool->huge_bytes).text, units_format_size(pool->locked_bytes).text,
             pool->zone_count);
    return NULL;
}

int pool_check(const struct pool_config *config, struct error *error)
{
    if (config->file)
        return pool_check_file(config, false, error);
    int code = memory_limit_check(config->bytes, error);
    int fd = code != 0 && config->huge_pages
                 ? pool_create_on_hugetlb(round_up(config->bytes, HUGE_PAGE_BYTES))
                 : -1;
    code = fd < 0 ? code : 0;
    fd_close(&fd);
    return code;
}

int pool_open(struct pool *pool, const struct pool_config *config, struct error *error)
{
    *pool = (struct pool){
        .config = *config,
        .fd = -1,
        .page_count = (uint32_t)(config->bytes / PAGE_BYTES),
    };
    log_info("pool size %s (%" PRIu64 " bytes)", units_format_size(config->bytes).text,
             config->bytes);
    int code = config->file ? pool_file_open(pool, error) : open_anonymous(pool, error);
    if (code != 0)
        return code;
    madvise(pool->mapping, pool->mapping_bytes, MADV_DONTDUMP);
    place_slabs(pool);
    code = prepare_next_slab(pool, error);
    if (code == 0)
        code = thread_start(&pool->preparer, "prefault", prepare_other_slabs, pool, error);
    pool->preparing = code == 0;
    return code;
}

void pool_close(struct pool *pool)
{
    pool->stopping = true;
    if (pool->preparing) {
        if (!thread_join_within(pool->preparer, SLAB_TIMEOUT_NS)) {
            log_warning("the pool is still being prefaulted, so it goes only with the process");
            return;
        }
        pool_mark_devices(pool, false);
    }
    if (pool->table.image && !pool->config.file)
        munmap(pool->table.image, table_bytes(pool->page_count));
    pool_free_worker(pool);
    pool_unmap(pool);
    fd_close(&pool->fd);
}

uint32_t pool_zone_of_node(const struct pool *pool, int node)
{
    for (uint32_t zone = 0; zone < pool->zone_count; zone++) {
        if (pool->nodes[zone] == node)
            return zone;
    }
    return 0;
}

int pool_node_of_address(const struct pool *pool, uint64_t address)
{
    int node = -1;
    if (pool->zone_count > 1 && address)
        get_mempolicy(&node, NULL, 0, (void *)address, MPOL_F_NODE | MPOL_F_ADDR);
    return node;
}
