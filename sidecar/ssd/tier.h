/* What the files that face the store share. For the control thread, once it runs. */
#pragma once

#include "sidecar/ssd/ssd.h"

void ssd_tier_init(struct ssd *ssd, uint64_t pool_bytes);

struct ssd_ring_setup ssd_ring_setup(struct ssd *ssd, uint32_t number, int64_t io_timeout_ns);

/* ---- erasing.c ---- */

/* False if memory ran out. */
bool ssd_erasing_init(struct ssd *ssd, const struct erasure_list *erasures);

/* Never a record that is erased or expired, or whose tenant is not known. */
bool ssd_find_live(struct ssd *ssd, const struct block_name *name, struct found_record *found);

/* ---- source.c ---- */

void ssd_source_init(struct ssd *ssd);

/* Passes an answered read on to its batch. */
void ssd_end_read(struct ssd *ssd, const struct ssd_job *job);

/* ---- tier.c ---- */

/* NULL while its disk is down or stalled. */
struct holder *ssd_holder_of(struct ssd *ssd, uint32_t ring);

/* NULL if memory ran out. */
struct ssd_job *ssd_job_create(struct ssd_ring *ring, struct ssd_job_spec spec,
                               const struct extent *extents);
