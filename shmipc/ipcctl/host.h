/*
 * What the kernel says of this host and of a process, for a bug report. Only listed files are read,
 * and no command line or environment. What cannot be read is left out. The caller owns the results.
 */
#pragma once

#include <jansson.h>
#include <sys/types.h>

json_t *host_describe(void);

/* Needs nothing of the process, which may be frozen. */
json_t *host_describe_process(pid_t pid);
