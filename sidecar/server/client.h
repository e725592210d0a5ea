/*
 * An attached client, as the sidecar holds it. Its connection's thread creates and frees it, and
 * hands it to the control thread from control_join() until control_leave() returns.
 */
#pragma once

#include <semaphore.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "shmipc/event_queue.h"
#include "shmipc/ring.h"
#include "sidecar/copy/copy.h"
#include "sidecar/server/advice.h"
#include "sidecar/sizing/sizing.h"
#include "sidecar/store/store.h"

#define MAX_CLIENTS 1024 /* of a tenant */

/* Kept for each client and each tenant. */
#define CLIENT_COUNTERS(X)                                                                         \
    X(operations)                                                                                  \
    X(cancelled_operations)                                                                        \
    X(operation_microseconds)                                                                      \
    X(lookup_keys)                                                                                 \
    X(hit_keys)                                                                                    \
    X(ram_hit_blocks)                                                                              \
    X(ssd_hit_blocks)                                                                              \
    X(peer_ram_hit_blocks)                                                                         \
    X(peer_ssd_hit_blocks)                                                                         \
    X(saved_bytes)                                                                                 \
    X(loaded_bytes)

struct client_counters {
#define X(name) uint64_t name;
    CLIENT_COUNTERS(X)
#undef X
};

/* Names a client for another thread, and stays safe to use when the client has left. */
struct client_ref {
    uint64_t id;
    uint32_t tenant, index;
};

struct connection;

TAILQ_HEAD(op_list, op);

struct client {
    /* Fixed once it joins. */
    uint64_t id;
    uint32_t tenant;
    uint32_t index;      /* in its tenant's table of clients */
    uint64_t room_bytes; /* its tenant's share of the pool */
    struct ucred peer;   /* for display only */
    int64_t since_ns;
    struct message attach; /* `spec` borrows its payload */
    struct attach_spec spec;
    struct layout layout;
    struct advice advice;
    struct copy_queue *queues[COPY_DIRECTIONS];
    uint32_t zone;
    struct channel *channel;
    int socket_fd; /* borrowed */
    int channel_fd, doorbell_fd, bell_fd, process_fd;

    /* Between the connection's thread and the control thread. */
    struct control *control;
    struct event event;
    sem_t answered;
    bool refused;
    int code; /* why it was refused or closed, with `reason` */
    struct error reason;
    _Atomic bool closing; /* copy workers read it too */

    /* The control thread's own. */
    bool is_polled;
    TAILQ_ENTRY(client) link; /* while it is polled */
    int64_t worked_ns;
    struct member *member;
    struct ipc_ring_end submissions, completions;
    struct op_list runnable;
    bool slot_busy[IPC_RING_SLOTS];
    uint32_t ops_in_flight, copies_in_flight;
    uint64_t argument_bytes;
    bool leaving;
    struct client_counters counters;
    struct tap_client tapped;

    struct copy_flow flows[COPY_DIRECTIONS];
};

static inline struct client_ref client_ref_of(const struct client *client)
{
    return (struct client_ref){client->id, client->tenant, client->index};
}

/* Takes the message, and maps what it describes. On failure nothing is left to free. */
int client_create(struct client **client, const struct connection *connection,
                  struct message *attach, struct error *error);
void client_destroy(struct client *client);
