#include "sidecar/admin/task.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"

#define PATIENCE_NS (2 * SECOND)

struct errand {
    struct letter letter;
    struct sidecar *sidecar;
    errand_function *function;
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

/* An errand that was called off is the control thread's to free, and any other the asker's. */
static void deliver(struct letter *letter)
{
    struct errand *errand = CONTAINER_OF(letter, struct errand, letter);
    pthread_mutex_lock(&errand->lock);
    bool wanted = errand->state == POSTED;
    errand->state = RUNNING;
    pthread_mutex_unlock(&errand->lock);
    if (!wanted) {
        free(errand);
        return;
    }
    errand->result = errand->function(errand->sidecar, errand->argument);
    pthread_mutex_lock(&errand->lock);
    errand->state = DONE;
    pthread_cond_signal(&errand->ended);
    pthread_mutex_unlock(&errand->lock);
}

/* One that has begun is waited out, because it uses the asker's argument. */
static bool wait_or_call_off(struct errand *errand)
{
    int64_t deadline_ns = clock_now_ns() + PATIENCE_NS;
    pthread_mutex_lock(&errand->lock);
    while (errand->state == POSTED && thread_wait_until(&errand->ended, &errand->lock, deadline_ns))
        continue;
    while (errand->state == RUNNING)
        pthread_cond_wait(&errand->ended, &errand->lock);
    bool done = errand->state == DONE;
    if (!done)
        errand->state = CALLED_OFF;
    pthread_mutex_unlock(&errand->lock);
    return done;
}

int errand_run(struct sidecar *sidecar, errand_function *function, void *argument, json_t **result,
               struct error *error)
{
    struct errand *errand = malloc(sizeof *errand);
    if (!errand)
        return FAIL_MEMORY(error);
    *errand = (struct errand){.sidecar = sidecar,
                              .function = function,
                              .argument = argument,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .ended = PTHREAD_COND_INITIALIZER};
    inbox_post(&sidecar->control.inbox, &errand->letter, deliver);
    if (!wait_or_call_off(errand))
        return FAIL(error, ETIMEDOUT,
                    "the control thread has not answered for %.0f s; `ipcctl rings` still works",
                    clock_seconds(PATIENCE_NS));
    *result = errand->result;
    free(errand);
    return *result ? 0 : FAIL_MEMORY(error);
}
