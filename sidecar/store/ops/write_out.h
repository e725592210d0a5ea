/*
 * Having the SSD hold an inventory of RAM. Its blocks join the write queue like new ones, the least
 * valuable first, so that the best are those that stay if the SSD is too small. None is written
 * twice. For the control thread.
 */
#pragma once

#include "sidecar/store/ops/inventory.h"
#include "sidecar/store/ops/request.h"

/* The caller zeroes it, and sets the inventory. */
struct write_out {
    struct inventory *inventory;
    uint64_t stuck_writes;  /* at disks that are down; the caller keeps it current */
    uint64_t failed_writes; /* of the failed items; the SSD has written over the others again */
    uint32_t pass;
    uint32_t surveyed;                 /* items, before the first pass */
    uint32_t queued, settled, checked; /* items of this pass, from the end */
    bool needs_pass;
};

/* STEP_WAIT while it waits for the SSD. In the end no item is pending or under way. */
enum step store_write_out(struct store *store, struct write_out *out);
