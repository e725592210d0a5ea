#include "tests/unit/store_rig.h"

static struct rig rig;

static void leave_and_stop(struct member *member)
{
    store_leave(rig.store, member);
    rig_stop(&rig);
}

START_TEST(a_prefix_saved_in_chunks_loses_its_tail_first)
{
    rig_start(&rig, 100);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    for (uint32_t first = 0; first < 100; first += 10)
        ck_assert_uint_eq(rig_save(&rig, engine, 1, first, 10), 10);
    ck_assert_uint_eq(rig_save(&rig, engine, 2, 0, 20), 20);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 100), 80);
    leave_and_stop(engine);
}

START_TEST(chunks_that_pass_each_other_or_lack_their_parent_still_form_one_prefix)
{
    static const uint32_t order[] = {0, 2, 1, 3, 6, 5, 4, 7, 9, 8};
    rig_start(&rig, 100);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        struct rig_request *save = rig_request(store_save, engine, 1, 10 * order[i], 10);
        save->request.parent = _i ? NULL : save->request.parent;
        rig_finish(&rig, save);
    }
    if (_i) { /* the first lookup tells the store what the saves did not */
        rig_hit(&rig, engine, 1, 100);
        rig_save(&rig, engine, 1, 99, 1);
    }
    rig_save(&rig, engine, 2, 0, 20);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 100), 80);
    leave_and_stop(engine);
}

START_TEST(keys_in_a_circle_can_still_be_evicted)
{
    rig_start(&rig, 4);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    rig_save(&rig, engine, 1, 0, 4);
    struct rig_request *circle = rig_request(store_save, engine, 1, 0, 4);
    circle->request.parent = &circle->request.keys[3];
    rig_finish(&rig, circle);
    ck_assert_uint_eq(rig_save(&rig, engine, 2, 0, 4), 4);
    leave_and_stop(engine);
}

START_TEST(all_groups_lose_their_tails_together)
{
    rig_start(&rig, 125);
    struct member *engine =
        rig_join(&rig, (struct rig_engine){"a", .groups = {{1, 0, 8}, {4, 0, 8}}});
    for (uint32_t first = 0; first < 100; first += 4)
        rig_save(&rig, engine, 1, first, 4);
    if (_i)
        rig_hit(&rig, engine, 1, 100);
    rig_save(&rig, engine, 2, 0, 20);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 100), 80);
    leave_and_stop(engine);
}

START_TEST(a_prefix_is_as_recent_as_its_newest_chunk)
{
    rig_start(&rig, 30);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    rig_save(&rig, engine, 1, 0, 10);
    rig_save(&rig, engine, 2, 0, 10);
    rig_save(&rig, engine, 1, 10, 10);
    rig_save(&rig, engine, 3, 0, 10);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 20), 20);
    ck_assert_uint_eq(rig_hit(&rig, engine, 2, 10), 0);
    leave_and_stop(engine);
}

START_TEST(a_million_tokens_saved_block_by_block_take_linear_work)
{
    enum {
        BLOCKS = 62500
    };
    rig_start(&rig, BLOCKS);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    for (uint32_t first = 0; first < BLOCKS; first++)
        rig_save(&rig, engine, 1, first, 1);
    for (uint32_t first = 0; first < 12500; first++)
        rig_save(&rig, engine, 2, first, 1);
    ck_assert_int_lt(rig.budget_spent, 12 * (BLOCKS + 12500));
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, BLOCKS), 50000);
    leave_and_stop(engine);
}

START_TEST(a_save_larger_than_the_pool_keeps_a_leading_part)
{
    uint32_t chunk = _i ? 10 : 200;
    rig_start(&rig, 55);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    uint32_t stored = 0;
    for (uint32_t first = 0; first < 200; first += chunk)
        stored += rig_save(&rig, engine, 1, first, chunk);
    ck_assert_uint_eq(stored, 55);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 200), 55);
    ck_assert_uint_gt(store_stats(rig.store).dropped_saves, 0);

    struct member *huge = rig_join_plain(&rig, "b", 56 * PAGE_BYTES);
    ck_assert_uint_eq(rig_save(&rig, huge, 1, 0, 1), 0);
    ck_assert_uint_eq(store_stats(rig.store).evicted_blocks, 0);
    store_leave(rig.store, huge);
    leave_and_stop(engine);
}

START_TEST(memory_freed_by_small_blocks_serves_large_ones)
{
    enum {
        SMALL = 16384,
        LARGE_BYTES = 3098112,
        LARGE = 1000
    };
    rig_start(&rig, SMALL * 16);
    struct member *small = rig_join_plain(&rig, "small", 64 * KIB);
    struct member *large = rig_join_plain(&rig, "large", LARGE_BYTES);
    uint64_t seed = 5;
    for (uint32_t i = 0; i < SMALL; i++)
        rig_save(&rig, small, i, 0, 1);
    for (uint32_t i = 0; i < 2 * SMALL; i++)
        rig_hit(&rig, small, random_below(&seed, SMALL), 1);
    for (uint32_t i = 0; i < SMALL; i += 100)
        rig_finish(&rig, rig_request(store_lookup, small, i, 0, 1));

    for (uint32_t i = 1; i <= LARGE; i++) {
        ck_assert_uint_eq(rig_save(&rig, large, i, 0, 1), 1);
        ck_assert_uint_le(store_stats(rig.store).evicted_bytes, (i + 1) * (LARGE_BYTES + 4 * KIB));
    }
    uint64_t useful_bytes = 0;
    for (uint32_t i = 1; i <= LARGE; i++)
        useful_bytes += rig_hit(&rig, large, i, 1) * (uint64_t)LARGE_BYTES;
    ck_assert_uint_gt(useful_bytes, GIB / 100 * 97);
    for (uint32_t i = 0; i < SMALL; i += 100)
        ck_assert_uint_eq(rig_hit(&rig, small, i, 1), 1);
    store_leave(rig.store, small);
    leave_and_stop(large);
}

START_TEST(blocks_of_one_size_never_fragment_the_pool)
{
    rig_start(&rig, 100 * 157 + 31);
    struct member *engine = rig_join_plain(&rig, "a", 157 * PAGE_BYTES);
    uint64_t seed = 6;
    for (uint32_t i = 0; i < 5000; i++) {
        rig_hit(&rig, engine, i - random_below(&seed, 100), 1);
        struct rig_request *save = rig_request(store_save, engine, i + 1, 0, 1);
        ck_assert_int_eq(rig_advance(&rig, save), STEP_COPY);
        ck_assert_uint_eq(save->request.transfer.extent_count, 1);
        rig_finish(&rig, save);
    }
    leave_and_stop(engine);
}

START_TEST(a_block_is_a_miss_until_every_shard_is_stored)
{
    struct member *shards[4];
    rig_start(&rig, 64);
    for (uint32_t i = 0; i < 4; i++) {
        shards[i] = rig_join(&rig, (struct rig_engine){"a", i, 4, {{1, 0, 4096}}});
        ck_assert_uint_eq(rig_save(&rig, shards[0], 9, 0, 1), i == 3); /* sealed by the last */
    }
    for (uint32_t i = 0; i < 3; i++)
        ck_assert_uint_eq(rig_save(&rig, shards[i], 1, 0, 5) + rig_save(&rig, shards[i], 2, 0, 5),
                          10);
    ck_assert_uint_eq(rig_save(&rig, shards[0], 1, 0, 5), 5);
    ck_assert_uint_eq(store_stats(rig.store).duplicate_blocks, 5);
    ck_assert_uint_eq(store_stats(rig.store).used_bytes, 11 * (4 * PAGE_BYTES));
    ck_assert_uint_eq(rig_hit(&rig, shards[0], 1, 5), 0);

    rig_save(&rig, shards[3], 2, 0, 5);
    store_leave(rig.store, shards[3]);
    rig_pass_time(&rig, RIG_TIMEOUT_NS);
    ck_assert_uint_eq(rig_hit(&rig, shards[0], 1, 5), 0);
    ck_assert_uint_eq(rig_hit(&rig, shards[0], 2, 5), 5);
    ck_assert_uint_eq(store_stats(rig.store).used_bytes, 5 * (4 * PAGE_BYTES));
    store_leave(rig.store, shards[1]);
    store_leave(rig.store, shards[2]);
    leave_and_stop(shards[0]);
}

START_TEST(a_second_saver_copies_nothing_and_counts_what_the_first_achieves)
{
    rig_start(&rig, 64);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    struct rig_request *first = rig_request(store_save, engine, 1, 0, 5);
    struct rig_request *second = rig_request(store_save, engine, 1, 0, 5);
    ck_assert_int_eq(rig_advance(&rig, first), STEP_COPY);
    ck_assert_int_eq(rig_advance(&rig, second), STEP_WAIT);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 5), 0);
    first->request.outcome = _i ? OUTCOME_CANCELLED : OUTCOME_DONE;
    uint32_t held = _i ? 0 : 5;
    ck_assert_uint_eq(rig_finish(&rig, first).count, held);
    ck_assert_uint_eq(rig_finish(&rig, second).count, held);
    ck_assert_uint_eq(store_stats(rig.store).used_bytes, held * PAGE_BYTES);
    leave_and_stop(engine);
}

START_TEST(a_started_load_keeps_its_pins_after_its_lease_is_gone)
{
    rig_start(&rig, 10);
    struct member *worker = rig_join_plain(&rig, "a", 4096);
    struct member *scheduler = rig_join(&rig, (struct rig_engine){"a"});
    struct member *stranger = rig_join_plain(&rig, "b", 4096);
    rig_save(&rig, worker, 1, 0, 10);
    uint64_t lease = rig_finish(&rig, rig_request(store_lookup, scheduler, 1, 0, 10)).lease;
    struct rig_request *loads[] = {rig_request(store_load, stranger, 1, 0, 10),
                                   rig_request(store_load, worker, 1, 0, 10),
                                   rig_request(store_load, worker, 1, 0, 10)};
    for (size_t i = 0; i < COUNT_OF(loads); i++)
        loads[i]->request.lease = lease;
    ck_assert_int_eq(rig_finish(&rig, loads[0]).outcome, OUTCOME_UNKNOWN_LEASE);
    store_release(rig.store, stranger, lease);
    ck_assert_int_eq(rig_advance(&rig, loads[1]), STEP_COPY);
    store_leave(rig.store, scheduler);
    ck_assert_int_eq(rig_finish(&rig, loads[2]).outcome, OUTCOME_UNKNOWN_LEASE);
    ck_assert_uint_eq(rig_save(&rig, worker, 2, 0, 1), 0);
    ck_assert_uint_eq(rig_finish(&rig, loads[1]).count, 10);
    ck_assert_uint_eq(rig_save(&rig, worker, 2, 0, 1), 1);
    store_leave(rig.store, stranger);
    leave_and_stop(worker);
}

START_TEST(leases_are_bounded_and_expire_when_unused)
{
    rig_start(&rig, 10);
    struct member *engine = rig_join_plain(&rig, "a", 4096);
    rig_save(&rig, engine, 1, 0, 2);
    for (uint32_t i = 0; i < MAX_LEASES_PER_MEMBER; i++)
        rig_finish(&rig, rig_request(store_lookup, engine, 1, 0, 2));
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 2), 0);
    rig_pass_time(&rig, RIG_TIMEOUT_NS - 1);
    ck_assert_uint_eq(store_stats(rig.store).leases, MAX_LEASES_PER_MEMBER);
    rig_pass_time(&rig, 1);
    ck_assert_uint_eq(store_stats(rig.store).pins, 0);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 2), 2);
    leave_and_stop(engine);
}

START_TEST(the_idlest_namespace_makes_room_for_a_new_one)
{
    rig_start(&rig, 2 * MAX_NAMESPACES);
    for (uint32_t i = 1; i <= MAX_NAMESPACES + 1; i++) {
        struct member *engine = rig_join_plain(&rig, "a", i);
        rig_save(&rig, engine, 1, 0, 1);
        store_leave(rig.store, engine);
    }
    struct member *second = rig_join_plain(&rig, "a", 2);
    ck_assert_uint_eq(rig_hit(&rig, second, 1, 1), 1);
    struct member *first = rig_join_plain(&rig, "b", 1);
    ck_assert_uint_eq(rig_hit(&rig, first, 1, 1), 0);
    store_leave(rig.store, second);
    leave_and_stop(first);
}

START_TEST(the_namespace_id_and_the_key_fold_are_pinned)
{
    rig_start(&rig, 1);
    struct member *engine = rig_join(&rig, (struct rig_engine){"a", .groups = {{4, 2, 100}}});
    ck_assert_str_eq(namespace_id_text(store_view_member(engine).instance.namespace_id).text,
                     "455a8c29f2f4b52225453916ee3b26ce1641a593a312057e3aa181718bfe7c65");
    struct key key;
    key_fold(&key, "12345678", 8, 1);
    ck_assert_uint_eq(key.high, UINT64_C(0x155c340ccffd12dc));
    ck_assert_uint_eq(key.low, UINT64_C(0x2b3f7d2855dc91fc));
    leave_and_stop(engine);
}

void add_store_tests(TCase *tests)
{
    tcase_add_test(tests, a_prefix_saved_in_chunks_loses_its_tail_first);
    tcase_add_loop_test(
        tests, chunks_that_pass_each_other_or_lack_their_parent_still_form_one_prefix, 0, 2);
    tcase_add_test(tests, keys_in_a_circle_can_still_be_evicted);
    tcase_add_loop_test(tests, all_groups_lose_their_tails_together, 0, 2);
    tcase_add_test(tests, a_prefix_is_as_recent_as_its_newest_chunk);
    tcase_add_test(tests, a_million_tokens_saved_block_by_block_take_linear_work);
    tcase_add_loop_test(tests, a_save_larger_than_the_pool_keeps_a_leading_part, 0, 2);
    tcase_add_test(tests, memory_freed_by_small_blocks_serves_large_ones);
    tcase_add_test(tests, blocks_of_one_size_never_fragment_the_pool);
    tcase_add_test(tests, a_block_is_a_miss_until_every_shard_is_stored);
    tcase_add_loop_test(tests, a_second_saver_copies_nothing_and_counts_what_the_first_achieves, 0,
                        2);
    tcase_add_test(tests, a_started_load_keeps_its_pins_after_its_lease_is_gone);
    tcase_add_test(tests, leases_are_bounded_and_expire_when_unused);
    tcase_add_test(tests, the_idlest_namespace_makes_room_for_a_new_one);
    tcase_add_test(tests, the_namespace_id_and_the_key_fold_are_pinned);
}
