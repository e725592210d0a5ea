/* A resize of all rings together, on the upkeep thread. README.md has its steps. */
#pragma once

#include "sidecar/ssd/mover.h"
#include "sidecar/ssd/ssd.h"

struct resize {
    struct ssd *ssd;
    struct moving_ring rings[MAX_SSD_RINGS];
    uint32_t ring_count;
    struct moving_ring *by_number[MAX_SSD_RINGS]; /* NULL for one that is down */
    struct mover mover;
};

#define FOR_EACH_RING(at, resize)                                                                  \
    for (struct moving_ring * (at) = (resize)->rings;                                              \
         (at) < (resize)->rings + (resize)->ring_count; (at)++)

/* ---- resize.c ---- */

/* Ends by clearing each ring's `is_resizing`, whether or not it succeeded. */
void ssd_resize(struct ssd *ssd);

/* Lets the rings hear of erasures. They are paused again afterwards. */
int resize_yield(struct resize *resize);

/* Gives the ring extents up to its target's end, and `spare_bytes` of them after all that it has.
 */
int resize_widen(struct moving_ring *moving, uint64_t spare_bytes);

/* ---- packing.c ---- */

/* Hides the oldest records of each share that has more than it will hold. */
int packing_shed_excess(struct resize *resize);

/* Leaves every visible record before the limit of a ring of its share. */
int packing_run(struct resize *resize);
