/* The sidecar's /metrics. Any thread but the control thread. */
#pragma once

#include "sidecar/admin/parts.h"

/* Writes nothing if it fails. */
int metrics_of_sidecar(struct admin *admin, FILE *out, struct error *error);
