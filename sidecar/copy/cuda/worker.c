/*
 * A thread and a stream for each GPU and direction. It keeps two parts on the stream, so that the
 * link stays busy while the next one is planned, and reports a part only once its event has passed.
 */
#include <errno.h>

#include "base/thread.h"
#include "sidecar/copy/cuda/internal.h"

struct flight {
    struct copy_part part;
    struct activity activity;
    CUevent event;
    enum outcome outcome;
};

static void launch(struct gpu_worker *worker, struct flight *flight)
{
    struct cuda_copier *copier = &worker->copier;
    const struct copy_job *job = flight->part.job;
    flight->activity = (struct activity){worker->gpu, copier->to_device ? "a load" : "a save",
                                         job->layout->spec->instance, .has_timeout = true};
    activity_begin(&flight->activity);
    copier->method = gpu_profile_method(job);
    struct cuda_copy_counts counts;
    struct error error;
    CUresult result =
        issue_part(copier, worker->gpu->gpus->pool->pages, &job->plan, flight->part.range, &counts);
    gpu_profile_count(job, counts);
    flight->outcome = OUTCOME_DONE;
    if (cuda_check(copier->cuda, result, flight->activity.what, &error) != 0) {
        gpu_note_error(worker->gpu, &error);
        flight->outcome = OUTCOME_DEVICE_ERROR;
    }
    gpu_must(worker->gpu, copier->cuda->cuEventRecord(flight->event, copier->stream),
             "cuEventRecord");
}

static void land(struct gpu_worker *worker)
{
    struct flight *flight = worker->ahead;
    if (!flight)
        return;
    gpu_must(worker->gpu, worker->copier.cuda->cuEventSynchronize(flight->event),
             "cuEventSynchronize");
    activity_end(&flight->activity);
    copy_queue_finish(&worker->queue, &flight->part, flight->outcome);
    worker->ahead = NULL;
}

/*
 * Before the job is claimed, so that its client can still cancel while it waits for this. Pinning
 * is slow, and the part ahead must neither wait for it nor be taken for stuck meanwhile.
 */
static enum outcome pin_slabs(struct copy_queue *queue, const struct copy_job *job)
{
    struct gpu_worker *worker = CONTAINER_OF(queue, struct gpu_worker, queue);
    for (uint32_t i = 0; i < job->transfer->extent_count; i++) {
        uint32_t slab = job->transfer->extents[i].page / SLAB_PAGES;
        if (worker->gpu->gpus->slab_pinned[slab])
            continue;
        land(worker);
        if (!gpu_pin_while_serving(worker->gpu, slab))
            return OUTCOME_NOT_PINNED;
    }
    return OUTCOME_DONE;
}

static void *work(void *argument)
{
    struct gpu_worker *worker = argument;
    struct flight flights[] = {{.event = worker->events[0]}, {.event = worker->events[1]}};
    gpu_must(worker->gpu, worker->copier.cuda->cuCtxPushCurrent(worker->gpu->context),
             "cuCtxPushCurrent");
    for (;;) {
        bool is_idle = !worker->ahead;
        struct flight *next = worker->ahead == &flights[0] ? &flights[1] : &flights[0];
        bool taken = copy_queue_take(&worker->queue, &next->part, is_idle);
        if (taken)
            launch(worker, next);
        land(worker);
        if (!taken && is_idle)
            break;
        worker->ahead = taken ? next : NULL;
    }
    const struct cuda *cuda = worker->copier.cuda;
    cuda->cuEventDestroy(worker->events[0]);
    cuda->cuEventDestroy(worker->events[1]);
    cuda->cuStreamDestroy(worker->copier.stream);
    return NULL;
}

int gpu_worker_start(struct gpu *gpu, enum copy_direction direction, struct error *error)
{
    const struct cuda *cuda = &gpu->gpus->cuda;
    struct gpu_worker *worker = &gpu->workers[direction];
    struct cuda_copier *copier = &worker->copier;
    if (worker->running)
        return 0;
    worker->gpu = gpu;
    copier->cuda = cuda;
    copier->max_pitch = gpu->max_pitch;
    copier->to_device = direction == COPY_LOAD;
    copy_queue_init(&worker->queue, pool_bytes(gpu->gpus->pool), GPU_PART_BYTES);
    worker->queue.prepare = pin_slabs;
    if (CUDA_TRY(cuda, error, cuStreamCreate, &copier->stream, CU_STREAM_NON_BLOCKING) ||
        CUDA_TRY(cuda, error, cuEventCreate, &worker->events[0], CUDA_EVENT_FLAGS) ||
        CUDA_TRY(cuda, error, cuEventCreate, &worker->events[1], CUDA_EVENT_FLAGS))
        return -EIO;
    int code = thread_start(&worker->thread, copier->to_device ? "gpu-load" : "gpu-save", work,
                            worker, error);
    worker->running = code == 0;
    return code;
}

bool gpu_worker_stop(struct gpu_worker *worker, int64_t timeout_ns)
{
    if (!worker->running)
        return true;
    copy_queue_stop(&worker->queue);
    return thread_join_within(worker->thread, timeout_ns);
}
