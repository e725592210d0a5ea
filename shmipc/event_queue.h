/*
 * How other threads hand events to one thread. Posting takes no lock, so a poster that is
 * descheduled cannot hold the control thread up. An event is embedded in whatever it is about.
 */
#pragma once

#include <poll.h>
#include <stdatomic.h>
#include <stddef.h>

#include "base/error.h"
#include "shmipc/doorbell.h"

struct event {
    struct event *next;
    void (*deliver)(struct event *event); /* on the reader's thread; may free the event */
};

struct event_queue {
    alignas(CACHE_LINE_BYTES) struct event *_Atomic newest;
    _Atomic uint32_t reader_sleeps;
    int event_fd;
};

/* After a failure too, call event_queue_close(), once nobody is in the middle of a post. */
int event_queue_open(struct event_queue *queue, struct error *error);
void event_queue_close(struct event_queue *queue);

/* Sleeps until there is an event, one of at most two other things happens, or it is time. */
void event_queue_wait(struct event_queue *queue, const struct pollfd *others, size_t count,
                      int64_t wake_ns);

/* Delivers an event that has nothing to say. */
void event_queue_only_wake(struct event *event);

static inline void event_queue_post(struct event_queue *queue, struct event *event,
                                    void (*deliver)(struct event *))
{
    event->deliver = deliver;
    event->next = atomic_load_explicit(&queue->newest, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&queue->newest, &event->next, event))
        continue;
    doorbell_wake_sidecar(&queue->reader_sleeps, queue->event_fd);
}

static inline bool event_queue_is_empty(struct event_queue *queue)
{
    return !atomic_load_explicit(&queue->newest, memory_order_relaxed);
}

/* Oldest first. False if there was nothing. */
static inline bool event_queue_deliver(struct event_queue *queue)
{
    if (event_queue_is_empty(queue))
        return false;
    struct event *oldest = NULL;
    for (struct event *event = atomic_exchange(&queue->newest, NULL), *next; event; event = next) {
        next = event->next;
        event->next = oldest;
        oldest = event;
    }
    for (struct event *next; oldest; oldest = next) {
        next = oldest->next;
        oldest->deliver(oldest);
    }
    return true;
}
