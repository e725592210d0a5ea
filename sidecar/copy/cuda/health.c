/* What is in the driver and what has failed there, and the watchdog over it. */
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "sidecar/copy/cuda/internal.h"

void activity_begin(struct activity *activity)
{
    struct gpus *gpus = activity->gpu->gpus;
    pthread_mutex_lock(&gpus->lock);
    activity->since_ns = clock_now_ns();
    TAILQ_INSERT_TAIL(&gpus->activities, activity, link);
    pthread_mutex_unlock(&gpus->lock);
}

void activity_end(struct activity *activity)
{
    struct gpus *gpus = activity->gpu->gpus;
    pthread_mutex_lock(&gpus->lock);
    TAILQ_REMOVE(&gpus->activities, activity, link);
    pthread_mutex_unlock(&gpus->lock);
}

void gpu_note_error(struct gpu *gpu, const struct error *error)
{
    pthread_mutex_lock(&gpu->gpus->lock);
    gpu->errors++;
    gpu->last_error = *error;
    gpu->last_error_ns = clock_now_ns();
    pthread_mutex_unlock(&gpu->gpus->lock);
    log_error("%s: %s", gpu->label, error->text);
    CUresult probe =
        gpu->ready ? gpu->gpus->cuda.cuEventQuery(gpu->workers[COPY_LOAD].events[0]) : CUDA_SUCCESS;
    if (probe != CUDA_SUCCESS && probe != CUDA_ERROR_NOT_READY)
        gpu_give_up(gpu, error->text);
}

/* No operation is answered: only the end of the process proves that a copy is over. */
void gpu_give_up(const struct gpu *gpu, const char *reason)
{
    log_error("%s: %s; exiting to be restarted", gpu->label, reason);
    log_stop_writer();
    _exit(EXIT_GPU_FAILURE);
}

void gpu_must(const struct gpu *gpu, CUresult result, const char *call)
{
    struct error error;
    if (cuda_check(&gpu->gpus->cuda, result, call, &error) != 0)
        gpu_give_up(gpu, error.text);
}

void *gpus_watchdog(void *argument)
{
    struct gpus *gpus = argument;
    pthread_mutex_lock(&gpus->lock);
    while (!gpus->stopping) {
        const struct activity *oldest;
        TAILQ_FOREACH (oldest, &gpus->activities, link) {
            if (oldest->has_timeout)
                break;
        }
        int64_t now_ns = clock_now_ns();
        int64_t due_ns =
            clock_after(oldest ? oldest->since_ns : now_ns, (int64_t)gpus->config.timeout_ns);
        if (oldest && now_ns >= due_ns) {
            struct error reason;
            error_set(&reason, "%s for instance %s did not end within --gpu-timeout", oldest->what,
                      oldest->instance);
            gpu_give_up(oldest->gpu, reason.text);
        }
        thread_wait_until(&gpus->changed, &gpus->lock, due_ns);
    }
    pthread_mutex_unlock(&gpus->lock);
    return NULL;
}
