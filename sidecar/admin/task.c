#include "sidecar/admin/task.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"

#define TIMEOUT_NS (2 * SECOND)
#define SLICE_NS (100 * MICROSECOND)

struct admin_task {
    struct event event;
    struct admin *admin;
    admin_task_function *function;
    void *argument;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    enum {
        POSTED,
        RUNNING,
        DONE,
        CALLED_OFF
    } state;
};

/* An admin task that was called off is the control thread's to free, and any other the caller's. */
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
    task->function(task->admin, task->argument);
    pthread_mutex_lock(&task->lock);
    task->state = DONE;
    pthread_cond_signal(&task->ended);
    pthread_mutex_unlock(&task->lock);
}

/* One that has begun is waited for with no deadline, because it uses the caller's memory. */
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
                   struct error *error)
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
    free(task);
    return 0;
}

struct repetition {
    admin_step_function *step;
    void *argument;
    bool has_more;
};

static void run_slice(struct admin *admin, void *argument)
{
    struct repetition *repetition = argument;
    int64_t end_ns = clock_now_ns() + SLICE_NS;
    do
        repetition->has_more = repetition->step(admin, repetition->argument);
    while (repetition->has_more && clock_now_ns() < end_ns);
}

int admin_task_repeat(struct admin *admin, admin_step_function *step, void *argument,
                      struct error *error)
{
    struct repetition repetition = {step, argument, .has_more = true};
    int code = 0;
    while (code == 0 && repetition.has_more)
        code = admin_task_run(admin, run_slice, &repetition, error);
    return code;
}

struct client_walk {
    struct client_list list;
    uint32_t next;
    admin_client_visitor *visit;
    void *argument;
};

static bool visit_next_client(struct admin *admin, void *argument)
{
    struct client_walk *walk = argument;
    if (walk->next == walk->list.count)
        return false;
    const struct client *client =
        control_find_client(&admin->server->control, walk->list.refs[walk->next++]);
    if (client)
        walk->visit(admin, client, walk->argument);
    return true;
}

int admin_task_visit_clients(struct admin *admin, uint32_t viewer, admin_client_visitor *visit,
                             void *argument, struct error *error)
{
    struct client_walk walk = {.visit = visit, .argument = argument};
    int code = connections_list_clients(&admin->server->connections, viewer, &walk.list, error);
    if (code == 0)
        code = admin_task_repeat(admin, visit_next_client, &walk, error);
    free(walk.list.refs);
    return code;
}
