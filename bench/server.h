/* Servers that a benchmark starts for itself, in a folder of its own, and that end with it. */
#pragma once

#include <sys/types.h>

#include "base/bytes.h"
#include "bench/bench.h"
#include "bench/scratch.h"

#define NOT_INSTALLED 127 /* an exit status, as in the shell */

struct server {
    pid_t pid;        /* 0 for a sidecar that was already running */
    char socket[108]; /* a path, or HOST:PORT */
    struct scratch home;
    struct writer arguments; /* texts, end to end */
};

/* A child that is killed when this process ends. */
pid_t child_fork(void);
void child_stop(pid_t pid);
/*
 * Runs a program from the PATH to its end, with these as its standard input and output.
 * `arguments` ends with NULL. Returns its exit status, which may be NOT_INSTALLED.
 */
int child_run(const char *const *arguments, int input_fd, int output_fd);

/* `flags` ends with NULL. Returns once the whole pool is ready. */
struct server sidecar_start(uint64_t pool_bytes, const char *const *flags);

/* One copy thread, and LRU, so that new blocks push out exactly those of the round before. */
struct server sidecar_start_for_copies(uint64_t pool_bytes);
struct server sidecar_start_for_copies_to_file(uint64_t pool_bytes, const struct scratch *folder);

struct server sidecar_start_with_ssd(uint64_t pool_bytes, const struct scratch *folder,
                                     uint64_t ssd_bytes);

/* The JSON answer to one of ipcctl's commands. The caller owns it. */
json_t *sidecar_ask(const struct server *sidecar, const char *command);
json_t *sidecar_ask_about(const struct server *sidecar, const char *command, const char *argument);

/* The records on its SSD, once every ring has recovered. */
uint64_t sidecar_ssd_records(const struct server *sidecar);

/* For a command such as "flush", whose answer is of no interest. */
void sidecar_tell(const struct server *sidecar, const char *command);
/* False if redis-server is not installed. Stop it in either case. */
bool redis_start(struct server *redis);
bool redis_start_on_tcp(struct server *redis);

/* kvring-meta, on loopback and without a secret. */
struct server meta_start(void);

struct secret_file {
    struct scratch home; /* for the caller to remove */
    char path[108];
};

/* A cluster with a random secret. Each of its servers takes plain connections without a warning. */
struct secret_file secret_file_create(void);
struct server meta_start_with_secret(const struct secret_file *secret);

void sidecar_await_directory(const struct server *sidecar);

/* For a benchmark that counts on its hits: a busy machine must not look like a dead host. */
#define PATIENT_FLAGS "--meta-timeout", "20s", "--peer-timeout", "20s"

/* It has those flags, and serves peers on loopback, by TCP. Returns once it is in the directory. */
struct server sidecar_start_in_cluster(uint64_t pool_bytes, const struct server *meta,
                                       const struct secret_file *secret, const char *const *flags);

void server_kill_and_restart(struct server *server);
void server_stop(struct server *server);

/* A number from a line of /proc/PID/status, such as "VmRSS:". */
uint64_t server_status_number(const struct server *server, const char *field);

/* Processor time that all its threads have used. */
int64_t server_cpu_ns(const struct server *server);
