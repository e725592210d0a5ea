#include "sidecar/copy/host.h"

#include "base/thread.h"

#define PART_BYTES MIB

struct mover {
    const struct host_copier *copier;
    enum copy_direction direction;
};

static void move_pieces(void *context, const struct piece *pieces, uint32_t count)
{
    const struct mover *mover = context;
    copy_function *copy = mover->copier->method.copy;
    char *pool = mover->copier->pool;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        const struct piece *after = piece + 1 < pieces + count ? piece + 1 : piece;
        char *stored = pool + piece->pool_offset;
        uint64_t address = piece->engine_address;
        for (uint32_t row = 1; row <= piece->rows; row++) {
            bool last = row == piece->rows;
            char *next_stored = last ? pool + after->pool_offset : stored + piece->bytes;
            uint64_t next = last ? after->engine_address : address + (uint64_t)piece->engine_pitch;
            if (mover->direction == COPY_LOAD)
                copy((void *)address, stored, piece->bytes, next_stored);
            else
                copy(stored, (const void *)address, piece->bytes, (const void *)next);
            stored = next_stored;
            address = next;
        }
    }
}

static void *work(void *argument)
{
    struct host_copier *copier = argument;
    for (struct copy_part part; copy_queue_take(&copier->queue, &part, true);) {
        struct mover mover = {copier, part.job->direction};
        copy_plan_pieces(&part.job->plan, part.range, move_pieces, &mover);
        stream_copy_fence();
        copy_queue_finish(&copier->queue, &part, OUTCOME_DONE);
    }
    return NULL;
}

int host_copier_start(struct host_copier *copier, char *pool, uint64_t pool_bytes,
                      unsigned thread_count, struct error *error)
{
    *copier = (struct host_copier){.method = stream_copy_choose()};
    copier->pool = pool;
    copy_queue_init(&copier->queue, pool_bytes, PART_BYTES);
    for (; copier->thread_count < thread_count; copier->thread_count++) {
        int code =
            thread_start(&copier->threads[copier->thread_count], "copy", work, copier, error);
        if (code != 0)
            return code;
    }
    return 0;
}

void host_copier_stop(struct host_copier *copier)
{
    copy_queue_stop(&copier->queue);
    while (copier->thread_count > 0)
        pthread_join(copier->threads[--copier->thread_count], NULL);
}
