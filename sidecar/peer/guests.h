/*
 * Connections that other hosts have dialled. After its handshake, the first frame tells what a
 * guest is: a requester's control connection, one of its streams, or a host that drains. Each is a
 * task, and frees itself.
 */
#pragma once

#include "sidecar/peer/parts.h"

struct guest {
    struct cluster *cluster;
    struct net_visitor *visitor;
    struct wire wire;
};

/* On that loop's thread, with the first frame still to be received. Unless they fail, they take it.
 */
int requester_start(const struct guest *guest, struct loop *loop, struct error *error);
int outbound_stream_start(struct guest *guest, struct loop *loop, struct error *error);
int takeover_start(struct guest *guest, struct loop *loop, struct error *error);

/* A host that fetches from this one. Its task frees it when no read or stream is left. */
struct requester {
    struct task task;
    struct guest guest;
    struct contact contact;
    struct session session; /* with streams; it stays as it is while the contact is listed */

    /* Its task's own. */
    enum {
        REQUESTER_AGREEING,
        REQUESTER_SERVED,
        REQUESTER_CLOSED,
    } stage;
    struct link *link;
    bool is_sending; /* the link has the wire, for this chunk */
    struct chunk chunk;

    /* No system call that moves bytes is made under it. It is taken after the cluster's. */
    pthread_mutex_t lock;
    struct serving serving;
    struct task *streams[MAX_STREAMS]; /* by their numbers; NULL once one has closed */
    uint32_t idle_streams;             /* a bit for each that has found no chunk */
    int stream_code;                   /* the first error of any */
    struct error stream_error;
};

/* Wakes the idle streams that have a chunk by now. Under the requester's lock. */
void outbound_streams_wake(struct requester *requester);
