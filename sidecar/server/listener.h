/* The listening sockets, and the locks that keep a second sidecar off them. For the main thread. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "sidecar/server/tenants.h"

struct listener {
    struct sockaddr_un address;
    const char *flag; /* that gave its path */
    uint32_t tenant;  /* or ADMIN */
    int lock_fd;
    int fd;
    uint32_t connections; /* under their lock */
};

/* One for each tenant, at its number, and then the admin's. */
struct listeners {
    struct listener all[MAX_TENANTS + 1];
    uint32_t count;
};

/* `admin_socket` is NULL for the default. After a failure too, call listeners_close(). */
int listeners_claim(struct listeners *listeners, const struct tenants *tenants,
                    const char *admin_socket, struct error *error);

/* The sockets appear only now, the default tenant's last: whoever sees it can use them all. */
int listeners_open(struct listeners *listeners, mode_t mode, struct error *error);

/* Removes the sockets and keeps the locks. */
void listeners_stop(struct listeners *listeners);
void listeners_close(struct listeners *listeners);
