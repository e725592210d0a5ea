/*
 * A fixed number of threads, each with a libuv loop, and the tasks that they run. A task is a
 * function that is called whenever it may have something to do, and that never waits. It stays on
 * one loop, and only that loop's thread makes its calls, unless a call says otherwise.
 */
#pragma once

#include <pthread.h>
#include <uv.h>

#include "base/net/dial.h"
#include "base/net/handshake.h"
#include "shmipc/event_queue.h"

/* ---- Loops: the main thread starts, stops and frees them ---- */

struct loop {
    struct event_queue events; /* any thread may post, until loops_free() */
    uv_loop_t uv;
    uv_poll_t doorbell;
    pthread_t thread;
    struct event stop_event;
    _Atomic uint32_t task_count;
    bool is_stopping;
};

struct loops {
    struct loop *all;
    uint32_t count;
    _Atomic uint32_t turn;
};

/* Into a zeroed struct. After a failure too, stop and free them. */
int loops_start(struct loops *loops, uint32_t count, struct error *error);

/* Each ends with its last task. False if one had not by the deadline; then do not free them. */
bool loops_stop(struct loops *loops, int64_t deadline_ns);
void loops_free(struct loops *loops);

/* Any thread: each in turn. */
struct loop *loops_next(struct loops *loops);

/* ---- Tasks ---- */

enum watch_slot {
    WATCH_SOCKET,
    WATCH_CARDS,
    WATCH_SLOTS,
};

struct task {
    struct loop *loop;
    void (*run)(struct task *task);
    void (*ended)(struct task *task); /* it may free the task */
    bool may_read;                    /* the socket has polled readable; the task clears it */

    struct event wake_event;
    _Atomic bool is_woken;
    bool has_begun, is_ending, has_timer;
    uv_timer_t timer;
    int64_t timer_due_ns;
    struct watch *watches[WATCH_SLOTS];
    struct blocking_call *call;
};

/* Any thread. It runs soon. */
void task_start(struct task *task, struct loop *loop, void (*run)(struct task *),
                void (*ended)(struct task *));

/* Any thread that knows that task_end() cannot be called meanwhile. */
void task_wake(struct task *task);

/*
 * Takes steps until one gives -ETIMEDOUT, for having nothing to do, or an error, which this
 * returns. After a few it lets the loop's other tasks have a turn, and the task then runs again.
 */
int task_take_steps(struct task *task, int (*step)(struct task *task, struct error *error),
                    struct error *error);

/* It runs then at the latest. */
void task_wake_at(struct task *task, int64_t due_ns);

/* It runs while that descriptor shows any of these poll events. -1 ends the watch. */
int task_watch(struct task *task, enum watch_slot slot, int fd, int events, struct error *error);

/* Before a watched descriptor is closed, or handed to another task. */
void task_unwatch(struct task *task);

/*
 * Calls a function that may block on a thread of its own, and gives -EINPROGRESS, or an error if
 * none starts. The task does not run meanwhile. Its next call of this gives the function's result.
 */
int task_call_blocking(struct task *task, int (*function)(void *argument, struct error *error),
                       void *argument, struct error *error);

/* Throws away such a result, if there is one. */
void task_forget_call(struct task *task);

/* It does not run again. `ended` is called later. */
void task_end(struct task *task);

/* ---- Dialling a sidecar, up to the end of the handshake ---- */

/* It starts zeroed. */
struct dialling {
    struct dial *dial; /* NULL once it is connected */
    struct handshake handshake;
    int64_t deadline_ns;
};

int dialling_begin(struct dialling *dialling, const char *address, int64_t deadline_ns,
                   struct error *error);

/* -EINPROGRESS until it has ended, and then the task runs again in time. The wire starts closed. */
int dialling_advance(struct dialling *dialling, struct task *task,
                     const struct credentials *credentials, struct wire *wire, struct error *error);

/* At any point, and before the wire is closed. It ends the task's watches. */
void dialling_end(struct dialling *dialling, struct task *task);
