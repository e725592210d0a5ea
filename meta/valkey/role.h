/* What a server outside a cluster says that it is. The thread that owns the node calls it. */
#pragma once

#include "meta/valkey/node.h"

enum role {
    ROLE_MASTER,
    ROLE_UNKNOWN, /* as of a proxy: good enough to use, but no reason to leave a master */
    ROLE_REPLICA,
    ROLE_SENTINEL,
};

/* Returns the role, or an error. It asks with HELLO, which needs no right in an ACL. */
int role_ask(struct node *node, int64_t deadline_ns, struct error *error);

/* The server that a replica copies. */
int role_ask_for_master(struct node *replica, struct address *master, int64_t deadline_ns,
                        struct error *error);
