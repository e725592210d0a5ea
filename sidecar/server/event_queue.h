/*
 * How other threads hand events to one thread. Posting takes no lock, so a poster that is
 * descheduled cannot hold the control thread up. A letter is embedded in whatever it is about.
 */
#pragma once

#include <poll.h>
#include <stdatomic.h>
#include <stddef.h>

#include "base/error.h"
#include "shmipc/doorbell.h"

struct letter {
    struct letter *next;
    void (*deliver)(struct letter *letter); /* on the reader's thread; may free the letter */
};

struct inbox {
    alignas(CACHE_LINE_BYTES) struct letter *_Atomic newest;
    _Atomic uint32_t reader_sleeps;
    int event_fd;
};

/* After a failure too, call inbox_close(), once nobody is in the middle of a post. */
int inbox_open(struct inbox *inbox, struct error *error);
void inbox_close(struct inbox *inbox);

/* Sleeps until there is a letter, one of at most two other things happens, or it is time. */
void inbox_wait(struct inbox *inbox, const struct pollfd *others, size_t count, int64_t wake_ns);

/* Delivers a letter that has nothing to say. */
void inbox_only_wake(struct letter *letter);

static inline void inbox_post(struct inbox *inbox, struct letter *letter,
                              void (*deliver)(struct letter *))
{
    letter->deliver = deliver;
    letter->next = atomic_load_explicit(&inbox->newest, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&inbox->newest, &letter->next, letter))
        continue;
    doorbell_wake_sidecar(&inbox->reader_sleeps, inbox->event_fd);
}

static inline bool inbox_is_empty(struct inbox *inbox)
{
    return !atomic_load_explicit(&inbox->newest, memory_order_relaxed);
}

/* Oldest first. False if there was nothing. */
static inline bool inbox_deliver(struct inbox *inbox)
{
    if (inbox_is_empty(inbox))
        return false;
    struct letter *oldest = NULL;
    for (struct letter *letter = atomic_exchange(&inbox->newest, NULL), *next; letter;
         letter = next) {
        next = letter->next;
        letter->next = oldest;
        oldest = letter;
    }
    for (struct letter *next; oldest; oldest = next) {
        next = oldest->next;
        oldest->deliver(oldest);
    }
    return true;
}
