#include "shmipc/endpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/text.h"

struct endpoint_path endpoint_admin_path(const char *socket)
{
    struct endpoint_path path = {ENDPOINT_SYSTEM_ADMIN};
    if (strcmp(socket, ENDPOINT_SYSTEM_DIRECTORY ENDPOINT_FILE) != 0)
        snprintf(path.text, sizeof path.text, "%.4000s" ENDPOINT_ADMIN_SUFFIX, socket);
    return path;
}

struct endpoint_path endpoint_user_directory(void)
{
    struct endpoint_path directory;
    snprintf(directory.text, sizeof directory.text, "/tmp/kvring-%u", geteuid());
    return directory;
}

int endpoint_check_user_directory(struct error *error)
{
    struct endpoint_path directory = endpoint_user_directory();
    struct stat status;
    if (lstat(directory.text, &status) != 0)
        return FAIL_ERRNO(error, "cannot use %s", directory.text);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 022))
        return FAIL(error, EPERM, "%s is not this user's own directory; remove it or give --socket",
                    directory.text);
    return 0;
}

int endpoint_address(const char *path, struct sockaddr_un *address, struct error *error)
{
    if (!*path || strlen(path) >= sizeof address->sun_path)
        return FAIL(error, ENAMETOOLONG, "a socket path has 1 to %zu bytes, and '%s' has %zu",
                    sizeof address->sun_path - 1, path, strlen(path));
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    text_copy(address->sun_path, sizeof address->sun_path, path);
    return 0;
}

/* An address has room for 107 bytes. A longer path is reached through a descriptor. */
int endpoint_bind(int fd, const char *path)
{
    struct sockaddr_un address;
    struct error too_long;
    if (endpoint_address(path, &address, &too_long) == 0)
        return bind(fd, (struct sockaddr *)&address, sizeof address);
    struct endpoint_path copy;
    text_copy(copy.text, sizeof copy.text, path);
    int folder = open(dirname(copy.text), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return -1;
    address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/.kvring-%d", folder,
             getpid());
    unlink(address.sun_path);
    int code = bind(fd, (struct sockaddr *)&address, sizeof address) == 0
                   ? rename(address.sun_path, path)
                   : -1;
    int reason = errno;
    close(folder);
    errno = reason;
    return code;
}

static int explain_failure(const char *path, struct error *error)
{
    if (errno != EACCES)
        return FAIL_ERRNO(error, "no sidecar answers at %s", path);
    return FAIL(error, EACCES,
                "user %u has no permission for %s or its folder; add it to the socket's group, or "
                "give kvringd another --socket-mode",
                geteuid(), path);
}

static int connect_to(const char *path, struct error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int file = -1;
    if (endpoint_address(path, &address, error) != 0) {
        if ((file = open(path, O_PATH | O_CLOEXEC)) < 0)
            return explain_failure(path, error);
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file);
    }
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int result = fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0
                     ? fd
                     : explain_failure(path, error);
    if (result < 0)
        fd_close(&fd);
    fd_close(&file);
    return result;
}

int endpoint_connect_default(int (*dial)(const char *path, struct error *error),
                             struct error *error)
{
    if (endpoint_check_user_directory(error) == 0) {
        char own[sizeof(struct endpoint_path) + sizeof ENDPOINT_FILE];
        snprintf(own, sizeof own, "%s" ENDPOINT_FILE, endpoint_user_directory().text);
        int fd = dial(own, error);
        if (fd >= 0)
            return fd;
    }
    return dial(ENDPOINT_SYSTEM_DIRECTORY ENDPOINT_FILE, error);
}

int endpoint_connect(const char *path, struct error *error)
{
    return path ? connect_to(path, error) : endpoint_connect_default(connect_to, error);
}
