/* Gives a part of a copy plan to a copier. For that copier's thread. */
#pragma once

#include "base/cuda/copier.h"
#include "sidecar/copy/gpu.h"

#define GPU_PART_BYTES (64 * MIB) /* about a millisecond on the link */

/* As cuda_copier_flush(). `pool` is the start of the pool's pages. */
CUresult issue_part(struct cuda_copier *copier, char *pool, const struct copy_plan *plan,
                    struct copy_plan_part part, struct cuda_copy_counts *counts);
