/*
 * What needs no GPU: the real planner and copier cut a load of 256 blocks in each axis order, and
 * the calls that they would make are counted.
 */
#include <stdlib.h>

#include "base/json.h"
#include "bench/cuda/gpu.h"
#include "sidecar/copy/cuda/issue.h"

/* Llama-3.1-8B in bf16: layers, engine blocks, heads, and the bytes of a head's 16 tokens. */
enum {
    LAYERS = 32,
    ENGINE_BLOCKS = 4096,
    HEADS = 8,
    HEAD_BYTES = 8192,
    LOADED = 256
};
#define BLOCK_BYTES ((uint64_t)LAYERS * HEADS * HEAD_BYTES)

static uint64_t calls, pieces;

// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static CUresult count_plain(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    calls++, pieces++;
    return CUDA_SUCCESS;
}

static CUresult count_2d(const CUDA_MEMCPY2D *copy, CUstream stream)
{
    calls++, pieces += copy->Height;
    return CUDA_SUCCESS;
}

static CUresult count_batch(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t attribute_count,
                            size_t *failed, CUstream stream)
{
    calls++, pieces += count;
    return CUDA_SUCCESS;
}
#pragma GCC diagnostic pop
// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)

/* Tokens and content stay together in every order, so N and C only ever make a piece longer. */
static void lay_out(struct run_spec *runs, const char *order)
{
    uint64_t strides[128] = {0};
    uint64_t stride = HEAD_BYTES;
    bool heads_inside = strstr(order, "NH") != NULL;
    for (const char *axis = order + strlen(order); axis-- > order;) {
        strides[(int)*axis] = stride;
        stride *= *axis == 'L' ? LAYERS : 1;
        stride *= *axis == 'B' ? ENGINE_BLOCKS : 1;
        stride *= *axis == 'H' ? HEADS : 1;
    }
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        runs[layer] =
            (struct run_spec){.offset = layer * strides['L'],
                              .block_stride = (int64_t)strides['B'],
                              .repeat_stride = heads_inside ? HEAD_BYTES : (int64_t)strides['H'],
                              .length = HEAD_BYTES,
                              .repeat = HEADS,
                              .layer = layer};
}

static void issue_load(struct cuda_copier *copier, const struct layout *layout,
                       const struct transfer *transfer, uint32_t layers_per_part)
{
    struct copy_plan plan;
    struct error error;
    calls = pieces = 0;
    if (copy_plan_make(&plan, layout, transfer, LOADED * BLOCK_BYTES, &error) != 0)
        die("%s", error.text);
    for (uint32_t layer = 0; layer < LAYERS; layer += layers_per_part) {
        struct copy_plan_part part = {0, 0, layer, layer + layers_per_part};
        for (; part.end_block < LOADED; part.first_block = part.end_block) {
            copy_plan_limit_part(&plan, &part, GPU_PART_BYTES);
            issue_part(copier, (char *)PAGE_BYTES, &plan, part, NULL);
        }
    }
}

static json_t *count_load(const struct layout *layout, const struct transfer *transfer,
                          const char *order, bool by_layer)
{
    static const struct cuda counter = {.cuMemcpyHtoDAsync = count_plain,
                                        .cuMemcpy2DAsync = count_2d,
                                        .cuMemcpyBatchAsync = count_batch};
    static const char *const names[] = {[GPU_COPY_BATCH] = "batch_calls",
                                        [GPU_COPY_2D] = "2d_calls",
                                        [GPU_COPY_PLAIN] = "plain_calls"};
    static struct cuda_copier copier = {
        .cuda = &counter, .to_device = true, .max_pitch = INT32_MAX};
    json_t *row = json_pack("{sssb}", "order", order, "by_layer", by_layer);
    for (copier.method = GPU_COPY_BATCH; copier.method <= GPU_COPY_PLAIN; copier.method++) {
        issue_load(&copier, layout, transfer, by_layer ? 1 : LAYERS);
        json_put_count(row, names[copier.method], calls);
    }
    copier.method = GPU_COPY_BATCH;
    struct samples times = {0};
    for (unsigned i = 0; i < 51; i++) {
        int64_t start_ns = clock_now_ns();
        issue_load(&copier, layout, transfer, by_layer ? 1 : LAYERS);
        samples_add(&times, (double)(clock_now_ns() - start_ns));
    }
    double planning_ns = samples_take_median(&times);
    json_put_count(row, "pieces", pieces);
    json_put_count(row, "piece_bytes", LOADED * BLOCK_BYTES / MAX(pieces, 1));
    json_put_seconds(row, "planning_seconds", (int64_t)planning_ns);
    report_number(row, "ns_a_piece", planning_ns / (double)pieces);
    return row;
}

json_t *gpu_count_calls(void)
{
    static const char *const orders[] = {"LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"};
    static struct run_spec runs[LAYERS];
    static uint64_t segments[LAYERS];
    static struct transfer_block blocks[LOADED];
    static struct extent extents[LOADED];
    static struct attach_spec spec = {
        .group_count = 1,
        .groups = {{.block_count = ENGINE_BLOCKS, .run_count = LAYERS, .runs = runs}}};
    static struct stored_shape shape = {0, segments, LAYERS};
    struct region regions[] = {{GIB, ENGINE_BLOCKS * BLOCK_BYTES}};
    struct layout layout = {&spec, regions, LAYERS};
    struct transfer transfer = {blocks, extents, .block_count = LOADED, .extent_count = LOADED};

    uint64_t random = 1;
    uint32_t *scattered = shuffled(ENGINE_BLOCKS, &random);
    for (uint32_t i = 0; i < LOADED; i++) {
        blocks[i] = (struct transfer_block){&shape, 0, scattered[i], i, 1};
        extents[i] =
            (struct extent){i * (uint32_t)(BLOCK_BYTES / PAGE_BYTES), BLOCK_BYTES / PAGE_BYTES};
        segments[i % LAYERS] = BLOCK_BYTES / LAYERS;
    }
    free(scattered);
    json_t *rows = json_array();
    for (size_t i = 0; i < 2 * COUNT_OF(orders); i++) {
        lay_out(runs, orders[i / 2]);
        json_array_append_new(rows, count_load(&layout, &transfer, orders[i / 2], i % 2));
    }
    return rows;
}
