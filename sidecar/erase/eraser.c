/*
 * An erasure takes effect on the control thread, with no disk in its way. The eraser's thread then
 * logs it, waits for the store and the targets, has the bytes overwritten, and confirms it.
 */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "sidecar/erase/erase.h"

#define STEP_TIMEOUT_NS (30 * SECOND)
#define LOG_PAUSE_NS (10 * MILLISECOND)
#define RETRY_NS (5 * SECOND)

struct pending_erasure {
    struct event event;
    struct eraser *eraser;
    struct erasure erasure; /* the control thread's, until `is_applied` */
    _Atomic bool is_applied;
    uint8_t id[sizeof((struct erasure *)0)->id];
    STAILQ_ENTRY(pending_erasure) link;
};

int eraser_open(struct eraser *eraser, const char *log_path, const char *admin_socket,
                struct error *error)
{
    char beside[PATH_MAX];
    pthread_mutex_init(&eraser->lock, NULL);
    pthread_cond_init(&eraser->changed, NULL);
    STAILQ_INIT(&eraser->pending);
    if (log_path) {
        text_copy(beside, sizeof beside, log_path);
        const char *folder = dirname(beside);
        if (access(folder, W_OK | X_OK) != 0)
            return FAIL_ERRNO(error, "--erasure-log %s: cannot create a file in %s", log_path,
                              folder);
    }
    snprintf(beside, sizeof beside, "%.4000s" ERASURE_LOG_SUFFIX, admin_socket);
    return erasure_log_read(&eraser->log, log_path ? log_path : beside, &eraser->list, error);
}

/* ---- Taking effect ---- */

static void apply(struct event *event)
{
    struct pending_erasure *pending = CONTAINER_OF(event, struct pending_erasure, event);
    struct eraser *eraser = pending->eraser;
    store_set_date(eraser->store, clock_date_ms());
    store_erase(eraser->store, &pending->erasure);
    for (unsigned i = 0; i < MAX_ERASE_TARGETS; i++) {
        if (eraser->targets[i] && eraser->targets[i]->hide)
            eraser->targets[i]->hide(eraser->targets[i], &pending->erasure);
    }
    pending->is_applied = true;
}

/* With the lock. The list grows only here, in the order in which the store saw them. */
static void list_applied(struct eraser *eraser)
{
    for (struct pending_erasure *pending;
         (pending = STAILQ_FIRST(&eraser->pending)) && pending->is_applied &&
         erasure_list_add(&eraser->list, &pending->erasure);
         free(pending))
        STAILQ_REMOVE_HEAD(&eraser->pending, link);
    eraser->progress.applied = eraser->list.count;
}

static bool is_known(const struct eraser *eraser, const struct erasure *erasure)
{
    const struct pending_erasure *pending;
    STAILQ_FOREACH(pending, &eraser->pending, link)
    {
        if (memcmp(pending->id, erasure->id, sizeof pending->id) == 0)
            return true;
    }
    return erasure_list_has(&eraser->list, erasure);
}

int eraser_add(struct eraser *eraser, const struct erasure *erasure, uint32_t *era,
               struct error *error)
{
    struct pending_erasure *pending = malloc(sizeof *pending);
    if (!pending)
        return FAIL_MEMORY(error);
    *pending = (struct pending_erasure){.eraser = eraser, .erasure = *erasure};
    memcpy(pending->id, erasure->id, sizeof pending->id);
    pthread_mutex_lock(&eraser->lock);
    list_applied(eraser);
    bool is_stopping = eraser->stopping;
    if (is_stopping || is_known(eraser, erasure)) {
        free(pending);
    } else {
        STAILQ_INSERT_TAIL(&eraser->pending, pending, link);
        eraser->progress.known++;
        event_queue_post(eraser->store_events, &pending->event, apply);
        for (unsigned i = 0; i < MAX_ERASE_TARGETS; i++) {
            if (eraser->targets[i] && eraser->targets[i]->begin_era)
                eraser->targets[i]->begin_era(eraser->targets[i], eraser->progress.known);
        }
        pthread_cond_broadcast(&eraser->changed);
    }
    *era = eraser->progress.known;
    pthread_mutex_unlock(&eraser->lock);
    return is_stopping ? FAIL(error, ESHUTDOWN, "the sidecar is stopping") : 0;
}

/* ---- Confirming ---- */

/* The thread's own copy of the list, so that it needs no lock while a disk is slow. */
struct copy {
    struct erasure *all;
    uint32_t count;
};

static int copy_up_to(struct eraser *eraser, struct copy *copy, uint32_t era, struct error *error)
{
    struct erasure *grown = reallocarray(copy->all, era, sizeof *grown);
    if (!grown)
        return FAIL_MEMORY(error);
    copy->all = grown;
    int64_t deadline_ns = clock_now_ns() + STEP_TIMEOUT_NS;
    for (int64_t pause_ns = 50 * MICROSECOND;; pause_ns = MIN(2 * pause_ns, MILLISECOND)) {
        copy->count += eraser_list(eraser, copy->count, grown + copy->count, era - copy->count);
        if (copy->count == era)
            return 0;
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "the control thread does not answer");
        clock_sleep(pause_ns);
    }
}

static int await_sweep(struct eraser *eraser, uint32_t era, struct error *error)
{
    int64_t deadline_ns = clock_now_ns() + STEP_TIMEOUT_NS;
    while (store_swept_era(eraser->store) < era) {
        if (clock_now_ns() >= deadline_ns || eraser->stopping)
            return FAIL(error, ETIMEDOUT, "the blocks in RAM have not all been removed yet");
        clock_sleep(200 * MICROSECOND);
    }
    return 0;
}

static bool wants_overwriting(const struct eraser *eraser, const struct copy *copy)
{
    for (uint32_t i = eraser->log.overwritten; i < copy->count; i++) {
        if (copy->all[i].flags & ERASURE_OVERWRITES)
            return true;
    }
    return false;
}

static void keep_first(int *code, struct error *error, int next, const struct error *reason)
{
    if (*code == 0 && (*code = next) != 0)
        *error = *reason;
}

struct overwriting {
    struct eraser *eraser;
    int code;
    struct error error;
};

static void *overwrite_targets(void *argument)
{
    struct overwriting *work = argument;
    struct error reason;
    for (unsigned i = 0; i < MAX_ERASE_TARGETS; i++) {
        struct erase_target *target = work->eraser->targets[i];
        if (target && target->overwrite)
            keep_first(&work->code, &work->error,
                       target->overwrite(target, &work->eraser->stopping, &reason), &reason);
    }
    return NULL;
}

/* It can take many minutes, so later erasures are logged meanwhile, and outlast a kill. */
static int overwrite(struct eraser *eraser, struct copy *copy, struct error *error)
{
    struct overwriting work = {eraser};
    pthread_t thread;
    int code = thread_start(&thread, "overwrite", overwrite_targets, &work, error);
    if (code != 0)
        return code;
    while (!thread_join_within(thread, LOG_PAUSE_NS)) {
        struct error left_for_later;
        uint32_t era = eraser_progress(eraser).known;
        if (era > copy->count && copy_up_to(eraser, copy, era, &left_for_later) == 0)
            erasure_log_write(&eraser->log, copy->all, era, eraser->log.overwritten,
                              &left_for_later);
    }
    *error = work.error;
    return work.code;
}

/* Every step is tried, so that one bad disk keeps the erasure from no other place. */
static int confirm(struct eraser *eraser, struct copy *copy, uint32_t era, struct error *error)
{
    struct erasure_log *log = &eraser->log;
    struct error reason;
    int code = copy_up_to(eraser, copy, era, error);
    if (code != 0)
        return code;
    code = erasure_log_write(log, copy->all, era, log->overwritten, error);
    keep_first(&code, error, await_sweep(eraser, era, &reason), &reason);
    bool overwrites = wants_overwriting(eraser, copy);
    for (unsigned i = 0; i < MAX_ERASE_TARGETS; i++) {
        struct erase_target *target = eraser->targets[i];
        if (target && target->persist)
            keep_first(&code, error,
                       target->persist(target, era, clock_now_ns() + STEP_TIMEOUT_NS, &reason),
                       &reason);
    }
    if (!overwrites)
        return code;
    keep_first(&code, error, overwrite(eraser, copy, &reason), &reason);
    return code ? code : erasure_log_write(log, copy->all, copy->count, era, error);
}

static void *run(void *argument)
{
    struct eraser *eraser = argument;
    struct erase_progress *progress = &eraser->progress;
    struct copy copy = {0};
    int64_t retry_ns = NEVER, pause_ns = RETRY_NS;
    pthread_mutex_lock(&eraser->lock);
    while (progress->tried < progress->known || !eraser->stopping) {
        if (progress->tried == progress->known && clock_now_ns() < retry_ns) {
            thread_wait_until(&eraser->changed, &eraser->lock, retry_ns);
            continue;
        }
        uint32_t era = progress->known;
        struct error problem;
        pthread_mutex_unlock(&eraser->lock);
        int code = confirm(eraser, &copy, era, &problem);
        if (code != 0)
            log_warning("an erasure holds for now, but is not confirmed: %s", problem.text);
        retry_ns = code ? clock_now_ns() + pause_ns : NEVER;
        pause_ns = code ? MIN(2 * pause_ns, 10 * MINUTE) : RETRY_NS;
        pthread_mutex_lock(&eraser->lock);
        progress->tried = era;
        if (code == 0)
            progress->confirmed = era;
        progress->problem = code ? problem : (struct error){""};
        pthread_cond_broadcast(&eraser->changed);
    }
    pthread_mutex_unlock(&eraser->lock);
    free(copy.all);
    return NULL;
}

int eraser_start(struct eraser *eraser, struct store *store, struct event_queue *store_events,
                 struct error *error)
{
    eraser->store = store;
    eraser->store_events = store_events;
    eraser->progress.known = eraser->progress.applied = eraser->list.count;
    int code = thread_start(&eraser->thread, "eraser", run, eraser, error);
    eraser->is_running = code == 0;
    return code;
}

bool eraser_stop(struct eraser *eraser, int64_t deadline_ns)
{
    pthread_mutex_lock(&eraser->lock);
    eraser->stopping = true;
    pthread_cond_broadcast(&eraser->changed);
    pthread_mutex_unlock(&eraser->lock);
    eraser->is_running =
        eraser->is_running && !thread_join_within(eraser->thread, deadline_ns - clock_now_ns());
    return !eraser->is_running;
}

void eraser_close(struct eraser *eraser)
{
    for (struct pending_erasure *pending; (pending = STAILQ_FIRST(&eraser->pending)); free(pending))
        STAILQ_REMOVE_HEAD(&eraser->pending, link);
    erasure_list_free(&eraser->list);
}

/* ---- Looking in ---- */

int eraser_wait(struct eraser *eraser, uint32_t era, int64_t deadline_ns, struct error *error)
{
    pthread_mutex_lock(&eraser->lock);
    while (eraser->progress.tried < era &&
           thread_wait_until(&eraser->changed, &eraser->lock, deadline_ns))
        continue;
    struct erase_progress progress = eraser->progress;
    pthread_mutex_unlock(&eraser->lock);
    if (progress.confirmed >= era)
        return 0;
    return progress.tried >= era ? FAIL(error, EIO, "%s", progress.problem.text)
                                 : FAIL(error, ETIMEDOUT, "it is still being carried out");
}

struct erase_progress eraser_progress(struct eraser *eraser)
{
    pthread_mutex_lock(&eraser->lock);
    list_applied(eraser);
    struct erase_progress progress = eraser->progress;
    pthread_mutex_unlock(&eraser->lock);
    return progress;
}

uint32_t eraser_list(struct eraser *eraser, uint32_t first, struct erasure *erasures, uint32_t most)
{
    pthread_mutex_lock(&eraser->lock);
    list_applied(eraser);
    uint32_t count = MIN(most, eraser->list.count - MIN(first, eraser->list.count));
    if (count > 0)
        memcpy(erasures, eraser->list.all + first, count * sizeof *erasures);
    pthread_mutex_unlock(&eraser->lock);
    return count;
}
