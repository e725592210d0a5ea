#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include "base/mapping.h"
#include "base/text.h"
#include "base/units.h"
#include "sidecar/doctor/checks.h"
#include "sidecar/pool/pool.h"

/* Locking on fault is charged in full against the limit, and takes no memory. */
void check_memlock(const struct doctor_config *config)
{
    struct units_text size = units_format_size(config->pool.bytes);
    void *room = mapping_reserve(config->pool.bytes);
    if (room && mlock2(room, config->pool.bytes, MLOCK_ONFAULT) == 0)
        doctor_note("memlock", VERDICT_OK, NULL, "%s can be locked", size.text);
    else
        doctor_note(
            "memlock", VERDICT_WARNING,
            "ulimit -l unlimited; LimitMEMLOCK=infinity in systemd; --ulimit memlock=-1 or "
            "CAP_IPC_LOCK for a container",
            "%s cannot be locked (%m), so the pool can be swapped out and RDMA cannot use it",
            size.text);
}

static void check_pool_file(const struct doctor_config *config)
{
    struct error error;
    if (pool_check_file(&config->pool, config->has_running_sidecar, &error) == 0)
        doctor_note("pool file", VERDICT_OK, NULL, "%s can hold a pool of %s", config->pool.file,
                    units_format_size(config->pool.bytes).text);
    else
        doctor_note("pool file", VERDICT_FAILED, "correct --pool-file or --pool-size", "%s",
                    error.text);
}

/* These checks only read: trying the limit would call the OOM killer. */
void check_memory_limit(const struct doctor_config *config)
{
    struct error error;
    struct pool_config without_file = config->pool;
    without_file.file = NULL;
    if (config->pool.file)
        check_pool_file(config);
    if (pool_check(&without_file, &error) == 0)
        doctor_note("memory limit", VERDICT_OK, NULL, "a pool of %s fits the host and the cgroup",
                    units_format_size(config->pool.bytes).text);
    else
        doctor_note("memory limit", VERDICT_FAILED,
                    "lower --pool-size, or raise MemoryMax=, --memory or the pod's limits.memory",
                    "%s", error.text);
}

static bool is_on_hugetlbfs(const char *file)
{
    char folder[PATH_MAX];
    struct statfs system;
    text_copy(folder, sizeof folder, file);
    return statfs(dirname(folder), &system) == 0 && system.f_type == HUGETLBFS_MAGIC;
}

/* A pool file also has a header and a table; this is enough for blocks of 64 KiB or more. */
static uint64_t huge_pages_to_reserve(const struct doctor_config *config)
{
    uint64_t pages = divide_up(config->pool.bytes, HUGE_PAGE_BYTES);
    return config->pool.file ? pages + 3 + divide_up(pages, 512) : pages;
}

void check_huge_pages(const struct doctor_config *config)
{
    struct error error;
    uint64_t bytes = round_up(config->pool.bytes, HUGE_PAGE_BYTES);
    int fd = mapping_create_sealed("doctor", HUGE_PAGE_BYTES, 0, &error);
    void *page = fd < 0 ? NULL : mapping_share(fd, 0, HUGE_PAGE_BYTES);
    if (!config->pool.file && pool_create_on_hugetlb(bytes) >= 0) {
        doctor_note("huge pages", VERDICT_OK, NULL, "the pool fits the reserved ones");
    } else if (config->pool.file && is_on_hugetlbfs(config->pool.file)) {
        doctor_note("huge pages", VERDICT_OK, NULL, "the pool file is on hugetlbfs");
    } else if (page && mapping_prefault(page, HUGE_PAGE_BYTES, true) == 1) {
        doctor_note("huge pages", VERDICT_OK, NULL, "shared memory gets transparent ones");
    } else {
        error_set(
            &error,
            "sysctl vm.nr_hugepages=%llu, with any --pool-file on hugetlbfs; or Linux 6.1 with "
            "transparent_hugepage/shmem_enabled other than deny",
            (unsigned long long)huge_pages_to_reserve(config));
        doctor_note("huge pages", VERDICT_WARNING, error.text,
                    "the pool would be on small pages, which makes copies and pinning slower");
    }
}
