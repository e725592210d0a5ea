/* What the files of the cluster share. Nothing outside this folder includes it. */
#pragma once

#include <semaphore.h>

#include "base/net/server.h"
#include "sidecar/peer/cluster.h"
#include "sidecar/peer/dirty.h"
#include "sidecar/peer/follower.h"
#include "sidecar/peer/locating.h"
#include "sidecar/peer/protocol.h"

#define DIRECTORY_CLIENTS 2
#define MAX_PEERS 4096 /* in each direction */
#define PUBLISHED_AT_ONCE 1024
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

/* ---- A thread with a connection to the directory ---- */

struct directory_thread {
    struct event_queue events;
    struct cluster *cluster;
    pthread_t thread;
    bool running;
    struct event wake_event;
    struct directory *directory;
    int64_t pause_ns; /* before the next try to connect */
};

struct publisher {
    struct directory_thread base;
    struct dirty dirty;
    _Atomic bool down, refilling;
    _Atomic uint64_t epochs, updates;
    _Atomic uint64_t settled; /* the marks before this position have had their effect */

    /* The control thread's, from `event` until `done`. */
    struct event event;
    sem_t done;
    struct directory_update batch[PUBLISHED_AT_ONCE];
    uint32_t batch_count;
    bool from_start, has_more;
};

struct directory_client {
    struct directory_thread base;
    _Atomic bool up;
    _Atomic uint32_t waiting;
    TAILQ_HEAD(, query_job) jobs;
    struct plan plan;
};

/* ---- The whole ---- */

struct cluster {
    struct publisher publisher;
    struct directory_client directory_clients[DIRECTORY_CLIENTS];
    struct follower follower;
    struct source source;
    struct cluster_hooks hooks;
    struct cluster_config config;
    uint64_t boot_id;
    struct credentials credentials;
    struct known_owners known_owners;
    struct directory_location location;
    struct nics *nics;
    struct net_server server;
    struct eraser *eraser;
    struct store *store;
    struct event_queue *store_events;
    _Atomic bool stopping, is_draining;
    _Atomic uint64_t last_pin, failed_queries;

    /* The control thread never takes it. */
    pthread_mutex_t lock;
    pthread_cond_t owners_emptied;
    struct contact_list owners, requesters;
    uint32_t owner_count;
    struct address_parts advertised; /* a wildcard until it is known */
    struct error directory_problem;  /* empty while there is none */
};

static inline uint8_t cluster_peer_tiers(const struct cluster *cluster)
{
    return (uint8_t)(cluster->config.peer_tiers + 1);
}

/* ---- cluster.c ---- */

/* Doubles from 50 ms to 2 s, and is spread so that many hosts do not all come back at once. */
int64_t back_off(int64_t *pause_ns);

/* ---- report.c ---- */

/* With a NULL link, `problem` says why there is none; it may be NULL too. */
void contact_describe(struct cluster *cluster, struct contact *contact, const struct link *link,
                      const char *problem);

/* Counts the delivered blocks of a batch as moved. */
void contact_count(struct contact *contact, const struct read_batch *batch);

/* ---- directory_thread.c ---- */

int directory_thread_start(struct directory_thread *thread, const char *name, void *(*run)(void *),
                           struct error *error);
bool directory_thread_stop(struct directory_thread *thread, int64_t deadline_ns);

/* Gives the name under which this host is, or would be, in the directory; empty if it has none. */
int directory_thread_connect(struct directory_thread *thread, struct address *self,
                             int64_t deadline_ns, struct error *error);

/* Logs only changes. NULL means that it works. */
void directory_note_state(struct cluster *cluster, const struct error *problem);

/* ---- What cluster.c hands to threads, the store and the server ---- */

void *publisher_run(void *publisher);
void *directory_client_run(void *client);

/* The calls of the source, and the hooks. */
bool directory_client_is_reachable(struct source *source);
void directory_client_locate(struct source *source, struct source_query *query);
void owners_forget(struct source *source, const struct source_query *query);
void fetcher_read(struct source *source, struct read_batch *batch);
void peer_server_read_answered(struct cluster_hooks *hooks, struct remote_read *read);
void peer_server_read_released(struct cluster_hooks *hooks, struct remote_read *read);

/* The server's function for a connection. */
int peer_server_serve(void *cluster, struct wire *wire, const char *who, struct error *error);
