/*
 * Connections between the hosts' real fetching and serving. Each has a control connection, and
 * either streams, whose chunks overtake each other and the grants, or one-sided reads, as by RDMA.
 * Those go on when the owner's pin has expired or its process has died, and bring whatever lies
 * there.
 */
#pragma once

#include "sidecar/peer/core/core.h"
#include "tests/sim/sim.h"

#define SIM_STREAMS 3

enum {
    PACKET_CLOSED, /* the end of a pipe */
    PACKET_PLACES = FIRST_SERVICE_FRAME - 1,
};

struct packet {
    STAILQ_ENTRY(packet) link;
    int64_t due_ns;
    uint32_t type, bytes;
    char data[];
};

/* One direction of one TCP connection. It wakes its reader. */
struct pipe {
    STAILQ_HEAD(, packet) packets;
    const struct sim_event *reader; /* NULL once that has closed */
};

/* One side of a stream. It moves a chunk's bytes some time after it has begun that. */
struct stream_end {
    struct sim_event event;
    struct connection *connection;
    uint32_t number;
    bool is_open, has_chunk;
    struct chunk chunk;
    /* The requester's. */
    struct packet *packet;
    int64_t lands_ns;
};

/* It is freed when neither side has an event left. */
struct connection {
    struct host *requester, *owner;
    struct route *route; /* NULL once the requester has closed it */
    uint32_t chunk_pages, max_streams, events;
    struct pipe to_owner, to_requester, pipes[SIM_STREAMS];

    struct wire requester_wire;
    struct stream_end inbound[SIM_STREAMS];
    uint32_t stream_count;

    struct sim_event owner_turn;
    struct wire owner_wire;
    struct serving serving;
    struct stream_end outbound[SIM_STREAMS];
    LIST_ENTRY(connection) link;
};

/* ---- network.c ---- */

struct packet *pipe_send(struct pipe *pipe, uint32_t type, size_t bytes, int64_t due_ns);

/* Sends the frames that are queued on a wire. */
void pipe_flush(struct pipe *pipe, struct wire *wire, uint32_t latency_ns);

/* The next packet, if it is due. The caller frees it. */
struct packet *pipe_receive(struct pipe *pipe);
struct frame frame_of(const struct packet *packet);

void connection_add_event(struct connection *connection, struct sim_event *event,
                          struct sim_event what, int64_t due_ns);

/* It may free the connection. NULL stands for the route. */
void connection_remove_event(struct connection *connection, struct sim_event *event);

/* The numbers of a chunk's pages. */
void chunk_list_pages(const struct chunk *chunk, uint32_t pages[static POOL_PAGES]);
void chunk_hold_pages(struct host *host, const struct chunk *chunk, int step);

/* Between sound hosts, only time can run out. */
void check_error(int code, const struct error *error);

static inline struct moment moment_of(const struct host *host)
{
    return (struct moment){world.now_ns, host_date_ms(host)};
}

/* ---- requester.c ---- */

void routes_start(struct host *host);
void routes_stop(struct host *host);

/* ---- owner.c ---- */

void owner_start(struct host *host);
void owner_stop(const struct host *host);
void owner_accept(struct connection *connection);
void owner_accept_stream(struct connection *connection, uint32_t stream);
