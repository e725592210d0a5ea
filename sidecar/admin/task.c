#include "sidecar/admin/task.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"

#define TIMEOUT_NS (2 * SECOND)

struct admin_task {
    struct event event;
    struct admin *admin;
    admin_task_function *function;
    void *argument;
    json_t *result;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    enum {
        POSTED,
        RUNNING,
        DONE,
        CALLED_OFF
    } state;
};

/* An admin task that was called off is the control thread's to free, and any other the asker's. */
static void deliver(struct event *event)
{
    struct admin_task *task = CONTAINER_OF(event, struct admin_task, event);
    pthread_mutex_lock(&task->lock);
    bool wanted = task->state == POSTED;
    task->state = RUNNING;
    pthread_mutex_unlock(&task->lock);
    if (!wanted) {
        free(task);
        return;
    }
    task->result = task->function(task->admin, task->argument);
    pthread_mutex_lock(&task->lock);
    task->state = DONE;
    pthread_cond_signal(&task->ended);
    pthread_mutex_unlock(&task->lock);
}

/* One that has begun is waited out, because it uses the asker's argument. */
static bool wait_or_call_off(struct admin_task *task)
{
    int64_t deadline_ns = clock_now_ns() + TIMEOUT_NS;
    pthread_mutex_lock(&task->lock);
    while (task->state == POSTED && thread_wait_until(&task->ended, &task->lock, deadline_ns))
        continue;
    while (task->state == RUNNING)
        pthread_cond_wait(&task->ended, &task->lock);
    bool done = task->state == DONE;
    if (!done)
        task->state = CALLED_OFF;
    pthread_mutex_unlock(&task->lock);
    return done;
}

int admin_task_run(struct admin *admin, admin_task_function *function, void *argument,
                   json_t **result, struct error *error)
{
    struct admin_task *task = malloc(sizeof *task);
    if (!task)
        return FAIL_MEMORY(error);
    *task = (struct admin_task){.admin = admin,
                                .function = function,
                                .argument = argument,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .ended = PTHREAD_COND_INITIALIZER};
    event_queue_post(&admin->server->control.events, &task->event, deliver);
    if (!wait_or_call_off(task))
        return FAIL(error, ETIMEDOUT,
                    "the control thread has not answered for %.0f s; `ipcctl rings` still works",
                    clock_seconds(TIMEOUT_NS));
    *result = task->result;
    free(task);
    return *result ? 0 : FAIL_MEMORY(error);
}
