/* What ssd.c needs of tier.c. */
#pragma once

#include "sidecar/ssd/ssd.h"

void ssd_tier_init(struct ssd *ssd, uint64_t pool_bytes);

/* On a ring's thread: sends a finished job back to the store, which frees it. */
void ssd_answer(struct ssd_job *job);

void ssd_source_init(struct ssd *ssd);

/* NULL if memory ran out, or if the record is larger than the ring. */
struct ssd_job *ssd_job_create(struct ssd_ring *ring, struct ssd_order order,
                               const struct extent *extents);
