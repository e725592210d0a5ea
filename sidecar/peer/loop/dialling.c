/* Dialling a sidecar from a task: the connection, and then the handshake. */
#include <errno.h>

#include "base/clock.h"
#include "sidecar/peer/loop/loop.h"

int dialling_begin(struct dialling *dialling, const char *address, int64_t deadline_ns,
                   struct error *error)
{
    dialling->deadline_ns = deadline_ns;
    return dial_begin(&dialling->dial, address, error);
}

void dialling_end(struct dialling *dialling, struct task *task)
{
    task_unwatch(task);
    dial_end(dialling->dial);
    dialling->dial = NULL;
}

static int wait_for(const struct dialling *dialling, struct task *task, int fd, int events,
                    struct error *error)
{
    if (clock_now_ns() >= dialling->deadline_ns)
        return -ETIMEDOUT; /* the error says what it was waiting for */
    task_wake_at(task, dialling->deadline_ns);
    int code = task_watch(task, WATCH_SOCKET, fd, events, error);
    return code ? code : -EINPROGRESS;
}

int dialling_advance(struct dialling *dialling, struct task *task,
                     const struct credentials *credentials, struct wire *wire, struct error *error)
{
    if (dialling->dial) {
        int fd = dial_advance(dialling->dial, error);
        if (fd == -EINPROGRESS)
            return wait_for(dialling, task, dial_fd(dialling->dial), POLLIN, error);
        if (fd < 0)
            return fd;
        dialling_end(dialling, task);
        *wire = wire_open(fd);
        handshake_begin(&dialling->handshake, wire, DIALLER, SERVICE_PEER, credentials);
    }
    int code = handshake_advance(&dialling->handshake, wire, 0, error);
    return code == -ETIMEDOUT ? wait_for(dialling, task, wire->fd, wire_poll_events(wire), error)
                              : code;
}
