/*
 * Serves a subscription on its connection's thread, until the reader hangs up. The argument is as
 * shmipc/subscription.h has it.
 */
#pragma once

#include "sidecar/admin/report.h"

/* It waits until the viewer's instance has all its shards. */
int subscription_serve_instance(struct admin *admin, const struct question *question, int socket_fd,
                                struct error *error);

/* `namespaces` lists those that the viewer may see. */
int subscription_serve_namespace(struct admin *admin, const struct question *question,
                                 const json_t *namespaces, int socket_fd, struct error *error);
