/* Agreeing on a link from a task, and closing it. Only a host with cards has steps that may block.
 */
#include <errno.h>

#include "sidecar/peer/parts.h"

/* So that a step's "not yet" can be told from the thread's. */
static int take_step(void *link, struct error *error)
{
    int code = link_agree(link, error);
    return code == -EINPROGRESS ? 1 : code;
}

int agree_on_link(struct task *task, struct link *link, const struct wire *wire,
                  struct error *error)
{
    /* The step whose result waits may have turned the link into one by TCP. */
    int code = task->call || link_may_block(link) ? task_call_blocking(task, take_step, link, error)
                                                  : take_step(link, error);
    if (code <= 0)
        return code;
    task_wake_at(task, link_due_ns(link));
    if ((code = task_watch(task, WATCH_SOCKET, wire->fd, wire_poll_events(wire), error)) != 0 ||
        (code = task_watch(task, WATCH_CARDS, link_fd(link), POLLIN, error)) != 0)
        return code;
    return -EINPROGRESS;
}

static int close_blocking(void *link, struct error *error)
{
    (void)error;
    link_close(link);
    return 0;
}

/* If no thread starts, the loop has to wait for the card. */
bool close_link(struct task *task, struct link **link)
{
    struct link *closing = *link;
    struct error ignored;
    *link = NULL;
    task_forget_call(task);
    task_unwatch(task);
    if (closing && link_may_block(closing) &&
        task_call_blocking(task, close_blocking, closing, &ignored) == -EINPROGRESS)
        return false;
    link_close(closing);
    return true;
}
