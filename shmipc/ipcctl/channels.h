/* Read-only views of a sidecar's channels. They need nothing of its control thread. */
#pragma once

#include <sys/types.h>

#include "base/error.h"
#include "shmipc/protocol.h"

typedef void channel_visitor(void *context, const struct channel *channel);

/*
 * Asks the sidecar for its channels. If the whole process is frozen, takes them from /proc, which
 * needs its PID namespace and its user.
 */
int channels_visit(int socket_fd, channel_visitor *visit, void *context, struct error *error);

/* Of the process that listens, even if it is frozen. 0 if it is in another PID namespace. */
pid_t sidecar_pid(int socket_fd);
