/*
 * Bringing a pool file to the present format and size. Nothing that the header names is harmed
 * until the header has been switched, so a kill at any point leaves a file that the next start
 * takes further.
 */
#pragma once

#include "sidecar/pool/memory.h"

/* For a file of release 0.1, which is locked. */
int pool_migrate(struct pool *pool, struct pool_file *file, struct error *error);

/* For a file of the present format. Leaves it mapped, in the layout for `pool->page_count`. */
int pool_resize(struct pool *pool, struct pool_file *file, struct error *error);
