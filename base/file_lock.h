/* Exclusive locks that last as long as the open file, and so as long as any I/O through it. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/file.h>

#include "base/clock.h"
#include "base/error.h"

/* A killed process keeps its locks until the kernel has unmapped all its memory. */
#define PREDECESSOR_EXIT_NS (2 * SECOND)
#define PREDECESSOR_IO_NS (120 * SECOND)

static inline bool file_lock(int fd, int64_t timeout_ns)
{
    int64_t deadline_ns = clock_after(clock_now_ns(), timeout_ns);
    while (flock(fd, LOCK_EX | LOCK_NB) != 0) {
        if (clock_now_ns() >= deadline_ns)
            return false;
        clock_sleep(5 * MILLISECOND);
    }
    return true;
}

/*
 * For a file that the kernel may go on reading or mapping after its process has died. The record
 * lock goes with the process, and tells a live owner, who is not waited for, from a dead one whose
 * I/O has yet to end. Open the file only once: any close drops that lock.
 */
static inline int file_lock_after_predecessor(int fd, const char *path, struct error *error)
{
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int64_t deadline_ns = clock_now_ns() + PREDECESSOR_EXIT_NS;
    while (fcntl(fd, F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) {
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, EADDRINUSE,
                        "another kvringd is using %s; stop it or choose another path", path);
        clock_sleep(5 * MILLISECOND);
    }
    if (!file_lock(fd, PREDECESSOR_IO_NS))
        return FAIL(error, EADDRINUSE,
                    "%s is still locked after %.0f s: an earlier kvringd's I/O has not ended; "
                    "check the disk",
                    path, clock_seconds(PREDECESSOR_IO_NS));
    return 0;
}
