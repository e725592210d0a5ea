/*
 * Moves records within and between paused rings, a batch at a time. A record is whole and listed
 * in its new place before its old one is given up, so a kill at any point finds one or both.
 */
#pragma once

#include "sidecar/ssd/maintenance.h"

#define MOVES_PER_BATCH 1024

/* A ring that takes part in a resize. */
struct moving_ring {
    struct ssd_ring *ring;
    struct page_map used;
    struct ring_layout target;
    uint64_t limit;      /* where the target's extents end; 0 if the ring is to go */
    uint64_t free_bytes; /* before the limit */
    uint64_t cursor;     /* from which the next hole is looked for */
    bool is_paused;
};

/* Starts zeroed. */
struct mover {
    struct move {
        struct moving_ring *from, *to;
        struct generation_entry *old, *fresh;
    } moves[MOVES_PER_BATCH];
    uint32_t move_count;
    uint64_t bytes;
    /* Changed, and not yet written. */
    struct held_summary {
        struct ssd_ring *ring;
        uint64_t place;
        struct summary summary;
    } summaries[MOVES_PER_BATCH];
    uint32_t summary_count;
};

/*
 * Copies a record into the first hole between `to->cursor` and `end`, and moves the cursor past
 * it. 1 if it did, or if the record was damaged and is gone. 0 if there is no such hole.
 */
int mover_move(struct mover *mover, struct moving_ring *from, struct generation_entry *entry,
               struct moving_ring *to, uint64_t end);

/* Then it must be flushed before the next move. */
bool mover_is_full(const struct mover *mover);

/* Makes the copies the visible ones, and frees the places that they came from. */
int mover_flush(struct mover *mover);
