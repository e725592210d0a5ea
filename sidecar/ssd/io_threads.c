/* Blocking calls on a few threads, for where io_uring is not allowed. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"
#include "sidecar/ssd/io.h"

/* Each direction has its own, so that stalled writes cannot keep reads waiting. */
#define THREADS_PER_LANE 8

struct lane {
    struct io_engine *engine;
    pthread_mutex_t lock;
    pthread_cond_t work;
    STAILQ_HEAD(, io) waiting;
    bool stopping;
    unsigned thread_count;
    pthread_t threads[THREADS_PER_LANE];
};

struct thread_engine {
    struct io_engine engine;
    struct lane lanes[2]; /* reads, and everything else */
};

static int perform(int fd, const struct io *io)
{
    if (io->kind == IO_SYNC)
        return fdatasync(fd) == 0 ? 0 : errno;
    for (struct io_part part = {0}; io_next_part(io, &part);) {
        ssize_t bytes = (io->kind == IO_READ ? preadv : pwritev)(fd, part.pieces, (int)part.count,
                                                                 (off_t)part.offset);
        if (bytes != (ssize_t)part.bytes)
            return bytes < 0 ? errno : EIO;
    }
    return 0;
}

static struct io *take(struct lane *lane)
{
    pthread_mutex_lock(&lane->lock);
    while (STAILQ_EMPTY(&lane->waiting) && !lane->stopping)
        pthread_cond_wait(&lane->work, &lane->lock);
    struct io *io = STAILQ_FIRST(&lane->waiting);
    if (io)
        STAILQ_REMOVE_HEAD(&lane->waiting, waiting);
    pthread_mutex_unlock(&lane->lock);
    return io;
}

static void *work(void *argument)
{
    struct lane *lane = argument;
    for (struct io *io; (io = take(lane));) {
        io->error = perform(lane->engine->setup.fd, io);
        event_queue_post(lane->engine->setup.events, &io->event, io_deliver);
    }
    return NULL;
}

static void submit(struct io_engine *engine, struct io *io)
{
    struct lane *lane =
        &CONTAINER_OF(engine, struct thread_engine, engine)->lanes[io->kind != IO_READ];
    pthread_mutex_lock(&lane->lock);
    STAILQ_INSERT_TAIL(&lane->waiting, io, waiting);
    pthread_mutex_unlock(&lane->lock);
    pthread_cond_signal(&lane->work);
}

static bool turn(struct io_engine *engine)
{
    (void)engine; /* the workers post their completions themselves */
    return false;
}

static void destroy(struct io_engine *engine)
{
    struct thread_engine *self = CONTAINER_OF(engine, struct thread_engine, engine);
    for (struct lane *lane = self->lanes; lane < self->lanes + COUNT_OF(self->lanes); lane++) {
        pthread_mutex_lock(&lane->lock);
        lane->stopping = true;
        pthread_mutex_unlock(&lane->lock);
        pthread_cond_broadcast(&lane->work);
        while (lane->thread_count > 0)
            pthread_join(lane->threads[--lane->thread_count], NULL);
    }
    free(self);
}

struct io_engine *io_thread_engine(const struct io_setup *setup, struct error *error)
{
    struct thread_engine *self = calloc(1, sizeof *self);
    if (!self) {
        error_set(error, "out of memory");
        return NULL;
    }
    self->engine = (struct io_engine){"threads", submit, turn, destroy, *setup};
    int code = 0;
    for (struct lane *lane = self->lanes; lane < self->lanes + COUNT_OF(self->lanes); lane++) {
        *lane = (struct lane){&self->engine, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
        STAILQ_INIT(&lane->waiting);
        while (code == 0 && lane->thread_count < THREADS_PER_LANE) {
            code = thread_start(&lane->threads[lane->thread_count], "ssd-io", work, lane, error);
            lane->thread_count += code == 0;
        }
    }
    if (code == 0)
        return &self->engine;
    destroy(&self->engine);
    return NULL;
}
