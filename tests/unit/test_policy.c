#include "base/clock.h"
#include "sidecar/store/policy/write_limit.h"
#include "tests/unit/store_rig.h"
#include "tests/unit/suites.h"

#define HOURS 24
#define MINUTES_A_DAY (HOURS * 60)

static bool offer(struct write_limit *limit, float gain, uint64_t bytes)
{
    bool is_written = write_limit_admits(limit, gain, bytes) && write_limit_has_room(limit, bytes);
    write_limit_note_offer(limit, gain, bytes);
    if (is_written)
        write_limit_spend(limit, bytes);
    return is_written;
}

/* Three times the limit is offered, in bursts, with gains spread evenly. */
START_TEST(no_day_exceeds_the_write_limit_and_it_goes_to_the_best_writes)
{
    static uint64_t by_minute[3 * MINUTES_A_DAY];
    struct write_limit limit = {.daily_bytes = MINUTES_A_DAY * 10 * MIB};
    uint64_t seed = (uint64_t)_i, day = 0, best = 0, all = 0;
    for (unsigned minute = 0; minute < COUNT_OF(by_minute); minute++) {
        write_limit_set_time(&limit, minute * MINUTE);
        by_minute[minute] = 0;
        for (uint32_t count = random_below(&seed, 61); count > 0; count--) {
            uint32_t percent = random_below(&seed, 100);
            bool is_written = offer(&limit, (float)percent / 100, MIB);
            by_minute[minute] += is_written * MIB;
            best += is_written && percent >= 60;
            all += is_written;
        }
        day += by_minute[minute] - (minute < MINUTES_A_DAY ? 0 : by_minute[minute - MINUTES_A_DAY]);
        ck_assert_uint_le(day, limit.daily_bytes);
    }
    ck_assert_uint_gt(day, limit.daily_bytes / 10 * 9);
    ck_assert_uint_gt(best, all / 10 * 9);
    ck_assert_uint_gt(write_limit_daily_rate(&limit), limit.daily_bytes / 10 * 8);
    ck_assert_uint_lt(write_limit_daily_rate(&limit), limit.daily_bytes / 10 * 11);
    write_limit_set_time(&limit, limit.now_ns + 60 * MINUTE);
    ck_assert_uint_eq(write_limit_daily_rate(&limit), 0);
}

START_TEST(a_host_below_its_write_limit_loses_no_write)
{
    struct write_limit limit = {.daily_bytes = MINUTES_A_DAY * 10 * MIB};
    uint64_t seed = 1;
    for (unsigned i = 0; i < 8 * MINUTES_A_DAY; i++) {
        write_limit_set_time(&limit, i / 8 * MINUTE);
        ck_assert(offer(&limit, (float)random_below(&seed, 100) / 100, MIB));
    }
}

/* Misses are turns too, so they push the others out of the ring of turns. */
START_TEST(blocks_of_forgotten_turns_still_hit_and_go_oldest_first)
{
    struct rig rig;
    rig_start(&rig, 12);
    struct member *engine = rig_join_plain(&rig, "engine", PAGE_BYTES);
    for (uint32_t chain = 1; chain <= 3; chain++)
        ck_assert_uint_eq(rig_save(&rig, engine, chain, 0, 4), 4);
    for (uint32_t i = 0; i < 40000; i++)
        rig_hit(&rig, engine, 9, 1);
    ck_assert_uint_eq(rig_hit(&rig, engine, 1, 4), 4);
    ck_assert_uint_eq(rig_save(&rig, engine, 4, 0, 6), 6);
    const uint32_t hits[] = {4, 0, 2, 4};
    for (uint32_t chain = 1; chain <= 4; chain++)
        ck_assert_uint_eq(rig_hit(&rig, engine, chain, 4), hits[chain - 1]);
    store_leave(rig.store, engine);
    rig_stop(&rig);
}

void add_policy_tests(TCase *tests)
{
    tcase_add_loop_test(tests, no_day_exceeds_the_write_limit_and_it_goes_to_the_best_writes, 1, 4);
    tcase_add_test(tests, a_host_below_its_write_limit_loses_no_write);
    tcase_add_test(tests, blocks_of_forgotten_turns_still_hit_and_go_oldest_first);
}
