#include "shmipc/event_queue.h"

#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/fd.h"

int event_queue_open(struct event_queue *queue, struct error *error)
{
    *queue = (struct event_queue){.event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return queue->event_fd >= 0 ? 0 : FAIL_ERRNO(error, "cannot create an eventfd");
}

void event_queue_close(struct event_queue *queue)
{
    fd_close(&queue->event_fd);
}

void event_queue_wait(struct event_queue *queue, const struct pollfd *others, size_t count,
                      int64_t wake_ns)
{
    struct pollfd watches[3] = {{.fd = queue->event_fd, .events = POLLIN}};
    for (size_t i = 0; i < count; i++)
        watches[1 + i] = others[i];
    eventfd_t rings;
    doorbell_sidecar_sleeps(&queue->reader_sleeps, true);
    if (event_queue_is_empty(queue) && poll(watches, 1 + count, clock_poll_ms(wake_ns)) > 0 &&
        watches[0].revents)
        eventfd_read(queue->event_fd, &rings);
    doorbell_sidecar_sleeps(&queue->reader_sleeps, false);
}

void event_queue_only_wake(struct event *event)
{
    (void)event;
}
