/* A client's life: attach, status, close, and what a fork does to it. */
#include "client/client.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mapping.h"
#include "base/text.h"
#include "base/thread.h"
#include "shmipc/endpoint.h"

#define DEFAULT_ATTACH_NS (2 * SECOND)
#define DEFAULT_GPU_ATTACH_NS (15 * SECOND) /* the sidecar may have to start the driver */
#define RETIRE_NS SECOND
#define RETIRE_PAUSE_NS (200 * MICROSECOND)

static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, kvr_client) clients;

static void close_fds(kvr_client *client)
{
    fd_close(&client->socket_fd);
    fd_close(&client->doorbell_fd);
    fd_close(&client->sidecar_fd);
    fd_close(&client->bell[0]);
    fd_close(&client->bell[1]);
    fd_close(&client->process_fd);
    fd_close(&client->connection_kick_fd);
    subscriptions_close_fds(client);
}

/* Each client's lock too, so that the child sees its descriptors as they really are. */
static void before_fork(void)
{
    pthread_mutex_lock(&clients_lock);
    kvr_client *client;
    LIST_FOREACH (client, &clients, link)
        pthread_mutex_lock(&client->lock);
}

static void after_fork_in_parent(void)
{
    kvr_client *client;
    LIST_FOREACH (client, &clients, link)
        pthread_mutex_unlock(&client->lock);
    pthread_mutex_unlock(&clients_lock);
}

/* A socket left open in the child would hide the parent's death from the sidecar. */
static void after_fork_in_child(void)
{
    kvr_client *client;
    LIST_FOREACH (client, &clients, link) {
        client->forked = true;
        close_fds(client);
    }
    LIST_INIT(&clients);
    pthread_mutex_unlock(&clients_lock);
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

int client_enter(kvr_client *client)
{
    if (!client)
        return FAIL(api_error(), EINVAL, "the client is NULL");
    if (client->forked)
        return FAIL(api_error(), ECHILD, "a client does not survive fork(); attach again here");
    pthread_mutex_lock(&client->lock);
    return 0;
}

int client_start_thread(kvr_client *client, pthread_t *thread, const char *name,
                        void *(*body)(void *), struct error *error)
{
    int code = thread_start(thread, name, body, client, error);
    client->running_threads += code == 0;
    return code;
}

void *client_thread_ends(kvr_client *client)
{
    client->running_threads--;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

static kvr_client *create(const struct kvr_attach_options *options)
{
    kvr_client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->socket_fd = client->doorbell_fd = client->sidecar_fd = -1;
    client->bell[0] = client->bell[1] = client->process_fd = client->connection_kick_fd = -1;
    int64_t poll_ns = options->poll_ns ? MIN(MAX(options->poll_ns, 0), SECOND) : DEFAULT_POLL_NS;
    client->poll_window = (struct poll_window){poll_ns, poll_ns};
    pthread_mutex_init(&client->lock, NULL);
    pthread_cond_init(&client->changed, NULL);
    ops_init(&client->ops);
    error_set(&client->problem, "the sidecar has not answered yet");
    pthread_mutex_lock(&clients_lock);
    LIST_INSERT_HEAD(&clients, client, link);
    pthread_mutex_unlock(&clients_lock);
    return client;
}

static int choose_socket(kvr_client *client, const char *path, struct error *error)
{
    const char *from_environment = getenv("KVRING_SOCKET");
    if (!path && from_environment && *from_environment)
        path = from_environment;
    if (!path)
        return 0;
    struct sockaddr_un address;
    int code = endpoint_address(path, &address, error);
    if (code == 0 && !(client->socket_path = strdup(path)))
        return FAIL_MEMORY(error);
    return code;
}

static int start(kvr_client *client, const struct kvr_attach_options *options, struct error *error)
{
    int code = choose_socket(client, options->socket, error);
    if (code != 0)
        return code;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, client->bell) != 0 ||
        (client->connection_kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        !(client->channel = mapping_reserve(sizeof *client->channel)))
        return FAIL_ERRNO(error, "cannot set up a client");
    client->submissions.ring = &client->channel->submissions;
    client->completions.ring = &client->channel->completions;
    client->process_fd = fd_of_this_process();

    code =
        attach_request_create(&client->attach, options, client->bell[1], client->process_fd, error);
    pthread_mutex_lock(&client->lock);
    if (code == 0 && client->attach.device) {
        code = client_start_thread(client, &client->fence_poller, "kvring-fences",
                                   fence_poller_main, error);
        client->has_fence_poller = code == 0;
    }
    if (code == 0)
        code = client_start_thread(client, &client->connection_thread, "kvring-connect",
                                   connection_thread_main, error);
    client->has_connection_thread = code == 0;
    return client_leave(client, code);
}

/* A sidecar that is absent, slow or of another version costs hits. A refusal is the caller's. */
static int await_first_answer(kvr_client *client, int64_t timeout_ns, struct error *error)
{
    int64_t default_ns = client->has_fence_poller ? DEFAULT_GPU_ATTACH_NS : DEFAULT_ATTACH_NS;
    int64_t deadline_ns = clock_after(clock_now_ns(), timeout_ns ? timeout_ns : default_ns);
    pthread_mutex_lock(&client->lock);
    while (client->attempts == 0 && thread_wait_until(&client->changed, &client->lock, deadline_ns))
        continue;
    int code = client->problem_code;
    bool refused = code == -EINVAL || code == -E2BIG || code == -ERANGE || code == -EUSERS;
    if (refused)
        *error = client->problem;
    return client_leave(client, refused ? code : 0);
}

int kvr_attach(const struct kvr_attach_options *given, kvr_client **attached)
{
    struct kvr_attach_options options;
    int code = api_read_struct(&options, sizeof options, FIRST_ATTACH_OPTIONS_BYTES, given,
                               "kvr_attach_options");
    if (code != 0)
        return code;
    if (!attached)
        return FAIL(api_error(), EINVAL, "kvr_attach() needs a place for the client");
    kvr_client *client = create(&options);
    if (!client)
        return FAIL_MEMORY(api_error());
    code = start(client, &options, api_error());
    if (code == 0)
        code = await_first_answer(client, options.timeout_ns, api_error());
    if (code != 0)
        kvr_close(client);
    *attached = code ? NULL : client;
    return code;
}

static bool is_shaking_hands(const kvr_client *client)
{
    return client->socket_fd >= 0 && client->doorbell_fd < 0;
}

/* The next three run with the lock. Each is false if the caller's deadline came first. */

/* A sidecar takes no more entries from a client that has hung up. */
static bool deliver_retire(kvr_client *client, int64_t deadline_ns)
{
    for (ops_reap(client); client->ops.retiring && client_is_served(client); ops_reap(client)) {
        int64_t now_ns = clock_now_ns();
        if (now_ns >= client->shutdown_began_ns + RETIRE_NS)
            break;
        if (now_ns >= deadline_ns)
            return false;
        pthread_mutex_unlock(&client->lock);
        clock_sleep(RETIRE_PAUSE_NS);
        pthread_mutex_lock(&client->lock);
    }
    return true;
}

/* A handshake that imports GPU memory is seen through, so that a goodbye follows it. */
static bool end_handshake(kvr_client *client, int64_t deadline_ns)
{
    int64_t give_up_ns = client->shutdown_began_ns + (sidecar_maps_gpu(client) ? GPU_DETACH_NS : 0);
    while (is_shaking_hands(client) &&
           thread_wait_until(&client->changed, &client->lock, MIN(give_up_ns, deadline_ns)))
        continue;
    if (is_shaking_hands(client) && clock_now_ns() < give_up_ns)
        return false;
    if (is_shaking_hands(client))
        shutdown(client->socket_fd, SHUT_RDWR);
    return true;
}

static bool wind_down(kvr_client *client, int64_t deadline_ns)
{
    if (client->shutdown_began_ns == 0)
        client->shutdown_began_ns = clock_now_ns();
    subscriptions_stop(client);
    if (!deliver_retire(client, deadline_ns))
        return false;
    client->closing = true;
    if (client->has_connection_thread)
        eventfd_write(client->connection_kick_fd, 1);
    pthread_cond_broadcast(&client->changed);
    if (!end_handshake(client, deadline_ns))
        return false;
    while (client->running_threads > 0 &&
           thread_wait_until(&client->changed, &client->lock, deadline_ns))
        continue;
    return client->running_threads == 0;
}

int kvr_shutdown(kvr_client *client, int64_t timeout_ns)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    if (!wind_down(client, clock_after(clock_now_ns(), timeout_ns)))
        code = FAIL(api_error(), ETIMEDOUT, "the sidecar may still use the engine's memory");
    return client_leave(client, code);
}

static void stop_threads(kvr_client *client)
{
    pthread_mutex_lock(&client->lock);
    wind_down(client, NEVER);
    pthread_mutex_unlock(&client->lock);
    if (client->has_connection_thread)
        pthread_join(client->connection_thread, NULL);
    if (client->has_staging_thread)
        pthread_join(client->staging_thread, NULL);
    if (client->has_fence_poller)
        pthread_join(client->fence_poller, NULL);
}

void kvr_close(kvr_client *client)
{
    if (!client)
        return;
    if (client->forked) {
        client->attach.device = NULL; /* the driver does not survive a fork either */
    } else {
        stop_threads(client);
        pthread_mutex_lock(&clients_lock);
        LIST_REMOVE(client, link);
        pthread_mutex_unlock(&clients_lock);
        close_fds(client);
        if (client->channel)
            munmap(client->channel, sizeof *client->channel);
    }
    subscriptions_free(client);
    attach_request_free(&client->attach);
    free(client->ops.notices);
    free(client->socket_path);
    free(client);
}

int kvr_get_status(kvr_client *client, struct kvr_status *status)
{
    if (!status || status->size < FIRST_STATUS_BYTES)
        return FAIL(api_error(), EINVAL, "set .size to sizeof(struct kvr_status)");
    int code = client_enter(client);
    if (code != 0)
        return code;
    ops_reap(client);
    struct kvr_status ours = {
        .size = status->size,
        .connected = client->connected && !client->stalled,
        .route = client->attach.route,
        .layer_count = client->attach.layer_count,
        .attaches = client->attaches,
        .protocol_version = client->agreement.version,
        .features = client->agreement.features,
        .era = client_era(client),
    };
    text_copy(ours.instance, sizeof ours.instance, client->attach.instance);
    text_copy(ours.problem, sizeof ours.problem,
              client->stalled ? "the sidecar does not answer" : client->problem.text);
    text_copy(ours.staged_because, sizeof ours.staged_because, client->attach.staged_because.text);
    memcpy(status, &ours, MIN(ours.size, sizeof ours));
    return client_leave(client, 0);
}
