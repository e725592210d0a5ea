#include "tests/sim/network.h"

#include <errno.h>
#include <stdlib.h>

struct packet *pipe_send(struct pipe *pipe, uint32_t type, size_t bytes, int64_t due_ns)
{
    struct packet *packet = must_calloc(sizeof *packet + bytes);
    *packet = (struct packet){.due_ns = due_ns, .type = type, .bytes = (uint32_t)bytes};
    if (pipe->reader && STAILQ_EMPTY(&pipe->packets))
        event_hasten(pipe->reader, due_ns);
    STAILQ_INSERT_TAIL(&pipe->packets, packet, link);
    return packet;
}

void pipe_flush(struct pipe *pipe, struct wire *wire, uint32_t latency_ns)
{
    int64_t due_ns = wire->out.bytes ? soon_unless_stalled() + latency_ns : 0;
    for (struct reader out = {wire->out.data, wire->out.bytes}; out.left > 0;) {
        uint32_t type = read_u32(&out), bytes = read_u32(&out);
        read_bytes(&out, pipe_send(pipe, type, bytes, due_ns)->data, bytes);
    }
    wire->out.bytes = 0;
}

struct packet *pipe_receive(struct pipe *pipe)
{
    struct packet *packet = STAILQ_FIRST(&pipe->packets);
    if (packet && packet->due_ns > world.now_ns) {
        event_hasten(pipe->reader, packet->due_ns);
        return NULL;
    }
    if (packet)
        STAILQ_REMOVE_HEAD(&pipe->packets, link);
    return packet;
}

struct frame frame_of(const struct packet *packet)
{
    return (struct frame){packet->type, {packet->data, packet->bytes}};
}

static void empty_pipe(struct pipe *pipe)
{
    for (struct packet *packet = STAILQ_FIRST(&pipe->packets), *next; packet; packet = next) {
        next = STAILQ_NEXT(packet, link);
        free(packet);
    }
}

void connection_add_event(struct connection *connection, struct sim_event *event,
                          struct sim_event what, int64_t due_ns)
{
    connection->events++;
    event_add(event, what, due_ns);
}

void connection_remove_event(struct connection *connection, struct sim_event *event)
{
    if (event)
        event_remove(event);
    if (--connection->events > 0)
        return;
    empty_pipe(&connection->to_owner);
    empty_pipe(&connection->to_requester);
    for (uint32_t i = 0; i < SIM_STREAMS; i++)
        empty_pipe(&connection->pipes[i]);
    wire_close(&connection->requester_wire, NULL);
    wire_close(&connection->owner_wire, NULL);
    free(connection);
}

void chunk_list_pages(const struct chunk *chunk, uint32_t pages[static POOL_PAGES])
{
    uint64_t at = 0, first = chunk->header.first_page, end = first + chunk->header.pages;
    for (uint32_t e = 0; e < chunk->extent_count; e++) {
        for (uint32_t i = 0; i < chunk->extents[e].count; i++, at++) {
            if (at >= first && at < end)
                pages[at - first] = chunk->extents[e].page + i;
        }
    }
    PROMISE(2, end <= at, "a chunk lies outside its batch");
}

void chunk_hold_pages(struct host *host, const struct chunk *chunk, int step)
{
    uint32_t pages[POOL_PAGES] = {0};
    chunk_list_pages(chunk, pages);
    for (uint32_t i = 0; i < chunk->header.pages; i++)
        promises_hold_pages(host, &(struct extent){pages[i], 1}, 1, step);
}

void check_error(int code, const struct error *error)
{
    PROMISE(2, code >= 0 || code == -ETIMEDOUT, "a sound peer was refused: %s", error->text);
}

void network_start(struct host *host)
{
    routes_start(host);
    owner_start(host);
}

void network_stop(struct host *host)
{
    routes_stop(host);
    owner_stop(host);
}
