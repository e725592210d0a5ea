/* The listening sockets, and the locks that keep a second sidecar off them. For the main thread. */
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "sidecar/server/tenants.h"

struct listener {
    char path[PATH_MAX];
    const char *flag; /* that gave its path */
    uint32_t tenant;  /* or ADMIN */
    int lock_fd;
    int fd;
    mode_t mode;
    struct stat folder;   /* as it was at the start */
    _Atomic ino_t inode;  /* of the socket's file */
    uint32_t connections; /* under their lock */
};

/* One for each tenant, at its number, and then the admin's. */
struct listeners {
    struct listener all[MAX_TENANTS + 1];
    uint32_t count;
};

/* Fails where listeners_claim() would, but for a sidecar that runs there. It creates nothing. */
int listeners_check(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error);

/* `admin_socket` is NULL for the default. After a failure too, call listeners_close(). */
int listeners_claim(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error);

/* The sockets appear only now, the default tenant's last: whoever sees it can use them all. */
int listeners_open(struct listeners *listeners, mode_t mode, struct error *error);

/* Makes again each socket that was removed, and its folder. A listener keeps its descriptor. */
void listeners_restore(struct listeners *listeners);

/* Fails if the path no longer leads to this sidecar. Any thread may ask. */
int listener_check_reachable(const struct listener *listener, struct error *error);

/* Removes the sockets and keeps the locks. */
void listeners_stop(struct listeners *listeners);
void listeners_close(struct listeners *listeners);
