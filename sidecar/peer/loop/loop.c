#include "sidecar/peer/loop/loop.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "base/util.h"

#define STEPS_PER_TURN 16

struct watch {
    uv_poll_t poll;
    struct task *task;
    int fd, events;
};

struct blocking_call {
    pthread_t thread;
    struct event return_event;
    struct task *task;
    int (*function)(void *argument, struct error *error);
    void *argument;
    bool has_returned;
    int code;
    struct error error;
};

/* ---- Loops ---- */

static void answer_doorbell(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    eventfd_t rings;
    eventfd_read(CONTAINER_OF(poll, struct loop, doorbell)->events.event_fd, &rings);
}

/* libuv's callbacks only wake tasks, so no task runs within another, or within libuv. */
static void *run_loop(void *argument)
{
    struct loop *loop = argument;
    while (!loop->is_stopping || loop->task_count > 0) {
        doorbell_sidecar_sleeps(&loop->events.reader_sleeps, event_queue_is_empty(&loop->events));
        uv_run(&loop->uv, event_queue_is_empty(&loop->events) ? UV_RUN_ONCE : UV_RUN_NOWAIT);
        doorbell_sidecar_sleeps(&loop->events.reader_sleeps, false);
        event_queue_deliver(&loop->events);
    }
    uv_close((uv_handle_t *)&loop->doorbell, NULL);
    uv_run(&loop->uv, UV_RUN_DEFAULT);
    uv_loop_close(&loop->uv);
    return NULL;
}

static int start_loop(struct loop *loop, struct error *error)
{
    int code = uv_loop_init(&loop->uv);
    if (code == 0 && (code = uv_poll_init(&loop->uv, &loop->doorbell, loop->events.event_fd)) == 0)
        code = uv_poll_start(&loop->doorbell, UV_READABLE, answer_doorbell);
    if (code != 0)
        return FAIL(error, -code, "cannot make an event loop: %s", uv_strerror(code));
    return thread_start(&loop->thread, "peer", run_loop, loop, error);
}

int loops_start(struct loops *loops, uint32_t count, struct error *error)
{
    if (!(loops->all = aligned_alloc(alignof(struct loop), count * sizeof *loops->all)))
        return FAIL_MEMORY(error);
    memset(loops->all, 0, count * sizeof *loops->all);
    for (; loops->count < count; loops->count++) {
        struct loop *loop = &loops->all[loops->count];
        int code = event_queue_open(&loop->events, error);
        if (code != 0 || (code = start_loop(loop, error)) != 0) {
            event_queue_close(&loop->events);
            return code;
        }
    }
    return 0;
}

static void deliver_stop(struct event *event)
{
    CONTAINER_OF(event, struct loop, stop_event)->is_stopping = true;
}

bool loops_stop(struct loops *loops, int64_t deadline_ns)
{
    bool stopped = true;
    for (struct loop *loop = loops->all; loop < loops->all + loops->count; loop++) {
        event_queue_post(&loop->events, &loop->stop_event, deliver_stop);
        stopped &= thread_join_within(loop->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
    }
    return stopped;
}

void loops_free(struct loops *loops)
{
    for (uint32_t i = 0; i < loops->count; i++)
        event_queue_close(&loops->all[i].events);
    free(loops->all);
}

struct loop *loops_next(struct loops *loops)
{
    return &loops->all[loops->turn++ % loops->count];
}

/* ---- Tasks ---- */

static void deliver_wake(struct event *event)
{
    struct task *task = CONTAINER_OF(event, struct task, wake_event);
    struct loop *loop = task->loop;
    atomic_exchange(&task->is_woken, false); /* pairs with task_wake(), to see what it woke for */
    if (!task->has_begun) {
        uv_timer_init(&loop->uv, &task->timer);
        task->has_begun = task->has_timer = true;
    }
    if (task->call && !task->call->has_returned)
        return;
    if (!task->is_ending) {
        task->run(task);
    } else if (!task->has_timer) {
        task->ended(task);
        loop->task_count--;
    }
}

void task_wake(struct task *task)
{
    if (!atomic_exchange(&task->is_woken, true))
        event_queue_post(&task->loop->events, &task->wake_event, deliver_wake);
}

int task_take_steps(struct task *task, int (*step)(struct task *task, struct error *error),
                    struct error *error)
{
    for (unsigned i = 0; i < STEPS_PER_TURN; i++) {
        int code = step(task, error);
        if (code != 0)
            return code == -ETIMEDOUT ? 0 : code;
    }
    task_wake(task);
    return 0;
}

/* From a callback of libuv, which must then not go to sleep. */
static void wake_from_callback(struct task *task)
{
    doorbell_sidecar_sleeps(&task->loop->events.reader_sleeps, false);
    uv_stop(&task->loop->uv);
    task_wake(task);
}

void task_start(struct task *task, struct loop *loop, void (*run)(struct task *),
                void (*ended)(struct task *))
{
    *task = (struct task){loop, run, ended, .timer_due_ns = NEVER};
    loop->task_count++;
    task_wake(task);
}

static void note_timer(uv_timer_t *timer)
{
    struct task *task = CONTAINER_OF(timer, struct task, timer);
    task->timer_due_ns = NEVER;
    wake_from_callback(task);
}

void task_wake_at(struct task *task, int64_t due_ns)
{
    if (due_ns >= task->timer_due_ns)
        return;
    task->timer_due_ns = due_ns;
    uv_update_time(&task->loop->uv);
    uv_timer_start(&task->timer, note_timer, (uint64_t)clock_poll_ms(due_ns), 0);
}

static void note_closed(uv_handle_t *timer)
{
    struct task *task = CONTAINER_OF((uv_timer_t *)timer, struct task, timer);
    task->has_timer = false;
    wake_from_callback(task);
}

void task_end(struct task *task)
{
    task_unwatch(task);
    task_forget_call(task);
    task->is_ending = true;
    uv_close((uv_handle_t *)&task->timer, note_closed);
}

/* ---- Descriptors ---- */

/* After an error libuv has stopped the watch. The task meets the error when it uses the socket. */
static void note_ready(uv_poll_t *poll, int status, int events)
{
    struct watch *watch = CONTAINER_OF(poll, struct watch, poll);
    if (status < 0)
        watch->events = 0;
    watch->task->may_read |= status < 0 || (events & UV_READABLE);
    wake_from_callback(watch->task);
}

static void free_watch(uv_handle_t *poll)
{
    free(CONTAINER_OF((uv_poll_t *)poll, struct watch, poll));
}

static void end_watch(struct watch **watch)
{
    if (*watch)
        uv_close((uv_handle_t *)&(*watch)->poll, free_watch);
    *watch = NULL;
}

int task_watch(struct task *task, enum watch_slot slot, int fd, int events, struct error *error)
{
    struct watch *watch = task->watches[slot];
    if (watch && watch->fd != fd)
        end_watch(&task->watches[slot]);
    if (fd < 0)
        return 0;
    if (!(watch = task->watches[slot])) {
        if (!(watch = malloc(sizeof *watch)))
            return FAIL_MEMORY(error);
        *watch = (struct watch){.task = task, .fd = fd};
        int code = uv_poll_init(&task->loop->uv, &watch->poll, fd);
        if (code != 0) {
            free(watch);
            return FAIL(error, -code, "cannot watch a connection: %s", uv_strerror(code));
        }
        task->watches[slot] = watch;
    }
    if (watch->events != events)
        uv_poll_start(&watch->poll,
                      (events & POLLIN ? UV_READABLE : 0) | (events & POLLOUT ? UV_WRITABLE : 0),
                      note_ready);
    watch->events = events;
    return 0;
}

void task_unwatch(struct task *task)
{
    for (unsigned slot = 0; slot < WATCH_SLOTS; slot++)
        end_watch(&task->watches[slot]);
}

/* ---- What may block ---- */

static void deliver_return(struct event *event)
{
    struct blocking_call *call = CONTAINER_OF(event, struct blocking_call, return_event);
    pthread_join(call->thread, NULL);
    call->has_returned = true;
    task_wake(call->task);
}

static void *make_call(void *argument)
{
    struct blocking_call *call = argument;
    call->code = call->function(call->argument, &call->error);
    event_queue_post(&call->task->loop->events, &call->return_event, deliver_return);
    return NULL;
}

/* In a pool of threads, calls that are stuck on one peer would use up the time of all others. */
int task_call_blocking(struct task *task, int (*function)(void *argument, struct error *error),
                       void *argument, struct error *error)
{
    struct blocking_call *call = task->call;
    if (call) {
        int code = call->code;
        *error = call->error;
        task_forget_call(task);
        return code;
    }
    if (!(call = task->call = malloc(sizeof *call)))
        return FAIL_MEMORY(error);
    *call = (struct blocking_call){.task = task, .function = function, .argument = argument};
    task_unwatch(task);
    int code = thread_start(&call->thread, "peer-call", make_call, call, error);
    if (code != 0)
        task_forget_call(task);
    return code ? code : -EINPROGRESS;
}

void task_forget_call(struct task *task)
{
    free(task->call);
    task->call = NULL;
}
