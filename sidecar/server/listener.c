#include "sidecar/server/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/fd.h"
#include "base/file_lock.h"
#include "shmipc/endpoint.h"

static int default_address(struct sockaddr_un *address, struct error *error)
{
    mkdir(ENDPOINT_SYSTEM_DIRECTORY, 0755);
    if (access(ENDPOINT_SYSTEM_DIRECTORY, W_OK) == 0)
        return endpoint_address(ENDPOINT_SYSTEM_DIRECTORY ENDPOINT_FILE, address, error);
    char path[PATH_MAX];
    mkdir(endpoint_user_directory().text, 0700);
    snprintf(path, sizeof path, "%s" ENDPOINT_FILE, endpoint_user_directory().text);
    int code = endpoint_check_user_directory(error);
    return code ? code : endpoint_address(path, address, error);
}

/* What lies at the path is removed only if it is a socket that nobody listens on. */
static int remove_stale_socket(const char *flag, const char *path, struct error *error)
{
    struct stat status;
    if (lstat(path, &status) != 0)
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return FAIL(error, EEXIST, "%s %s exists and is not a socket; choose another path", flag,
                    path);
    int probe = endpoint_connect(path, error);
    bool stale = probe == -ECONNREFUSED;
    fd_close(&probe);
    if (!stale)
        return FAIL(error, EADDRINUSE, "another program listens on %s; choose another %s", path,
                    flag);
    return unlink(path) == 0 ? 0 : FAIL_ERRNO(error, "cannot remove the old socket %s", path);
}

static bool is_same_file(int left_fd, int right_fd)
{
    struct stat left, right;
    return fstat(left_fd, &left) == 0 && fstat(right_fd, &right) == 0 &&
           left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

static int claim(const struct listeners *listeners, struct listener *listener, struct error *error)
{
    const char *path = listener->address.sun_path;
    char other[PATH_MAX];
    snprintf(other, sizeof other, "%s", path);
    mkdir(dirname(other), 0755);
    snprintf(other, sizeof other, "%s.lock", path);
    listener->lock_fd = open(other, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listener->lock_fd < 0)
        return FAIL_ERRNO(error, "%s %s: cannot create %s", listener->flag, path, other);
    for (const struct listener *earlier = listeners->all; earlier < listener; earlier++) {
        if (is_same_file(earlier->lock_fd, listener->lock_fd))
            return FAIL(error, EINVAL, "%s is given twice; each socket needs a path of its own",
                        path);
    }
    if (!file_lock(listener->lock_fd, PREDECESSOR_EXIT_NS))
        return FAIL(error, EADDRINUSE,
                    "another kvringd is serving %s; stop it or choose another %s", path,
                    listener->flag);
    return remove_stale_socket(listener->flag, path, error);
}

static int add(struct listeners *listeners, uint32_t tenant, const char *path, struct error *error)
{
    struct listener *listener = &listeners->all[listeners->count++];
    const char *flag = tenant == ADMIN            ? "--admin-socket"
                       : tenant == DEFAULT_TENANT ? "--socket"
                                                  : "--tenant";
    *listener = (struct listener){.flag = flag, .tenant = tenant, .lock_fd = -1, .fd = -1};
    int code = path ? endpoint_address(path, &listener->address, error)
                    : default_address(&listener->address, error);
    return code ? FAIL(error, -code, "%s: %s", flag, error->text)
                : claim(listeners, listener, error);
}

int listeners_claim(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error)
{
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < tenants->count; i++)
        code = add(listeners, i, tenants->sockets[i], error);
    struct endpoint_path admin = endpoint_admin_path(listeners->all->address.sun_path);
    return code ? code : add(listeners, ADMIN, admin_socket ? admin_socket : admin.text, error);
}

static int open_one(struct listener *listener, mode_t mode, struct error *error)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* The file takes the socket's mode less the umask, so it is never more open than asked. */
    if (fd < 0 || fchmod(fd, mode) != 0 ||
        bind(fd, (struct sockaddr *)&listener->address, sizeof listener->address) != 0) {
        int code = FAIL_ERRNO(error, "cannot create the socket %s", listener->address.sun_path);
        fd_close(&fd);
        return code;
    }
    listener->fd = fd;
    if (listen(fd, SOMAXCONN) != 0 || chmod(listener->address.sun_path, mode) != 0)
        return FAIL_ERRNO(error, "cannot listen on %s", listener->address.sun_path);
    return 0;
}

int listeners_open(struct listeners *listeners, mode_t mode, struct error *error)
{
    int code = 0;
    for (uint32_t i = listeners->count; code == 0 && i-- > 0;)
        code = open_one(&listeners->all[i], listeners->all[i].tenant == ADMIN ? 0600 : mode, error);
    return code;
}

void listeners_stop(struct listeners *listeners)
{
    for (uint32_t i = 0; i < listeners->count; i++) {
        if (listeners->all[i].fd >= 0)
            unlink(listeners->all[i].address.sun_path);
        fd_close(&listeners->all[i].fd);
    }
}

void listeners_close(struct listeners *listeners)
{
    listeners_stop(listeners);
    for (uint32_t i = 0; i < listeners->count; i++)
        fd_close(&listeners->all[i].lock_fd);
}
