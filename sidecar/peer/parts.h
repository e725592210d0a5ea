/* What the files of the cluster share. Nothing outside this folder includes it. */
#pragma once

#include <semaphore.h>

#include "base/net/server.h"
#include "sidecar/peer/back_off.h"
#include "sidecar/peer/cluster.h"
#include "sidecar/peer/membership.h"
#include "sidecar/peer/protocol.h"

#define MAX_PEERS 4096 /* in each direction */
/* Trying pairs of cards that cannot reach each other is slow. */
#define LINK_SETUP_NS (8 * SECOND)

/* ---- What `ipcctl peers` shows of a connection, in either direction ---- */

#define CONTACT_COUNTERS(X)                                                                        \
    X(ram_blocks)                                                                                  \
    X(ssd_blocks)                                                                                  \
    X(moved_bytes)                                                                                 \
    X(missing_blocks) /* the owner no longer had them, or had not read them in time */             \
    X(late_blocks)    /* never asked for, as nobody waited for them any more */                    \
    X(lost_pins)                                                                                   \
    X(failures)

struct contact {
    struct address address;
    struct {
#define X(name) _Atomic uint64_t name;
        CONTACT_COUNTERS(X)
#undef X
    } counters;
    /* Under the cluster's lock. */
    TAILQ_ENTRY(contact) link;
    const char *transport; /* NULL while it is not connected */
    struct error note;
};

TAILQ_HEAD(contact_list, contact);

/* ---- The whole ---- */

struct cluster {
    struct membership *membership;
    struct source source;
    struct cluster_hooks hooks;
    struct cluster_config config;
    uint64_t boot_id;
    struct credentials credentials;
    struct known_owners known_owners;
    struct nics *nics;
    struct net_server server;
    struct eraser *eraser;
    struct store *store;
    struct event_queue *store_events;
    _Atomic bool stopping, is_draining;
    _Atomic uint64_t last_pin;

    /* The control thread never takes it. */
    pthread_mutex_t lock;
    pthread_cond_t owners_emptied;
    struct contact_list owners, requesters;
    uint32_t owner_count;
};

static inline uint8_t cluster_peer_tiers(const struct cluster *cluster)
{
    return (uint8_t)(cluster->config.peer_tiers + 1);
}

/* ---- report.c ---- */

/* With a NULL link, `problem` says why there is none; it may be NULL too. */
void contact_describe(struct cluster *cluster, struct contact *contact, const struct link *link,
                      const char *problem);

/* Counts the delivered blocks of a batch as moved. */
void contact_count(struct contact *contact, const struct read_batch *batch);

/* ---- What cluster.c hands to threads, the store and the server ---- */

/* The calls of the source, and the hooks. */
void owners_forget(struct source *source, const struct source_query *query);
void fetcher_read(struct source *source, struct read_batch *batch);
void peer_server_read_answered(struct cluster_hooks *hooks, struct remote_read *read);
void peer_server_read_released(struct cluster_hooks *hooks, struct remote_read *read);

/* The server's function for a connection. */
int peer_server_serve(void *cluster, struct wire *wire, const char *who, struct error *error);
