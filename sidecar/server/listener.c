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
#include "base/log.h"
#include "base/text.h"
#include "shmipc/endpoint.h"

static bool may_create(const char *path)
{
    char copy[PATH_MAX];
    text_copy(copy, sizeof copy, path);
    return access(path, W_OK | X_OK) == 0 ||
           (errno == ENOENT && access(dirname(copy), W_OK | X_OK) == 0);
}

static int default_path(char path[static PATH_MAX], struct error *error)
{
    text_copy(path, PATH_MAX, ENDPOINT_SYSTEM_DIRECTORY ENDPOINT_FILE);
    if (may_create(ENDPOINT_SYSTEM_DIRECTORY))
        return 0;
    mkdir(endpoint_user_directory().text, 0700);
    snprintf(path, PATH_MAX, "%.64s" ENDPOINT_FILE, endpoint_user_directory().text);
    return endpoint_check_user_directory(error);
}

static struct endpoint_path folder_of(const struct listener *listener)
{
    struct endpoint_path copy, folder;
    text_copy(copy.text, sizeof copy.text, listener->path);
    text_copy(folder.text, sizeof folder.text, dirname(copy.text));
    return folder;
}

static int check_not_a_file(const struct listener *listener, struct error *error)
{
    struct stat status;
    if (lstat(listener->path, &status) != 0 || S_ISSOCK(status.st_mode))
        return 0;
    return FAIL(error, EEXIST, "%s %s exists and is not a socket; choose another path",
                listener->flag, listener->path);
}

/* What lies at the path is removed only if it is a socket that nobody listens on. */
static int remove_stale_socket(const char *flag, const char *path, struct error *error)
{
    if (access(path, F_OK) != 0)
        return 0;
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
    const char *path = listener->path;
    char other[PATH_MAX + sizeof ".lock"];
    mkdir(folder_of(listener).text, 0755);
    stat(folder_of(listener).text, &listener->folder);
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
    int code = check_not_a_file(listener, error);
    return code ? code : remove_stale_socket(listener->flag, path, error);
}

static int add(struct listeners *listeners, uint32_t tenant, const char *path, struct error *error)
{
    struct listener *listener = &listeners->all[listeners->count++];
    const char *flag = tenant == ADMIN            ? "--admin-socket"
                       : tenant == DEFAULT_TENANT ? "--socket"
                                                  : "--tenant";
    *listener = (struct listener){.flag = flag, .tenant = tenant, .lock_fd = -1, .fd = -1};
    /* Only ipcctl of this release need reach the admin socket, so its path may be longer. */
    int code = !path             ? default_path(listener->path, error)
               : tenant != ADMIN ? endpoint_address(path, &(struct sockaddr_un){0}, error)
                                 : 0;
    if (code != 0)
        return FAIL(error, -code, "%s: %s", flag, error->text);
    if (path)
        text_copy(listener->path, sizeof listener->path, path);
    if (!may_create(folder_of(listener).text))
        return FAIL_ERRNO(error, "%s %s: cannot create a file in its folder", flag, listener->path);
    for (const struct listener *earlier = listeners->all; earlier < listener; earlier++) {
        if (strcmp(earlier->path, listener->path) == 0)
            return FAIL(error, EINVAL, "%s is given twice; each socket needs a path of its own",
                        listener->path);
    }
    return check_not_a_file(listener, error);
}

int listeners_check(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error)
{
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < tenants->count; i++)
        code = add(listeners, i, tenants->sockets[i], error);
    struct endpoint_path admin = endpoint_admin_path(listeners->all->path);
    return code ? code : add(listeners, ADMIN, admin_socket ? admin_socket : admin.text, error);
}

int listeners_claim(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error)
{
    int code = listeners_check(listeners, tenants, admin_socket, error);
    for (uint32_t i = 0; code == 0 && i < listeners->count; i++)
        code = claim(listeners, &listeners->all[i], error);
    return code;
}

static int open_one(struct listener *listener, struct error *error)
{
    struct stat status;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* The file takes the socket's mode less the umask, so it is never more open than asked. */
    if (fd < 0 || fchmod(fd, listener->mode) != 0 || endpoint_bind(fd, listener->path) != 0 ||
        listen(fd, SOMAXCONN) != 0 || chmod(listener->path, listener->mode) != 0 ||
        stat(listener->path, &status) != 0 ||
        (listener->fd >= 0 && dup3(fd, listener->fd, O_CLOEXEC) < 0)) {
        int code = FAIL_ERRNO(error, "cannot create the socket %s", listener->path);
        fd_close(&fd);
        return code;
    }
    listener->inode = status.st_ino;
    if (listener->fd >= 0)
        close(fd);
    else
        listener->fd = fd;
    return 0;
}

int listeners_open(struct listeners *listeners, mode_t mode, struct error *error)
{
    int code = 0;
    for (uint32_t i = listeners->count; code == 0 && i-- > 0;) {
        listeners->all[i].mode = listeners->all[i].tenant == ADMIN ? 0600 : mode;
        code = open_one(&listeners->all[i], error);
    }
    return code;
}

int listener_check_reachable(const struct listener *listener, struct error *error)
{
    struct stat status;
    if (stat(listener->path, &status) == 0 && S_ISSOCK(status.st_mode) &&
        status.st_ino == listener->inode)
        return 0;
    return FAIL(error, ENOENT, "the socket %s was removed or replaced", listener->path);
}

/* A folder's group and mode say who may enter, so a new one gets the old one's. */
static int restore(struct listeners *listeners, struct listener *listener, struct error *error)
{
    struct endpoint_path folder = folder_of(listener);
    struct stat was = listener->folder, status;
    if (lstat(listener->path, &status) == 0)
        return FAIL(error, EEXIST, "something else is there now");
    if (mkdir(folder.text, 0700) == 0 && (chown(folder.text, (uid_t)-1, was.st_gid) != 0 ||
                                          chmod(folder.text, was.st_mode & ALLPERMS) != 0)) {
        int code = FAIL_ERRNO(error, "cannot give its folder the old group and mode");
        rmdir(folder.text);
        return code;
    }
    if (stat(folder.text, &status) == 0 && status.st_uid != was.st_uid &&
        status.st_uid != geteuid())
        return FAIL(error, EPERM, "its folder is now user %u's", status.st_uid);
    fd_close(&listener->lock_fd);
    int code = claim(listeners, listener, error);
    listener->folder = was;
    return code ? code : open_one(listener, error);
}

void listeners_restore(struct listeners *listeners)
{
    for (struct listener *at = listeners->all; at < listeners->all + listeners->count; at++) {
        struct error lost, error;
        if (listener_check_reachable(at, &lost) == 0)
            continue;
        if (restore(listeners, at, &error) == 0)
            log_warning("%s; it listens there again", lost.text);
        else
            log_write(LOG_ERROR, at->path, "%s, and cannot be made again: %s", lost.text,
                      error.text);
    }
}

void listeners_stop(struct listeners *listeners)
{
    for (struct listener *at = listeners->all; at < listeners->all + listeners->count; at++) {
        struct error ignored;
        if (at->fd >= 0 && listener_check_reachable(at, &ignored) == 0)
            unlink(at->path);
        fd_close(&at->fd);
    }
}

void listeners_close(struct listeners *listeners)
{
    listeners_stop(listeners);
    for (uint32_t i = 0; i < listeners->count; i++)
        fd_close(&listeners->all[i].lock_fd);
}
