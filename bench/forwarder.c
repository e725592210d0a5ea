#include "bench/forwarder.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/server.h"

#define NO_PARTNER UINT32_MAX

/* An event carries its own socket, and above that the one to which its bytes go. */
static void watch(int events_fd, int fd, uint32_t partner)
{
    struct epoll_event event = {EPOLLIN, {.u64 = (uint64_t)partner << 32 | (uint32_t)fd}};
    if (epoll_ctl(events_fd, EPOLL_CTL_ADD, fd, &event) != 0)
        die("cannot watch a socket: %m");
}

static void join(int events_fd, int listener, const char *target)
{
    struct error error;
    int ends[] = {accept(listener, NULL, NULL), address_connect(target, NEVER, &error)};
    if (ends[0] < 0 || ends[1] < 0)
        die("cannot forward a connection: %m; is `ulimit -Hn` too low?");
    for (int i = 0; i < 2; i++) {
        fcntl(ends[i], F_SETFL, 0);
        setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        watch(events_fd, ends[i], (uint32_t)ends[1 - i]);
    }
}

/* A send may block, since a sidecar reads whatever else it is doing. */
static void pass_on(int from, int to)
{
    static char buffer[256 * KIB];
    ssize_t got = recv(from, buffer, sizeof buffer, 0);
    if (got <= 0 || send(to, buffer, (size_t)got, MSG_NOSIGNAL) != got) {
        close(from);
        close(to);
    }
}

__attribute__((noreturn)) static void forward(int events_fd, const char *target)
{
    /* One event at a time, so that none is left over for a socket that has been closed. */
    for (struct epoll_event event;;) {
        if (epoll_wait(events_fd, &event, 1, -1) != 1)
            continue;
        uint32_t fd = (uint32_t)event.data.u64, partner = (uint32_t)(event.data.u64 >> 32);
        if (partner == NO_PARTNER)
            join(events_fd, (int)fd, target);
        else
            pass_on((int)fd, (int)partner);
    }
}

pid_t forwarder_start(const char *target, struct address *addresses, uint32_t count)
{
    allow_all_descriptors();
    int events_fd = epoll_create1(EPOLL_CLOEXEC);
    int *listeners = must_allocate(count, sizeof *listeners);
    for (uint32_t i = 0; i < count; i++) {
        struct error error;
        if ((listeners[i] = address_listen(&(struct address_parts){"127.0.0.1"}, &error)) < 0)
            die("%s", error.text);
        struct address_parts bound = address_of_socket(listeners[i], OUR_END);
        addresses[i] = address_join(&bound);
        watch(events_fd, listeners[i], NO_PARTNER);
    }
    pid_t child = child_fork();
    if (child == 0)
        forward(events_fd, target);
    for (uint32_t i = 0; i < count; i++)
        close(listeners[i]);
    free(listeners);
    close(events_fd);
    return child;
}
