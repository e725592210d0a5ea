#include "shmipc/ipcctl/checks.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/process.h"

#define TIMEOUT_NS (30 * SECOND)
#define OWN_ARGUMENTS 8 /* with the NULL */

/* What kvringd says on standard error can repeat a mistyped option, and so a password. */
static int spawn(struct checks *checks, const char **argv)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, checks->output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP); /* each check is a process */
    int code = posix_spawnp(&checks->pid, argv[0], &files, &attributes, (char **)argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return code;
}

int checks_start(struct checks *checks, const struct settings *settings, char **options,
                 unsigned option_count, struct error *error)
{
    struct endpoint_path program = kvringd_path();
    const char **argv = calloc(option_count + OWN_ARGUMENTS, sizeof *argv), **next = argv;
    if (!argv)
        return FAIL_MEMORY(error);
    *next++ = program.text;
    if (settings->socket) {
        *next++ = "--socket";
        *next++ = settings->socket;
    }
    if (settings->admin_socket) {
        *next++ = "--admin-socket";
        *next++ = settings->admin_socket;
    }
    for (unsigned i = 0; i < option_count; i++)
        *next++ = options[i];
    *next++ = "--doctor";
    *next = "--log-format=json";
    *checks = (struct checks){.output_fd = memfd_create("findings", MFD_CLOEXEC),
                              .deadline_ns = clock_now_ns() + TIMEOUT_NS};
    int code = checks->output_fd < 0 ? errno : spawn(checks, argv);
    free(argv);
    if (code == 0)
        return 0;
    fd_close(&checks->output_fd);
    return FAIL(error, code, "cannot run kvringd, from beside ipcctl or the PATH: %s",
                strerror(code));
}

int checks_finish(struct checks *checks, json_t **findings, struct error *error)
{
    int status = 0;
    bool has_ended = process_await(checks->pid, &status, checks->deadline_ns) != 0;
    if (!has_ended)
        kill(-checks->pid, SIGKILL);
    lseek(checks->output_fd, 0, SEEK_SET);
    *findings = json_loadfd(checks->output_fd, 0, NULL);
    fd_close(&checks->output_fd);
    if (*findings)
        return 0;
    if (!has_ended)
        return FAIL(error, ETIMEDOUT, "the checks took over %.0f s; `ipcctl doctor` waits longer",
                    clock_seconds(TIMEOUT_NS));
    return FAIL(error, EINVAL, "kvringd %s; `ipcctl doctor` with the same options says why",
                WIFEXITED(status) && WEXITSTATUS(status) == EXIT_USAGE ? "refused its options"
                                                                       : "gave no findings");
}
