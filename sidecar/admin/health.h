/*
 * Health is whether a restart would help: the control thread answers, and copies move. A disk or a
 * directory that is down is only a problem in the status. Any thread but the control thread.
 */
#pragma once

#include "sidecar/admin/parts.h"

/* The error names no client that the viewer may not see. */
int health_check(struct admin *admin, uint32_t viewer, struct error *error);

/* The sidecar's watch over itself, since not every supervisor acts on a failed health check. */
struct health_watch {
    int64_t pause_ns, due_ns;
    int64_t exit_ns; /* NEVER while it is healthy */
};

struct health_watch health_start_watch(const struct admin *admin);

/* When it is due. Feeds systemd's watchdog, or after --stuck-timeout ends the process. */
void health_keep_watch(struct admin *admin, struct health_watch *watch);
