/*
 * Sleeping and waking without a lost wake-up, and without a system call while the other side polls.
 *
 * A sleeper sets its flag, fences, looks for work once more, and sleeps. A waker publishes work,
 * fences, and reads the flag. The two fences pair, so at least one side sees the other's store.
 * Any thread may ring; no call here blocks on the other process.
 */
#pragma once

#include <stdbool.h>

#include "shmipc/protocol.h"

/* The sidecar sleeps in epoll on one eventfd per client, which it never reads or writes. */
void doorbell_sidecar_sleeps(_Atomic uint32_t *flag, bool sleeps);
void doorbell_wake_sidecar(_Atomic uint32_t *flag, int event_fd);

/*
 * A client has two ways to sleep. Above these bits its word counts wake-ups, so that a thread
 * cannot miss one when another thread sets the same bit again.
 */
#define DOORBELL_FUTEX 1U  /* threads in doorbell_wait() */
#define DOORBELL_SOCKET 2U /* an event loop that polls the other end of `bell_socket` */
#define DOORBELL_ANY (DOORBELL_FUTEX | DOORBELL_SOCKET)

/* Returns the ticket for doorbell_wait(). Look for work between the two. */
uint32_t doorbell_client_sleeps(struct channel *channel, uint32_t how);
void doorbell_wait(struct channel *channel, uint32_t ticket, int64_t deadline_ns);

/*
 * The bell is a socket because a send can refuse to block. An eventfd's O_NONBLOCK is shared with
 * the client, which could clear it and stop the sidecar.
 */
void doorbell_wake_client(struct channel *channel, int bell_socket);

/* How long to poll before sleeping, learnt from how soon work has been arriving. */
struct poll_window {
    int64_t poll_ns;
    int64_t max_ns;
};

#define DEFAULT_POLL_NS 100000

void poll_window_learn(struct poll_window *poll_window, int64_t waited_ns);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
