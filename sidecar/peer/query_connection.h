/*
 * One of the directory client's connections, which answers its questions in the order in which they
 * were asked. Only the client's thread calls it, and no call waits but `destroy`.
 */
#pragma once

#include <poll.h>

#include "meta/directory.h"

#define MAX_QUERY_CONNECTIONS 4
#define MAX_QUESTIONS_IN_FLIGHT 64 /* on one of them */

/* The first member of a kind's own structure. */
struct query_connection {
    const struct directory_location *location;
    int wake_fd;            /* an eventfd, for a connection that has no descriptor to watch */
    struct pollfd watch;    /* when to call `advance`; with an fd of -1, at every turn */
    const char *encryption; /* once it has opened; static text */
    struct plan plan;       /* the last answer */
};

struct query_connection_kind {
    uint32_t count; /* of connections that a host keeps */
    /*
     * Questions in flight on each. Above 1, `close` and `open` take effect at once, and the caller
     * has to call `advance` at the deadline. With 1 they wait for the call that is under way.
     */
    uint32_t window;
    /* It is closed at first. */
    int (*create)(struct query_connection **connection, const struct directory_location *location,
                  int wake_fd, struct error *error);
    /* False if its thread still ran at the deadline. */
    bool (*destroy)(struct query_connection *connection, int64_t deadline_ns);

    /* Forgets every question, and connects anew. */
    int (*open)(struct query_connection *connection, int64_t deadline_ns, struct error *error);
    void (*close)(struct query_connection *connection);

    /* Keeps no pointer into the question. NULL asks only for a sign of life. */
    void (*ask)(struct query_connection *connection, const struct plan_question *question,
                int64_t deadline_ns);

    /*
     * 0 when it has opened, or has the oldest answer; else -EINPROGRESS, or an error after which it
     * must be closed or opened. `question` is the oldest, or NULL if nobody wants the answer.
     * `deadline_ns` is the one that came with it, or with `open`.
     */
    int (*advance)(struct query_connection *connection, const struct plan_question *question,
                   int64_t deadline_ns, struct error *error);
};

/* To kvring-meta, with many questions in flight and no thread. */
extern const struct query_connection_kind pipelined_connection;

/* For a back end whose calls block: a thread each, and one question at a time. */
extern const struct query_connection_kind threaded_connection;
