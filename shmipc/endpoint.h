/* Where the sidecar's socket is, and connecting to it. */
#pragma once

#include <limits.h>
#include <sys/un.h>

#include "base/error.h"

#define ENDPOINT_SYSTEM_DIRECTORY "/run/kvring"
#define ENDPOINT_FILE "/kvring.sock"
/* Apart from the system's socket, whose directory is what containers are given. */
#define ENDPOINT_SYSTEM_ADMIN "/run/kvring-admin/admin.sock"
/* For any other socket, its path and this. */
#define ENDPOINT_ADMIN_SUFFIX ".admin"

struct endpoint_path {
    char text[PATH_MAX];
};

/* The default admin socket of the sidecar at `socket`. */
struct endpoint_path endpoint_admin_path(const char *socket);

/* Where a user who may not write to the system directory keeps the socket. */
struct endpoint_path endpoint_user_directory(void);

/* Fails unless the directory is this user's alone: anyone can create a name under /tmp. */
int endpoint_check_user_directory(struct error *error);

/* Fails for a path that no library of release 0.1 could reach. */
int endpoint_address(const char *path, struct sockaddr_un *address, struct error *error);

/* Binds a socket to a path of any length. -1 with errno. */
int endpoint_bind(int fd, const char *path);

/* Returns a socket, without waiting. A NULL path tries the user's default, then the system's. */
int endpoint_connect(const char *path, struct error *error);

/* Tries those two defaults with `dial`. */
int endpoint_connect_default(int (*dial)(const char *path, struct error *error),
                             struct error *error);
