/* Sends JSON to ipcctl, on its connection's thread. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "base/clock.h"
#include "base/error.h"

#define ANSWER_SEND_NS (5 * SECOND)

/* The caller keeps `result`, and the descriptors that go with it. */
int answer_send(int socket_fd, const json_t *result, int *fds, uint32_t fd_count,
                int64_t timeout_ns, struct error *error);
