/* The verbs and the read scheduler, over a source that reads one block at a time. */
#include <stdlib.h>

#include "tests/unit/memory_source.h"
#include "tests/unit/store_rig.h"
#include "tests/unit/test_sources.h"

#define BLOCK_PAGES 8
#define BLOCK_BYTES (BLOCK_PAGES * PAGE_BYTES)
#define POOL_BLOCKS 400
#define DEPTH_BLOCKS 8 /* the least that a holder is given: 256 KiB */
#define BLOCK_NS (10 * MILLISECOND)
#define CHAINS 8

static struct rig rig;
static struct memory_source memory;
static struct member *member;
static struct rig_request *running[CHAINS]; /* by chain */
static struct request ended[CHAINS];
static uint32_t reads_of[CHAINS], reads;

static struct read_speed slow_speed(const struct holder *holder, int64_t now_ns)
{
    (void)holder, (void)now_ns;
    return (struct read_speed){.bytes_per_ns = (double)BLOCK_BYTES / (double)BLOCK_NS};
}

static void start(void)
{
    static const struct tenant_config tenants[] = {{"first"}, {"second"}};
    memory_source_init(&memory, malloc(POOL_BLOCKS * BLOCK_BYTES));
    memory.source.estimate = slow_speed;
    rig_start(&rig, POOL_BLOCKS * BLOCK_PAGES);
    rig.config.sources[0] = &memory.source;
    rig.config.tenants = tenants;
    rig.config.tenant_count = COUNT_OF(tenants);
    rig_reopen(&rig);
    member = rig_join_plain(&rig, "engine", BLOCK_BYTES);
    reads = 0;
    memset(reads_of, 0, sizeof reads_of);
}

static uint8_t page_byte(struct key key, uint32_t page)
{
    return (uint8_t)(key.low + page);
}

static void put(const struct member *of, uint64_t chain, uint32_t count)
{
    struct instance_view view = store_view_member(of).instance;
    for (uint32_t g = 0; g < view.geometry->group_count; g++) {
        for (uint32_t i = 0; i < count; i++) {
            struct block_name name = {view.namespace_id, g, rig_key(chain, i)};
            uint8_t *bytes = memory_source_add(&memory, name, view.geometry->groups[g].pages);
            for (uint32_t page = 0; page < BLOCK_PAGES; page++)
                memset(bytes + page * PAGE_BYTES, page_byte(name.key, page), PAGE_BYTES);
        }
    }
}

/* Steps every request until all wait. Leases are kept until their member leaves. */
static void settle(void)
{
    uint64_t changes;
    do {
        changes = store_changes(rig.store);
        rig_pass_time(&rig, 0);
        for (uint32_t chain = 0; chain < CHAINS; chain++) {
            if (!running[chain] || rig_advance(&rig, running[chain]) != STEP_DONE)
                continue;
            ended[chain] = running[chain]->request;
            rig_free(running[chain]);
            running[chain] = NULL;
        }
    } while (changes != store_changes(rig.store));
}

static struct request *begin(enum step (*verb)(struct store *, struct request *, int *),
                             struct member *by, uint32_t chain, uint32_t count)
{
    running[chain] = rig_request(verb, by, chain, 0, count);
    return &running[chain]->request;
}

static bool read_one(void)
{
    struct key key;
    settle();
    rig.now_ns += BLOCK_NS;
    bool has_read = memory_source_read_one(&memory, &key);
    if (has_read)
        reads++, reads_of[key.high >> 32]++;
    settle();
    return has_read;
}

static void read_some(uint32_t count)
{
    while (count--)
        ck_assert(read_one());
}

static struct request finish(uint32_t chain)
{
    settle();
    while (running[chain])
        ck_assert_msg(read_one() || !running[chain], "a request waits, and nothing is being read");
    return ended[chain];
}

static void stop(void)
{
    for (uint32_t chain = 0; chain < CHAINS; chain++)
        finish(chain);
    while (read_one())
        continue;
    store_leave(rig.store, member);
    rig_stop(&rig);
    memory_source_free(&memory);
    free(memory.pool);
}

static void check_bytes(uint32_t chain, struct request hit)
{
    struct rig_request *load = rig_request(store_load, member, chain, 0, hit.count);
    load->request.lease = hit.lease;
    ck_assert_int_eq(rig_advance(&rig, load), STEP_COPY);
    const struct transfer *transfer = &load->request.transfer;
    ck_assert_uint_eq(transfer->block_count, hit.count);
    for (uint32_t i = 0; i < hit.count; i++) {
        const struct extent *extent = &transfer->extents[transfer->blocks[i].first_extent];
        for (uint32_t page = 0; page < BLOCK_PAGES; extent++) {
            for (uint32_t at = extent->page; at < extent->page + extent->count; at++)
                ck_assert_uint_eq(memory.pool[at * PAGE_BYTES],
                                  page_byte(load->keys[i + 1], page++));
        }
    }
    rig_finish(&rig, load);
}

START_TEST(a_source_of_one_file_serves_probe_prefetch_and_lookup)
{
    start();
    put(member, 1, 30);
    begin(store_probe, member, 1, 40);
    struct request probe = finish(1);
    ck_assert_uint_eq(probe.count, 30);
    ck_assert_uint_eq(probe.probe.ram_count, 0);
    ck_assert_uint_eq(probe.probe.pages[HIT_SSD], 30 * BLOCK_PAGES);
    ck_assert_int_le(llabs(probe.probe.expected_ns - 30 * BLOCK_NS), 1);
    ck_assert(!read_one());

    begin(store_prefetch, member, 1, 10);
    ck_assert_uint_eq(finish(1).count, 10);
    ck_assert_uint_eq(store_stats(rig.store).pins, 0);

    begin(store_lookup, member, 1, 40);
    ck_assert_uint_eq(finish(1).count, 30);
    ck_assert_uint_eq(reads, 30);
    check_bytes(1, ended[1]);
    stop();
}
END_TEST

START_TEST(a_small_lookup_waits_for_what_is_in_flight_and_not_for_a_large_one)
{
    start();
    put(member, 1, 200);
    put(member, 2, 4);
    begin(store_lookup, member, 1, 200);
    read_some(20);
    ck_assert_uint_le(store_stats(rig.store).ssd_pending_reads, DEPTH_BLOCKS);
    begin(store_lookup, member, 2, 4);
    ck_assert_uint_eq(finish(2).count, 4);
    ck_assert_uint_le(reads_of[1], 20 + 2 * DEPTH_BLOCKS);
    ck_assert_uint_eq(finish(1).count, 200);
    stop();
}
END_TEST

START_TEST(a_tenant_with_one_lookup_reads_as_much_as_a_tenant_with_six)
{
    start();
    struct member *other =
        rig_join(&rig, (struct rig_engine){"other", .groups = {{1, 0, BLOCK_BYTES}}, .tenant = 1});
    for (uint32_t chain = 1; chain <= 7; chain++) {
        put(chain == 7 ? other : member, chain, 40);
        begin(store_lookup, chain == 7 ? other : member, chain, 40);
    }
    ck_assert_uint_eq(finish(7).count, 40);
    ck_assert_uint_le(reads, 2 * 40 + 2 * DEPTH_BLOCKS);
    for (uint32_t chain = 1; chain <= 6; chain++)
        ck_assert_uint_gt(reads_of[chain], 0);
    store_leave(rig.store, other);
    stop();
}
END_TEST

START_TEST(a_prefetch_starts_no_read_while_a_lookup_waits)
{
    start();
    put(member, 1, 60);
    put(member, 2, 60);
    begin(store_prefetch, member, 1, 60);
    settle();
    begin(store_lookup, member, 2, 60);
    ck_assert_uint_eq(finish(2).count, 60);
    ck_assert_uint_le(reads_of[1], DEPTH_BLOCKS / 2);
    ck_assert_uint_eq(finish(1).count, 60);
    stop();
}
END_TEST

START_TEST(a_prefetch_gives_its_room_to_a_lookup)
{
    start();
    put(member, 1, 270);
    put(member, 2, 270);
    begin(store_prefetch, member, 1, 270);
    read_some(250);
    begin(store_lookup, member, 2, 270);
    ck_assert_uint_eq(finish(2).count, 270);
    ck_assert_uint_lt(finish(1).count, 270);
    stop();
}
END_TEST

START_TEST(a_lookup_shares_the_reads_of_a_prefetch_that_is_then_cancelled)
{
    start();
    put(member, 1, 30);
    running[2] = rig_request(store_prefetch, member, 1, 0, 30);
    read_some(5);
    begin(store_lookup, member, 1, 30);
    read_some(1);
    running[2]->request.is_cancelled = true;
    ck_assert_int_eq(finish(2).outcome, OUTCOME_CANCELLED);
    ck_assert_uint_eq(finish(1).count, 30);
    ck_assert_uint_eq(reads, 30);
    check_bytes(1, ended[1]);
    stop();
}
END_TEST

START_TEST(nothing_more_is_read_for_a_lookup_that_is_cancelled_or_late_and_what_came_stays)
{
    start();
    put(member, 1, 100);
    struct request *lookup = begin(store_lookup, member, 1, 100);
    lookup->deadline_ns = _i ? 20 * BLOCK_NS : NEVER;
    read_some(20);
    if (!_i)
        lookup->is_cancelled = true;
    ck_assert_uint_eq(finish(1).count, _i ? 20 : 0);
    ck_assert(!read_one());
    begin(store_probe, member, 1, 100);
    ck_assert_uint_eq(finish(1).probe.ram_count, 20);
    stop();
}
END_TEST

START_TEST(hits_of_twice_the_pool_get_leading_parts_and_leave_room_for_saves)
{
    start();
    for (uint32_t chain = 1; chain <= 3; chain++) {
        put(member, chain, 2 * POOL_BLOCKS);
        begin(store_lookup, member, chain, 2 * POOL_BLOCKS);
    }
    for (uint32_t saves = 0; read_one(); saves++)
        ck_assert_uint_eq(rig_save(&rig, member, CHAINS + saves, 0, POOL_BLOCKS / 8),
                          POOL_BLOCKS / 8);
    for (uint32_t chain = 1; chain <= 3; chain++) {
        ck_assert_uint_ge(finish(chain).count, POOL_BLOCKS / 5);
        check_bytes(chain, ended[chain]);
    }
    stop();
}
END_TEST

/* By room if _i is 0, and else by time. */
START_TEST(a_window_group_has_its_window_wherever_a_hit_is_cut)
{
    start();
    struct member *hybrid = rig_join(
        &rig, (struct rig_engine){"hybrid", .groups = {{1, 0, BLOCK_BYTES}, {1, 4, BLOCK_BYTES}}});
    put(hybrid, 1, 2 * POOL_BLOCKS);
    uint32_t affordable = _i ? 25 * (uint32_t)_i : POOL_BLOCKS * 7 / 10;
    begin(store_lookup, hybrid, 1, 2 * POOL_BLOCKS)->deadline_ns =
        _i ? affordable * BLOCK_NS : NEVER;
    ck_assert_uint_ge(finish(1).count, affordable / 3);
    store_leave(rig.store, hybrid);
    stop();
}
END_TEST

/* The window that it falls back on is one at a checkpoint if _i is 0, and else one in RAM. */
START_TEST(a_large_hit_keeps_room_for_its_last_window_and_reads_nothing_in_vain)
{
    const uint32_t in_ram = _i ? 64 : 0, window_blocks = _i ? 60 : 30;
    start();
    struct member *hybrid = rig_join(
        &rig, (struct rig_engine){
                  "hybrid", .groups = {{1, 0, BLOCK_BYTES}, {1, 1, window_blocks * BLOCK_BYTES}}});
    put(hybrid, 1, POOL_BLOCKS * 3 / 4);
    begin(store_prefetch, hybrid, 1, in_ram);
    finish(1);
    begin(store_lookup, hybrid, 1, POOL_BLOCKS * 3 / 4);
    uint32_t hit = finish(1).count;
    ck_assert_uint_eq(hit, POOL_BLOCKS * 7 / 10 - 2 * window_blocks);
    ck_assert_uint_eq(reads, hit + 2);
    store_leave(rig.store, hybrid);
    stop();
}
END_TEST

/* The block is not yet asked for, in flight, or first among those in flight. */
START_TEST(a_stalled_save_of_a_block_does_not_cut_the_hit_that_reads_it)
{
    static const uint32_t reads_before[] = {0, 12, 15};
    start();
    put(member, 1, 30);
    begin(store_lookup, member, 1, 30);
    read_some(reads_before[_i]);
    struct rig_request *save = rig_request(store_save, member, 1, 15, 1);
    ck_assert_int_eq(rig_advance(&rig, save), STEP_COPY);
    ck_assert_uint_eq(finish(1).count, 30);
    check_bytes(1, ended[1]);
    ck_assert_uint_eq(rig_finish(&rig, save).count, 1);
    ck_assert_uint_eq(store_stats(rig.store).blocks, 30);
    stop();
}
END_TEST

void add_read_tests(TCase *tests)
{
    tcase_add_test(tests, a_source_of_one_file_serves_probe_prefetch_and_lookup);
    tcase_add_test(tests, a_small_lookup_waits_for_what_is_in_flight_and_not_for_a_large_one);
    tcase_add_test(tests, a_tenant_with_one_lookup_reads_as_much_as_a_tenant_with_six);
    tcase_add_test(tests, a_prefetch_starts_no_read_while_a_lookup_waits);
    tcase_add_test(tests, a_prefetch_gives_its_room_to_a_lookup);
    tcase_add_test(tests, a_lookup_shares_the_reads_of_a_prefetch_that_is_then_cancelled);
    tcase_add_loop_test(
        tests, nothing_more_is_read_for_a_lookup_that_is_cancelled_or_late_and_what_came_stays, 0,
        2);
    tcase_add_test(tests, hits_of_twice_the_pool_get_leading_parts_and_leave_room_for_saves);
    tcase_add_loop_test(tests, a_window_group_has_its_window_wherever_a_hit_is_cut, 0, 9);
    tcase_add_loop_test(tests, a_large_hit_keeps_room_for_its_last_window_and_reads_nothing_in_vain,
                        0, 2);
    tcase_add_loop_test(tests, a_stalled_save_of_a_block_does_not_cut_the_hit_that_reads_it, 0, 3);
    add_source_tests(tests);
    add_plan_choice_tests(tests);
}
