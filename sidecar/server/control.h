/*
 * The control thread. It alone touches the store and the sidecar's end of every IPC ring, and it
 * never calls anything that can block. It takes the clients that have work in turn, polls briefly
 * when there is nothing to do, and then sleeps. No step of it grows with the number of idle
 * clients.
 */
#pragma once

#include "sidecar/server/client.h"
#include "sidecar/server/journal.h"

struct control {
    struct event_queue events;
    struct store *store;
    pthread_t thread;
    bool running;
    int epoll_fd;
    struct event stop_event;

    /* The control thread's own. */
    bool stopping;
    struct poll_window poll_window;
    TAILQ_HEAD(, client) polled; /* the others are idle, and ring their doorbells */
    uint32_t idle_clients;
    int64_t doorbells_due_ns;
    struct op_list waiting; /* for the store to change */
    uint64_t changes_seen;
    int64_t waiting_until_ns; /* the first deadline among them */
    int64_t date_due_ns;
    int64_t now_ns;
    struct {
        uint32_t clients;
        struct client_counters counters;
        struct client *table[MAX_CLIENTS];
    } tenants[MAX_TENANTS];
    struct journal journal;
    struct tap tap;
    uint64_t violations;
};

/*
 * For the main thread. `estimator` may be NULL. After a failure too, call control_stop(), once
 * every client has left.
 */
int control_start(struct control *control, struct store *store, struct estimator *estimator,
                  int64_t poll_ns, struct error *error);

/* False if the thread still runs after the timeout. Then nothing that it uses may be freed. */
bool control_stop(struct control *control, int64_t timeout_ns);

/* For a connection's thread. A refusal returns client->code, and sets client->reason. */
int control_join(struct control *control, struct client *client);

/* For a connection's thread. Returns once the client's started copies have ended. */
void control_leave(struct client *client);

/* For the control thread: the client gets turns again, since it has a runnable operation. */
void control_poll_client(struct client *client);

/* For the control thread. NULL if the client has left. */
const struct client *control_find_client(const struct control *control, struct client_ref ref);

/* For the control thread: takes no more from this client, and has its connection closed. */
void control_expel(struct client *client, int code, const struct error *reason);
