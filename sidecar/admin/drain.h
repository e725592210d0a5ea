/* `ipcctl drain`, on its connection's thread. It lasts as long as the work, or as that connection.
 */
#pragma once

#include <jansson.h>

#include "sidecar/admin/parts.h"

/*
 * `order` is JSON: "to", an array of "ssd", of "peers" or of addresses, which may be empty; and
 * "limit_bytes". Reports of progress are sent as answers on the way, and `result` is the last.
 * The drain stops when the other side shuts the socket down for writing.
 */
int drain_command(struct admin *admin, const char *order, int socket_fd, json_t **result,
                  struct error *error);
