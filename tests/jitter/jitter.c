/*
 * A preloaded library that stalls threads at random, as a busy machine would. It stalls them where
 * they wake, where they wake another, and where they read the clock. See docs/testing.md.
 */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MIN_STALL_NS 1000000
#define STALL_DOUBLINGS 7

static __attribute__((tls_model("initial-exec"))) _Thread_local struct {
    bool has_begun;
    unsigned seed;
    int odds;        /* it stalls at one chance in so many, or never if 0 */
    int rest;        /* and is then left alone for so many times as long */
    int64_t next_ns; /* when that ends */
} thread;

#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *next;                                                             \
        next ? next : (next = dlsym(RTLD_NEXT, #name));                                            \
    })

static int draw(int below)
{
    return rand_r(&thread.seed) % below;
}

static void maybe_stall(void)
{
    struct timespec now;
    NEXT(clock_gettime)(CLOCK_MONOTONIC, &now);
    int64_t now_ns = now.tv_sec * 1000000000 + now.tv_nsec;
    if (!thread.has_begun) {
        thread.has_begun = true;
        thread.seed = (unsigned)now_ns;
        thread.odds = draw(2) ? 0 : 1 << draw(5);
        thread.rest = 2 << draw(3);
    }
    if (!thread.odds || now_ns < thread.next_ns || draw(thread.odds))
        return;
    int64_t stall_ns = (int64_t)MIN_STALL_NS << draw(STALL_DOUBLINGS);
    thread.next_ns = now_ns + stall_ns * (1 + thread.rest);
    /* The harness tells this call from those in which a thread waits for work. */
    sigset_t none;
    sigemptyset(&none);
    int saved = errno, cancels;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancels);
    sigtimedwait(&none, NULL, &(struct timespec){.tv_nsec = stall_ns});
    pthread_setcancelstate(cancels, NULL);
    errno = saved;
}

#define STALL_AFTER(type, name, parameters, arguments)                                             \
    type name parameters                                                                           \
    {                                                                                              \
        type result = NEXT(name) arguments; /* NOLINT(bugprone-macro-parentheses) */               \
        maybe_stall();                                                                             \
        return result;                                                                             \
    }

/* clang-format off */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
STALL_AFTER(int, clock_gettime, (clockid_t a, struct timespec *b), (a, b))
STALL_AFTER(int, poll, (struct pollfd *a, nfds_t b, int c), (a, b, c))
STALL_AFTER(int, ppoll, (struct pollfd *a, nfds_t b, const struct timespec *c, const sigset_t *d),
            (a, b, c, d))
STALL_AFTER(int, epoll_wait, (int a, struct epoll_event *b, int c, int d), (a, b, c, d))
STALL_AFTER(int, eventfd_write, (int a, eventfd_t b), (a, b))
STALL_AFTER(ssize_t, send, (int a, const void *b, size_t c, int d), (a, b, c, d))
STALL_AFTER(ssize_t, sendmsg, (int a, const struct msghdr *b, int c), (a, b, c))
STALL_AFTER(ssize_t, recvmsg, (int a, struct msghdr *b, int c), (a, b, c))
STALL_AFTER(int, sem_wait, (sem_t *a), (a))
STALL_AFTER(int, pthread_mutex_unlock, (pthread_mutex_t *a), (a))
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
/* clang-format on */
