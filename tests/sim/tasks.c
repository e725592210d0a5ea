#include "tests/sim/tasks.h"

#include <semaphore.h>
#include <stdlib.h>
#include <ucontext.h>

#define STACK_BYTES (512 * KIB)
#define MAX_OVERSLEEP_NS (4 * MILLISECOND) /* so that polling is not most of a seed's events */

static struct task {
    struct sim_event event;
    void (*body)(struct host *host); /* NULL unless it is running */
    ucontext_t context;
    sem_t *awaited;
    int64_t skipped_ns; /* a dying host's time stands still, and its deadlines must pass */
} tasks[HOSTS][TASK_KINDS];

static _Thread_local struct task *current; /* the generation table has a real thread */
static ucontext_t scheduler;

static void run_body(void)
{
    current->body(current->event.host);
    current->body = NULL;
}

static void resume(struct sim_event *event)
{
    struct task *task = current = CONTAINER_OF(event, struct task, event);
    if (swapcontext(&scheduler, &task->context) != 0)
        abort();
    current = NULL;
    if (!task->body)
        event_remove(event);
}

void task_start(struct host *host, enum task_kind kind, void (*body)(struct host *host))
{
    static char stacks[HOSTS][TASK_KINDS][STACK_BYTES];
    struct task *task = &tasks[host - hosts][kind];
    if (task->body)
        return;
    *task = (struct task){.body = body};
    if (getcontext(&task->context) != 0)
        abort();
    task->context.uc_stack = (stack_t){.ss_sp = stacks[host - hosts][kind], .ss_size = STACK_BYTES};
    task->context.uc_link = &scheduler;
    makecontext(&task->context, run_body, 0);
    event_add(&task->event, (struct sim_event){resume, host, true}, soon());
}

bool task_is_running(const struct host *host, enum task_kind kind)
{
    return tasks[host - hosts][kind].body != NULL;
}

static void sleep_for(int64_t duration_ns)
{
    struct task *task = current;
    if (task->event.host->is_dying)
        task->skipped_ns += MINUTE;
    event_schedule(&task->event, world.now_ns + duration_ns);
    if (swapcontext(&task->context, &scheduler) != 0)
        abort();
}

bool task_pause(void)
{
    sleep_for(below(MAX_OVERSLEEP_NS));
    return !current->event.host->is_dying;
}

void tasks_wake(struct host *host)
{
    for (struct task *task = tasks[host - hosts]; task < tasks[host - hosts] + TASK_KINDS; task++) {
        int posts = 0;
        if (task->awaited && sem_getvalue(task->awaited, &posts) == 0 && posts > 0)
            event_hasten(&task->event, soon());
    }
}

/* ---- In place of the C library's ---- */

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

int clock_gettime(clockid_t clock, struct timespec *now)
{
    (void)clock;
    *now = clock_timespec(world.now_ns + (current ? current->skipped_ns : 0));
    return 0;
}

int nanosleep(const struct timespec *duration, struct timespec *left)
{
    (void)left;
    sleep_for(duration->tv_sec * SECOND + duration->tv_nsec + below(MAX_OVERSLEEP_NS));
    return 0;
}

/* A task may hold a ring's head while it waits for the disk. */
int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    if (!current)
        return pthread_mutex_timedlock(mutex, &(struct timespec){.tv_sec = UINT32_MAX});
    while (pthread_mutex_trylock(mutex) != 0)
        task_pause();
    return 0;
}

int sem_timedwait(sem_t *semaphore, const struct timespec *until)
{
    current->awaited = semaphore;
    sleep_for(until->tv_sec * SECOND + until->tv_nsec - clock_now_ns());
    current->awaited = NULL;
    return sem_trywait(semaphore);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
