/*
 * A sidecar is healthy while a new engine could attach and be served. A disk or a directory that is
 * down is only a problem in the status. Any thread but the control thread.
 */
#pragma once

#include "sidecar/admin/parts.h"

/*
 * The part of health that a restart would mend: the control thread answers, copies move, and the
 * sockets are there. An error names nothing that the viewer may not see.
 */
int health_check_alive(struct admin *admin, uint32_t viewer, struct error *error);

/* That, and there is room for another client on each socket that the viewer may see. */
int health_check(struct admin *admin, uint32_t viewer, struct error *error);

/* The sidecar's watch over itself, since not every supervisor acts on a failed health check. */
struct health_watch {
    int64_t due_ns;
    int64_t check_pause_ns, check_due_ns;
    int64_t exit_ns; /* NEVER while it is healthy */
};

struct health_watch health_start_watch(const struct admin *admin);

/*
 * When it is due, on the main thread. Restores removed sockets, and feeds systemd's watchdog, or
 * after --stuck-timeout ends the process.
 */
void health_keep_watch(struct admin *admin, struct health_watch *watch);
