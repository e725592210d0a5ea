/* The sidecar's /metrics. Any thread but the control thread. */
#pragma once

#include "sidecar/admin/parts.h"

/* Writes nothing if it fails. */
int metrics_of_sidecar(struct admin *admin, FILE *out, struct error *error);

/* The same as a list of lines, without the comments. The caller owns it, after a failure too. */
int metrics_list_samples(struct admin *admin, json_t **samples, struct error *error);
