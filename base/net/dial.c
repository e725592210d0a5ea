#include "base/net/dial.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/net/resolver.h"
#include "base/util.h"

#define STAGGER_NS (100 * MILLISECOND)

struct dial {
    struct address_parts parts;
    int epoll_fd;
    int event_fd, timer_fd; /* only for a name */
    struct name_request request;
    uint32_t tried, pending;
    int sockets[MAX_ENDPOINTS]; /* of those that were tried; -1 once one has failed */
    int64_t next_try_ns, stagger_ns;
    int problem; /* the errno that says most */
};

static bool watch(const struct dial *dial, int fd, uint32_t events)
{
    return fd >= 0 &&
           epoll_ctl(dial->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){events}) == 0;
}

static int open_parts(struct dial *dial, const char *address, struct error *error)
{
    int code = address_split(address, &dial->parts, error);
    if (code != 0)
        return code;
    if ((dial->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return FAIL_ERRNO(error, "cannot connect to %s", address);
    if ((code = endpoints_parse(&dial->parts, &dial->request.endpoints, error)) != -ENOENT)
        return code;
    dial->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    dial->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (!watch(dial, dial->event_fd, EPOLLIN) || !watch(dial, dial->timer_fd, EPOLLIN))
        return FAIL_ERRNO(error, "cannot connect to %s", address);
    resolver_ask(&dial->request, &dial->parts, dial->event_fd);
    eventfd_write(dial->event_fd, 1);
    return 0;
}

static void close_socket(struct dial *dial, uint32_t number)
{
    dial->pending -= dial->sockets[number] >= 0;
    fd_close(&dial->sockets[number]);
}

/* A refusal says more than a family that this host has no route for. */
static void note_problem(struct dial *dial, uint32_t number, int problem)
{
    if (dial->problem != ECONNREFUSED)
        dial->problem = problem;
    close_socket(dial, number);
    dial->next_try_ns = 0;
}

static void try_next(struct dial *dial)
{
    uint32_t number = dial->tried++;
    const union endpoint *endpoint = &dial->request.endpoints.at[number];
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    dial->sockets[number] = fd;
    dial->pending += fd >= 0;
    dial->next_try_ns = clock_now_ns() + dial->stagger_ns;
    if (fd < 0 ||
        (connect(fd, &endpoint->any, endpoint_bytes(endpoint)) != 0 && errno != EINPROGRESS) ||
        !watch(dial, fd, EPOLLOUT))
        note_problem(dial, number, errno);
}

/* Returns the number of a socket that has connected, or -1. */
static int find_connected(struct dial *dial)
{
    for (uint32_t i = 0; i < dial->tried; i++) {
        int fd = dial->sockets[i], problem = 0;
        if (fd < 0 || poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) <= 0)
            continue;
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &problem, &(socklen_t){sizeof problem});
        if (problem == 0)
            return (int)i;
        note_problem(dial, i, problem);
    }
    return -1;
}

static void close_sockets(struct dial *dial)
{
    while (dial->tried > 0)
        close_socket(dial, --dial->tried);
    dial->next_try_ns = 0;
}

/* If the name is at another address by now, the dial starts again. */
static int take_socket(struct dial *dial, int number)
{
    int fd = -EINPROGRESS;
    if (resolver_note_connected(&dial->parts, &dial->request.endpoints.at[number])) {
        fd = dial->sockets[number];
        epoll_ctl(dial->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
        dial->sockets[number] = -1;
    } else {
        resolver_ask(&dial->request, &dial->parts, dial->event_fd);
        eventfd_write(dial->event_fd, 1);
    }
    close_sockets(dial);
    return fd;
}

int dial_begin(struct dial **begun, const char *address, struct error *error)
{
    struct dial *dial = *begun = malloc(sizeof *dial);
    if (!dial)
        return FAIL_MEMORY(error);
    *dial = (struct dial){.epoll_fd = -1, .event_fd = -1, .timer_fd = -1, .stagger_ns = STAGGER_NS};
    int code = open_parts(dial, address, error);
    /* Else nothing would make the descriptor readable. */
    if (code == 0 && dial->event_fd < 0) {
        try_next(dial);
        if (dial->pending == 0)
            code = dial_advance(dial, error);
    }
    if (code != 0) {
        dial_end(dial);
        *begun = NULL;
    }
    return code;
}

int dial_fd(const struct dial *dial)
{
    return dial->epoll_fd;
}

int dial_advance(struct dial *dial, struct error *error)
{
    const struct name_request *request = &dial->request;
    if (dial->event_fd >= 0)
        eventfd_read(dial->event_fd, &(eventfd_t){0});
    if (!resolver_has_answered(request))
        return FAIL(error, EINPROGRESS, "cannot look up '%s': the resolver did not answer in time",
                    dial->parts.host);
    if (request->code != 0) {
        *error = request->error;
        return request->code;
    }
    uint32_t count = request->only_first ? 1 : request->endpoints.count;
    int connected;
    while ((connected = find_connected(dial)) < 0 && dial->tried < count &&
           clock_now_ns() >= dial->next_try_ns)
        try_next(dial);
    if (dial->timer_fd >= 0) {
        int64_t wake_ns = connected < 0 && dial->tried < count ? dial->next_try_ns : 0;
        timerfd_settime(dial->timer_fd, TFD_TIMER_ABSTIME,
                        &(struct itimerspec){.it_value = clock_timespec(wake_ns)}, NULL);
    }
    bool has_failed = connected < 0 && dial->pending == 0;
    error_set(error, "cannot connect to %s: %s", address_join(&dial->parts).text,
              strerror(has_failed ? dial->problem : ETIMEDOUT));
    if (connected >= 0)
        return take_socket(dial, connected);
    return has_failed ? error_negative(-dial->problem) : -EINPROGRESS;
}

void dial_end(struct dial *dial)
{
    if (!dial)
        return;
    resolver_cancel(&dial->request);
    if (dial->tried > 0)
        resolver_note_failure(&dial->parts);
    close_sockets(dial);
    fd_close(&dial->epoll_fd);
    fd_close(&dial->event_fd);
    fd_close(&dial->timer_fd);
    free(dial);
}

int address_connect(const char *text, int64_t deadline_ns, struct error *error)
{
    struct dial *dial;
    int fd = dial_begin(&dial, text, error);
    if (fd != 0)
        return fd;
    dial->stagger_ns = MIN(STAGGER_NS, (deadline_ns - clock_now_ns()) / 2);
    while ((fd = dial_advance(dial, error)) == -EINPROGRESS && clock_now_ns() < deadline_ns)
        poll(&(struct pollfd){.fd = dial->epoll_fd, .events = POLLIN}, 1,
             clock_poll_ms(deadline_ns));
    dial_end(dial);
    return fd == -EINPROGRESS ? -ETIMEDOUT : fd;
}
