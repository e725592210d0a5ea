/*
 * The one planner of copies between the pool and an engine's memory.
 *
 * copy_plan_make() checks a whole transfer against the layout, and is the only way to get a plan.
 * copy_plan_pieces() then cuts any part of it into the fewest pieces. Neither allocates or moves a
 * byte, and any thread may call them.
 */
#pragma once

#include "sidecar/copy/layout.h"
#include "sidecar/store/store.h"

#define COPY_PLAN_BATCH_PIECES 256

/* `rows` stretches of `bytes`: end to end in the pool, and `engine_pitch` apart in the engine. */
struct piece {
    uint64_t pool_offset;
    uint64_t engine_address;
    uint64_t bytes;
    int64_t engine_pitch;
    uint32_t rows;
    uint32_t region;
};

/* Borrows the layout and the transfer. */
struct copy_plan {
    const struct layout *layout;
    const struct transfer *transfer;
    uint64_t bytes;
    uint64_t tight_groups; /* a bit for each group in which no stored segment is padded */
};

/* Blocks of the transfer and layers of the layout, each from `first` up to `end`. */
struct copy_plan_part {
    uint32_t first_block, end_block;
    uint32_t first_layer, end_layer;
};

/* Takes up to COPY_PLAN_BATCH_PIECES pieces, none of which crosses a slab or a region. */
typedef void piece_sink(void *context, const struct piece *pieces, uint32_t count);

int copy_plan_make(struct copy_plan *plan, const struct layout *layout,
                   const struct transfer *transfer, uint64_t pool_bytes, struct error *error);

void copy_plan_pieces(const struct copy_plan *plan, struct copy_plan_part part, piece_sink *sink,
                      void *context);

/*
 * Sets part->end_block so that the part takes about as long as copying `bytes` in one piece.
 * It holds at least one block.
 */
void copy_plan_limit_part(const struct copy_plan *plan, struct copy_plan_part *part,
                          uint64_t bytes);
