#include "base/service.h"

#include <errno.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/units.h"

static void raise_to_hard_limit(unsigned resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0)
        setrlimit(resource, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

int service_adjust_process(struct error *error)
{
    raise_to_hard_limit(RLIMIT_NOFILE);
    raise_to_hard_limit(RLIMIT_MEMLOCK);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);  /* a closed terminal or a log rotation must not cost the cache */
    signal(SIGXFSZ, SIG_IGN); /* a write beyond the file size limit fails like any other */
    return sodium_init() < 0 ? FAIL(error, EIO, "libsodium found no source of randomness") : 0;
}

int service_prepare(struct error *error)
{
    if (service_adjust_process(error) != 0)
        return -EIO;
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);
    int fd = signalfd(-1, &stops, SFD_CLOEXEC);
    return fd >= 0 ? fd : FAIL_ERRNO(error, "cannot wait for signals");
}

void service_notify(const char *state)
{
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = path ? strlen(path) : 0;
    if (length == 0 || length > sizeof address.sun_path)
        return;
    memcpy(address.sun_path, path, length);
    if (path[0] == '@')
        address.sun_path[0] = '\0';
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, state, strlen(state), MSG_DONTWAIT, (struct sockaddr *)&address,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        log_warning("cannot notify the service manager at %s: %m", path);
    fd_close(&fd);
}

/* Three times in its limit, so that one slow check is not taken for a hang. */
int64_t service_watchdog_ns(void)
{
    const char *text = getenv("WATCHDOG_USEC");
    uint64_t limit_us = 0;
    struct error ignored;
    if (!text || units_parse_count(text, &limit_us, &ignored) != 0 || limit_us == 0 ||
        limit_us > NEVER / MICROSECOND)
        return -1;
    return (int64_t)limit_us * MICROSECOND / 3;
}
