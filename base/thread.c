#include "base/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>

#include "base/clock.h"

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                 struct error *error)
{
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    sigdelset(&all,
              SIGBUS); /* a fault kills at once if it is blocked, and no handler can say why */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (code != 0) {
        errno = code;
        return FAIL_ERRNO(error, "cannot start the %s thread", name);
    }
    pthread_setname_np(*thread, name);
    return 0;
}

bool thread_join_within(pthread_t thread, int64_t timeout_ns)
{
    /* The wall clock, because ThreadSanitizer does not know pthread_clockjoin_np(). */
    struct timespec until = clock_timespec(clock_read_ns(CLOCK_REALTIME) + timeout_ns);
    return pthread_timedjoin_np(thread, NULL, &until) == 0;
}

bool thread_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ns)
{
    if (deadline_ns == NEVER)
        return pthread_cond_wait(condition, mutex) == 0;
    struct timespec until = clock_timespec(deadline_ns);
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until) == 0;
}

unsigned thread_cpu_count(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return CPU_SETSIZE; /* fails only on a host with more than that */
    return (unsigned)CPU_COUNT(&allowed);
}
