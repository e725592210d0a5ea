#include "sidecar/copy/plan.h"

#include <errno.h>
#include <inttypes.h>

#define ROW_COST_BYTES 256 /* starting a row takes about as long as copying this much */

/* ---- Checking ---- */

struct checked_shape {
    const struct stored_shape *shape;
    uint64_t stored_end; /* within the block */
    uint64_t copied_bytes;
};

/*
 * Segments and runs pair one to one. A block that was stored in several segments is never read as
 * one, even if the first is long enough: its padding would arrive in place of the others.
 */
static int check_shape(struct checked_shape *checked, const struct stored_shape *shape,
                       const struct group_spec *group, struct error *error)
{
    if (shape->segment_count != group->run_count)
        return FAIL(error, EINVAL, "it is stored in %u segments, and the layout copies %u",
                    shape->segment_count, group->run_count);
    *checked = (struct checked_shape){shape, shape->offset, 0};
    for (uint32_t i = 0; i < group->run_count; i++) {
        uint64_t wanted = run_bytes(&group->runs[i]);
        if (shape->segment_bytes[i] < wanted ||
            __builtin_add_overflow(checked->stored_end, shape->segment_bytes[i],
                                   &checked->stored_end))
            return FAIL(error, EINVAL,
                        "its segment %u holds %" PRIu64 " bytes, and the layout copies %" PRIu64, i,
                        shape->segment_bytes[i], wanted);
        checked->copied_bytes += wanted;
    }
    return 0;
}

static int check_pages(const struct transfer *transfer, const struct transfer_block *block,
                       uint64_t needed_bytes, uint64_t pool_bytes, struct error *error)
{
    if ((uint64_t)block->first_extent + block->extent_count > transfer->extent_count)
        return FAIL(error, EINVAL, "its pages are not listed");
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < block->extent_count; i++) {
        struct extent extent = transfer->extents[block->first_extent + i];
        if (((uint64_t)extent.page + extent.count) * PAGE_BYTES > pool_bytes ||
            extent.page % SLAB_PAGES + (uint64_t)extent.count > SLAB_PAGES)
            return FAIL(error, EINVAL, "its pages leave the pool or cross a slab");
        bytes += extent.count * PAGE_BYTES;
    }
    if (bytes < needed_bytes)
        return FAIL(error, EINVAL,
                    "its pages hold %" PRIu64 " bytes, and its segments end at %" PRIu64, bytes,
                    needed_bytes);
    return 0;
}

static int check_block(struct copy_plan *plan, const struct transfer_block *block,
                       struct checked_shape *shapes, uint64_t pool_bytes, struct error *error)
{
    const struct attach_spec *spec = plan->layout->spec;
    if (block->group >= spec->group_count ||
        block->engine_block >= spec->groups[block->group].block_count)
        return FAIL(error, EINVAL, "the layout has no block %u in group %u", block->engine_block,
                    block->group);
    struct checked_shape *checked = &shapes[block->group];
    if (checked->shape != block->shape) {
        if (check_shape(checked, block->shape, &spec->groups[block->group], error))
            return -EINVAL;
        if (checked->stored_end - block->shape->offset != checked->copied_bytes)
            plan->tight_groups &= ~(UINT64_C(1) << block->group);
    }
    plan->bytes += checked->copied_bytes;
    return check_pages(plan->transfer, block, checked->stored_end, pool_bytes, error);
}

int copy_plan_make(struct copy_plan *plan, const struct layout *layout,
                   const struct transfer *transfer, uint64_t pool_bytes, struct error *error)
{
    struct checked_shape shapes[MAX_GROUPS] = {0};
    struct copy_plan draft = {.layout = layout, .transfer = transfer, .tight_groups = UINT64_MAX};
    for (uint32_t i = 0; i < transfer->block_count; i++) {
        if (check_block(&draft, &transfer->blocks[i], shapes, pool_bytes, error))
            return FAIL(error, EINVAL, "block %u of the copy is refused: %s", i, error->text);
    }
    *plan = draft;
    return 0;
}

/* ---- Cutting ---- */

/* The runs of one group that lie within some layers. */
struct run_range {
    uint32_t first, end;
    uint64_t bytes_before; /* in the runs below `first` */
    uint64_t solid_bytes;  /* of all of them if they are one stretch on both sides, or else 0 */
    uint64_t cost;
};

struct run_ranges {
    uint64_t known; /* a bit per group */
    struct run_range groups[MAX_GROUPS];
};

static uint64_t solid_bytes(const struct run_spec *first, const struct run_spec *end)
{
    uint64_t bytes = 0;
    for (const struct run_spec *run = first; run < end; bytes += run_bytes(run++)) {
        if (!run_is_one_row(run) || run->offset != first->offset + bytes ||
            run->region != first->region || run->block_stride != first->block_stride)
            return 0;
    }
    return bytes;
}

static void find_range(struct run_range *range, const struct copy_plan *plan,
                       const struct copy_plan_part *part, uint32_t g)
{
    *range = (struct run_range){.cost = ROW_COST_BYTES};
    const struct group_spec *group = &plan->layout->spec->groups[g];
    for (; range->end < group->run_count; range->end++) {
        const struct run_spec *run = &group->runs[range->end];
        if (run->layer >= part->end_layer)
            break;
        if (run->layer < part->first_layer) {
            range->first++;
            range->bytes_before += run_bytes(run);
        } else {
            range->cost += run_bytes(run) + (uint64_t)run->repeat * ROW_COST_BYTES;
        }
    }
    if (plan->tight_groups >> g & 1)
        range->solid_bytes = solid_bytes(group->runs + range->first, group->runs + range->end);
}

static inline const struct run_range *range_of(struct run_ranges *ranges,
                                               const struct copy_plan *plan,
                                               const struct copy_plan_part *part, uint32_t g)
{
    if (!(ranges->known >> g & 1))
        find_range(&ranges->groups[g], plan, part, g);
    ranges->known |= UINT64_C(1) << g;
    return &ranges->groups[g];
}

void copy_plan_limit_part(const struct copy_plan *plan, struct copy_plan_part *part, uint64_t bytes)
{
    struct run_ranges ranges;
    ranges.known = 0;
    uint64_t cost = 0;
    uint32_t end = part->first_block;
    while (end < plan->transfer->block_count && cost < bytes)
        cost += range_of(&ranges, plan, part, plan->transfer->blocks[end++].group)->cost;
    part->end_block = end;
}

struct cutter {
    piece_sink *sink;
    void *context;
    /* The place reached in the stored block. */
    const struct extent *next_extent;
    uint64_t pool_offset;
    uint64_t extent_left;
    uint32_t count;
    struct piece pieces[COPY_PLAN_BATCH_PIECES];
};

static inline void use_up(struct cutter *cutter, uint64_t bytes)
{
    cutter->pool_offset += bytes;
    cutter->extent_left -= bytes;
}

/* Moves on by `bytes`, to the start of the next extent if this one is used up. */
static inline void advance(struct cutter *cutter, uint64_t bytes)
{
    while (bytes >= cutter->extent_left) {
        bytes -= cutter->extent_left;
        cutter->pool_offset = cutter->next_extent->page * PAGE_BYTES;
        cutter->extent_left = cutter->next_extent->count * PAGE_BYTES;
        cutter->next_extent++;
    }
    use_up(cutter, bytes);
}

/* A piece of one row at the current place, which the caller may then make longer or taller. */
static inline struct piece *begin_piece(struct cutter *cutter, uint64_t address, uint32_t region)
{
    if (cutter->count == COPY_PLAN_BATCH_PIECES) {
        cutter->sink(cutter->context, cutter->pieces, cutter->count);
        cutter->count = 0;
    }
    struct piece *piece = &cutter->pieces[cutter->count++];
    *piece = (struct piece){cutter->pool_offset, address, .rows = 1, .region = region};
    return piece;
}

/* The last piece if both of its ends are just here, and else a new one. */
static inline struct piece *piece_for_row(struct cutter *cutter, uint64_t address, uint32_t region)
{
    struct piece *last = &cutter->pieces[MAX(cutter->count, 1) - 1];
    bool continues = cutter->count > 0 && last->engine_address + last->bytes == address &&
                     last->pool_offset + last->bytes == cutter->pool_offset && last->rows == 1 &&
                     last->region == region && cutter->pool_offset % SLAB_BYTES != 0;
    return continues ? last : begin_piece(cutter, address, region);
}

static inline void cut_row(struct cutter *cutter, uint64_t address, uint64_t bytes, uint32_t region)
{
    for (uint64_t step; bytes > 0; bytes -= step, address += step) {
        advance(cutter, 0);
        step = MIN(bytes, cutter->extent_left);
        piece_for_row(cutter, address, region)->bytes += step;
        use_up(cutter, step);
    }
}

static void cut_rows(struct cutter *cutter, const struct run_spec *run, uint64_t address)
{
    for (uint32_t left = run->repeat, rows; left > 0; left -= rows) {
        advance(cutter, 0);
        rows = left * run->length <= cutter->extent_left
                   ? left
                   : (uint32_t)MAX(cutter->extent_left / run->length, 1);
        if (rows == 1) {
            cut_row(cutter, address, run->length, run->region);
        } else {
            struct piece *piece = begin_piece(cutter, address, run->region);
            piece->bytes = run->length;
            piece->engine_pitch = run->repeat_stride;
            piece->rows = rows;
            use_up(cutter, run->length * rows);
        }
        address += (uint64_t)run->repeat_stride * rows;
    }
}

static void cut_block(struct cutter *cutter, const struct copy_plan *plan,
                      const struct transfer_block *block, const struct run_range *range)
{
    const struct run_spec *runs = plan->layout->spec->groups[block->group].runs;
    const uint64_t *segment_bytes = block->shape->segment_bytes;
    uint64_t skip = block->shape->offset + range->bytes_before;
    if (!(plan->tight_groups >> block->group & 1)) {
        for (uint32_t i = 0; i < range->first; i++)
            skip += segment_bytes[i] - run_bytes(&runs[i]);
    }
    cutter->next_extent = &plan->transfer->extents[block->first_extent];
    cutter->extent_left = 0;
    for (uint32_t i = range->first; i < range->end; i++) {
        const struct run_spec *run = &runs[i];
        uint64_t address = plan->layout->regions[run->region].address + run->offset +
                           (uint64_t)run->block_stride * block->engine_block;
        advance(cutter, skip);
        if (range->solid_bytes) {
            cut_row(cutter, address, range->solid_bytes, run->region);
            return;
        }
        if (run_is_one_row(run))
            cut_row(cutter, address, run_bytes(run), run->region);
        else
            cut_rows(cutter, run, address);
        skip = segment_bytes[i] - run_bytes(run);
    }
}

void copy_plan_pieces(const struct copy_plan *plan, struct copy_plan_part part, piece_sink *sink,
                      void *context)
{
    struct run_ranges ranges;
    struct cutter cutter; /* not zeroed: both are large, and filled as they are used */
    ranges.known = 0;
    cutter.sink = sink;
    cutter.context = context;
    cutter.count = 0;
    for (uint32_t i = part.first_block; i < part.end_block; i++) {
        const struct transfer_block *block = &plan->transfer->blocks[i];
        cut_block(&cutter, plan, block, range_of(&ranges, plan, &part, block->group));
    }
    if (cutter.count > 0)
        sink(context, cutter.pieces, cutter.count);
}
