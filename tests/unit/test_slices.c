/* Work on the whole cache goes in slices, and requests are served between them. */
#include "tests/unit/store_rig.h"

#define BLOCKS 100000
#define MIN_SLICES 20

static struct rig rig;

/* One namespace has BLOCKS in one prefix if `is_one_prefix`, and else in short ones. */
static struct member *fill(bool is_one_prefix)
{
    rig_start(&rig, BLOCKS + 10 * MAX_NAMESPACES);
    struct member *member = rig_join_plain(&rig, "large", PAGE_BYTES);
    for (uint32_t first = 0; first < BLOCKS; first += 100)
        rig_save(&rig, member, is_one_prefix ? 1 : 1 + first, is_one_prefix ? first : 0, 100);
    ck_assert_uint_eq(store_stats(rig.store).blocks, BLOCKS);
    return member;
}

/* Checks that the last slice freed only a small part. */
static void check_slice(uint64_t *used_bytes)
{
    uint64_t now = store_stats(rig.store).used_bytes;
    ck_assert_uint_le(*used_bytes - now, BLOCKS / MIN_SLICES * PAGE_BYTES);
    *used_bytes = now;
}

START_TEST(a_drop_holds_at_once_and_frees_its_blocks_in_slices)
{
    struct member *large = fill(_i), *other = rig_join_plain(&rig, "other", PAGE_BYTES / 2);
    rig_save(&rig, other, 1, 0, 5);
    struct namespace_id id = *store_view_member(large).instance.namespace_id;
    uint64_t used_bytes = store_stats(rig.store).used_bytes;
    store_erase(rig.store, &(struct erasure){.kind = ERASE_NAMESPACE, .namespace_id = id});
    for (bool is_first = true; store_swept_era(rig.store) == 0; is_first = false) {
        check_slice(&used_bytes);
        ck_assert_uint_eq(rig_finish(&rig, rig_request(store_lookup, large, 1, 0, 5)).count, 0);
        ck_assert_uint_eq(rig_finish(&rig, rig_request(store_lookup, other, 1, 0, 5)).count, 5);
        if (is_first)
            ck_assert_uint_eq(rig_save(&rig, large, 0, 0, 5), 0);
        store_tick(rig.store, 0);
    }
    check_slice(&used_bytes);
    ck_assert_uint_eq(used_bytes, 5 * PAGE_BYTES);
    ck_assert_uint_eq(rig_save(&rig, large, 1, 0, 5), 5);
    store_leave(rig.store, large);
    store_leave(rig.store, other);
    rig_stop(&rig);
}
END_TEST

START_TEST(the_whole_cache_is_evicted_in_slices)
{
    struct member *member = fill(_i);
    store_leave(rig.store, member);
    uint64_t count = 0, used_bytes = store_stats(rig.store).used_bytes;
    for (bool more = true; more; check_slice(&used_bytes))
        more = store_evict_some(rig.store, &count);
    ck_assert_uint_eq(count, BLOCKS);
    rig_stop(&rig);
}
END_TEST

START_TEST(a_restore_goes_in_slices_and_may_be_stopped_after_any)
{
    struct member *member = fill(_i);
    store_leave(rig.store, member);
    uint32_t slices = 1;
    for (int code = -EAGAIN; code == -EAGAIN; slices += slices / 2 + 1) {
        store_destroy(rig.store);
        rig.store = store_create(&rig.config);
        for (uint32_t i = 0; i < slices && code == -EAGAIN; i++)
            code = store_restore(rig.store);
    }
    ck_assert_uint_gt(slices, 2 * MIN_SLICES);
    ck_assert_uint_eq(store_stats(rig.store).restored_blocks, BLOCKS);
    member = rig_join_plain(&rig, "large", PAGE_BYTES);
    ck_assert_uint_eq(rig_hit(&rig, member, 1, 100), 100);
    store_leave(rig.store, member);
    rig_stop(&rig);
}
END_TEST

START_TEST(a_large_idle_namespace_makes_room_for_a_new_one)
{
    struct member *member = fill(true);
    store_leave(rig.store, member);
    for (uint32_t i = 1; i <= MAX_NAMESPACES; i++) {
        member = rig_join_plain(&rig, "small", i);
        ck_assert_uint_eq(rig_save(&rig, member, 1, 0, 1), 1);
        store_leave(rig.store, member);
    }
    ck_assert_uint_eq(store_stats(rig.store).blocks, MAX_NAMESPACES);
    rig_stop(&rig);
}
END_TEST

void add_slice_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_drop_holds_at_once_and_frees_its_blocks_in_slices, 0, 2);
    tcase_add_loop_test(tests, the_whole_cache_is_evicted_in_slices, 0, 2);
    tcase_add_loop_test(tests, a_restore_goes_in_slices_and_may_be_stopped_after_any, 0, 2);
    tcase_add_test(tests, a_large_idle_namespace_makes_room_for_a_new_one);
}
