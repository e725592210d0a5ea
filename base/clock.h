/* Monotonic time in nanoseconds. A deadline is a reading of this clock, or NEVER. */
#pragma once

#include <limits.h>
#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define MINUTE (60 * SECOND)
#define NEVER INT64_MAX

static inline int64_t clock_read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline int64_t clock_now_ns(void)
{
    return clock_read_ns(CLOCK_MONOTONIC);
}

/* Unix time, which can be set back. Only for what must outlast the process or leave the host. */
static inline int64_t clock_date_ms(void)
{
    return clock_read_ns(CLOCK_REALTIME) / MILLISECOND;
}

/* A negative or huge duration never ends. */
static inline int64_t clock_after(int64_t now_ns, int64_t duration_ns)
{
    return duration_ns < 0 || duration_ns > NEVER - now_ns ? NEVER : now_ns + duration_ns;
}

static inline struct timespec clock_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / SECOND, .tv_nsec = ns % SECOND};
}

/* The timeout that poll() and epoll_wait() need so as to return no earlier than the deadline. */
static inline int clock_poll_ms(int64_t deadline_ns)
{
    if (deadline_ns == NEVER)
        return -1;
    int64_t left_ms = (deadline_ns - clock_now_ns() + MILLISECOND - 1) / MILLISECOND;
    if (left_ms > INT_MAX)
        return INT_MAX;
    return left_ms < 0 ? 0 : (int)left_ms;
}

static inline void clock_sleep(int64_t duration_ns)
{
    struct timespec left = clock_timespec(duration_ns);
    while (nanosleep(&left, &left) != 0 && duration_ns > 0)
        continue;
}

static inline double clock_seconds(int64_t ns)
{
    return (double)ns / (double)SECOND;
}
