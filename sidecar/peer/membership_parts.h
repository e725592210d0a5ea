#pragma once
#include "sidecar/peer/back_off.h"
#include "sidecar/peer/dirty.h"
#include "sidecar/peer/follower.h"
#include "sidecar/peer/membership.h"
#include <semaphore.h>
#define DIRECTORY_CLIENTS 2
#define PUBLISHED_AT_ONCE 1024
/* ---- A thread with a connection to the directory ---- */

struct directory_thread {
    struct event_queue events;
    struct membership *membership;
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

struct membership {
    struct publisher publisher;
    struct directory_client directory_clients[DIRECTORY_CLIENTS];
    struct follower follower;
    const struct cluster_config *flags;
    struct known_owners *owners;
    struct directory_location location;
    struct eraser *eraser;
    struct store *store;
    struct event_queue *store_events;
    _Atomic bool stopping;
    _Atomic uint64_t failed_queries;

    /* The control thread never takes it. */
    pthread_mutex_t lock;
    struct address_parts advertised; /* a wildcard until it is known */
    struct error directory_problem;  /* empty while there is none */
};

/* ---- directory_thread.c ---- */

int directory_thread_start(struct directory_thread *thread, const char *name, void *(*run)(void *),
                           struct error *error);
bool directory_thread_stop(struct directory_thread *thread, int64_t deadline_ns);

/* Gives the name under which this host is, or would be, in the directory; empty if it has none. */
int directory_thread_connect(struct directory_thread *thread, struct address *self,
                             int64_t deadline_ns, struct error *error);

/* Logs only changes. NULL means that it works. */
void directory_note_state(struct membership *membership, const struct error *problem);

void *publisher_run(void *publisher);
void *directory_client_run(void *client);
