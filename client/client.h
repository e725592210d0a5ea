/*
 * The inside of a kvr_client. Its lock guards everything here that is not marked otherwise,
 * including the client's end of both rings.
 *
 * A client has up to three threads besides the caller's:
 *   - The connection thread attaches, watches for the sidecar's end, and enforces deadlines.
 *   - On the staged route, the staging thread copies. The connection thread starts it.
 *   - With GPU memory, the fence poller sends an operation on once its stream has reached it.
 */
#pragma once

#include <pthread.h>

#include "base/clock.h"
#include "client/api.h"
#include "client/attach_request.h"
#include "client/op.h"
#include "shmipc/doorbell.h"
#include "shmipc/ring.h"

struct kvr_client {
    /* Constant after kvr_attach(). */
    struct attach_request attach;
    char *socket_path; /* NULL for the default */
    int bell[2];       /* kvr_fd(), and the end that the sidecar and the library ring */
    int process_fd;
    int connection_kick_fd;
    pthread_t connection_thread, staging_thread, fence_poller;
    bool has_connection_thread, has_staging_thread, has_fence_poller;
    LIST_ENTRY(kvr_client) link;
    bool forked; /* set in a child, which has no other thread */

    /* Each new channel is mapped over the last, so a polling thread never meets a hole. */
    struct channel *channel;
    _Atomic uint32_t endings; /* counts ended operations, for threads that poll without the lock */

    pthread_mutex_t lock;
    pthread_cond_t changed; /* an attach was tried, or one of the threads has work or has ended */
    uint32_t running_threads;
    int64_t shutdown_began_ns; /* 0 until then */
    bool closing;
    bool connected;
    bool stalled; /* the sidecar has left an entry unread for too long */
    bool wants_bell;
    uint32_t attempts, attaches;
    int problem_code;
    struct error problem;
    int socket_fd, doorbell_fd, sidecar_fd;
    uint64_t boot_id;
    struct protocol_agreement agreement; /* zero without a sidecar */
    struct ipc_ring_end submissions, completions;
    struct poll_window poll_window;
    int64_t connection_wakes_ns;

    struct op_table ops;
    LIST_HEAD(, kvr_subscription) subscriptions;
};

/* Takes the lock, or fails for a client that this process cannot use. */
int client_enter(kvr_client *client);

static inline int client_leave(kvr_client *client, int code)
{
    pthread_mutex_unlock(&client->lock);
    return code;
}

static inline bool client_is_served(const kvr_client *client)
{
    return client->connected && !client->stalled && !client->closing;
}

static inline uint32_t client_era(const kvr_client *client)
{
    bool is_shown = client->connected && client->agreement.features & FEATURE_ERASE;
    return is_shown ? client->channel->label.era : 0;
}

static inline bool sidecar_knows(const kvr_client *client, enum opcode opcode)
{
    return (opcode_feature(opcode) & ~client->agreement.features) == 0;
}

/* With the lock: starts one of the client's threads, which ends with client_thread_ends(). */
int client_start_thread(kvr_client *client, pthread_t *thread, const char *name,
                        void *(*body)(void *), struct error *error);

/* With the lock, which it lets go of. */
void *client_thread_ends(kvr_client *client);

#define GPU_DETACH_NS (10 * SECOND) /* the engine must not free memory that is still imported */

static inline bool sidecar_maps_gpu(const kvr_client *client)
{
    return client->attach.device && !client->attach.staging;
}

/* ---- connection.c ---- */

void *connection_thread_main(void *argument);

/* With the lock: has the connection thread look at the operations again by then. */
void connection_wake_by(kvr_client *client, int64_t deadline_ns);

/* ---- staging.c and fence_poller.c ---- */

void *fence_poller_main(void *argument);

void *staging_thread_main(void *argument);

/* ---- subscription.c ---- */

/* With the lock: ends their reads. */
void subscriptions_stop(kvr_client *client);

/* In a child after fork(), or for a client that is being freed. */
void subscriptions_close_fds(kvr_client *client);
void subscriptions_free(kvr_client *client);

/* ---- wait.c ---- */

/*
 * With the lock, which it lets go of while it waits. Returns once the operation has ended or has
 * written `layers` layers, or at the deadline. NULL if another thread collected it meanwhile.
 */
struct op *wait_for_op(kvr_client *client, kvr_op id, uint32_t layers, int64_t deadline_ns);

#define UNTIL_ENDED UINT32_MAX

/* With the lock: makes kvr_fd() readable, whatever the flag in the channel says. */
void wake_event_loop(kvr_client *client);
