#include "sidecar/ssd/ring.h"

#include <errno.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

#define MAX_FAILURES_IN_A_ROW 32
#define READS_STALL_NS (2 * SECOND)
#define NICENESS 10

/* ---- Health ---- */

static void go_down(struct ssd_ring *ring, int code)
{
    ring->retry_ns = clock_after(ring->now_ns, ring->setup.io_timeout_ns);
    if (ring->health == HEALTH_DOWN)
        return;
    ring->down_because = code;
    ring->health = HEALTH_DOWN;
    log_error("%s is down, and its blocks are misses until it works again: %s", ring->file.path,
              strerror(code));
}

/* Reads pin the pool while they wait, so they are refused long before the ring counts as down. */
static int64_t tend_reads(struct ssd_ring *ring)
{
    const struct io *oldest;
    TAILQ_FOREACH (oldest, &ring->ios_by_age, by_age) {
        if (oldest->kind == IO_READ)
            break;
    }
    int64_t stalls_ns = oldest ? oldest->started_ns + READS_STALL_NS : NEVER;
    ring->reads_stalled = ring->now_ns >= stalls_ns;
    if (ring->reads_stalled)
        ring_fail_all(&ring->reads_waiting, NULL);
    return ring->reads_stalled ? NEVER : stalls_ns;
}

/* An I/O that times out is not forgotten: its pages stay pinned until it really ends. */
static int64_t tend_health(struct ssd_ring *ring)
{
    const struct io *oldest = TAILQ_FIRST(&ring->ios_by_age);
    int64_t overdue_ns =
        oldest ? clock_after(oldest->started_ns, ring->setup.io_timeout_ns) : NEVER;
    if (ring->now_ns >= overdue_ns && ring->health != HEALTH_DOWN)
        go_down(ring, ETIMEDOUT);
    if (ring->health == HEALTH_DOWN && !oldest && ring->now_ns >= ring->retry_ns) {
        log_info("%s is tried again", ring->file.path);
        ring->failures_in_a_row[0] = ring->failures_in_a_row[1] = 0;
        ring->health = HEALTH_UP;
    }
    if (ring->health == HEALTH_DOWN || ring->stopping) {
        ring_fail_all(&ring->reads_waiting, NULL);
        ring_fail_all(&ring->writes_waiting, NULL);
    }
    if (ring->health != HEALTH_DOWN)
        return overdue_ns;
    return oldest ? NEVER : ring->retry_ns;
}

/* ---- I/O and answers ---- */

void ring_submit(struct ssd_ring *ring, struct io *io)
{
    io->ring = ring;
    io->error = 0;
    io->started_ns = ring->now_ns;
    TAILQ_INSERT_TAIL(&ring->ios_by_age, io, by_age);
    ring->engine->submit(ring->engine, io);
}

void io_deliver(struct event *event)
{
    struct io *io = CONTAINER_OF(event, struct io, event);
    struct ssd_ring *ring = io->ring;
    TAILQ_REMOVE(&ring->ios_by_age, io, by_age);
    uint32_t *failures = &ring->failures_in_a_row[io->kind != IO_READ];
    if (io->error && ++*failures >= MAX_FAILURES_IN_A_ROW)
        go_down(ring, io->error);
    else if (!io->error && io->kind != IO_SYNC)
        *failures = 0;
    io->done(io);
}

void ring_answer(struct ssd_job *job, bool succeeded)
{
    job->succeeded = succeeded;
    job->ring->setup.answer(job);
}

void ring_fail_all(struct job_list *jobs, const struct namespace_id *only)
{
    for (struct ssd_job *job = TAILQ_FIRST(jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!only || namespace_id_equal(&job->id, only)) {
            TAILQ_REMOVE(jobs, job, link);
            ring_answer(job, false);
        }
    }
}

/* ---- Events ---- */

static void deliver_job(struct event *event)
{
    struct ssd_job *job = CONTAINER_OF(event, struct ssd_job, event);
    struct job_list *list =
        job->order.is_write ? &job->ring->writes_waiting : &job->ring->reads_waiting;
    TAILQ_INSERT_TAIL(list, job, link);
}

void ring_post_job(struct ssd_job *job)
{
    event_queue_post(&job->ring->events, &job->event, deliver_job);
}

static void deliver_drop(struct event *event)
{
    struct ring_drop *drop = CONTAINER_OF(event, struct ring_drop, event);
    struct ssd_ring *ring = drop->ring;
    state_bury(&ring->state, &drop->id);
    if (drop->stored)
        ring->era = ring->state.era;
    writer_drop(ring, &drop->id);
    drop->hidden_records =
        log_entries_hide(&ring->log_entries, &ring->log_entries.entries, &drop->id) +
        recovery_drop(ring, &drop->id);
    ring_drop_done(drop);
}

void ring_post_drop(struct ring_drop *drop)
{
    event_queue_post(&drop->ring->events, &drop->event, deliver_drop);
}

/* Its entries are in their list only when recovery has ended. */
static void deliver_announce(struct event *event)
{
    struct ssd_ring *ring = CONTAINER_OF(event, struct ssd_ring, announce_event);
    if (!ring->recovery) {
        bool more =
            log_entries_announce(&ring->log_entries, ring->announcing == ANNOUNCE_FROM_START);
        ring->announcing = more ? ANNOUNCE_MORE : ANNOUNCE_DONE;
    }
    ring->announce_posted = false;
}

void ring_post_announce(struct ssd_ring *ring)
{
    ring->announce_posted = true;
    event_queue_post(&ring->events, &ring->announce_event, deliver_announce);
}

static void deliver_stop(struct event *event)
{
    CONTAINER_OF(event, struct ssd_ring, stop_event)->stopping = true;
}

/* ---- Turns ---- */

void ring_init(struct ssd_ring *ring)
{
    ring->state = ring->file.state;
    ring->era = ring->state.era;
    ring->log_entries = (struct log_entries){.generations = ring->setup.generations,
                                             .ring = ring->setup.number,
                                             .kinds_lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&ring->ios_by_age);
    TAILQ_INIT(&ring->reads_waiting);
    TAILQ_INIT(&ring->writes_waiting);
    TAILQ_INIT(&ring->writes_placed);
    TAILQ_INIT(&ring->summaries);
    ring->health = ring->file.is_new ? HEALTH_UP : HEALTH_RECOVERING;
}

int64_t ring_take_turn(struct ssd_ring *ring, int64_t now_ns)
{
    ring->now_ns = now_ns;
    if (ring->health == HEALTH_RECOVERING && !ring->recovery && !recovery_start(ring))
        ring->health = HEALTH_UP;
    event_queue_deliver(&ring->events);
    tend_health(ring);
    reader_pump(ring);
    int64_t writer_ns = writer_pump(ring);
    int64_t health_ns = tend_health(ring); /* again, for what was just started */
    int64_t reads_ns = tend_reads(ring);
    return MIN(MIN(writer_ns, health_ns), reads_ns);
}

void ring_free(struct ssd_ring *ring)
{
    writer_free(ring);
    log_entries_free(&ring->log_entries);
}

/* ---- The thread ---- */

/*
 * Checksums can keep this thread busy for milliseconds. Where it shares a processor with the
 * control thread or a client, they go first; it also yields after each batch. Both calls act on
 * this thread.
 */
static void give_way(void)
{
    setpriority(PRIO_PROCESS, 0, NICENESS);
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
}

static void *ring_loop(void *argument)
{
    struct ssd_ring *ring = argument;
    give_way();
    generations_register_thread();
    do {
        ring->engine->turn(ring->engine);
        int64_t wake_ns = ring_take_turn(ring, clock_now_ns());
        if (!ring->engine->turn(ring->engine) && !ring_has_stopped(ring))
            event_queue_wait(&ring->events, NULL, 0, wake_ns);
    } while (!ring_has_stopped(ring));
    ring_free(ring);
    generations_unregister_thread();
    return NULL;
}

int ring_start(struct ssd_ring *ring, struct error *error)
{
    ring_init(ring);
    int code = thread_start(&ring->thread, "ssd", ring_loop, ring, error);
    ring->running = code == 0;
    return code;
}

bool ring_stop(struct ssd_ring *ring, int64_t deadline_ns)
{
    if (!ring->running)
        return true;
    ring->running = false;
    event_queue_post(&ring->events, &ring->stop_event, deliver_stop);
    return thread_join_within(ring->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
}
