/* The live estimate of other sizes, as JSON. For any thread but the control thread. */
#pragma once

#include "sidecar/admin/report.h"

/* What `ipcctl estimate` shows. It first waits until the requests that have ended are counted. */
report_function estimate_report;

/* The totals, with no wait: the arrays "tenants" and "sizes". The caller owns the result. */
json_t *estimate_totals(const struct admin *admin);
