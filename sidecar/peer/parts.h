/* What the files of the cluster share. Nothing outside this folder includes it. */
#pragma once

#include "base/net/server.h"
#include "sidecar/peer/cluster.h"
#include "sidecar/peer/core/core.h"
#include "sidecar/peer/loop/loop.h"
#include "sidecar/peer/membership.h"

#define MAX_PEERS 4096 /* in each direction */
/* Trying pairs of cards that cannot reach each other is slow. */
#define LINK_SETUP_NS (8 * SECOND)

/* ---- What `ipcctl peers` shows of a connection, in either direction ---- */

struct contact {
    struct address address;
    struct traffic traffic;
    _Atomic uint32_t streams;
    /* Under the cluster's lock. */
    TAILQ_ENTRY(contact) link;
    const char *transport, *encryption; /* NULL while it is not connected */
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
    struct loops loops;
    char *pages; /* of the pool */
    struct store *store;
    struct event_queue *store_events;
    _Atomic bool stopping, is_draining;
    _Atomic uint64_t last_pin;
    /* In each direction. Beyond half of it, a peer gets one stream. */
    uint32_t max_sockets;
    _Atomic uint32_t dialled_sockets;

    /* The control thread never takes it. */
    pthread_mutex_t lock;
    pthread_cond_t owners_emptied;
    struct contact_list owners, requesters;
    uint32_t owner_count, requester_count;
    uint32_t promised_streams; /* to the requesters, whether they have opened them or not */
};

static inline struct moment moment_now(void)
{
    return (struct moment){clock_now_ns(), clock_date_ms()};
}

/* ---- report.c ---- */

void contact_note_connected(struct cluster *cluster, struct contact *contact,
                            const struct link *link, const struct wire *wire);

/* `problem` may be NULL. */
void contact_note_closed(struct cluster *cluster, struct contact *contact, const char *problem);

/* ---- agreeing.c ---- */

/* As link_agree(), for a task, which runs again in time after -EINPROGRESS. */
int agree_on_link(struct task *task, struct link *link, const struct wire *wire,
                  struct error *error);

/* As link_close(), and it sets NULL. After false the task next runs once the link is closed. */
bool close_link(struct task *task, struct link **link);

static inline bool uses_streams(const struct link *link, const struct wire *wire)
{
    return !link_is_rdma(link) && wire->agreement.features & CLUSTER_STREAMS;
}

/* ---- What cluster.c hands to the store and the server ---- */

void owners_forget(struct source *source, const struct source_query *query);
void fetcher_read(struct source *source, struct read_batch *batch);
void requester_read_answered(struct cluster_hooks *hooks, struct remote_read *read);
int arrival_adopt(void *cluster, struct net_visitor *visitor, struct error *error);
