/* The commands that change the cache. They block, so the control thread must not call them. */
#pragma once

#include "sidecar/admin/task.h"

/* Waits until every block that is due to be written to the SSD is there, or its disk is down. */
int action_flush(struct admin *admin, int64_t deadline_ns, struct error *error);

/* For when saves have ended. It gives up once no write has ended for so long. */
int action_flush_while_it_moves(struct admin *admin, int64_t stall_ns, struct error *error);

/* Flushes, then evicts every block that is not in use. The caller owns each result. */
int action_evict(struct admin *admin, int64_t deadline_ns, json_t **result, struct error *error);
