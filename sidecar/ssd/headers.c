#include "sidecar/ssd/headers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/ssd/ssd.h"

/* It may outlast its caller, so whoever lets go last frees it. */
struct header_read {
    struct event event;
    struct ssd_ring *ring;
    struct io io;
    struct iovec piece;
    struct namespace_id id;
    struct block_name name;
    uint8_t annex_pages;
    _Atomic enum header_state state;
    _Atomic unsigned holders;
    struct header_contents contents;
    unsigned char annex[];
};

void header_read_let_go(struct header_read *read)
{
    if (!read || --read->holders > 0)
        return;
    explicit_bzero(read->annex, read->contents.annex.bytes);
    free(read);
}

/* ---- On the ring's thread ---- */

static void end_read(struct header_read *read, enum header_state state)
{
    free(read->piece.iov_base);
    read->state = state;
    header_read_let_go(read);
}

static enum header_state verify(struct header_read *read, struct ssd_ring *ring)
{
    const struct record_header *header = read->piece.iov_base;
    struct header_contents *contents = &read->contents;
    if (!generations_holds(ring->setup.generations, &read->name, contents->generation))
        return HEADER_GONE;
    if (read->io.error ||
        !header_is_of(header, &read->name, contents->generation.begin, ring->seed)) {
        ++*(read->io.error ? &ring->counters.read_errors : &ring->counters.checksum_failures);
        log_write(LOG_WARNING, ring->file.path, "%s: the record at %" PRIu64 " is a miss: %s",
                  ring->file.path, contents->generation.begin,
                  read->io.error ? strerror(read->io.error) : "its header is damaged");
        generations_retire(ring->setup.generations, &read->name, contents->generation);
        return HEADER_GONE;
    }
    contents->parent = header_parent(header);
    if (read->annex_pages && header_read_annex(header, read->annex_pages, read->annex))
        contents->annex = (struct annex){read->annex, header->annex_bytes};
    else if (read->annex_pages)
        ring->counters.checksum_failures++;
    return HEADER_READ;
}

static void read_done(struct io *io)
{
    struct header_read *read = CONTAINER_OF(io, struct header_read, io);
    end_read(read, verify(read, io->ring));
}

static void deliver_read(struct event *event)
{
    struct header_read *read = CONTAINER_OF(event, struct header_read, event);
    if (ssd_ring_serves_reads(read->ring) && !read->ring->stopping)
        ssd_ring_submit(read->ring, &read->io);
    else
        end_read(read, HEADER_UNREADABLE);
}

/* ---- On the caller's ---- */

struct header_read *ssd_read_header(struct ssd *ssd, const struct block_name *name)
{
    struct found_record found = {0};
    bool is_there = generations_find(&ssd->generations, name, &found);
    struct header_read *read = malloc(sizeof *read + found.annex_pages * PAGE_BYTES);
    if (!read)
        return NULL;
    *read = (struct header_read){.id = *name->id,
                                 .name = {&read->id, name->group, name->key},
                                 .annex_pages = found.annex_pages,
                                 .state = is_there ? HEADER_PENDING : HEADER_GONE,
                                 .holders = is_there ? 2 : 1,
                                 .contents.generation = found.generation};
    if (!is_there)
        return read;
    size_t bytes = record_bytes(0, found.annex_pages);
    read->piece = (struct iovec){aligned_alloc(PAGE_BYTES, bytes), bytes};
    if (!read->piece.iov_base) {
        free(read);
        return NULL;
    }
    read->ring = ssd->rings[found.generation.ring];
    read->io = (struct io){IO_READ, found.offset, &read->piece, 1, read_done};
    event_queue_post(&read->ring->events, &read->event, deliver_read);
    return read;
}

enum header_state header_read_state(const struct header_read *read,
                                    struct header_contents *contents)
{
    enum header_state state = read->state;
    if (state == HEADER_READ)
        *contents = read->contents;
    return state == HEADER_PENDING && !ssd_ring_serves_reads(read->ring) ? HEADER_UNREADABLE
                                                                         : state;
}

bool ssd_ring_is_readable(const struct ssd *ssd, uint32_t ring)
{
    return ssd_ring_serves_reads(ssd->rings[ring]);
}

bool ssd_is_recovering(const struct ssd *ssd)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (ssd->rings[i]->health == HEALTH_RECOVERING && !ssd->rings[i]->reads_stalled)
            return true;
    }
    return false;
}
