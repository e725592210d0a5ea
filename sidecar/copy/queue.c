#include "sidecar/copy/queue.h"

#include "base/clock.h"
#include "base/log.h"

void copy_queue_init(struct copy_queue *queue, uint64_t pool_bytes, uint64_t part_bytes)
{
    *queue = (struct copy_queue){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .work = PTHREAD_COND_INITIALIZER,
        .pool_bytes = pool_bytes,
        .part_bytes = part_bytes,
    };
    TAILQ_INIT(&queue->turns[COPY_LOAD]);
    TAILQ_INIT(&queue->turns[COPY_SAVE]);
}

void copy_queue_stop(struct copy_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->work);
}

void copy_queue_submit(struct copy_queue *queue, struct copy_flow *flow, struct copy_job *job)
{
    job->flow = flow;
    pthread_mutex_lock(&queue->lock);
    if (!flow->active) {
        flow->active = true;
        TAILQ_INIT(&flow->jobs);
        TAILQ_INSERT_TAIL(&queue->turns[job->direction], flow, link);
    }
    TAILQ_INSERT_TAIL(&flow->jobs, job, link);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->work);
}

/* The flow leaves the rotation, so its first job is the caller's until end_turn(). */
static struct copy_flow *begin_turn(struct copy_queue *queue)
{
    enum copy_direction direction = queue->parts_taken++ % 4 == 3 ? COPY_SAVE : COPY_LOAD;
    if (TAILQ_EMPTY(&queue->turns[direction]))
        direction = direction == COPY_LOAD ? COPY_SAVE : COPY_LOAD;
    struct copy_flow *flow = TAILQ_FIRST(&queue->turns[direction]);
    if (flow)
        TAILQ_REMOVE(&queue->turns[direction], flow, link);
    return flow;
}

static void end_turn(struct copy_queue *queue, struct copy_flow *flow, struct copy_job *job)
{
    if (job->handed_out)
        TAILQ_REMOVE(&flow->jobs, job, link);
    flow->active = !TAILQ_EMPTY(&flow->jobs);
    if (flow->active) {
        TAILQ_INSERT_TAIL(&queue->turns[job->direction], flow, link);
        pthread_cond_signal(&queue->work);
    }
}

static enum outcome start(struct copy_queue *queue, struct copy_job *job)
{
    struct error error;
    if (copy_plan_make(&job->plan, job->layout, job->transfer, queue->pool_bytes, &error) != 0) {
        log_error("instance '%s': %s", job->layout->spec->instance, error.text);
        return OUTCOME_SHAPE_MISMATCH;
    }
    enum outcome prepared = queue->prepare ? queue->prepare(queue, job) : OUTCOME_DONE;
    if (prepared != OUTCOME_DONE)
        return prepared;
    return job->hooks->may_start(job) ? OUTCOME_DONE : OUTCOME_CANCELLED;
}

static void cut_part(const struct copy_queue *queue, struct copy_job *job, struct copy_part *part)
{
    uint32_t layer_count = job->layout->layer_count;
    part->job = job;
    part->range = (struct copy_plan_part){
        .first_block = job->next_block,
        .first_layer = job->next_layer,
        .end_layer = job->by_layer ? job->next_layer + 1 : layer_count,
    };
    copy_plan_limit_part(&job->plan, &part->range, queue->part_bytes);
    LIST_INSERT_HEAD(&job->parts, part, link);
    job->next_block = part->range.end_block;
    if (job->next_block == job->transfer->block_count) {
        job->next_block = 0;
        job->next_layer = part->range.end_layer;
        job->handed_out = job->next_layer >= layer_count;
    }
}

/* With the lock held, which it lets go of meanwhile. False if the job gave no part. */
static bool take_turn(struct copy_queue *queue, struct copy_flow *flow, struct copy_part *part)
{
    struct copy_job *job = TAILQ_FIRST(&flow->jobs);
    if (!job->started) {
        pthread_mutex_unlock(&queue->lock);
        job->outcome = start(queue, job);
        pthread_mutex_lock(&queue->lock);
        job->started = true;
    }
    bool going = job->outcome == OUTCOME_DONE;
    if (going)
        cut_part(queue, job, part);
    else
        job->handed_out = true;
    end_turn(queue, flow, job);
    if (LIST_EMPTY(&job->parts)) {
        pthread_mutex_unlock(&queue->lock);
        job->hooks->ended(job);
        pthread_mutex_lock(&queue->lock);
    }
    return going;
}

bool copy_queue_take(struct copy_queue *queue, struct copy_part *part, bool wait)
{
    bool taken = false;
    pthread_mutex_lock(&queue->lock);
    while (!taken) {
        struct copy_flow *flow = begin_turn(queue);
        if (flow)
            taken = take_turn(queue, flow, part);
        else if (wait && !queue->stopping)
            pthread_cond_wait(&queue->work, &queue->lock);
        else
            break;
    }
    pthread_mutex_unlock(&queue->lock);
    return taken;
}

static void report_progress(struct copy_job *job)
{
    uint32_t layers_done = job->next_layer;
    const struct copy_part *moving;
    LIST_FOREACH (moving, &job->parts, link)
        layers_done = MIN(layers_done, moving->range.first_layer);
    if (layers_done > job->layers_done) {
        job->layers_done = layers_done;
        job->hooks->progressed(job, layers_done);
    }
}

void copy_queue_finish(struct copy_queue *queue, struct copy_part *part, enum outcome outcome)
{
    struct copy_job *job = part->job;
    atomic_store_explicit(&job->flow->moved_ns, clock_now_ns(), memory_order_relaxed);
    pthread_mutex_lock(&queue->lock);
    LIST_REMOVE(part, link);
    if (outcome != OUTCOME_DONE)
        job->outcome = outcome;
    bool ended = job->handed_out && LIST_EMPTY(&job->parts);
    if (!ended && job->by_layer && job->outcome == OUTCOME_DONE)
        report_progress(job);
    pthread_mutex_unlock(&queue->lock);
    if (ended)
        job->hooks->ended(job);
}
