/* The connection thread: it attaches, watches, enforces deadlines, and attaches again. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/fd.h"
#include "client/client.h"
#include "shmipc/claim.h"
#include "shmipc/endpoint.h"
#include "shmipc/message.h"

#define HANDSHAKE_NS (60 * SECOND)
#define RETRY_NS (100 * MILLISECOND)
#define LONGEST_RETRY_NS (10 * SECOND)
#define TICK_NS (100 * MILLISECOND)
#define DETACH_NS (2 * SECOND)

void connection_wake_by(kvr_client *client, int64_t deadline_ns)
{
    if (deadline_ns < client->connection_wakes_ns || client->connection_wakes_ns == NEVER) {
        client->connection_wakes_ns = 0;
        eventfd_write(client->connection_kick_fd, 1);
    }
}

/* With the lock, which it lets go of meanwhile. True if the connection has something to say. */
static bool sleep_until(kvr_client *client, int64_t deadline_ns, int socket_fd)
{
    struct pollfd watches[] = {
        {.fd = client->connection_kick_fd, .events = POLLIN},
        {.fd = socket_fd, .events = POLLIN},
        {.fd = client->sidecar_fd, .events = POLLIN},
    };
    eventfd_t kicks;
    client->connection_wakes_ns = deadline_ns;
    pthread_mutex_unlock(&client->lock);
    if (poll(watches, COUNT_OF(watches), clock_poll_ms(deadline_ns)) > 0 && watches[0].revents)
        eventfd_read(client->connection_kick_fd, &kicks);
    pthread_mutex_lock(&client->lock);
    return watches[1].revents || watches[2].revents;
}

/* ---- Attaching ---- */

/* With -1, an empty stand-in that lets waiting work the same without a sidecar. */
static int map_channel(kvr_client *client, int fd, struct error *error)
{
    /* Wakes whoever sleeps on the old channel, and leaves the bell armed on the new one. */
    doorbell_wake_client(client->channel, client->bell[1]);
    if (mmap(client->channel, sizeof *client->channel, PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_NORESERVE | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), fd,
             0) == MAP_FAILED)
        return FAIL_ERRNO(error, "cannot map the rings");
    madvise(client->channel, sizeof *client->channel, MADV_DONTFORK);
    client->submissions.position = client->completions.position = 0;
    if (client->wants_bell)
        doorbell_client_sleeps(client->channel, DOORBELL_SOCKET);
    return 0;
}

static int agree(kvr_client *client, struct error *error)
{
    struct channel_label *label = &client->channel->label;
    struct protocol_support ours = protocol_support_with(ALL_FEATURES);
    struct protocol_support theirs = label->sidecar_supports;
    if (theirs.max_version == 0)
        theirs = support_of_version(label->version);
    label->client_supports = ours;
    return negotiate("client", ours, theirs, &client->agreement, error);
}

static int accept_welcome(kvr_client *client, struct message *message, struct error *error)
{
    struct welcome welcome;
    struct stat file;
    int fd = message->fd_count > WELCOME_DOORBELL ? message->fds[WELCOME_CHANNEL] : -1;
    int seals = fcntl(fd, F_GET_SEALS);
    if (message->bytes != sizeof welcome || seals < 0 || !(seals & F_SEAL_SHRINK) ||
        fstat(fd, &file) != 0 || (size_t)file.st_size != sizeof *client->channel)
        return FAIL(error, EPROTO, "the sidecar's welcome holds no sealed rings");
    int code = map_channel(client, fd, error);
    if (code != 0)
        return code;
    if ((code = agree(client, error)) != 0) {
        map_channel(client, -1, &(struct error){""});
        return code;
    }
    memcpy(&welcome, message->payload, sizeof welcome);
    client->boot_id = welcome.boot_id;
    client->doorbell_fd = message_take_fd(message, WELCOME_DOORBELL);
    client->sidecar_fd = message_take_fd(message, WELCOME_PIDFD);
    client->connected = true;
    client->attaches++;
    return 0;
}

static int shake_hands(const struct attach_request *attach, int socket_fd, struct message *welcome,
                       struct error *error)
{
    if (attach->message.failed)
        return FAIL_MEMORY(error);
    int64_t deadline_ns = clock_now_ns() + HANDSHAKE_NS;
    struct message message = {MESSAGE_ATTACH, (uint32_t)attach->message.bytes, attach->fd_count,
                              attach->message.data, attach->fds};
    int code = message_send(socket_fd, &message, deadline_ns, error);
    /* A sidecar that hangs up early has usually said why. */
    if (code != 0 && code != -ECONNRESET)
        return code;
    return message_expect(socket_fd, MESSAGE_WELCOME, welcome, deadline_ns, error);
}

/* kvr_close() cuts a handshake short by shutting the socket down. */
static int attach_once(kvr_client *client, struct error *error)
{
    int socket_fd = endpoint_connect(client->socket_path, error);
    if (socket_fd < 0)
        return -ENOTCONN;
    client->socket_fd = socket_fd;
    struct message welcome = {0};
    pthread_mutex_unlock(&client->lock);
    int code = shake_hands(&client->attach, socket_fd, &welcome, error);
    pthread_mutex_lock(&client->lock);
    if (code == 0)
        code = accept_welcome(client, &welcome, error);
    message_free(&welcome);
    if (code != 0)
        fd_close(&client->socket_fd);
    return code;
}

/* A sidecar that cannot reach the GPU's memory says ENXIO, and can still serve it staged. */
static int attach_by_some_route(kvr_client *client, struct error *error)
{
    int code = client->attach.staging ? 0 : attach_once(client, error);
    if (!client->attach.staging) {
        struct error reason = *error;
        if (code != -ENXIO || client->closing ||
            (code = attach_request_stage(&client->attach, reason.text, error)) != 0)
            return code;
        *error = (struct error){""};
    }
    if (!client->has_staging_thread)
        code = client_start_thread(client, &client->staging_thread, "kvring-staging",
                                   staging_thread_main, error);
    client->has_staging_thread = code == 0;
    return code ? code : attach_once(client, error);
}

/* ---- Watching ---- */

/* In the engine's own memory. */
static bool has_started_copy(kvr_client *client, bool loads_only)
{
    const struct op *op;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        if (op->place == PLACE_SENT && !client->attach.staging &&
            (op->entry.opcode == OP_LOAD || !loads_only) &&
            claim_read(client->channel, op->entry.id) == CLAIM_STARTED)
            return true;
    }
    return false;
}

static void cancel_all(kvr_client *client, const char *reason)
{
    for (struct op *op = client->ops.slots; op < client->ops.slots + IPC_RING_SLOTS; op++)
        op_cancel(client, op, -ENOTCONN, reason);
}

/*
 * The sidecar rings in two steps: it clears the channel's flag, and then it sends. One that freezes
 * or dies after a completion, before the second step, leaves an event loop asleep.
 */
static void wake_for_uncollected(kvr_client *client)
{
    if (!TAILQ_EMPTY(&client->ops.ended))
        wake_event_loop(client);
}

/* Returns when the connection has news, or when a closing client has waited for it enough. */
static void watch(kvr_client *client)
{
    int64_t give_up_ns = NEVER;
    uint64_t issued = 0;
    for (int64_t wake_ns = 0; !sleep_until(client, wake_ns, client->socket_fd);) {
        int64_t now_ns = clock_now_ns();
        ops_reap(client);
        wake_ns = ops_expire(client, now_ns);
        wake_for_uncollected(client);
        if ((client->closing || !client->connected) && give_up_ns == NEVER) {
            cancel_all(client, "the client is closing");
            shutdown(client->socket_fd, SHUT_WR);
            give_up_ns = now_ns + (sidecar_maps_gpu(client) ? GPU_DETACH_NS : DETACH_NS);
        }
        if (now_ns >= give_up_ns && !has_started_copy(client, false))
            return;
        /* While the client is busy keep a steady tick, so that submitting needs no kick. */
        if (!TAILQ_EMPTY(&client->ops.active) || issued != client->ops.issued ||
            give_up_ns != NEVER)
            wake_ns = MIN(wake_ns, now_ns + TICK_NS);
        if (client->ops.notice_count > 0 && !client->stalled)
            wake_ns = MIN(wake_ns, now_ns + MILLISECOND);
        issued = client->ops.issued;
    }
}

static bool receive_goodbye(kvr_client *client)
{
    struct message message;
    int code =
        message_receive(client->socket_fd, &message, clock_now_ns() + TICK_NS, &client->problem);
    bool received = code == 0 && message.type == MESSAGE_GOODBYE;
    if (received)
        message_read_goodbye(&message, &client->problem);
    else
        error_set(&client->problem, "the sidecar went away without a word");
    if (code == 0)
        message_free(&message);
    return received;
}

/*
 * Without a goodbye, only the end of the sidecar's process proves that a started load has stopped
 * writing. The engine must not get those blocks back before then.
 */
static void outlive_started_loads(kvr_client *client)
{
    while (client->sidecar_fd >= 0 && has_started_copy(client, true) &&
           !sleep_until(client, NEVER, -1))
        continue;
    if (sidecar_maps_gpu(client) && has_started_copy(client, true)) {
        pthread_mutex_unlock(&client->lock);
        clock_sleep(DEVICE_GRACE_NS);
        pthread_mutex_lock(&client->lock);
    }
}

static void detach(kvr_client *client)
{
    ops_reap(client);
    client->connected = client->stalled = false;
    client->agreement = (struct protocol_agreement){0};
    cancel_all(client, "the sidecar went away");
    wake_for_uncollected(client);
    if (!receive_goodbye(client))
        outlive_started_loads(client);
    for (struct op *op = client->ops.slots; op < client->ops.slots + IPC_RING_SLOTS; op++) {
        if (op->place == PLACE_SENT)
            op_return(client, op, -ENOTCONN, 0, "the sidecar went away");
    }
    wake_for_uncollected(client);
    client->ops.notice_count = 0;
    client->ops.retiring = false;
    struct error ignored; /* the old channel serves as well */
    map_channel(client, -1, &ignored);
    fd_close(&client->socket_fd);
    fd_close(&client->doorbell_fd);
    fd_close(&client->sidecar_fd);
}

void *connection_thread_main(void *argument)
{
    kvr_client *client = argument;
    int64_t pause_ns = RETRY_NS;
    pthread_mutex_lock(&client->lock);
    while (!client->closing) {
        struct error error = {""};
        int code = client->problem_code = attach_by_some_route(client, &error);
        client->problem = error;
        client->attempts++;
        pthread_cond_broadcast(&client->changed);
        if (code == 0) {
            watch(client);
            detach(client);
        }
        /* A sidecar that refuses will do so again, and logs it each time. */
        bool refused = code != 0 && code != -ENOTCONN && code != -ECONNRESET && code != -ESHUTDOWN;
        pause_ns = refused ? MIN(2 * pause_ns, LONGEST_RETRY_NS) : RETRY_NS;
        for (int64_t until_ns = clock_now_ns() + pause_ns;
             !client->closing && clock_now_ns() < until_ns;)
            sleep_until(client, until_ns, -1);
    }
    return client_thread_ends(client);
}
