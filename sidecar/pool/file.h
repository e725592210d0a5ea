/*
 * The pool as a file on tmpfs or hugetlbfs, which outlives the process: a header, the pages, and
 * the block table. docs/format-pool.md describes it.
 */
#pragma once

#include "sidecar/pool/pool.h"

/*
 * Locks the file, creates, migrates or resizes it, and maps it. One that is not ours, or is of a
 * newer version, is left untouched.
 */
int pool_file_open(struct pool *pool, struct error *error);
