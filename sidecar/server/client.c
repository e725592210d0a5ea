#include "sidecar/server/client.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mapping.h"
#include "base/text.h"
#include "sidecar/server/server.h"

static int take_bell(struct client *client, struct error *error)
{
    int domain = 0;
    socklen_t bytes = sizeof domain;
    client->bell_fd = message_take_fd(&client->attach, client->spec.bell_fd);
    if (getsockopt(client->bell_fd, SOL_SOCKET, SO_DOMAIN, &domain, &bytes) != 0 ||
        domain != AF_UNIX)
        return FAIL(error, EPROTO, "the client's bell is not a Unix socket");
    return 0;
}

static int create_channel(struct client *client, struct error *error)
{
    client->channel_fd =
        mapping_create_sealed(CHANNEL_MEMFD_NAME, sizeof(struct channel), 0, error);
    if (client->channel_fd < 0)
        return client->channel_fd;
    client->doorbell_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* The mode keeps another user from reopening ipcctl's read-only descriptor for writing. */
    if (client->doorbell_fd < 0 || fchmod(client->channel_fd, 0400) != 0 ||
        !(client->channel = mapping_share(client->channel_fd, 0, sizeof(struct channel))))
        return FAIL_ERRNO(error, "cannot create the IPC rings");
    mapping_prefault(client->channel, offsetof(struct channel, arena), false);

    struct channel_label *label = &client->channel->label;
    *label = (struct channel_label){PROTOCOL_MAGIC, MIN_PROTOCOL_VERSION, client->id, "",
                                    protocol_support_with(ALL_FEATURES)};
    text_copy(label->instance, sizeof label->instance, client->spec.instance);
    client->submissions.ring = &client->channel->submissions;
    client->completions.ring = &client->channel->completions;
    return 0;
}

/* Maps the memory, and finds who copies it and which part of the pool is nearest to it. */
static int open_memory(struct client *client, struct server *server, struct error *error)
{
    struct gpu_route route = {.queues = {&server->host_copier->queue, &server->host_copier->queue}};
    int code = attach_is_on_gpu(&client->spec)
                   ? gpu_open(server->gpus, client->spec.gpu, &route, error)
                   : 0;
    if (code != 0 || (code = layout_open(&client->layout, &client->spec, route.gpu, &client->attach,
                                         error)) != 0)
        return code;
    if (!route.gpu)
        route.numa_node = pool_node_of_address(server->pool, client->layout.regions[0].address);
    client->zone = pool_zone_of_node(server->pool, route.numa_node);
    memcpy(client->queues, route.queues, sizeof client->queues);
    return 0;
}

static int set_up(struct client *client, struct server *server, struct error *error)
{
    struct message *attach = &client->attach;
    int code = attach_decode(attach->payload, attach->bytes, &client->spec, error);
    if (code != 0 || (code = take_bell(client, error)) != 0 ||
        (code = open_memory(client, server, error)) != 0)
        return code;
    client->advice = advice_measure(&client->spec);
    client->process_fd = message_take_fd(attach, client->spec.process_fd);
    for (uint32_t i = 0; i < attach->fd_count; i++)
        fd_close(&attach->fds[i]);
    return create_channel(client, error);
}

int client_create(struct client **created, const struct connection *connection,
                  struct message *attach, struct error *error)
{
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_MEMORY(error);
    client->id = connection->id;
    client->tenant = connection->listener->tenant;
    client->since_ns = clock_now_ns();
    client->socket_fd = connection->socket_fd;
    client->channel_fd = client->doorbell_fd = client->bell_fd = client->process_fd = -1;
    client->attach = *attach;
    *attach = (struct message){0};
    socklen_t bytes = sizeof client->peer;
    getsockopt(client->socket_fd, SOL_SOCKET, SO_PEERCRED, &client->peer, &bytes);
    sem_init(&client->answered, 0, 0);
    TAILQ_INIT(&client->runnable);

    int code = set_up(client, connection->server, error);
    if (code != 0)
        client_destroy(client);
    else
        *created = client;
    return code;
}

void client_destroy(struct client *client)
{
    layout_close(&client->layout);
    if (client->channel)
        munmap(client->channel, sizeof *client->channel);
    fd_close(&client->channel_fd);
    fd_close(&client->doorbell_fd);
    fd_close(&client->bell_fd);
    fd_close(&client->process_fd);
    attach_spec_free(&client->spec);
    message_free(&client->attach);
    sem_destroy(&client->answered);
    free(client);
}
