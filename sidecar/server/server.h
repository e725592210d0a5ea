/*
 * The sidecar's side of the client protocol: sockets, connections, and the control thread that runs
 * the store. README.md has its rules. Other folders include this header and no other of server/.
 */
#pragma once

#include "sidecar/server/connection.h"
#include "sidecar/server/control.h"
#include "sidecar/server/listener.h"
#include "sidecar/server/tenants.h"

/* Answers a connection that opened with a command, on that connection's thread. */
struct command_handler {
    int (*answer)(void *context, const struct connection *connection, const struct message *command,
                  struct error *error);
    void *context;
};

struct server {
    struct control control;
    struct listeners listeners;
    struct connections connections;

    /* The main thread sets these before the first connection. The pointers are borrowed. */
    uint64_t boot_id;
    int process_fd; /* this process's pidfd, or -1 */
    const struct tenants *tenants;
    const struct pool *pool;
    struct host_copier *host_copier;
    struct gpus *gpus;
    struct command_handler commands;
};
