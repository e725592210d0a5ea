#include "sidecar/ssd/maintenance.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "base/clock.h"

#define TRANSFER_TIMEOUT_NS (30 * SECOND)
#define PAUSE_TIMEOUT_NS (10 * MINUTE) /* a sound ring has recovered and swept by then */
#define LOOK_AGAIN_NS (20 * MILLISECOND)

/* It has a buffer of its own, as it may outlast the call. Whoever lets go last frees it. */
struct relayed_io {
    struct io io;
    struct event event;
    struct iovec piece;
    sem_t ended;
    _Atomic bool is_let_go;
};

static void free_relayed(struct relayed_io *relayed)
{
    sem_destroy(&relayed->ended);
    free(relayed->piece.iov_base);
    free(relayed);
}

static void relayed_done(struct io *io)
{
    struct relayed_io *relayed = CONTAINER_OF(io, struct relayed_io, io);
    if (!atomic_exchange(&relayed->is_let_go, true)) {
        sem_post(&relayed->ended);
        return;
    }
    io->ring->abandoned_transfers--;
    free_relayed(relayed);
}

static void deliver_relayed(struct event *event)
{
    struct io *io = &CONTAINER_OF(event, struct relayed_io, event)->io;
    ssd_ring_submit(io->ring, io);
}

/* False if it was abandoned. Until it ends it can land at any time, so nothing else is written. */
static bool await(struct ssd_ring *ring, struct relayed_io *relayed)
{
    int64_t deadline_ns = clock_now_ns() + TRANSFER_TIMEOUT_NS;
    do {
        /* The wall clock, because ThreadSanitizer does not know the calls that take another. */
        struct timespec until = clock_timespec(clock_read_ns(CLOCK_REALTIME) + LOOK_AGAIN_NS);
        if (sem_timedwait(&relayed->ended, &until) == 0)
            return true;
    } while (ring->health != HEALTH_DOWN && clock_now_ns() < deadline_ns);
    ring->abandoned_transfers++;
    if (!atomic_exchange(&relayed->is_let_go, true))
        return false;
    ring->abandoned_transfers--;
    ssd_ring_wake(ring);
    while (sem_wait(&relayed->ended) != 0) /* it has ended, and is being posted */
        continue;
    return true;
}

int ssd_ring_transfer(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset, void *data,
                      size_t bytes)
{
    struct ssd_ring *ring = CONTAINER_OF(file, struct ssd_ring, file);
    if (ring->refuses_transfers)
        return -ECANCELED;
    if (ring->health == HEALTH_DOWN || ring->abandoned_transfers)
        return ring->health == HEALTH_DOWN ? -ring->down_because : -ETIMEDOUT;
    struct relayed_io *relayed = malloc(sizeof *relayed);
    void *buffer = aligned_alloc(PAGE_BYTES, MAX(bytes, PAGE_BYTES));
    if (!relayed || !buffer) {
        free(relayed);
        free(buffer);
        return -ENOMEM;
    }
    *relayed = (struct relayed_io){
        .io = {kind, offset, &relayed->piece, kind != IO_SYNC, relayed_done, .ring = ring},
        .piece = {buffer, bytes}};
    sem_init(&relayed->ended, 0, 0);
    if (kind == IO_WRITE)
        memcpy(buffer, data, bytes);
    event_queue_post(&ring->events, &relayed->event, deliver_relayed);
    if (!await(ring, relayed))
        return -ETIMEDOUT; /* NOLINT(clang-analyzer-unix.Malloc): relayed_done() frees it */
    int code = -relayed->io.error;
    if (kind == IO_READ && code == 0)
        memcpy(data, buffer, bytes);
    free_relayed(relayed);
    return code;
}

int ssd_ring_pause(struct ssd_ring *ring, const _Atomic bool *stopping)
{
    int64_t deadline_ns = clock_now_ns() + PAUSE_TIMEOUT_NS;
    ring->pause = PAUSE_ASKED;
    ssd_ring_wake(ring);
    for (int64_t rest_ns = 20 * MICROSECOND; ring->pause != PAUSE_GRANTED;
         rest_ns = MIN(2 * rest_ns, MILLISECOND)) {
        if (*stopping || ring->health == HEALTH_DOWN || clock_now_ns() >= deadline_ns) {
            ssd_ring_unpause(ring);
            return *stopping ? -ECANCELED : -ETIMEDOUT;
        }
        clock_sleep(rest_ns);
    }
    return 0;
}

void ssd_ring_unpause(struct ssd_ring *ring)
{
    ring->pause = PAUSE_NONE;
    ssd_ring_wake(ring);
}
