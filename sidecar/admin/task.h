/*
 * Has the control thread run a function for another thread, which gives up if the control thread
 * is stuck. The function then never runs.
 */
#pragma once

#include <jansson.h>

#include "sidecar/sidecar.h"

typedef json_t *errand_function(struct sidecar *sidecar, void *argument);

/* The caller owns the result. */
int errand_run(struct sidecar *sidecar, errand_function *function, void *argument, json_t **result,
               struct error *error);
