#include <stdlib.h>

#include "sidecar/copy/plan.h"
#include "sidecar/copy/stream.h"
#include "tests/unit/suites.h"

#define POOL_BYTES (2 * SLAB_BYTES)
#define MAX_TEST_RUNS 6
#define ENGINE_BASE (UINT64_C(1) << 40)
#define ENGINE_BYTES (1U << 20)

/* One group in one region, and blocks that are stored in one shape. No memory is behind it. */
static struct run_spec runs[MAX_TEST_RUNS];
static uint64_t segments[MAX_TEST_RUNS];
static struct attach_spec spec = {.group_count = 1, .groups = {{.block_count = 4, .runs = runs}}};
static struct region regions[] = {{ENGINE_BASE, ENGINE_BYTES}, {0}};
static struct layout layout = {&spec, regions};
static struct stored_shape shape = {.segment_bytes = segments};
static struct transfer_block blocks[4];
static struct extent extents[256];
static struct transfer transfer = {blocks, extents};
static struct copy_plan plan;
static struct error error;

static void add_run(struct run_spec run, uint64_t stored_bytes)
{
    runs[spec.groups[0].run_count++] = run;
    segments[shape.segment_count++] = stored_bytes;
}

static void add_block(uint32_t engine_block)
{
    blocks[transfer.block_count++] =
        (struct transfer_block){&shape, 0, engine_block, transfer.extent_count, 0};
}

static void add_extent(uint32_t page, uint32_t count)
{
    extents[transfer.extent_count++] = (struct extent){page, count};
    blocks[transfer.block_count - 1].extent_count++;
}

static void assert_refused(const char *reason)
{
    ck_assert_int_lt(copy_plan_make(&plan, &layout, &transfer, POOL_BYTES, &error), 0);
    ck_assert_contains(error.text, reason);
    ck_assert_ptr_null(plan.transfer);
}

START_TEST(a_stored_segment_shorter_than_the_layouts_is_refused)
{
    add_run((struct run_spec){0, 512, 0, 256, 1}, 256);
    add_run((struct run_spec){4096, 512, 128, 64, 4}, 255);
    add_block(0);
    add_extent(0, 1);
    assert_refused("segment 1 holds 255 bytes, and the layout copies 256");
}

START_TEST(two_segments_are_refused_for_one_copy_even_if_the_first_is_long_enough)
{
    add_run((struct run_spec){0, 512, 0, 512, 1}, 1024);
    segments[shape.segment_count++] = 256;
    add_block(0);
    add_extent(0, 1);
    assert_refused("stored in 2 segments, and the layout copies 1");
}

START_TEST(a_bad_last_block_refuses_the_whole_copy)
{
    static const struct {
        uint32_t engine_block;
        struct extent extent;
        const char *reason;
    } faults[] = {
        {4, {8, 2}, "no block 4"},
        {1, {8, 1}, "its pages hold 4096 bytes"},
        {1, {SLAB_PAGES - 1, 2}, "cross a slab"},
        {1, {2 * SLAB_PAGES, 2}, "leave the pool"},
    };
    add_run((struct run_spec){0, 8192, 0, 8192, 1}, 8192);
    add_block(0);
    add_extent(0, 2);
    add_block(faults[_i].engine_block);
    add_extent(faults[_i].extent.page, faults[_i].extent.count);
    assert_refused(faults[_i].reason);
}

/* For each byte of the engine, 1 + the place in the pool that it is paired with. */
static uint64_t planned[ENGINE_BYTES], expected[ENGINE_BYTES];
static uint32_t piece_count;

static void record(void *unused, const struct piece *pieces, uint32_t count)
{
    (void)unused;
    piece_count += count;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->pool_offset % SLAB_BYTES + piece->bytes * piece->rows > SLAB_BYTES)
            ck_abort_msg("a piece crosses a slab");
        for (uint64_t i = 0; i < piece->bytes * piece->rows; i++) {
            uint64_t row_start = (uint64_t)piece->engine_pitch * (i / piece->bytes);
            planned[piece->engine_address - ENGINE_BASE + row_start + i % piece->bytes] +=
                1 + piece->pool_offset + i;
        }
    }
}

START_TEST(what_is_adjacent_on_both_sides_is_one_piece_up_to_a_slabs_end)
{
    for (uint32_t layer = 0; layer < 4; layer++)
        add_run((struct run_spec){layer * KIB, 4096, 512, 512, 2, 0, layer}, KIB);
    for (uint32_t block = 0; block < 4; block++) {
        add_block(block);
        add_extent(SLAB_PAGES - 3 + block, 1);
    }
    ck_assert_int_eq(copy_plan_make(&plan, &layout, &transfer, POOL_BYTES, &error), 0);
    copy_plan_pieces(&plan, (struct copy_plan_part){0, 4, 0, 4}, record, NULL);
    ck_assert_uint_eq(piece_count, 2);
    ck_assert_uint_eq(plan.bytes, 16 * KIB);
}

static uint64_t pool_offset_of(const struct transfer_block *block, uint64_t offset)
{
    const struct extent *extent = &extents[block->first_extent];
    for (; offset >= extent->count * PAGE_BYTES; extent++)
        offset -= extent->count * PAGE_BYTES;
    return extent->page * PAGE_BYTES + offset;
}

static void pair_byte_by_byte(const struct transfer_block *block)
{
    uint64_t start = shape.offset;
    for (uint32_t r = 0; r < shape.segment_count; start += segments[r++]) {
        const struct run_spec *run = &runs[r];
        for (uint64_t i = 0; i < run_bytes(run); i++)
            expected[run->offset + (uint64_t)run->block_stride * block->engine_block +
                     (uint64_t)run->repeat_stride * (i / run->length) + i % run->length] +=
                1 + pool_offset_of(block, start + i);
    }
}

START_TEST(any_layout_in_any_pages_pairs_every_byte_once)
{
    uint64_t seed = (uint64_t)_i << 32;
    uint64_t bytes = shape.offset = 64 * (uint64_t)random_below(&seed, 100);
    for (uint32_t r = 0, count = 1 + random_below(&seed, MAX_TEST_RUNS); r < count; r++) {
        struct run_spec run = {.length = 1 + random_below(&seed, 3000),
                               .repeat = 1 + random_below(&seed, 5),
                               .layer = r / 2};
        int64_t sign = random_below(&seed, 3) ? 1 : -1;
        run.repeat_stride = sign * ((int64_t)run.length + random_below(&seed, 2));
        run.block_stride = random_below(&seed, 3) ? 16000 : -16000;
        run.offset = 80000 + r * UINT64_C(160000);
        add_run(run, run_bytes(&run) + (_i % 2 ? random_below(&seed, 5000) : 0));
        bytes += segments[r];
    }
    for (uint32_t block = 0, page = SLAB_PAGES - 8; block < 4; block++) {
        add_block(block * 3 % 4);
        for (uint64_t left = divide_up(bytes, PAGE_BYTES), count; left > 0; left -= count) {
            count = page < SLAB_PAGES ? 1 : 1 + random_below(&seed, (uint32_t)left);
            add_extent(page, (uint32_t)count);
            page += (uint32_t)count + random_below(&seed, 2);
        }
        pair_byte_by_byte(&blocks[block]);
    }
    ck_assert_int_eq(copy_plan_make(&plan, &layout, &transfer, POOL_BYTES, &error), 0);
    uint32_t layers_per_part = 1 + random_below(&seed, 3);
    for (uint32_t layer = 0; layer < 3; layer += layers_per_part) {
        struct copy_plan_part part = {0, 0, layer, layer + layers_per_part};
        for (; part.end_block < 4; part.first_block = part.end_block) {
            copy_plan_limit_part(&plan, &part, 1 + random_below(&seed, 30000));
            copy_plan_pieces(&plan, part, record, NULL);
        }
    }
    ck_assert(memcmp(planned, expected, sizeof planned) == 0);
}

START_TEST(the_streaming_copy_is_exact_at_every_alignment)
{
    static unsigned char from[40000], to[40000], wanted[40000];
    uint64_t seed = 3;
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (unsigned char)(1 + random_below(&seed, 255));
    for (unsigned trial = 0; trial < 4000; trial++) {
        size_t bytes = random_below(&seed, trial % 4 ? 700 : 39000);
        size_t source = random_below(&seed, 128), target = random_below(&seed, 128);
        memset(to, 0, sizeof to);
        memcpy((char *)memset(wanted, 0, sizeof wanted) + target, from + source, bytes);
        stream_copy_choose().copy(to + target, from + source, bytes, NULL);
        stream_copy_fence();
        if (memcmp(to, wanted, sizeof to) != 0)
            ck_abort_msg("%zu bytes from %zu to %zu went wrong", bytes, source, target);
    }
}

void add_plan_tests(TCase *tests)
{
    tcase_add_test(tests, a_stored_segment_shorter_than_the_layouts_is_refused);
    tcase_add_test(tests, two_segments_are_refused_for_one_copy_even_if_the_first_is_long_enough);
    tcase_add_loop_test(tests, a_bad_last_block_refuses_the_whole_copy, 0, 4);
    tcase_add_test(tests, what_is_adjacent_on_both_sides_is_one_piece_up_to_a_slabs_end);
    tcase_add_loop_test(tests, any_layout_in_any_pages_pairs_every_byte_once, 0, 60);
    tcase_add_test(tests, the_streaming_copy_is_exact_at_every_alignment);
}
