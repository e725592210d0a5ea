/* Doctor's checks for a bug report: kvringd runs them while ipcctl goes on. For the main thread. */
#pragma once

#include <sys/types.h>

#include "shmipc/ipcctl/ipcctl.h"

struct checks {
    pid_t pid;
    int output_fd;
    int64_t deadline_ns;
};

/* `options` are for kvringd. After success the caller calls checks_finish(). */
int checks_start(struct checks *checks, const struct settings *settings, char **options,
                 unsigned option_count, struct error *error);

/* Waits for the findings, at most half a minute from the start. The caller owns them. */
int checks_finish(struct checks *checks, json_t **findings, struct error *error);
