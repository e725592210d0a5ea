#include "sidecar/server/connection.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "base/units.h"
#include "sidecar/server/server.h"

#define MAX_CONNECTIONS (MAX_CLIENTS + 64) /* of a socket; room for ipcctl and for handshakes */
#define HANDSHAKE_NS (5 * SECOND)

static void publish_client(struct connection *connection, struct client *client)
{
    struct server *server = connection->server;
    pthread_mutex_lock(&server->connections.lock);
    connection->client = client;
    client->channel->label.era = 1 + server->connections.era;
    advice_join(server, client);
    pthread_mutex_unlock(&server->connections.lock);
}

static void withdraw_client(struct connection *connection)
{
    struct server *server = connection->server;
    pthread_mutex_lock(&server->connections.lock);
    advice_leave(server, connection->client);
    connection->client = NULL;
    pthread_mutex_unlock(&server->connections.lock);
}

static int welcome(const struct server *server, const struct client *client, struct error *error)
{
    struct welcome body = {server->boot_id, client->id};
    int fds[] = {
        [WELCOME_CHANNEL] = client->channel_fd,
        [WELCOME_DOORBELL] = client->doorbell_fd,
        [WELCOME_PIDFD] = server->process_fd,
    };
    struct message message = {MESSAGE_WELCOME, sizeof body,
                              server->process_fd < 0 ? WELCOME_PIDFD : COUNT_OF(fds), (char *)&body,
                              fds};
    return message_send(client->socket_fd, &message, clock_now_ns() + HANDSHAKE_NS, error);
}

/* The pidfd shows a death even while a forked child still holds the socket. */
static void wait_for_end(const struct client *client)
{
    struct pollfd watches[] = {
        {.fd = client->socket_fd, .events = POLLIN},
        {.fd = client->process_fd, .events = POLLIN},
    };
    uint64_t warmed_bytes = 0;
    for (bool warming = true; poll(watches, COUNT_OF(watches), warming ? 0 : -1) <= 0;)
        warming = warming && layout_warm(&client->layout, &warmed_bytes);
}

static void log_attach(const struct client *client)
{
    const struct attach_spec *spec = &client->spec;
    if (spec->group_count == 0)
        log_info("client %" PRIu64 " attached: scheduler of instance '%s'", client->id,
                 spec->instance);
    else
        log_info("client %" PRIu64 " attached: shard %u of %u of instance '%s', %s mapped%s%s",
                 client->id, spec->shard, spec->shard_count, spec->instance,
                 units_format_size(layout_mapped_bytes(&client->layout)).text,
                 *spec->note ? ", staged because " : "", spec->note);
}

static int serve_client(struct connection *connection, struct message *attach, struct error *error)
{
    struct server *server = connection->server;
    struct client *client;
    if (connection->listener->tenant == ADMIN)
        return FAIL(error, EINVAL, "%s is the admin socket; an engine attaches to a tenant's",
                    connection->listener->path);
    int code = client_create(&client, connection, attach, error);
    if (code != 0)
        return code;

    if (control_join(&server->control, client) == 0) {
        log_attach(client);
        publish_client(connection, client);
        if (welcome(server, client, error) == 0)
            wait_for_end(client);
        control_leave(client);
        withdraw_client(connection);
        log_info("client %" PRIu64 " detached", client->id);
    }
    code = client->code;
    *error = client->reason;
    client_destroy(client);
    return code;
}

static int converse(struct connection *connection, struct error *error)
{
    const struct command_handler *commands = &connection->server->commands;
    struct message message;
    int code =
        message_receive(connection->socket_fd, &message, clock_now_ns() + HANDSHAKE_NS, error);
    if (code != 0)
        return code == -ECONNRESET ? 0 : code;
    if (message.type == MESSAGE_ATTACH)
        code = serve_client(connection, &message, error);
    else if (message.type == MESSAGE_COMMAND)
        code = commands->answer(commands->context, connection, &message, error);
    else
        code = FAIL(error, EPROTO, "a connection cannot begin with message type %u", message.type);
    message_free(&message);
    return code;
}

static void forget(struct connection *connection)
{
    struct connections *connections = &connection->server->connections;
    pthread_mutex_lock(&connections->lock);
    TAILQ_REMOVE(&connections->all, connection, link);
    int socket_fd = connection->socket_fd;
    connection->listener->connections--;
    free(connection);
    if (--connections->count == 0)
        pthread_cond_signal(&connections->emptied);
    pthread_mutex_unlock(&connections->lock);
    close(socket_fd); /* outside the lock: it also closes whatever descriptors the client queued */
}

/* A goodbye promises the client that its memory is unmapped and no copy is left. */
static void *serve(void *argument)
{
    struct connection *connection = argument;
    struct error error;
    int code = converse(connection, &error);
    if (code != 0)
        log_write(LOG_WARNING, error.text, "connection %" PRIu64 " closed: %s", connection->id,
                  error.text);
    else if (connection->server->connections.stopping)
        code = FAIL(&error, ESHUTDOWN, "the sidecar is stopping");
    else
        code = FAIL(&error, ESHUTDOWN, "detached");
    message_say_goodbye(connection->socket_fd, code, error.text);
    forget(connection);
    return NULL;
}

static void show_era(struct erase_target *target, uint32_t era)
{
    struct connections *connections = CONTAINER_OF(target, struct connections, erase_target);
    const struct connection *connection;
    pthread_mutex_lock(&connections->lock);
    connections->era = era;
    TAILQ_FOREACH (connection, &connections->all, link) {
        if (connection->client)
            connection->client->channel->label.era = 1 + era;
    }
    pthread_mutex_unlock(&connections->lock);
}

void connections_init(struct connections *connections)
{
    *connections = (struct connections){.lock = PTHREAD_MUTEX_INITIALIZER,
                                        .emptied = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&connections->all);
    connections->erase_target.begin_era = show_era;
}

static int start_connection(struct server *server, struct listener *listener, int socket_fd,
                            struct error *error)
{
    struct connections *connections = &server->connections;
    if (listener->connections == MAX_CONNECTIONS)
        return FAIL(error, EUSERS, "this socket already has %d connections", MAX_CONNECTIONS);
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return FAIL_MEMORY(error);
    *connection = (struct connection){.server = server,
                                      .listener = listener,
                                      .id = ++connections->last_id,
                                      .socket_fd = socket_fd};
    pthread_t thread;
    int code = thread_start(&thread, "connection", serve, connection, error);
    if (code != 0) {
        free(connection);
        return code;
    }
    pthread_detach(thread);
    TAILQ_INSERT_TAIL(&connections->all, connection, link);
    connections->count++;
    listener->connections++;
    return 0;
}

void connections_accept(struct server *server, struct listener *listener)
{
    int socket_fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
    if (socket_fd < 0) {
        if (errno != EAGAIN && errno != ECONNABORTED) {
            log_warning("cannot accept a connection: %m");
            clock_sleep(100 * MILLISECOND);
        }
        return;
    }
    struct error error;
    pthread_mutex_lock(&server->connections.lock);
    int code = start_connection(server, listener, socket_fd, &error);
    pthread_mutex_unlock(&server->connections.lock);
    if (code != 0) {
        log_warning("connection refused: %s", error.text);
        message_say_goodbye(socket_fd, code, error.text);
        close(socket_fd);
    }
}

int connections_list_clients(struct connections *connections, uint32_t viewer,
                             struct client_list *list, struct error *error)
{
    pthread_mutex_lock(&connections->lock);
    *list = (struct client_list){calloc(connections->count + 1, sizeof *list->refs)};
    const struct connection *connection;
    TAILQ_FOREACH (connection, &connections->all, link) {
        const struct client *client = connection->client;
        if (list->refs && client && tenant_may_see(viewer, client->tenant))
            list->refs[list->count++] = client_ref_of(client);
    }
    pthread_mutex_unlock(&connections->lock);
    return list->refs ? 0 : FAIL_MEMORY(error);
}

bool connections_close_all(struct connections *connections, int64_t deadline_ns)
{
    pthread_mutex_lock(&connections->lock);
    connections->stopping = true;
    const struct connection *connection;
    TAILQ_FOREACH (connection, &connections->all, link)
        shutdown(connection->socket_fd, SHUT_RD);
    while (connections->count > 0 &&
           thread_wait_until(&connections->emptied, &connections->lock, deadline_ns))
        continue;
    bool closed = connections->count == 0;
    pthread_mutex_unlock(&connections->lock);
    return closed;
}
