#include "base/net/wire.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/text.h"
#include "base/util.h"

#define MIN_BUFFER_BYTES 4096
#define GOODBYE_BYTES sizeof(struct error)

struct frame_header {
    uint32_t type, bytes;
};

struct wire wire_open(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return (struct wire){.fd = fd};
}

void wire_close(struct wire *wire, const char *reason)
{
    struct error ignored;
    if (reason && wire->fd >= 0) {
        write_text(wire_begin(wire, FRAME_GOODBYE), reason);
        wire_end(wire);
        wire_flush(wire, 0, &ignored);
    }
    tls_free(wire->tls);
    fd_close(&wire->fd);
    free(wire->out.data);
    free(wire->in);
    *wire = (struct wire){.fd = -1};
}

struct writer *wire_begin(struct wire *wire, uint32_t type)
{
    wire->open_frame = wire->out.bytes;
    write_bytes(&wire->out, &(struct frame_header){type, 0}, sizeof(struct frame_header));
    return &wire->out;
}

void wire_end(struct wire *wire)
{
    uint32_t bytes = (uint32_t)(wire->out.bytes - wire->open_frame - sizeof(struct frame_header));
    if (!wire->out.failed)
        memcpy(wire->out.data + wire->open_frame + offsetof(struct frame_header, bytes), &bytes,
               sizeof bytes);
}

void wire_abandon(struct wire *wire)
{
    wire->out.bytes = wire->open_frame;
}

short wire_poll_events(const struct wire *wire)
{
    return wire->out.bytes || (wire->tls && tls_wants_output(wire->tls)) ? POLLIN | POLLOUT
                                                                         : POLLIN;
}

static int await(const struct wire *wire, short events, int64_t deadline_ns, struct error *error)
{
    int timeout_ms = clock_poll_ms(deadline_ns);
    if (timeout_ms == 0 ||
        poll(&(struct pollfd){.fd = wire->fd, .events = events}, 1, timeout_ms) == 0)
        return FAIL(error, ETIMEDOUT, "it did not answer in time");
    return 0;
}

/* How many bytes the socket took, which may be none. */
static ssize_t send_some(const struct wire *wire, const struct msghdr *message, struct error *error)
{
    if (wire->tls)
        return tls_send(wire->tls, message->msg_iov, message->msg_iovlen, error);
    ssize_t sent = sendmsg(wire->fd, message, MSG_NOSIGNAL);
    if (sent >= 0 || errno == EAGAIN || errno == EINTR)
        return MAX(sent, 0);
    /* The kernel's own timeout is final, unlike a deadline of ours. */
    return FAIL(error, ECONNRESET, "the connection broke: %m");
}

static int send_queued(struct wire *wire, struct error *error)
{
    if (wire->out.failed)
        return FAIL_MEMORY(error);
    if (wire->out.bytes == 0)
        return 0;
    struct iovec rest = {wire->out.data + wire->sent_bytes, wire->out.bytes - wire->sent_bytes};
    ssize_t sent = send_some(wire, &(struct msghdr){.msg_iov = &rest, .msg_iovlen = 1}, error);
    if (sent < 0)
        return (int)sent;
    if ((wire->sent_bytes += (size_t)sent) == wire->out.bytes)
        wire->sent_bytes = wire->out.bytes = 0;
    return 0;
}

int wire_flush(struct wire *wire, int64_t deadline_ns, struct error *error)
{
    int code;
    while ((code = send_queued(wire, error)) == 0 && wire->out.bytes > 0 &&
           (code = await(wire, POLLOUT, deadline_ns, error)) == 0)
        continue;
    return code;
}

int wire_shake_tls(struct wire *wire, int64_t deadline_ns, struct error *error)
{
    int code;
    while ((code = tls_shake(wire->tls, error)) == 0 &&
           (code = await(wire, wire_poll_events(wire), deadline_ns, error)) == 0)
        continue;
    return MIN(code, 0);
}

ssize_t wire_send_some(struct wire *wire, const struct iovec *parts, size_t count,
                       struct error *error)
{
    int code = send_queued(wire, error);
    if (code != 0 || wire->out.bytes > 0 || count == 0)
        return code;
    return send_some(wire, &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count},
                     error);
}

/* How many bytes the socket had, which may be none. */
static ssize_t receive_waiting(struct wire *wire, struct msghdr *message, struct error *error)
{
    if (wire->tls)
        return tls_receive(wire->tls, message->msg_iov, message->msg_iovlen, error);
    ssize_t got = recvmsg(wire->fd, message, 0);
    if (got == 0)
        return FAIL(error, ECONNRESET, "it closed the connection");
    if (got < 0 && errno != EAGAIN && errno != EINTR)
        return FAIL(error, ECONNRESET, "the connection broke: %m");
    return MAX(got, 0);
}

/* At least one byte, or an error. */
static ssize_t receive_some(struct wire *wire, struct msghdr *message, int64_t deadline_ns,
                            struct error *error)
{
    for (;;) {
        /* A side that has closed may have said why first, so a failed send waits for the read. */
        int code = send_queued(wire, error);
        ssize_t got = receive_waiting(wire, message, error);
        if (got != 0)
            return got;
        if (code != 0 || (code = await(wire, wire_poll_events(wire), deadline_ns, error)) != 0)
            return code;
    }
}

/* Afterwards the buffer holds at least so many bytes from `in_start`. */
static int fill(struct wire *wire, size_t bytes, int64_t deadline_ns, struct error *error)
{
    if (wire->in_end - wire->in_start >= bytes)
        return 0;
    if (wire->in_start > 0)
        memmove(wire->in, wire->in + wire->in_start, wire->in_end - wire->in_start);
    wire->in_end -= wire->in_start;
    wire->in_start = 0;
    if (bytes > wire->in_capacity) {
        char *grown = realloc(wire->in, bytes + MIN_BUFFER_BYTES);
        if (!grown)
            return FAIL_MEMORY(error);
        wire->in = grown;
        wire->in_capacity = bytes + MIN_BUFFER_BYTES;
    }
    while (wire->in_end < bytes) {
        struct iovec room = {wire->in + wire->in_end,
                             (wire->reads_exactly ? bytes : wire->in_capacity) - wire->in_end};
        ssize_t got = receive_some(wire, &(struct msghdr){.msg_iov = &room, .msg_iovlen = 1},
                                   deadline_ns, error);
        if (got < 0)
            return (int)got;
        wire->in_end += (size_t)got;
    }
    return 0;
}

int wire_receive(struct wire *wire, struct frame *frame, uint32_t max_bytes, int64_t deadline_ns,
                 struct error *error)
{
    struct frame_header header;
    int code = fill(wire, sizeof header, deadline_ns, error);
    if (code != 0)
        return code;
    memcpy(&header, wire->in + wire->in_start, sizeof header);
    if (header.bytes > (header.type == FRAME_GOODBYE ? GOODBYE_BYTES : max_bytes))
        return FAIL(error, EPROTO, "it sent a frame of %u bytes, where the most is %u",
                    header.bytes, max_bytes);
    if ((code = fill(wire, sizeof header + header.bytes, deadline_ns, error)) != 0)
        return code;
    *frame = (struct frame){header.type, {wire->in + wire->in_start + sizeof header, header.bytes}};
    wire->in_start += sizeof header + header.bytes;
    if (header.type != FRAME_GOODBYE)
        return 0;
    error_set(error, "it said: %s", read_text(&frame->body));
    text_make_printable(error->text);
    return -ECONNABORTED;
}

void wire_put_back(struct wire *wire, const struct frame *frame)
{
    wire->in_start -= sizeof(struct frame_header) + frame->body.left;
}

int wire_expect(struct wire *wire, uint32_t type, struct reader *body, uint32_t max_bytes,
                int64_t deadline_ns, struct error *error)
{
    struct frame frame;
    int code = wire_receive(wire, &frame, max_bytes, deadline_ns, error);
    if (code != 0)
        return code;
    if (frame.type != type)
        return FAIL(error, EPROTO, "it sent a frame of type %u in place of %u", frame.type, type);
    *body = frame.body;
    return 0;
}

static size_t take_buffered(struct wire *wire, const struct iovec *parts, size_t count)
{
    size_t start = wire->in_start;
    for (size_t i = 0; i < count && wire->in_start < wire->in_end; i++) {
        size_t bytes = MIN(parts[i].iov_len, wire->in_end - wire->in_start);
        memcpy(parts[i].iov_base, wire->in + wire->in_start, bytes);
        wire->in_start += bytes;
    }
    return wire->in_start - start;
}

ssize_t wire_receive_some(struct wire *wire, const struct iovec *parts, size_t count,
                          struct error *error)
{
    if (wire->in_start < wire->in_end)
        return (ssize_t)take_buffered(wire, parts, count);
    return receive_waiting(
        wire, &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count}, error);
}

void wire_trim(struct wire *wire)
{
    if (wire->in_start == wire->in_end) {
        free(wire->in);
        wire->in = NULL;
        wire->in_start = wire->in_end = wire->in_capacity = 0;
    }
    if (wire->out.bytes == 0 && !wire->out.failed) {
        free(wire->out.data);
        wire->out = (struct writer){0};
    }
}

int wire_check_end(const struct reader *body, const char *what, struct error *error)
{
    if (body->failed || body->left > 0)
        return FAIL(error, EPROTO, "it sent %s that is too %s", what,
                    body->failed ? "short" : "long");
    return 0;
}
