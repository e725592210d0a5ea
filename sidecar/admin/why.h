/* The answer to `ipcctl why`: the causes of each instance's misses. */
#pragma once

#include "sidecar/admin/report.h"

/* The question's argument is an instance's name, or empty for all. */
report_function why_report;

/* An object for each cause, even one that never came about. */
json_t *why_list_causes(const struct miss_counts *counts);
