/*
 * The file that lists this host's erasures, so that they reach a pool file or a disk that was away.
 * docs/formats.md describes it. For one thread at a time. The calls block.
 */
#pragma once

#include <limits.h>

#include "sidecar/store/store.h"

#define ERASURE_LOG_SUFFIX ".erasures"

struct erasure_log {
    char path[PATH_MAX];
    uint32_t count;       /* erasures in the file */
    uint32_t overwritten; /* the era up to which all overwriting has been done */
    uint64_t bytes;       /* that the file has if nobody else touched it; 0 to write it anew */
};

/* A missing file is an empty one. Damaged entries are left out, with a warning. */
int erasure_log_read(struct erasure_log *log, const char *path, struct erasure_list *list,
                     struct error *error);

/* `all` begins with what the file has. Returns once the rest, and `overwritten`, is on the disk. */
int erasure_log_write(struct erasure_log *log, const struct erasure *all, uint32_t count,
                      uint32_t overwritten, struct error *error);
