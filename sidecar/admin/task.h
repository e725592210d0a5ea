/*
 * Has the control thread run a function for another thread, which gives up if the control thread
 * is stuck. The function then never runs. Work that grows with the clients or the namespaces goes
 * in slices, and the control thread serves its clients between them.
 */
#pragma once

#include "sidecar/admin/parts.h"

typedef void admin_task_function(struct admin *admin, void *argument);

int admin_task_run(struct admin *admin, admin_task_function *function, void *argument,
                   struct error *error);

/* Does a small piece of work, and returns whether more is left. */
typedef bool admin_step_function(struct admin *admin, void *argument);

/* Calls `step` until it returns false. The store may change between any two calls. */
int admin_task_repeat(struct admin *admin, admin_step_function *step, void *argument,
                      struct error *error);

typedef void admin_client_visitor(struct admin *admin, const struct client *client, void *argument);

/*
 * Visits the clients that a viewer may see, oldest first. One that attaches or leaves meanwhile
 * may be left out. Even with no client, it succeeds only if the control thread answers.
 */
int admin_task_visit_clients(struct admin *admin, uint32_t viewer, admin_client_visitor *visit,
                             void *argument, struct error *error);
