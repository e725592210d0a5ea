/* Dialling without waiting: the name, then each of its addresses in turn, then the handshake. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/util.h"
#include "sidecar/peer/loop/loop.h"

struct name_lookup {
    uv_getaddrinfo_t request;
    struct task *task; /* NULL once nobody wants the answer */
    bool has_ended;
    int code;
    struct addrinfo *found;
};

static void forget_addresses(struct dial *dial)
{
    if (dial->found)
        freeaddrinfo(dial->found);
    dial->found = dial->next = NULL;
}

static void free_lookup(struct name_lookup *lookup)
{
    uv_freeaddrinfo(lookup->found);
    free(lookup);
}

void dial_begin(struct dial *dial, int64_t deadline_ns)
{
    forget_addresses(dial);
    dial->is_shaking_hands = false;
    dial->deadline_ns = deadline_ns;
}

void dial_free(struct dial *dial)
{
    forget_addresses(dial);
    if (dial->lookup && dial->lookup->has_ended) {
        free_lookup(dial->lookup);
    } else if (dial->lookup) {
        dial->lookup->task = NULL;
        uv_cancel((uv_req_t *)&dial->lookup->request);
    }
    dial->lookup = NULL;
}

/* ---- The name ---- */

static void note_addresses(uv_getaddrinfo_t *request, int code, struct addrinfo *found)
{
    struct name_lookup *lookup = CONTAINER_OF(request, struct name_lookup, request);
    lookup->has_ended = true;
    lookup->code = code;
    lookup->found = found;
    if (lookup->task)
        task_wake(lookup->task);
    else
        free_lookup(lookup);
}

/* An address in numbers needs no worker, so it never waits behind a name server. */
static int look_up(struct dial *dial, struct task *task, const struct address *address,
                   struct error *error)
{
    struct address_parts parts;
    int code = address_split(address->text, &parts, error);
    if (code != 0)
        return code;
    char port[8];
    snprintf(port, sizeof port, "%u", parts.port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                             .ai_flags = AI_NUMERICSERV | AI_NUMERICHOST};
    if (getaddrinfo(parts.host, port, &hints, &dial->found) == 0)
        return 0;
    dial->found = NULL;
    struct name_lookup *lookup = dial->lookup;
    if (!lookup) {
        if (!(lookup = dial->lookup = calloc(1, sizeof *lookup)))
            return FAIL_MEMORY(error);
        hints.ai_flags = AI_NUMERICSERV;
        lookup->task = task;
        lookup->code = uv_getaddrinfo(&task->loop->uv, &lookup->request, note_addresses, parts.host,
                                      port, &hints);
        lookup->has_ended = lookup->code != 0;
    }
    if (!lookup->has_ended)
        return clock_now_ns() < dial->deadline_ns
                   ? -EINPROGRESS
                   : FAIL(error, ETIMEDOUT, "cannot look up '%s' in time", parts.host);
    code = lookup->code;
    dial->found = lookup->found;
    free(lookup);
    dial->lookup = NULL;
    return code ? FAIL(error, EHOSTUNREACH, "cannot look up '%s': %s", parts.host,
                       uv_strerror(code))
                : 0;
}

/* ---- The connection: these give an errno, which is EINPROGRESS while it is being made ---- */

/* Each address gets its part of the time, so that one that swallows packets hides no other. */
static int begin_connecting(struct dial *dial, struct wire *wire)
{
    const struct addrinfo *address = dial->next;
    int64_t now_ns = clock_now_ns(), count = 0;
    for (const struct addrinfo *at = address; at; at = at->ai_next)
        count++;
    dial->next_address_ns = now_ns + (dial->deadline_ns - now_ns) / MAX(count, 1);
    dial->next = address->ai_next;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    *wire = wire_open(fd);
    return connect(fd, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
}

static int follow_connecting(const struct dial *dial, const struct wire *wire)
{
    if (poll(&(struct pollfd){.fd = wire->fd, .events = POLLOUT}, 1, 0) <= 0)
        return clock_now_ns() < dial->next_address_ns ? EINPROGRESS : ETIMEDOUT;
    int problem = ECONNRESET;
    getsockopt(wire->fd, SOL_SOCKET, SO_ERROR, &problem, &(socklen_t){sizeof problem});
    return problem;
}

static int connect_to_any(struct dial *dial, struct task *task, const struct address *address,
                          struct wire *wire, struct error *error)
{
    int problem = wire->fd < 0 ? EHOSTUNREACH : follow_connecting(dial, wire);
    while (problem != 0 && problem != EINPROGRESS && dial->next) {
        task_unwatch(task);
        wire_close(wire, NULL);
        problem = begin_connecting(dial, wire);
    }
    if (problem == 0)
        return 0;
    if (problem != EINPROGRESS)
        return FAIL(error, problem, "cannot connect to %s: %s", address->text, strerror(problem));
    task_wake_at(task, dial->next_address_ns);
    int code = task_watch(task, WATCH_SOCKET, wire->fd, POLLOUT, error);
    return code ? code : -EINPROGRESS;
}

int dial_advance(struct dial *dial, struct task *task, const struct address *address,
                 const struct credentials *credentials, struct wire *wire, struct error *error)
{
    int code;
    task_wake_at(task, dial->deadline_ns);
    if (!dial->is_shaking_hands) {
        if (!dial->found) {
            if ((code = look_up(dial, task, address, error)) != 0)
                return code;
            dial->next = dial->found;
        }
        if ((code = connect_to_any(dial, task, address, wire, error)) != 0)
            return code;
        forget_addresses(dial);
        handshake_begin(&dial->handshake, wire, DIALLER, SERVICE_PEER, credentials);
        dial->is_shaking_hands = true;
    }
    code = handshake_advance(&dial->handshake, wire, 0, error);
    if (code != -ETIMEDOUT || clock_now_ns() >= dial->deadline_ns)
        return code;
    code = task_watch(task, WATCH_SOCKET, wire->fd, wire_poll_events(wire), error);
    return code ? code : -EINPROGRESS;
}
