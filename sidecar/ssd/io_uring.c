/* The io_uring engine. Large pieces use the pool's slabs as registered buffers. */
#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "sidecar/ssd/io.h"
#include "sidecar/store/store.h"

#define FULL_QUEUE_NS SECOND
#define QUEUE_ENTRIES 1024

struct uring_engine {
    struct io_engine engine;
    struct io_uring uring;
    bool may_register;
};

/* One slab a turn, and only once it is prefaulted: pinned pages cannot be made huge. */
static void register_next_slab(struct uring_engine *self)
{
    const struct io_setup *setup = &self->engine.setup;
    uint64_t done = self->engine.registered_bytes;
    if (!self->may_register || done >= *setup->pool_ready_bytes)
        return;
    struct iovec slab = {setup->pool + done, MIN(SLAB_BYTES, setup->pool_bytes - done)};
    int code = io_uring_register_buffers_update_tag(&self->uring, (unsigned)(done / SLAB_BYTES),
                                                    &slab, NULL, 1);
    self->may_register = code >= 0;
    if (code >= 0)
        self->engine.registered_bytes += slab.iov_len;
    else
        log_warning("only %s of the pool is registered with io_uring, and I/O on the rest costs "
                    "more: %s; raise the memlock limit (ulimit -l) or grant CAP_IPC_LOCK",
                    units_format_size(done).text, strerror(-code));
}

static bool reap(struct uring_engine *self)
{
    bool any = false;
    for (struct io_uring_cqe *completion; io_uring_peek_cqe(&self->uring, &completion) == 0;) {
        struct io *io = io_uring_cqe_get_data(completion);
        if (completion->res < 0)
            io->error = -completion->res;
        else
            io->bytes_left -= completion->res;
        io_uring_cqe_seen(&self->uring, completion);
        any = true;
        if (--io->parts_left > 0)
            continue;
        if (!io->error && io->bytes_left != 0)
            io->error = EIO;
        /* By event, so that no completion runs from inside a submit. */
        event_queue_post(self->engine.setup.events, &io->event, io_deliver);
    }
    return any;
}

/* NULL, with the I/O's error set, if the kernel has taken no entry of a full queue in time. */
static struct io_uring_sqe *next_entry(struct uring_engine *self, struct io *io)
{
    struct io_uring_sqe *entry;
    for (int64_t deadline_ns = NEVER; !(entry = io_uring_get_sqe(&self->uring));) {
        if (io_uring_submit(&self->uring) > 0 || reap(self))
            continue;
        deadline_ns = MIN(deadline_ns, clock_now_ns() + FULL_QUEUE_NS);
        if (clock_now_ns() >= deadline_ns) {
            io->error = EBUSY;
            return NULL;
        }
        clock_sleep(MILLISECOND);
    }
    io->parts_left++;
    return entry;
}

static void prepare(const struct uring_engine *self, struct io_uring_sqe *entry, enum io_kind kind,
                    struct io_part part)
{
    int fd = self->engine.setup.fd;
    char *start = part.pieces->iov_base;
    uint64_t in_pool = (uintptr_t)start - (uintptr_t)self->engine.setup.pool;
    int slab = (int)(in_pool / SLAB_BYTES);
    bool fixed = part.count == 1 && in_pool < self->engine.registered_bytes;
    if (fixed && kind == IO_READ)
        io_uring_prep_read_fixed(entry, fd, start, (unsigned)part.bytes, part.offset, slab);
    else if (fixed)
        io_uring_prep_write_fixed(entry, fd, start, (unsigned)part.bytes, part.offset, slab);
    else if (kind == IO_READ)
        io_uring_prep_readv(entry, fd, part.pieces, part.count, part.offset);
    else
        io_uring_prep_writev(entry, fd, part.pieces, part.count, part.offset);
}

static void submit(struct io_engine *engine, struct io *io)
{
    struct uring_engine *self = CONTAINER_OF(engine, struct uring_engine, engine);
    io->bytes_left = 0;
    io->parts_left = 1; /* so that it cannot end while it is still being cut up */
    struct io_uring_sqe *entry;
    if (io->kind == IO_SYNC && (entry = next_entry(self, io))) {
        io_uring_prep_fsync(entry, engine->setup.fd, IORING_FSYNC_DATASYNC);
        io_uring_sqe_set_data(entry, io);
    }
    for (struct io_part part = {0};
         io->kind != IO_SYNC && io_next_part(io, &part) && (entry = next_entry(self, io));) {
        prepare(self, entry, io->kind, part);
        io_uring_sqe_set_data(entry, io);
        io->bytes_left += (int64_t)part.bytes;
    }
    /* The last part has not been sent yet, so one is left unless there was no entry for it. */
    if (--io->parts_left == 0)
        event_queue_post(engine->setup.events, &io->event, io_deliver);
}

static bool turn(struct io_engine *engine)
{
    struct uring_engine *self = CONTAINER_OF(engine, struct uring_engine, engine);
    if (io_uring_sq_ready(&self->uring) > 0)
        io_uring_submit(&self->uring);
    register_next_slab(self);
    return reap(self);
}

static void destroy(struct io_engine *engine)
{
    struct uring_engine *self = CONTAINER_OF(engine, struct uring_engine, engine);
    io_uring_queue_exit(&self->uring);
    free(self);
}

struct io_engine *io_uring_engine(const struct io_setup *setup, struct error *error)
{
    struct uring_engine *self = calloc(1, sizeof *self);
    int code = self ? io_uring_queue_init(QUEUE_ENTRIES, &self->uring, 0) : -ENOMEM;
    if (code != 0) {
        error_set(error, "io_uring cannot be set up: %s", strerror(-code));
        free(self);
        return NULL;
    }
    self->engine = (struct io_engine){"io_uring", submit, turn, destroy, *setup};
    if ((code = io_uring_register_eventfd(&self->uring, setup->events->event_fd)) != 0 ||
        (code = io_uring_register_files(&self->uring, &setup->pool_fd, 1)) != 0) {
        error_set(error, "io_uring refuses a registration: %s", strerror(-code));
        destroy(&self->engine);
        return NULL;
    }
    unsigned slab_count = (unsigned)divide_up(setup->pool_bytes, SLAB_BYTES);
    struct iovec *empty = calloc(slab_count, sizeof *empty);
    self->may_register =
        empty && io_uring_register_buffers_tags(&self->uring, empty, NULL, slab_count) == 0;
    free(empty);
    return &self->engine;
}
