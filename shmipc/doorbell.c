#include "shmipc/doorbell.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

void doorbell_sidecar_sleeps(_Atomic uint32_t *flag, bool sleeps)
{
    atomic_store_explicit(flag, sleeps, memory_order_relaxed);
    if (sleeps)
        atomic_thread_fence(memory_order_seq_cst); /* pairs with doorbell_wake_sidecar() */
}

void doorbell_wake_sidecar(_Atomic uint32_t *flag, int event_fd)
{
    atomic_thread_fence(memory_order_seq_cst); /* pairs with doorbell_sidecar_sleeps() */
    if (atomic_load_explicit(flag, memory_order_relaxed) && atomic_exchange(flag, 0))
        eventfd_write(event_fd, 1);
}

uint32_t doorbell_client_sleeps(struct channel *channel, uint32_t how)
{
    uint32_t ticket = atomic_fetch_or(&channel->client_sleeps, how) | how;
    atomic_thread_fence(memory_order_seq_cst); /* pairs with doorbell_wake_client() */
    return ticket;
}

void doorbell_wait(struct channel *channel, uint32_t ticket, int64_t deadline_ns)
{
    struct timespec until = clock_timespec(deadline_ns);
    syscall(SYS_futex, &channel->client_sleeps, FUTEX_WAIT_BITSET, ticket,
            deadline_ns == NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

void doorbell_wake_client(struct channel *channel, int bell_socket)
{
    atomic_thread_fence(memory_order_seq_cst); /* pairs with doorbell_client_sleeps() */
    uint32_t word = atomic_load_explicit(&channel->client_sleeps, memory_order_relaxed);
    if (!(word & DOORBELL_ANY))
        return;
    /*
     * A client could keep a compare loop failing for ever, and with one exchange a slow waker would
     * write an old count again. tests/model/wake_client.pml checks these two steps.
     */
    atomic_fetch_and(&channel->client_sleeps, ~(word & DOORBELL_ANY));
    atomic_fetch_add(&channel->client_sleeps, DOORBELL_ANY + 1);
    if (word & DOORBELL_FUTEX)
        syscall(SYS_futex, &channel->client_sleeps, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    if (word & DOORBELL_SOCKET)
        send(bell_socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void poll_window_learn(struct poll_window *poll_window, int64_t waited_ns)
{
    if (waited_ns > poll_window->max_ns)
        poll_window->poll_ns /= 2; /* no amount of polling would have helped */
    else if (waited_ns > poll_window->poll_ns)
        poll_window->poll_ns = MIN(2 * waited_ns, poll_window->max_ns);
}
