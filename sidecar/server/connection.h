/*
 * One thread for each connection. It does all that may block on a client's behalf: the handshake,
 * mapping and unmapping its memory, and watching for its end. So a slow client delays no other.
 */
#pragma once

#include "sidecar/erase/erase.h"
#include "sidecar/server/client.h"
#include "sidecar/server/listener.h"

struct connection {
    struct server *server;
    struct listener *listener;
    uint64_t id;
    int socket_fd;
    struct client *client; /* while it is attached; under the lock */
    TAILQ_ENTRY(connection) link;
};

/* The control thread never takes this lock, so `ipcctl rings` works while it is stuck. */
struct connections {
    pthread_mutex_t lock;
    pthread_cond_t emptied;
    TAILQ_HEAD(, connection) all;
    uint32_t count;
    uint64_t last_id;
    uint32_t era;                     /* that the clients are shown */
    struct erase_target erase_target; /* which keeps that current */
    _Atomic bool stopping;
};

struct client_list {
    struct client_ref *refs;
    uint32_t count;
};

/*
 * The attached clients that a viewer may see, oldest first. For any thread but the control thread.
 * The caller frees `refs`.
 */
int connections_list_clients(struct connections *connections, uint32_t viewer,
                             struct client_list *list, struct error *error);

/* These three are for the main thread. */
void connections_init(struct connections *connections);
void connections_accept(struct server *server, struct listener *listener);

/* False if some copy still had not ended by the deadline. */
bool connections_close_all(struct connections *connections, int64_t deadline_ns);
