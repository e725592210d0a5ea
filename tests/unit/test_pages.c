#include "sidecar/store/store.h"
#include "tests/unit/suites.h"

#define PAGES (3 * SLAB_PAGES)

static struct pages *three_free_slabs(uint32_t zones)
{
    struct pages *pages = pages_create(PAGES, zones);
    for (uint32_t slab = 0; slab < 3; slab++)
        pages_give(pages, (struct extent){slab * SLAB_PAGES, SLAB_PAGES});
    return pages;
}

static bool mark(bool *taken, struct extent extent, bool value)
{
    bool changed = true;
    for (uint32_t page = extent.page; page < extent.page + extent.count; page++) {
        changed &= taken[page] != value;
        taken[page] = value;
    }
    return changed;
}

START_TEST(no_page_is_given_twice_and_freed_pages_merge_again)
{
    static bool taken[PAGES];
    static struct extent held[PAGES];
    uint64_t seed = (uint64_t)_i;
    uint32_t count = 0, used = 0;
    struct pages *pages = three_free_slabs(1 + (uint32_t)_i % 2);
    for (unsigned step = 0; step < 60000 || count > 0; step++) {
        if (step < 60000 && used < PAGES && (count == 0 || random_below(&seed, 5) < 3)) {
            uint32_t want = 1 + random_below(&seed, random_below(&seed, 8) ? 8 : 300);
            struct extent extent = held[count++] = pages_take(pages, want, step);
            if (!extent.count || extent.count > want || !mark(taken, extent, true) ||
                extent.page % SLAB_PAGES + extent.count > SLAB_PAGES)
                ck_abort_msg("step %u took pages that it may not", step);
            used += extent.count;
        } else {
            struct extent *extent = &held[random_below(&seed, count)];
            mark(taken, *extent, false);
            pages_give(pages, *extent);
            used -= extent->count;
            *extent = held[--count];
        }
        if (pages_free(pages) != PAGES - used)
            ck_abort_msg("the count is wrong after step %u", step);
    }
    for (unsigned slab = 0; slab < 3; slab++)
        ck_assert_uint_eq(pages_take(pages, PAGES, 0).count, SLAB_PAGES);
    ck_assert_uint_eq(pages_take(pages, 1, 0).count, 0);
    pages_destroy(pages);
}

START_TEST(a_block_goes_to_its_zone_while_that_has_room)
{
    struct pages *pages = three_free_slabs(2);
    ck_assert_uint_eq(pages_take(pages, SLAB_PAGES - 5, 1).page / SLAB_PAGES, 1);
    ck_assert_uint_eq(pages_take(pages, 5, 0).page / SLAB_PAGES % 2, 0);
    ck_assert_uint_eq(pages_take(pages, 6, 1).page / SLAB_PAGES % 2, 0);
    ck_assert_uint_eq(pages_take(pages, 5, 1).page / SLAB_PAGES, 1);
    pages_destroy(pages);
}

void add_pages_tests(TCase *tests)
{
    tcase_add_loop_test(tests, no_page_is_given_twice_and_freed_pages_merge_again, 0, 4);
    tcase_add_test(tests, a_block_goes_to_its_zone_while_that_has_room);
}
