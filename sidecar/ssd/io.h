/*
 * Asynchronous I/O on one file, by io_uring or by threads. One ring's thread uses an engine.
 * An engine writes to the event queue's eventfd when it has completions.
 */
#pragma once

#include <sys/queue.h>
#include <sys/uio.h>

#include "base/error.h"
#include "shmipc/event_queue.h"

enum io_kind {
    IO_READ,
    IO_WRITE,
    IO_SYNC,
};

/* It and its buffers belong to the engine from submit() until `done`, however long that takes. */
struct io {
    enum io_kind kind;
    uint64_t offset;
    const struct iovec *pieces;
    uint32_t piece_count;
    void (*done)(struct io *io); /* on the ring's thread */
    int error;                   /* an errno value; a short transfer is EIO */

    struct ssd_ring *ring;
    int64_t started_ns;
    TAILQ_ENTRY(io) by_age;

    /* The engine's own. */
    uint32_t parts_left;
    int64_t bytes_left;
    struct event event;
    STAILQ_ENTRY(io) waiting;
};

struct io_setup {
    int fd;
    int pool_fd; /* kept open for as long as any I/O can still land, even past our death */
    char *pool;
    uint64_t pool_bytes;
    const _Atomic uint64_t *pool_ready_bytes;
    struct event_queue *events;
};

/* What an engine posts to the event queue when an I/O has ended. */
void io_deliver(struct event *event);

struct io_engine {
    const char *name;
    void (*submit)(struct io_engine *engine, struct io *io);
    /* Starts what was submitted and posts what has ended. False if nothing had. */
    bool (*turn)(struct io_engine *engine);
    void (*destroy)(struct io_engine *engine); /* no I/O is left */
    struct io_setup setup;
    _Atomic uint64_t registered_bytes;
};

/* NULL with the reason. */
struct io_engine *io_uring_engine(const struct io_setup *setup, struct error *error);
struct io_engine *io_thread_engine(const struct io_setup *setup, struct error *error);

/* A piece of this size goes in a request of its own, which can use a registered buffer. */
#define IO_LONE_PIECE_BYTES (256 * KIB)

/* The pieces of an I/O that go in one request. */
struct io_part {
    const struct iovec *pieces;
    uint32_t count;
    uint64_t offset, bytes;
};

/* Start with a zeroed part. False after the last. */
static inline bool io_next_part(const struct io *io, struct io_part *part)
{
    part->offset = part->pieces ? part->offset + part->bytes : io->offset;
    part->pieces = part->pieces ? part->pieces + part->count : io->pieces;
    uint32_t left = (uint32_t)(io->pieces + io->piece_count - part->pieces);
    for (part->count = 0, part->bytes = 0; part->count < MIN(left, UIO_MAXIOV);) {
        bool lone = part->pieces[part->count].iov_len >= IO_LONE_PIECE_BYTES;
        if (lone && part->count > 0)
            break;
        part->bytes += part->pieces[part->count++].iov_len;
        if (lone)
            break;
    }
    return part->count > 0;
}
