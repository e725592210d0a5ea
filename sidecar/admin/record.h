/*
 * `ipcctl record`, on its connection's thread. A recording lasts as long as that connection, and
 * each further command on it fetches some lines. So a reader that stalls holds no thread up.
 */
#pragma once

#include "sidecar/admin/report.h"

/* The argument is the number of lookups to record, or 0. The caller sends the last answer. */
int record_command(struct admin *admin, const struct question *question, int socket_fd,
                   json_t **result, struct error *error);
