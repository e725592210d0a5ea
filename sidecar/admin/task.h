/*
 * Has the control thread run a function for another thread, which gives up if the control thread
 * is stuck. The function then never runs.
 */
#pragma once

#include <jansson.h>

#include "sidecar/admin/parts.h"

typedef json_t *admin_task_function(struct admin *admin, void *argument);

/* The caller owns the result. */
int admin_task_run(struct admin *admin, admin_task_function *function, void *argument,
                   json_t **result, struct error *error);
