/*
 * The tier to which the store writes its blocks: the SSD. It reads them back through a source.
 * The store calls these on its own thread, so none may block.
 */
#pragma once

#include "sidecar/store/reads/reads.h"

#define ANNOUNCED_PER_STEP 1024

struct store;

/* One copy of a block: where it lies, and a position that is never given to a later copy. */
struct generation {
    uint32_t ring;
    uint64_t begin;
};

struct tier_copy {
    struct generation generation;
    uint32_t pages;
    uint32_t age_ticks;    /* of SSD_CLOCK_TICKS */
    struct holder *holder; /* NULL while its disk is down or stalled */
    bool has_annex;
};

struct tier_write {
    uint32_t block;
    struct block_name name;
    const char *tenant, *label; /* of its namespace; only for the call */
    struct block_stamp stamp;
    struct block_shape shape;     /* its segments are NULL, or live as long as the pin */
    const struct extent *extents; /* only for the call */
    uint32_t extent_count;
    const struct generation *replaces; /* may be NULL */
    struct key parent;
    struct annex annex; /* only for the call */
};

enum tier_room {
    TIER_READY,
    TIER_BUSY,
    TIER_DOWN,
};

/* The part of the tier that a tenant writes to. */
struct tier_share {
    uint64_t bytes, free_bytes;
    uint32_t clock;       /* as that of the whole tier; 0 to go by that one */
    uint64_t slack_bytes; /* so much can be free although the tier is full */
};

struct tier {
    bool (*find)(struct tier *tier, const struct block_name *name, struct tier_copy *copy);
    enum tier_room (*room_to_write)(struct tier *tier, const char *tenant);
    /* If it is taken, the block is pinned until store_write_done(). */
    bool (*write)(struct tier *tier, const struct tier_write *write);
    uint32_t (*clock)(struct tier *tier); /* starts at 1 */
    /* Has a step's worth of its blocks reported as changed. True until all have been. */
    bool (*announce)(struct tier *tier, bool from_start);
    /* Says whose a block is. A copy that does not know its tenant is not found. May be NULL. */
    void (*claim)(struct tier *tier, const struct block_name *name, const char *tenant);
    struct tier_share (*share)(struct tier *tier,
                               const char *tenant); /* may be NULL without peers */
};

void store_write_done(struct store *store, uint32_t block, bool succeeded);

/* Nothing more goes to the tier. What it has taken is still answered. */
void store_forget_tier(struct store *store);
