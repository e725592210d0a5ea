/* The answer to `ipcctl trace`. Any thread but the control thread. */
#pragma once

#include "sidecar/admin/report.h"

/* The argument is the `next` of the last answer, or empty. The caller owns the result. */
int trace_report(struct admin *admin, const struct question *question, json_t **result,
                 struct error *error);
