#include "bench/server.h"

#include <inttypes.h>
#include <libgen.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/json.h"
#include "base/net/address.h"
#include "shmipc/command.h"
#include "shmipc/endpoint.h"

#define MAX_ARGUMENTS 48

pid_t child_fork(void)
{
    fflush(NULL);
    pid_t pid = fork();
    if (pid < 0)
        die("cannot fork: %m");
    if (pid == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

void child_stop(pid_t pid)
{
    kill(pid, SIGTERM);
    waitpid(pid, NULL, 0);
}

int child_run(const char *const *arguments, int input_fd, int output_fd)
{
    pid_t pid = child_fork();
    if (pid == 0) {
        dup2(input_fd, STDIN_FILENO);
        dup2(output_fd, STDOUT_FILENO);
        execvp(arguments[0], (char *const *)arguments);
        _exit(NOT_INSTALLED);
    }
    int status;
    return waitpid(pid, &status, 0) == pid && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                : EXIT_FAILURE;
}

static void add_arguments(struct server *server, const char *const *arguments)
{
    for (; *arguments; arguments++)
        write_text(&server->arguments, *arguments);
}

static struct server new_server(void)
{
    struct server server = {.home = scratch_create("/tmp")};
    snprintf(server.socket, sizeof server.socket, "%.64s/socket", server.home.path);
    return server;
}

static struct server new_tcp_server(void)
{
    struct server server = new_server();
    struct error error;
    int fd = address_listen(&(struct address_parts){"127.0.0.1"}, &error);
    if (fd < 0)
        die("%s", error.text);
    snprintf(server.socket, sizeof server.socket, "127.0.0.1:%u",
             address_of_socket(fd, OUR_END).port);
    close(fd);
    return server;
}

static int server_connect(const struct server *server, struct error *error)
{
    return server->socket[0] == '/' ? endpoint_connect(server->socket, error)
                                    : address_connect(server->socket, NEVER, error);
}

/* The user's KVRING_ variables could point the benchmark's sidecar at files in real use. */
static void forget_settings(void)
{
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, "KVRING_", strlen("KVRING_")) != 0)
            *kept++ = *entry;
    }
    *kept = NULL;
}

/* False if the program is neither beside this one nor on the PATH. */
static bool spawn(struct server *server)
{
    struct reader reader = {.at = server->arguments.data, .left = server->arguments.bytes};
    const char *arguments[MAX_ARGUMENTS] = {read_text(&reader)};
    for (size_t i = 1; reader.left > 0; i++)
        arguments[i] = read_text(&reader);
    char self[PATH_MAX] = "";
    char beside[PATH_MAX + 32];
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        self[0] = '\0';
    snprintf(beside, sizeof beside, "%s/%s", dirname(self), arguments[0]);
    server->pid = child_fork();
    if (server->pid == 0) {
        forget_settings();
        execv(beside, (char *const *)arguments);
        execvp(arguments[0], (char *const *)arguments);
        _exit(NOT_INSTALLED);
    }
    struct error error;
    int status;
    int probe;
    while ((probe = server_connect(server, &error)) < 0) {
        if (waitpid(server->pid, &status, WNOHANG) == server->pid) {
            if (WEXITSTATUS(status) != NOT_INSTALLED)
                die("%s did not start", arguments[0]);
            server->pid = -1;
            return false;
        }
        clock_sleep(5 * MILLISECOND);
    }
    close(probe);
    return true;
}

json_t *sidecar_ask_about(const struct server *sidecar, const char *command, const char *argument)
{
    struct error error;
    json_t *result;
    int socket_fd = command_connect(sidecar->socket, &error);
    if (socket_fd < 0 ||
        command_ask_json(socket_fd, command, argument, &result, 2 * COMMAND_WORK_NS, &error) != 0)
        die("%s", error.text);
    close(socket_fd);
    return result;
}

json_t *sidecar_ask(const struct server *sidecar, const char *command)
{
    return sidecar_ask_about(sidecar, command, "");
}

uint64_t sidecar_ssd_records(const struct server *sidecar)
{
    for (;; clock_sleep(10 * MILLISECOND)) {
        json_t *rings = sidecar_ask(sidecar, "ssd");
        uint64_t records = 0;
        bool recovers = false;
        for (size_t i = 0; i < json_array_size(rings); i++) {
            const json_t *ring = json_array_get(rings, i);
            records += json_count(ring, "generations");
            recovers |= strcmp(json_text(ring, "state"), "recovering") == 0;
        }
        json_decref(rings);
        if (!recovers)
            return records;
    }
}

void sidecar_tell(const struct server *sidecar, const char *command)
{
    json_decref(sidecar_ask(sidecar, command));
}

static bool pool_is_ready(const struct server *sidecar)
{
    json_t *status = sidecar_ask(sidecar, "status");
    bool ready = json_equal(json_object_get(status, "pool_bytes"),
                            json_object_get(json_object_get(status, "pool"), "ready_bytes"));
    json_decref(status);
    return ready;
}

static struct server start_with_both(uint64_t pool_bytes, const char *const *flags,
                                     const char *const *more_flags)
{
    struct server sidecar = new_server();
    char size[32];
    snprintf(size, sizeof size, "%" PRIu64, pool_bytes);
    add_arguments(&sidecar, (const char *[]){"kvringd", "--socket", sidecar.socket, "--pool-size",
                                             size, "--log-level", "warning", NULL});
    add_arguments(&sidecar, flags);
    add_arguments(&sidecar, more_flags);
    if (!spawn(&sidecar))
        die("kvringd is neither beside kvring-bench nor on the PATH");
    while (!pool_is_ready(&sidecar))
        clock_sleep(20 * MILLISECOND);
    return sidecar;
}

struct server sidecar_start(uint64_t pool_bytes, const char *const *flags)
{
    return start_with_both(pool_bytes, flags, (const char *[]){NULL});
}

static bool is_in_directory(const struct server *sidecar)
{
    json_t *status = sidecar_ask(sidecar, "status");
    const json_t *cluster = json_object_get(status, "cluster");
    bool is_in = json_is_true(json_object_get(cluster, "asks_directory")) &&
                 json_is_false(json_object_get(cluster, "refilling"));
    json_decref(status);
    return is_in;
}

void sidecar_await_directory(const struct server *sidecar)
{
    for (int64_t deadline_ns = clock_now_ns() + MINUTE; !is_in_directory(sidecar);
         clock_sleep(5 * MILLISECOND)) {
        if (clock_now_ns() > deadline_ns)
            die("the kvringd at %s has not joined its directory within a minute", sidecar->socket);
    }
}

struct server sidecar_start_in_cluster(uint64_t pool_bytes, const struct server *meta,
                                       const struct secret_file *secret, const char *const *flags)
{
    char url[sizeof meta->socket + 16];
    snprintf(url, sizeof url, "kvring://%s", meta->socket);
    struct server sidecar =
        start_with_both(pool_bytes,
                        (const char *[]){"--meta", url, "--listen", "127.0.0.1:0", "--nics", "none",
                                         "--secret-file", secret->path, "--log-level", "error",
                                         PATIENT_FLAGS, NULL},
                        flags);
    sidecar_await_directory(&sidecar);
    return sidecar;
}

struct server sidecar_start_for_copies(uint64_t pool_bytes)
{
    return sidecar_start(pool_bytes,
                         (const char *[]){"--copy-threads", "1", "--eviction", "lru", NULL});
}

struct server sidecar_start_for_copies_to_file(uint64_t pool_bytes, const struct scratch *folder)
{
    char file[sizeof folder->path + sizeof "/pool"];
    snprintf(file, sizeof file, "%s/pool", folder->path);
    return sidecar_start(pool_bytes, (const char *[]){"--copy-threads", "1", "--eviction", "lru",
                                                      "--pool-file", file, NULL});
}

struct server sidecar_start_with_ssd(uint64_t pool_bytes, const struct scratch *folder,
                                     uint64_t ssd_bytes)
{
    char size[32];
    snprintf(size, sizeof size, "%" PRIu64, ssd_bytes);
    return sidecar_start(pool_bytes, (const char *[]){"--ssd-dir", folder->path, "--ssd-size", size,
                                                      "--eviction", "lru", NULL});
}

bool redis_start(struct server *redis)
{
    *redis = new_server();
    add_arguments(redis,
                  (const char *[]){"redis-server", "--port", "0", "--unixsocket", redis->socket,
                                   "--save", "", "--logfile", "/dev/null", NULL});
    return spawn(redis);
}

bool redis_start_on_tcp(struct server *redis)
{
    *redis = new_tcp_server();
    add_arguments(redis, (const char *[]){"redis-server", "--bind", "127.0.0.1", "--port",
                                          strchr(redis->socket, ':') + 1, "--dir", redis->home.path,
                                          "--save", "", "--logfile", "/dev/null", NULL});
    return spawn(redis);
}

static struct server start_meta(const char *const *flags)
{
    struct server meta = new_tcp_server();
    add_arguments(&meta, (const char *[]){"kvring-meta", "--listen", meta.socket, "--max-entries",
                                          "4000000000", "--log-level", "warning", NULL});
    add_arguments(&meta, flags);
    if (!spawn(&meta))
        die("kvring-meta is neither beside kvring-bench nor on the PATH");
    return meta;
}

struct server meta_start(void)
{
    return start_meta((const char *[]){NULL});
}

struct secret_file secret_file_create(void)
{
    struct secret_file secret = {.home = scratch_create("/tmp")};
    snprintf(secret.path, sizeof secret.path, "%.64s/secret", secret.home.path);
    if (sodium_init() < 0)
        die("libsodium found no source of randomness");
    uint8_t bytes[32];
    char text[2 * sizeof bytes + 1];
    randombytes_buf(bytes, sizeof bytes);
    FILE *file = fopen(secret.path, "we");
    if (!file || fputs(sodium_bin2hex(text, sizeof text, bytes, sizeof bytes), file) < 0 ||
        fclose(file) != 0)
        die("cannot write %s: %m", secret.path);
    return secret;
}

struct server meta_start_with_secret(const struct secret_file *secret)
{
    return start_meta(
        (const char *[]){"--secret-file", secret->path, "--log-level", "error", NULL});
}

void server_kill_and_restart(struct server *server)
{
    kill(server->pid, SIGKILL);
    waitpid(server->pid, NULL, 0);
    if (!spawn(server))
        die("%s has gone", server->arguments.data);
}

void server_stop(struct server *server)
{
    if (server->pid == 0)
        return;
    if (server->pid > 0)
        child_stop(server->pid);
    scratch_remove(&server->home);
    free(server->arguments.data);
}

uint64_t server_status_number(const struct server *server, const char *field)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", server->pid);
    FILE *file = fopen(line, "re");
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file))
        found = strncmp(line, field, strlen(field)) == 0;
    if (!found)
        die("/proc/%d/status has no %s", server->pid, field);
    fclose(file);
    return strtoull(line + strlen(field), NULL, 10);
}

int64_t server_cpu_ns(const struct server *server)
{
    clockid_t clock;
    struct timespec used;
    if (clock_getcpuclockid(server->pid, &clock) != 0 || clock_gettime(clock, &used) != 0)
        die("cannot read the processor time of process %d", server->pid);
    return used.tv_sec * SECOND + used.tv_nsec;
}
