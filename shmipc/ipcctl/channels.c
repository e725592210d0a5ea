#include "shmipc/ipcctl/channels.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/fd.h"
#include "shmipc/command.h"

#define LINK_PREFIX "/memfd:" CHANNEL_MEMFD_NAME " "

static void visit_fd(int fd, channel_visitor *visit, void *context)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || file.st_size != sizeof(struct channel))
        return;
    struct channel *channel = mmap(NULL, sizeof *channel, PROT_READ, MAP_SHARED, fd, 0);
    if (channel == MAP_FAILED)
        return;
    visit(context, channel);
    munmap(channel, sizeof *channel);
}

pid_t sidecar_pid(int socket_fd)
{
    struct ucred sidecar = {0};
    getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &sidecar, &(socklen_t){sizeof sidecar});
    return sidecar.pid;
}

static int visit_through_proc(int socket_fd, channel_visitor *visit, void *context,
                              struct error *error)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", sidecar_pid(socket_fd));
    DIR *directory = opendir(path);
    if (!directory)
        return FAIL_ERRNO(error, "the sidecar does not answer, and %s cannot be read", path);
    fprintf(stderr, "ipcctl: the sidecar does not answer; reading its rings through %s\n", path);
    for (const struct dirent *entry; (entry = readdir(directory));) {
        char target[sizeof LINK_PREFIX] = "";
        if (readlinkat(dirfd(directory), entry->d_name, target, sizeof target - 1) < 0 ||
            strcmp(target, LINK_PREFIX) != 0)
            continue;
        int fd = openat(dirfd(directory), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd >= 0)
            visit_fd(fd, visit, context);
        fd_close(&fd);
    }
    closedir(directory);
    return 0;
}

int channels_visit(int socket_fd, channel_visitor *visit, void *context, struct error *error)
{
    struct message answer;
    int code = command_ask(socket_fd, "channels", "", &answer, SECOND, error);
    if (code == -ETIMEDOUT)
        return visit_through_proc(socket_fd, visit, context, error);
    if (code != 0)
        return code;
    for (uint32_t i = 0; i < answer.fd_count; i++)
        visit_fd(answer.fds[i], visit, context);
    message_free(&answer);
    return 0;
}
