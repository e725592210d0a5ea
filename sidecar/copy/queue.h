/*
 * Hands copy jobs to workers in small parts, taking the clients in turn, so that one client's bulk
 * copy delays another's by one part. Loads get three turns in four.
 *
 * The control thread submits and workers take. The submitter owns a job again when `ended` is
 * called, and may free a flow once all its jobs have ended.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "sidecar/copy/plan.h"

enum copy_direction {
    COPY_LOAD, /* pool to engine */
    COPY_SAVE,
    COPY_DIRECTIONS,
};

struct copy_job;

/* Called on a worker's thread. */
struct copy_hooks {
    bool (*may_start)(struct copy_job *job); /* once, just before the first byte moves */
    void (*progressed)(struct copy_job *job, uint32_t layers_done);
    void (*ended)(struct copy_job *job); /* once; no byte moves after it */
};

struct copy_part {
    struct copy_job *job;
    struct copy_plan_part range;
    LIST_ENTRY(copy_part) link;
};

struct copy_job {
    const struct copy_hooks *hooks;
    const struct layout *layout;
    const struct transfer *transfer;
    enum copy_direction direction;
    bool by_layer; /* finish each layer in all blocks before the next */

    enum outcome outcome;
    struct copy_plan plan;

    /* The queue's own. */
    struct copy_flow *flow;
    bool started, handed_out;
    uint32_t next_block, next_layer, layers_done;
    LIST_HEAD(, copy_part) parts;
    TAILQ_ENTRY(copy_job) link;
};

/* One client's jobs in one direction, first in, first out. Starts zeroed. */
struct copy_flow {
    TAILQ_HEAD(, copy_job) jobs;
    TAILQ_ENTRY(copy_flow) link;
    bool active;
    _Atomic int64_t moved_ns; /* when a part last ended; the submitter may set it too */
};

struct copy_queue {
    pthread_mutex_t lock;
    pthread_cond_t work;
    TAILQ_HEAD(, copy_flow) turns[COPY_DIRECTIONS];
    uint64_t pool_bytes;
    uint64_t part_bytes;
    /* If set, a worker calls it once a job's plan is checked and before the job is claimed. */
    enum outcome (*prepare)(struct copy_queue *queue, const struct copy_job *job);
    unsigned parts_taken;
    bool stopping;
};

void copy_queue_init(struct copy_queue *queue, uint64_t pool_bytes, uint64_t part_bytes);

/* Makes copy_queue_take() fail once the queue is empty. */
void copy_queue_stop(struct copy_queue *queue);

void copy_queue_submit(struct copy_queue *queue, struct copy_flow *flow, struct copy_job *job);

/* False if there is nothing to take. The part stays in place until copy_queue_finish(). */
bool copy_queue_take(struct copy_queue *queue, struct copy_part *part, bool wait);

/* No byte of the part is still moving. */
void copy_queue_finish(struct copy_queue *queue, struct copy_part *part, enum outcome outcome);
