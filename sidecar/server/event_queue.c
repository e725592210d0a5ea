#include "sidecar/server/event_queue.h"

#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/fd.h"

int inbox_open(struct inbox *inbox, struct error *error)
{
    *inbox = (struct inbox){.event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return inbox->event_fd >= 0 ? 0 : FAIL_ERRNO(error, "cannot create an eventfd");
}

void inbox_close(struct inbox *inbox)
{
    fd_close(&inbox->event_fd);
}

void inbox_wait(struct inbox *inbox, const struct pollfd *others, size_t count, int64_t wake_ns)
{
    struct pollfd watches[3] = {{.fd = inbox->event_fd, .events = POLLIN}};
    for (size_t i = 0; i < count; i++)
        watches[1 + i] = others[i];
    eventfd_t rings;
    doorbell_sidecar_sleeps(&inbox->reader_sleeps, true);
    if (inbox_is_empty(inbox) && poll(watches, 1 + count, clock_poll_ms(wake_ns)) > 0 &&
        watches[0].revents)
        eventfd_read(inbox->event_fd, &rings);
    doorbell_sidecar_sleeps(&inbox->reader_sleeps, false);
}

void inbox_only_wake(struct letter *letter)
{
    (void)letter;
}
