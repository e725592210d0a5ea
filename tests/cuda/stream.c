/* Streams, events and graph capture. Each stream is a thread that runs its work late. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/util.h"
#include "tests/cuda/stand_in.h"

#define MAX_LATENESS_NS (400 * MICROSECOND)

/* Never freed, since events may still name it. */
struct CUstream_st {
    CUcontext context;
    STAILQ_HEAD(, work) queue;
    uint64_t given, done;
    bool destroyed;
    bool blocking; /* it and the legacy stream wait for each other */
    CUstreamCaptureStatus capture;
    pthread_cond_t changed;
    struct CUstream_st *made_before;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t position;
    bool sleeps;
};

static CUstream capturing; /* in global mode */
static CUstream last_made;

/* With the lock, which it lets go of. */
static CUresult wait_for(CUstream stream, uint64_t position)
{
    while (stream && stream->done < position && !sticky_error)
        pthread_cond_wait(&stream->changed, &lock);
    return unlock_with(sticky_error);
}

static CUresult perform(const struct work *work)
{
    if (work->awaited) {
        pthread_mutex_lock(&lock);
        return wait_for(work->awaited, work->position);
    }
    if (work->function)
        work->function(work->argument);
    else if (!move_bytes(*work))
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    return CUDA_SUCCESS;
}

static void *run_stream(void *argument)
{
    CUstream stream = argument;
    uint64_t seed = (uintptr_t)stream;
    pthread_mutex_lock(&lock);
    for (bool idle = true; !stream->destroyed || !STAILQ_EMPTY(&stream->queue);) {
        struct work *work = STAILQ_FIRST(&stream->queue);
        if (!work) {
            pthread_cond_wait(&stream->changed, &lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&stream->queue, link);
        pthread_mutex_unlock(&lock);
        if (idle)
            clock_sleep(random_below(&seed, MAX_LATENESS_NS));
        CUresult result = idle ? meet_fault("stream") : CUDA_SUCCESS;
        result = result ? result : perform(work);
        free(work);
        pthread_mutex_lock(&lock);
        sticky_error = sticky_error ? sticky_error : result;
        idle = ++stream->done % 256 == 0 || STAILQ_EMPTY(&stream->queue);
        pthread_cond_broadcast(&stream->changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* With the lock, as is the rest up to the calls. */
static CUstream make_stream(bool blocking)
{
    CUstream stream = calloc(1, sizeof *stream);
    pthread_t thread;
    *stream = (struct CUstream_st){current_context(), .blocking = blocking,
                                   .changed = PTHREAD_COND_INITIALIZER, .made_before = last_made};
    STAILQ_INIT(&stream->queue);
    pthread_create(&thread, NULL, run_stream, stream);
    pthread_detach(thread);
    return last_made = stream;
}

CUstream stream_resolve(CUstream stream)
{
    static _Thread_local CUstream of_thread[DEVICE_COUNT];
    CUcontext context = current_context();
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return stream->context == context && !stream->destroyed ? stream : NULL;
    bool per_thread = stream == CU_STREAM_PER_THREAD;
    CUstream *implied = per_thread ? &of_thread[context->device] : &context->legacy;
    return *implied ? *implied : (*implied = make_stream(per_thread));
}

static void enqueue(CUstream stream, struct work work)
{
    struct work *copy = malloc(sizeof *copy);
    *copy = work;
    if (STAILQ_EMPTY(&stream->queue))
        pthread_cond_broadcast(&stream->changed);
    STAILQ_INSERT_TAIL(&stream->queue, copy, link);
    stream->given++;
}

/* What comes next on the stream waits for the streams that it is implicitly ordered with. */
static void order_implicitly(CUstream stream)
{
    CUstream legacy = stream->context->legacy;
    for (CUstream other = last_made; other && (stream == legacy || stream->blocking);
         other = other->made_before) {
        bool ordered = stream == legacy ? other->blocking : other == legacy;
        if (ordered && other->context == stream->context && other->done < other->given)
            enqueue(stream, (struct work){.awaited = other, .position = other->given});
    }
}

void stream_give(CUstream stream, struct work work)
{
    order_implicitly(stream);
    enqueue(stream, work);
}

CUresult stream_drain(CUstream stream)
{
    order_implicitly(stream);
    return wait_for(stream, stream->given);
}

/* ---- Streams ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    ENTER(true);
    if (flags != CU_STREAM_NON_BLOCKING && flags != CU_STREAM_DEFAULT)
        return CUDA_ERROR_INVALID_VALUE;
    if (flags == CU_STREAM_DEFAULT)
        log_call("blocking");
    pthread_mutex_lock(&lock);
    *stream = make_stream(flags == CU_STREAM_DEFAULT);
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuStreamDestroy(CUstream stream)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    pthread_cond_broadcast(&stream->changed);
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    stream = stream_resolve(stream);
    return stream ? stream_drain(stream) : unlock_with(CUDA_ERROR_INVALID_HANDLE);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    if ((stream = stream_resolve(stream)))
        stream_give(stream, (struct work){.function = function, .argument = argument});
    return unlock_with(stream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE);
}

/* ---- Capture. No graph is built; only what would break one is noticed. ---- */

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    if (!(stream = stream_resolve(stream)) || stream == stream->context->legacy ||
        stream->capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    capturing = mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? stream : capturing;
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    if (!(stream = stream_resolve(stream)))
        return unlock_with(CUDA_ERROR_INVALID_VALUE);
    bool whole = stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    capturing = NULL;
    *graph = NULL;
    return unlock_with(whole ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    if (!(stream = stream_resolve(stream)))
        return unlock_with(CUDA_ERROR_INVALID_HANDLE);
    for (CUstream other = last_made; other && stream == stream->context->legacy;
         other = other->made_before) {
        if (other->blocking && other->context == stream->context && other->capture)
            return unlock_with(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    *status = stream->capture;
    return unlock_with(CUDA_SUCCESS);
}

/* With the lock. */
static bool breaks_capture(void)
{
    if (capturing && !is_relaxed())
        capturing->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return capturing && !is_relaxed();
}

/* ---- Events ---- */

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    ENTER(true);
    unsigned known = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
    if (flags & ~known || (flags & CU_EVENT_INTERPROCESS && !(flags & CU_EVENT_DISABLE_TIMING)))
        return CUDA_ERROR_INVALID_VALUE;
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){current_context(), .sleeps = flags & CU_EVENT_BLOCKING_SYNC};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    ENTER(true);
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    if (!(stream = stream_resolve(stream)) || event->context != stream->context)
        return unlock_with(CUDA_ERROR_INVALID_HANDLE);
    if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE)
        stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    order_implicitly(stream);
    event->stream = stream;
    event->position = stream->given;
    return unlock_with(CUDA_SUCCESS);
}

CUresult cuEventQuery(CUevent event)
{
    ENTER(false);
    pthread_mutex_lock(&lock);
    if (sticky_error)
        return unlock_with(sticky_error);
    if (breaks_capture())
        return unlock_with(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return unlock_with(event->stream && event->stream->done < event->position ? CUDA_ERROR_NOT_READY
                                                                              : CUDA_SUCCESS);
}

CUresult cuEventSynchronize(CUevent event)
{
    ENTER(true);
    if (!event->sleeps)
        log_call("spinning");
    pthread_mutex_lock(&lock);
    if (breaks_capture())
        return unlock_with(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return wait_for(event->stream, event->position);
}
