#include "sidecar/copy/cuda/issue.h"

struct issuing {
    struct cuda_copier *copier;
    char *pool;
};

static void add_pieces(void *context, const struct piece *pieces, uint32_t count)
{
    const struct issuing *issuing = context;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        struct cuda_rows rows = {
            .host = issuing->pool + piece->pool_offset,
            .device = piece->engine_address,
            .bytes = piece->bytes,
            .host_pitch = (int64_t)piece->bytes,
            .device_pitch = piece->engine_pitch,
            .rows = piece->rows,
            .domain = (uint64_t)piece->region << 32 | piece->pool_offset / SLAB_BYTES,
        };
        cuda_copier_add(issuing->copier, &rows);
    }
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver writes through `pool`
CUresult issue_part(struct cuda_copier *copier, char *pool, const struct copy_plan *plan,
                    struct copy_plan_part part, struct cuda_copy_counts *counts)
{
    copy_plan_pieces(plan, part, add_pieces, &(struct issuing){copier, pool});
    return cuda_copier_flush(copier, counts);
}
