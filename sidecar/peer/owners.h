/*
 * The peers that this host fetches from. Each is a task for its control connection, and one for
 * each stream, which may be on other loops. A peer is made when a plan first names it, and goes
 * when no query has named it for some minutes.
 */
#pragma once

#include "sidecar/peer/parts.h"

#define LONGEST_DIAL_NS (8 * SECOND)

struct peer {
    struct task task;
    struct holder holder; /* the control thread's */
    struct contact contact;
    struct cluster *cluster;
    /* That name it, and batches on their way to it. It rises from 0 only under the cluster's lock.
     */
    _Atomic uint32_t queries;

    /* Its task's own. */
    enum {
        PEER_CLOSED,
        PEER_DIALLING,
        PEER_AGREEING,
        PEER_AWAITING_SESSION,
        PEER_CONNECTED,
        PEER_CLOSING,
    } stage;
    int closing_code;
    struct error error; /* of that code */
    struct dialling dialling;
    int64_t session_due_ns;
    struct wire wire;
    struct link *link;
    bool is_pulling; /* the link has the wire */
    struct session session;
    struct address endpoint; /* in numbers: a name may stand for several hosts */

    /* No system call that moves bytes is made under it. */
    pthread_mutex_t lock;
    struct fetching fetching;
    LIST_HEAD(, inbound_stream) streams; /* of the present connection */
    uint32_t stream_count;               /* of those */
    uint32_t max_streams;
    int64_t more_streams_ns; /* none is dialled before then */
    uint32_t stream_tasks;   /* of any connection */
    int stream_code;         /* the first error of a stream that ends the connection */
    struct error stream_error;
};

static inline struct peer *query_peer(const struct source_query *query, uint32_t number)
{
    return CONTAINER_OF(query->holders[number - 1], struct peer, holder);
}

static inline int64_t peer_dial_deadline_ns(const struct peer *peer)
{
    return clock_now_ns() + MIN((int64_t)peer->cluster->config.peer_timeout_ns, LONGEST_DIAL_NS);
}

/* ---- owners.c ---- */

/* For the cluster's `known_owners`. */
extern const struct known_owners owners_interface;

/* For the main thread, once no query is located any more. */
bool owners_stop(struct cluster *cluster, int64_t deadline_ns);

/* For the peer's task: ends that, unless a query names the peer. */
bool owners_remove(struct peer *peer);

/* ---- fetcher.c ---- */

void fetcher_run(struct task *task);

/* ---- inbound_stream.c: for the peer's task, under the peer's lock ---- */

/* Dials as many as the open asks can use. */
int inbound_streams_open(struct peer *peer, int64_t now_ns, struct error *error);

/* Each ends its chunk and closes soon. */
void inbound_streams_close(struct peer *peer);
