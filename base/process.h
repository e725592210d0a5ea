/* Waiting for a child process. For the thread that started it. */
#pragma once

#include <sys/wait.h>

#include "base/clock.h"

/* As waitpid(), but 0 at the deadline: no signal ends a process that waits for a hung disk. */
static inline pid_t process_await(pid_t child, int *status, int64_t deadline_ns)
{
    pid_t ended;
    while ((ended = waitpid(child, status, WNOHANG)) == 0 && clock_now_ns() < deadline_ns)
        clock_sleep(2 * MILLISECOND);
    return ended;
}
