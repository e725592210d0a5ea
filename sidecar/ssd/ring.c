#include "sidecar/ssd/ring.h"

#include <errno.h>
#include <stdlib.h>

#include "base/background.h"
#include "base/clock.h"
#include "base/invariant.h"
#include "base/log.h"
#include "base/thread.h"

#define MAX_FAILURES_IN_A_ROW 32
#define READS_STALL_NS (2 * SECOND)
#define NICENESS 10 /* checksums can keep its thread busy for milliseconds */

/* ---- Health ---- */

static void fail_all(struct job_list *jobs)
{
    for (struct ssd_job *job; (job = TAILQ_FIRST(jobs));) {
        TAILQ_REMOVE(jobs, job, link);
        ssd_ring_answer(job, false);
    }
}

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
        fail_all(&ring->reads_waiting);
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
        fail_all(&ring->reads_waiting);
        fail_all(&ring->writes_waiting);
    }
    if (ring->health != HEALTH_DOWN)
        return overdue_ns;
    return oldest ? NEVER : ring->retry_ns;
}

/* ---- I/O and answers ---- */

void ssd_ring_submit(struct ssd_ring *ring, struct io *io)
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

void ssd_ring_answer(struct ssd_job *job, bool succeeded)
{
    job->succeeded = succeeded;
    job->ring->setup.answer(job);
}

/* ---- The log ---- */

/*
 * The position at which the head writes over an entry, less a lap. For those that a resize left,
 * that follows from where they lie. One that lies across the start is the first to go.
 */
static int64_t position_of(const struct ssd_ring *ring, const struct generation_entry *entry)
{
    if (entry->begin >= ring->start)
        return (int64_t)entry->begin;
    const struct ring_layout *layout = &ring->file.head.layout;
    uint64_t lap = layout_lap_bytes(layout), start_offset = layout_offset(layout, ring->start);
    uint64_t ahead = entry->offset >= start_offset     ? entry->offset - start_offset
                     : entry_end(entry) > start_offset ? 0
                                                       : entry->offset + lap - start_offset;
    return (int64_t)(ring->start + ahead) - (int64_t)lap;
}

void ssd_ring_advance_head(struct ssd_ring *ring, uint64_t head)
{
    struct entry_list *entries = &ring->log_entries.entries;
    int64_t tail = (int64_t)head - (int64_t)ring->lap_bytes;
    ring->head = head;
    while (entries->first && position_of(ring, entries->first) < tail)
        log_entries_retire_first(&ring->log_entries, entries);
    /* The first write into an extent replaces its summary, so only whole extents are free. */
    uint64_t free_end =
        entries->first ? round_down((uint64_t)(position_of(ring, entries->first) - tail) + head,
                                    SSD_EXTENT_BYTES)
                       : head + ring->lap_bytes;
    ring->free_bytes = free_end - MIN(free_end, head);
}

static void publish_layout(struct ssd_ring *ring)
{
    ring->lap_bytes = layout_lap_bytes(&ring->file.head.layout);
    ring->data_offset = ring->file.head.layout.data_offset;
}

void ssd_ring_resume_log(struct ssd_ring *ring, uint64_t head)
{
    struct log_entries *log_entries = &ring->log_entries;
    struct entry_list in_file = log_entries->entries, older = {0}, newer = {0};
    publish_layout(ring);
    int64_t tail = (int64_t)head - (int64_t)ring->lap_bytes;
    int64_t this_lap = (int64_t)round_down(head, ring->lap_bytes);
    for (struct generation_entry *entry; (entry = in_file.first);) {
        int64_t position = position_of(ring, entry);
        if (position < tail) {
            log_entries_retire_first(log_entries, &in_file);
        } else {
            in_file.first = entry->next;
            entry_list_append(position < this_lap ? &older : &newer, entry);
        }
    }
    if (older.first && newer.first) {
        older.last->next = newer.first;
        older.last = newer.last;
    }
    log_entries->entries = older.first ? older : newer;
    if (log_entries->next_to_announce)
        log_entries->next_to_announce = log_entries->entries.first;
    ssd_ring_advance_head(ring, head);
}

/* ---- Events ---- */

static void deliver_job(struct event *event)
{
    struct ssd_job *job = CONTAINER_OF(event, struct ssd_job, event);
    struct job_list *list =
        job->spec.is_write ? &job->ring->writes_waiting : &job->ring->reads_waiting;
    job->era = job->ring->file.erasures.count;
    TAILQ_INSERT_TAIL(list, job, link);
}

void ssd_ring_post_job(struct ssd_job *job)
{
    event_queue_post(&job->ring->events, &job->event, deliver_job);
}

struct posted_erasure {
    struct event event;
    struct ssd_ring *ring;
    struct erasure erasure;
};

static void deliver_erasure(struct event *event)
{
    struct posted_erasure *posted = CONTAINER_OF(event, struct posted_erasure, event);
    struct ssd_ring_file *file = &posted->ring->file;
    pthread_mutex_lock(&file->erasures_lock);
    bool is_listed = erasure_list_add(&file->erasures, &posted->erasure);
    pthread_mutex_unlock(&file->erasures_lock);
    INVARIANT(is_listed, "there is no memory to note an erasure");
    posted->ring->known_era = file->erasures.count;
    free(posted);
}

void ssd_ring_post_erasure(struct ssd_ring *ring, const struct erasure *erasure)
{
    struct posted_erasure *posted = malloc(sizeof *posted);
    INVARIANT(posted, "there is no memory to note an erasure");
    *posted = (struct posted_erasure){.ring = ring, .erasure = *erasure};
    event_queue_post(&ring->events, &posted->event, deliver_erasure);
}

static void deliver_wake(struct event *event)
{
    CONTAINER_OF(event, struct ssd_ring, wake_event)->wake_posted = false;
}

void ssd_ring_wake(struct ssd_ring *ring)
{
    if (!atomic_exchange(&ring->wake_posted, true))
        event_queue_post(&ring->events, &ring->wake_event, deliver_wake);
}

/* Its entries are in order only when recovery has ended. */
static void deliver_announce(struct event *event)
{
    struct ssd_ring *ring = CONTAINER_OF(event, struct ssd_ring, announce_event);
    if (ring->is_recovered && ring->pause != PAUSE_GRANTED) {
        bool more =
            log_entries_announce(&ring->log_entries, ring->announcing == ANNOUNCE_FROM_START);
        ring->announcing = more ? ANNOUNCE_MORE : ANNOUNCE_DONE;
    }
    ring->announce_posted = false;
}

void ssd_ring_post_announce(struct ssd_ring *ring)
{
    ring->announce_posted = true;
    event_queue_post(&ring->events, &ring->announce_event, deliver_announce);
}

static void deliver_stop(struct event *event)
{
    CONTAINER_OF(event, struct ssd_ring, stop_event)->stopping = true;
}

/* ---- Turns ---- */

void ssd_ring_init(struct ssd_ring *ring)
{
    publish_layout(ring);
    ring->free_bytes = ring->lap_bytes;
    ring->seed = ring->file.head.seed;
    ring->start = ring->file.head.start;
    ring->known_era = ring->swept_era = ring->file.opening_era;
    ring->sweep = (struct ring_sweep){.era = ring->file.opening_era, .first_expiry_ms = NO_EXPIRY};
    ring->is_recovered = ring->file.is_new;
    ring->log_entries = (struct log_entries){.generations = ring->setup.generations,
                                             .ring = ring->setup.number,
                                             .namespaces = ring->setup.namespaces,
                                             .kinds_lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&ring->ios_by_age);
    TAILQ_INIT(&ring->reads_waiting);
    TAILQ_INIT(&ring->writes_waiting);
    TAILQ_INIT(&ring->writes_placed);
    TAILQ_INIT(&ring->summaries);
    ring->health = ring->file.is_new ? HEALTH_UP : HEALTH_RECOVERING;
}

/* Whoever asked gets a log in which nothing moves, and nothing visible is dead. */
static int64_t tend_log(struct ssd_ring *ring)
{
    if (!ring->is_recovered || ring->pause == PAUSE_GRANTED)
        return NEVER;
    int64_t sweep_ns = sweep_pump(ring);
    int64_t writer_ns = writer_pump(ring);
    enum ssd_ring_pause asked = PAUSE_ASKED;
    if (ring->pause == asked && !ring->sweep.is_running &&
        ring->swept_era == ring->file.erasures.count && TAILQ_EMPTY(&ring->writes_placed))
        atomic_compare_exchange_strong(&ring->pause, &asked, PAUSE_GRANTED);
    return MIN(sweep_ns, writer_ns);
}

int64_t ssd_ring_take_turn(struct ssd_ring *ring, int64_t now_ns)
{
    ring->now_ns = now_ns;
    if (!ring->is_recovered && !ring->recovery && !recovery_start(ring)) {
        ring->is_recovered = true;
        ring->health = HEALTH_UP;
    }
    event_queue_deliver(&ring->events);
    tend_health(ring);
    reader_pump(ring);
    int64_t log_ns = tend_log(ring);
    int64_t health_ns = tend_health(ring); /* again, for what was just started */
    int64_t reads_ns = tend_reads(ring);
    return MIN(MIN(log_ns, health_ns), reads_ns);
}

void ssd_ring_free(struct ssd_ring *ring)
{
    writer_free(ring);
    log_entries_free(&ring->log_entries);
}

/* ---- The thread ---- */

static void *ring_loop(void *argument)
{
    struct ssd_ring *ring = argument;
    background_give_way(NICENESS);
    generations_register_thread();
    do {
        ring->engine->turn(ring->engine);
        int64_t wake_ns = ssd_ring_take_turn(ring, clock_now_ns());
        if (!ring->engine->turn(ring->engine) && !ssd_ring_has_stopped(ring))
            event_queue_wait(&ring->events, NULL, 0, wake_ns);
    } while (!ssd_ring_has_stopped(ring));
    ssd_ring_free(ring);
    generations_unregister_thread();
    return NULL;
}

int ssd_ring_start(struct ssd_ring *ring, struct error *error)
{
    ssd_ring_init(ring);
    int code = thread_start(&ring->thread, "ssd", ring_loop, ring, error);
    ring->running = code == 0;
    return code;
}

bool ssd_ring_stop(struct ssd_ring *ring, int64_t deadline_ns)
{
    if (!ring->running)
        return true;
    ring->running = false;
    event_queue_post(&ring->events, &ring->stop_event, deliver_stop);
    return thread_join_within(ring->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
}
