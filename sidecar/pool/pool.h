/*
 * The memory that holds blocks and the block table. README.md has the rules of the pool file.
 *
 * Every page can be used as soon as pool_open() returns. The first slab is ready by then, and a
 * thread prefaults and pins the others while the sidecar serves. The main thread opens and closes;
 * any thread may call the rest.
 */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "sidecar/erase/erase.h"
#include "sidecar/pool/memory_limit.h"
#include "sidecar/store/store.h"

#define DEFAULT_POOL_BYTES GIB

struct pool_config {
    const char *file; /* NULL for memory that ends with the process */
    uint64_t bytes;
    bool huge_pages;
    bool lock;
    /* With a file: its tenants, policy, dates and erasures decide what a change of size keeps. */
    const struct store_config *store;
};

struct table_backing {
    struct pool *pool;
    uint64_t offset; /* of the table in the file */
    int64_t retry_ns;
};

struct pool {
    struct pool_config config;
    struct erase_target erase_target;
    int fd;
    char *mapping;
    uint64_t mapping_bytes;
    bool on_hugetlb;

    char *pages;
    uint32_t page_count;
    struct learnt_memory learnt;
    struct table_memory table;
    struct table_backing table_backing;
    uint64_t damaged_blocks; /* that a change of size left out */
    uint32_t zone_count;
    int nodes[MAX_ZONES]; /* the NUMA node of each zone */

    _Atomic uint64_t ready_bytes, huge_bytes, locked_bytes;
    _Atomic bool stopping;
    bool preparing;
    pthread_t preparer;
    struct pool_worker *worker;
};

/* Whether pool_open() would succeed. It changes nothing. */
int pool_check(const struct pool_config *config, struct error *error);

/* The same for a pool file. With `may_be_in_use`, a sidecar that has it open is no obstacle. */
int pool_check_file(const struct pool_config *config, bool may_be_in_use, struct error *error);

/* After a failure too, call pool_close(), once no GPU or card can write to the pool. */
int pool_open(struct pool *pool, const struct pool_config *config, struct error *error);
void pool_close(struct pool *pool);

/*
 * The threads that hash and zero pages for the store, and so `erase_target`. Connect them before
 * the control thread starts. Stop them before it stops, also after a failure; false if one hangs.
 */
int pool_start_worker(struct pool *pool, struct page_worker **hooks, struct error *error);
void pool_connect_worker(struct pool *pool, struct store *store, struct event_queue *store_events);
bool pool_stop_worker(struct pool *pool, int64_t deadline_ns);

/* For store_config.notice. */
void pool_log_notice(const struct store_notice *notice);

/* A memfd, or -1 unless the host has enough huge pages set aside. */
int pool_create_on_hugetlb(uint64_t bytes);

/* While this is set in a pool file, the next process waits out the DMA that a death can leave. */
void pool_mark_devices(struct pool *pool, bool in_use);

/* 0 if the pool has no slab on that node. */
uint32_t pool_zone_of_node(const struct pool *pool, int node);

/* The NUMA node that holds this address, or -1 if it does not matter. */
int pool_node_of_address(const struct pool *pool, uint64_t address);

static inline uint64_t pool_bytes(const struct pool *pool)
{
    return pool->page_count * PAGE_BYTES;
}
