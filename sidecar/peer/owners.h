/*
 * The peers that this host fetches from. Each has a thread, a queue and a back-off of its own. It
 * is made when a plan first names it, and goes when no query has named it for some minutes.
 */
#pragma once

#include "sidecar/peer/parts.h"

TAILQ_HEAD(fetch_list, fetch);

struct peer {
    struct event_queue events;
    struct holder holder; /* the control thread's */
    struct contact contact;
    struct cluster *cluster;
    struct event wake_event;
    _Atomic uint32_t queries; /* that name it; it rises from 0 only under the cluster's lock */
    _Atomic int64_t excluded_from_ns; /* it is down, or has kept us waiting, from then on */
    int socket_fd;                    /* under the cluster's lock */

    /* Its thread's own. */
    struct wire wire;
    struct link *link; /* NULL while it is not connected */
    struct fetch_list waiting, asked;
    uint32_t asked_count;
    uint64_t asked_pages;
    uint64_t last_ask;
    int64_t wanted_ns, heard_ns;
    int64_t late_at_ns; /* the first deadline among those that wait */
    bool down;
    int64_t retry_ns, pause_ns;
};

static inline struct peer *query_peer(const struct source_query *query, uint32_t number)
{
    return CONTAINER_OF(query->holders[number - 1], struct peer, holder);
}

/* ---- For a directory client ---- */

/* For the cluster's `known_owners`. */
extern const struct known_owners owners_interface;

/* ---- For the main thread, once the directory clients have stopped ---- */

bool owners_stop(struct cluster *cluster, int64_t deadline_ns);

/* ---- For the peer's thread ---- */

void *fetcher_run(void *peer);

/* So that a stop can end whatever the thread is waiting for. -1 before the socket is closed. */
void owners_show_socket(struct peer *peer, int socket_fd);

/* Frees it, unless a query names it or a batch is on its way to it. */
bool owners_remove(struct peer *peer);
