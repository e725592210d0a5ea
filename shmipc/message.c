#include "shmipc/message.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/text.h"
#include "shmipc/protocol.h"

#define FDS_PER_SEND 250 /* the kernel takes 253 */

union control_buffer {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(FDS_PER_SEND * sizeof(int))];
};

/* After a failed call: 0 if it is worth trying again. */
static int wait_to_retry(int socket_fd, short events, int64_t deadline_ns, struct error *error)
{
    if (errno == EPIPE || errno == ECONNRESET)
        return FAIL(error, ECONNRESET, "the other side hung up");
    if (errno != EAGAIN && errno != EINTR)
        return FAIL_ERRNO(error, "the socket failed");
    struct pollfd watch = {.fd = socket_fd, .events = events};
    if (poll(&watch, 1, clock_poll_ms(deadline_ns)) == 0)
        return FAIL(error, ETIMEDOUT, "the other side did not answer in time");
    return 0;
}

static ssize_t send_with_fds(int socket_fd, const char *data, size_t bytes, const int *fds,
                             size_t fd_count)
{
    union control_buffer control = {.bytes = {0}};
    struct iovec vector = {(void *)data, bytes};
    struct msghdr header = {.msg_iov = &vector, .msg_iovlen = 1};
    if (fd_count) {
        header.msg_control = control.bytes;
        header.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        control.align = (struct cmsghdr){.cmsg_len = CMSG_LEN(fd_count * sizeof(int)),
                                         .cmsg_level = SOL_SOCKET,
                                         .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), fds, fd_count * sizeof(int));
    }
    return sendmsg(socket_fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Descriptors need bytes to ride on, so each batch but the last goes with a single byte. */
static int send_all(int socket_fd, const char *data, size_t bytes, const int *fds, size_t fd_count,
                    int64_t deadline_ns, struct error *error)
{
    for (size_t done = 0, fds_done = 0; done < bytes;) {
        size_t batch = MIN(fd_count - fds_done, FDS_PER_SEND);
        ssize_t sent =
            send_with_fds(socket_fd, data + done, fds_done + batch < fd_count ? 1 : bytes - done,
                          batch ? fds + fds_done : NULL, batch);
        if (sent >= 0) {
            done += (size_t)sent;
            fds_done += batch;
            continue;
        }
        int code = wait_to_retry(socket_fd, POLLOUT, deadline_ns, error);
        if (code != 0)
            return code;
    }
    return 0;
}

int message_send(int socket_fd, const struct message *message, int64_t deadline_ns,
                 struct error *error)
{
    if (message->bytes > MESSAGE_MAX_BYTES || message->fd_count > MESSAGE_MAX_FDS ||
        divide_up(message->fd_count, FDS_PER_SEND) > message->bytes)
        return FAIL(error, E2BIG, "a message of %u bytes and %u descriptors is too large",
                    message->bytes, message->fd_count);
    struct message_header header = {PROTOCOL_MAGIC, MIN_PROTOCOL_VERSION, message->type,
                                    message->bytes, message->fd_count};
    int code = send_all(socket_fd, (char *)&header, sizeof header, NULL, 0, deadline_ns, error);
    return code ? code
                : send_all(socket_fd, message->payload, message->bytes, message->fds,
                           message->fd_count, deadline_ns, error);
}

/* Keeps up to `fd_limit` descriptors and closes the rest. */
static void collect_fds(struct msghdr *header, struct message *message, uint32_t fd_limit)
{
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; at < part->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
            if (message->fd_count < fd_limit)
                message->fds[message->fd_count++] = fd;
            else
                close(fd);
        }
    }
}

static int receive_all(int socket_fd, void *data, size_t bytes, struct message *message,
                       uint32_t fd_limit, int64_t deadline_ns, struct error *error)
{
    for (size_t done = 0; done < bytes;) {
        union control_buffer control;
        struct iovec vector = {(char *)data + done, bytes - done};
        struct msghdr header = {.msg_iov = &vector,
                                .msg_iovlen = 1,
                                .msg_control = control.bytes,
                                .msg_controllen = sizeof control};
        ssize_t received = recvmsg(socket_fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (received > 0) {
            collect_fds(&header, message, fd_limit);
            done += (size_t)received;
            continue;
        }
        if (received == 0)
            errno = ECONNRESET;
        int code = wait_to_retry(socket_fd, POLLIN, deadline_ns, error);
        if (code != 0)
            return code;
    }
    return 0;
}

static int check_header(const struct message_header *header, struct error *error)
{
    if (header->magic != PROTOCOL_MAGIC)
        return FAIL(error, EPROTO, "the other side does not speak the kvring protocol");
    struct protocol_agreement agreement;
    if (header->type != MESSAGE_GOODBYE &&
        negotiate("client", protocol_support_with(0), support_of_version(header->version),
                  &agreement, error) != 0)
        return -EPROTONOSUPPORT;
    if (header->bytes > MESSAGE_MAX_BYTES || header->fd_count > MESSAGE_MAX_FDS)
        return FAIL(error, EPROTO, "a message of %u bytes and %u descriptors is too large",
                    header->bytes, header->fd_count);
    return 0;
}

int message_receive(int socket_fd, struct message *message, int64_t deadline_ns,
                    struct error *error)
{
    struct message_header header = {0};
    *message = (struct message){0};
    int code = receive_all(socket_fd, &header, sizeof header, message, 0, deadline_ns, error);
    if (code != 0 || (code = check_header(&header, error)) != 0)
        return code;

    message->type = header.type;
    message->bytes = header.bytes;
    message->payload = calloc(1, header.bytes + 1);
    message->fds = calloc(header.fd_count + 1, sizeof(int));
    if (!message->payload || !message->fds)
        code = FAIL_MEMORY(error);
    else
        code = receive_all(socket_fd, message->payload, header.bytes, message, header.fd_count,
                           deadline_ns, error);
    if (code == 0 && message->fd_count != header.fd_count)
        code = FAIL(error, EMFILE, "%u of %u descriptors arrived; raise the limit on open files",
                    message->fd_count, header.fd_count);
    if (code != 0)
        message_free(message);
    return code;
}

int message_expect(int socket_fd, enum message_type type, struct message *message,
                   int64_t deadline_ns, struct error *error)
{
    int code = message_receive(socket_fd, message, deadline_ns, error);
    if (code != 0 || message->type == type)
        return code;
    if (message->type == MESSAGE_GOODBYE)
        code = error_negative(message_read_goodbye(message, error));
    else
        code = FAIL(error, EPROTO, "expected a message of type %u, not %u", type, message->type);
    message_free(message);
    return code;
}

int message_take_fd(struct message *message, uint32_t position)
{
    if (position >= message->fd_count)
        return -1;
    int fd = message->fds[position];
    message->fds[position] = -1;
    return fd;
}

void message_free(struct message *message)
{
    for (uint32_t i = 0; message->fds && i < message->fd_count; i++)
        fd_close(&message->fds[i]);
    free(message->fds);
    free(message->payload);
    *message = (struct message){0};
}

struct goodbye {
    int32_t code;
    struct error reason;
};

void message_say_goodbye(int socket_fd, int code, const char *reason)
{
    struct goodbye goodbye = {.code = -code};
    text_copy(goodbye.reason.text, sizeof goodbye.reason.text, reason);
    struct message message = {
        .type = MESSAGE_GOODBYE,
        .bytes = (uint32_t)(sizeof goodbye.code + strlen(goodbye.reason.text)),
        .payload = (char *)&goodbye,
    };
    struct error ignored; /* whoever cannot take a goodbye has gone */
    message_send(socket_fd, &message, 0, &ignored);
}

int message_read_goodbye(const struct message *message, struct error *error)
{
    struct goodbye goodbye = {0};
    memcpy(&goodbye, message->payload, MIN(message->bytes, sizeof goodbye - 1));
    text_make_printable(goodbye.reason.text);
    *error = goodbye.reason;
    return goodbye.code > 0 ? -goodbye.code : -ECONNRESET;
}
