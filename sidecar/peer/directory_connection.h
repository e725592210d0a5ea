/* A blocking connection to the directory that knows when its name has moved. For one thread. */
#pragma once

#include "meta/directory.h"

struct directory_connection {
    struct directory *directory; /* NULL while it is closed */
    uint64_t moves;
};

struct membership;

/* Also finds this host's address, if that is a wildcard so far. After a failure it is closed. */
int directory_connection_open(struct directory_connection *connection,
                              struct membership *membership, int64_t deadline_ns,
                              struct error *error);
void directory_connection_close(struct directory_connection *connection);

/* Then it may lead to another directory than the host's other connections do. */
bool directory_connection_is_outdated(const struct directory_connection *connection);
