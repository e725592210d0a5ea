#include "sidecar/pool/worker.h"

#include <stdlib.h>

#include "base/background.h"
#include "base/clock.h"
#include "base/thread.h"
#include "base/xxh3.h"

#define BACKGROUND_NICENESS 5
#define OVERWRITE_STALL_NS (30 * SECOND)

enum lane_number {
    LANE_BACKGROUND,
    LANE_AWAITED,
    LANES,
};

struct lane {
    struct event_queue jobs;
    struct event wake;
    struct pool_worker *worker;
    pthread_t thread;
    bool is_running;
};

struct carrier {
    struct event event;
    struct pool_worker *worker;
    struct page_job *job;
};

struct pool_worker {
    struct lane lanes[LANES];
    struct page_worker hooks;
    char *pages;
    struct store *store;
    struct event_queue *store_events;
    struct carrier carriers[MAX_PAGE_JOBS];
    _Atomic bool stopping;

    struct event overwrite_event;
    _Atomic bool overwrite_is_posted;
    _Atomic uint32_t overwrites;
};

/* ---- Jobs ---- */

/* Page by page, so that it is the same however the block is cut into extents. */
static uint64_t hash_extents(const char *pages, const struct extent *extents, uint32_t count)
{
    uint64_t hash = 0;
    for (const struct extent *extent = extents; extent < extents + count; extent++) {
        const char *page = pages + extent->page * PAGE_BYTES;
        for (uint32_t i = 0; i < extent->count; i++, page += PAGE_BYTES)
            hash = mix64(hash ^ XXH3_64bits(page, PAGE_BYTES));
    }
    return hash;
}

static void hand_back(struct event *event)
{
    struct carrier *carrier = CONTAINER_OF(event, struct carrier, event);
    store_page_job_done(carrier->worker->store, carrier->job);
}

static void do_job(struct event *event)
{
    struct carrier *carrier = CONTAINER_OF(event, struct carrier, event);
    struct page_job *job = carrier->job;
    const struct transfer *list = &job->pages;
    char *pages = carrier->worker->pages;
    for (uint32_t i = 0; job->zeroes && i < list->extent_count; i++)
        memset(pages + list->extents[i].page * PAGE_BYTES, 0, list->extents[i].count * PAGE_BYTES);
    for (uint32_t i = 0; i < list->block_count; i++)
        job->hashes[i] = hash_extents(pages, list->extents + list->blocks[i].first_extent,
                                      list->blocks[i].extent_count);
    event_queue_post(carrier->worker->store_events, event, hand_back);
}

static void start_job(struct page_worker *hooks, struct page_job *job)
{
    struct pool_worker *worker = CONTAINER_OF(hooks, struct pool_worker, hooks);
    struct carrier *carrier = &worker->carriers[job->number];
    *carrier = (struct carrier){.worker = worker, .job = job};
    event_queue_post(&worker->lanes[job->is_awaited ? LANE_AWAITED : LANE_BACKGROUND].jobs,
                     &carrier->event, do_job);
}

static void zero_now(struct page_worker *hooks, uint64_t offset, uint64_t bytes)
{
    memset(CONTAINER_OF(hooks, struct pool_worker, hooks)->pages + offset, 0, bytes);
}

static void *run_lane(void *argument)
{
    struct lane *lane = argument;
    if (lane == &lane->worker->lanes[LANE_BACKGROUND])
        background_give_way(BACKGROUND_NICENESS);
    while (!lane->worker->stopping) {
        if (!event_queue_deliver(&lane->jobs))
            event_queue_wait(&lane->jobs, NULL, 0, NEVER);
    }
    return NULL;
}

/* ---- Overwriting, for the eraser ---- */

static void begin_overwrite(struct event *event)
{
    struct pool_worker *worker = CONTAINER_OF(event, struct pool_worker, overwrite_event);
    worker->overwrite_is_posted = false;
    store_begin_overwrite(worker->store, worker->overwrites);
}

static int overwrite(struct erase_target *target, const _Atomic bool *stopping, struct error *error)
{
    struct pool_worker *worker = CONTAINER_OF(target, struct pool, erase_target)->worker;
    uint32_t number = ++worker->overwrites;
    if (!atomic_exchange(&worker->overwrite_is_posted, true))
        event_queue_post(worker->store_events, &worker->overwrite_event, begin_overwrite);
    int64_t deadline_ns = clock_now_ns() + OVERWRITE_STALL_NS;
    for (uint64_t steps = 0;; clock_sleep(MILLISECOND)) {
        struct overwrite_progress progress = store_overwrite_progress(worker->store);
        if (progress.ended == number)
            return 0;
        if (*stopping)
            return FAIL(error, ESHUTDOWN, "the sidecar stopped before its pool was overwritten");
        if (progress.steps != steps)
            deadline_ns = clock_now_ns() + OVERWRITE_STALL_NS;
        else if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT,
                        "some pages of the pool cannot be overwritten yet, because a lease, a "
                        "save, a disk or a peer still holds them");
        steps = progress.steps;
    }
}

/* ---- Starting and stopping ---- */

int pool_start_worker(struct pool *pool, struct page_worker **hooks, struct error *error)
{
    struct pool_worker *worker = aligned_alloc(alignof(struct pool_worker), sizeof *worker);
    if (!worker)
        return FAIL_MEMORY(error);
    *worker = (struct pool_worker){.hooks = {start_job, zero_now}, .pages = pool->pages};
    for (unsigned i = 0; i < LANES; i++)
        worker->lanes[i] = (struct lane){.jobs.event_fd = -1, .worker = worker};
    pool->worker = worker;
    pool->erase_target.overwrite = overwrite;
    *hooks = &worker->hooks;
    int code = 0;
    /* Without a file nothing is verified. */
    for (unsigned i = 0; code == 0 && i < (pool->config.file ? LANES : LANE_AWAITED); i++) {
        struct lane *lane = &worker->lanes[i];
        if ((code = event_queue_open(&lane->jobs, error)) == 0)
            code = thread_start(&lane->thread, i == LANE_AWAITED ? "verify" : "scrub", run_lane,
                                lane, error);
        lane->is_running = code == 0;
    }
    return code;
}

void pool_connect_worker(struct pool *pool, struct store *store, struct event_queue *store_events)
{
    pool->worker->store = store;
    pool->worker->store_events = store_events;
}

bool pool_stop_worker(struct pool *pool, int64_t deadline_ns)
{
    struct pool_worker *worker = pool->worker;
    if (!worker || atomic_exchange(&worker->stopping, true))
        return true;
    for (struct lane *lane = worker->lanes; lane < worker->lanes + LANES; lane++) {
        if (!lane->is_running)
            continue;
        event_queue_post(&lane->jobs, &lane->wake, event_queue_only_wake);
        if (!thread_join_within(lane->thread, deadline_ns - clock_now_ns()))
            return false;
    }
    return true;
}

void pool_free_worker(struct pool *pool)
{
    for (unsigned i = 0; pool->worker && i < LANES; i++)
        event_queue_close(&pool->worker->lanes[i].jobs);
    free(pool->worker);
    pool->worker = NULL;
}
