/* The choice among a disk and three peers of given speeds, on a made-up clock. They move no bytes.
 */
#include "tests/unit/test_sources.h"

#include <stdlib.h>

#include "tests/unit/store_rig.h"

#define BLOCK_BYTES (256 * KIB)
#define POOL_BLOCKS 2000
#define ROUND_TRIP_NS (200 * MICROSECOND)
#define FAST_NS (250 * MICROSECOND) /* for a block: 1 GiB a second */
#define SLOW_NS (100 * FAST_NS)
#define MAX_BATCHES 1024
#define MAX_RUNNING 8

enum {
    FIRST, /* the one that plans name */
    SECOND_PEER,
    THIRD,
    DISK,
    PLACES,
};

/* It holds every key, in one tier or in none, and serves its batches one after another. */
struct place {
    struct holder holder;
    uint8_t tier;
    int64_t block_ns[ON_SSD + 1]; /* by tier */
    int64_t free_ns;
    uint32_t asked_blocks;
};

static struct rig rig;
static struct member *member;
static struct source disk, cluster;
static struct place places[PLACES];
static struct {
    struct read_batch *batch;
    int64_t due_ns;
} flights[MAX_BATCHES];
static uint32_t flight_count;
static struct rig_request *running[MAX_RUNNING];
static struct request ended[MAX_RUNNING];
static uint64_t last_chain;

static void locate(struct source *source, struct source_query *query)
{
    const struct query_group *group = query->groups;
    for (uint32_t at = query->first_key; at < query->end_key; at++) {
        for (uint32_t i = 0; i < PLACES && group->held[at] != IN_RAM; i++) {
            struct place *place = &places[i];
            if (!place->tier || place->holder.source != source)
                continue;
            uint8_t number = source_query_number(query, &place->holder);
            if (source->is_remote)
                *(place->tier == IN_RAM ? &group->choices[at].in_ram
                                        : &group->choices[at].on_ssd) |= 1U << (number - 1);
            if (!group->holders[at] && (!group->held[at] || place->tier == IN_RAM)) {
                group->holders[at] = number;
                group->tiers[at] = place->tier;
            }
        }
    }
    source_located(query);
}

static void send(struct source *source, struct read_batch *batch)
{
    (void)source;
    struct place *place = CONTAINER_OF(batch->holder, struct place, holder);
    place->free_ns = MAX(place->free_ns, rig.now_ns) + batch->count * place->block_ns[place->tier];
    place->asked_blocks += batch->count;
    ck_assert_uint_lt(flight_count, MAX_BATCHES);
    flights[flight_count].batch = batch;
    flights[flight_count++].due_ns = place->free_ns + ROUND_TRIP_NS;
}

static void start(void)
{
    disk = cluster = (struct source){.locate = locate,
                                     .read = send,
                                     .cancel = source_mark_cancelled,
                                     .estimate = source_measured_speed};
    cluster.is_remote = true;
    for (uint32_t i = 0; i < PLACES; i++)
        places[i] = (struct place){{i == DISK ? &disk : &cluster}};
    rig_start(&rig, POOL_BLOCKS * BLOCK_BYTES / PAGE_BYTES);
    rig.config.sources[0] = &disk;
    rig.config.sources[1] = &cluster;
    rig_reopen(&rig);
    member = rig_join_plain(&rig, "engine", BLOCK_BYTES);
    rig_pass_time(&rig, SECOND);
}

static void hold(uint32_t i, uint8_t tier, int64_t block_ns)
{
    places[i].tier = tier;
    places[i].block_ns[tier] = block_ns;
}

/* Steps every request until all wait. Returns when the first of them wants to be woken. */
static int64_t settle(void)
{
    int64_t wake_ns;
    uint64_t changes;
    do {
        changes = store_changes(rig.store);
        wake_ns = NEVER;
        rig_pass_time(&rig, 0);
        for (uint32_t i = 0; i < MAX_RUNNING; i++) {
            if (running[i] && rig_advance(&rig, running[i]) == STEP_DONE) {
                ended[i] = running[i]->request;
                store_release(rig.store, member, ended[i].lease);
                rig_free(running[i]);
                running[i] = NULL;
            }
            wake_ns = running[i] ? MIN(wake_ns, running[i]->request.wake_ns) : wake_ns;
        }
    } while (changes != store_changes(rig.store));
    return wake_ns;
}

/* Goes to the next event, or to `until_ns`. */
static void advance(int64_t until_ns)
{
    uint32_t first = 0;
    for (uint32_t i = 1; i < flight_count; i++)
        first = flights[i].due_ns < flights[first].due_ns ? i : first;
    int64_t next_ns = MIN(flight_count ? flights[first].due_ns : NEVER, until_ns);
    ck_assert_msg(next_ns != NEVER, "a request waits for nothing");
    rig_pass_time(&rig, MAX(next_ns - rig.now_ns, 0));
    if (!flight_count || flights[first].due_ns > rig.now_ns)
        return;
    struct read_batch *batch = flights[first].batch;
    flights[first] = flights[--flight_count];
    source_deliver_leading(batch, batch->count);
}

static void pass_time(int64_t ns)
{
    for (int64_t end_ns = rig.now_ns + ns; rig.now_ns < end_ns;) {
        int64_t wake_ns = settle();
        advance(MIN(wake_ns, end_ns));
    }
    settle();
}

typedef enum step verb(struct store *, struct request *, int *);

static void begin(uint32_t i, verb *step, uint64_t chain, uint32_t count, int64_t timeout_ns)
{
    running[i] = rig_request(step, member, chain, 0, count);
    running[i]->request.deadline_ns = rig.now_ns + timeout_ns;
}

/* Returns how long that took. */
static int64_t finish(uint32_t i)
{
    int64_t began_ns = rig.now_ns;
    for (int64_t wake_ns; wake_ns = settle(), running[i];)
        advance(wake_ns);
    return rig.now_ns - began_ns;
}

/* A new prefix, which must hit whole. Returns how long it took. */
static int64_t fetch(uint32_t count)
{
    for (uint32_t i = 0; i < PLACES; i++)
        places[i].asked_blocks = 0;
    begin(0, store_lookup, ++last_chain, count, MINUTE);
    int64_t ns = finish(0);
    ck_assert_uint_eq(ended[0].count, count);
    return ns;
}

static void warm_up(void)
{
    for (uint32_t i = 0; i < 4; i++) {
        fetch(200);
        pass_time(100 * MILLISECOND);
    }
}

static int64_t probe(uint64_t chain, uint32_t count)
{
    begin(0, store_probe, chain, count, MINUTE);
    finish(0);
    return ended[0].probe.expected_ns;
}

static void stop(void)
{
    for (uint32_t i = 0; i < MAX_RUNNING; i++)
        finish(i);
    while (flight_count)
        advance(NEVER);
    store_leave(rig.store, member);
    rig_stop(&rig);
}

#define assert_near(value, expected, percent)                                                      \
    ck_assert_double_eq_tol((double)(value), (double)(expected),                                   \
                            (double)(expected) * (percent) / 100)

START_TEST(peers_share_a_hit_by_their_rates)
{
    start();
    hold(FIRST, IN_RAM, 4 * FAST_NS);
    hold(SECOND_PEER, IN_RAM, 2 * FAST_NS);
    hold(THIRD, IN_RAM, FAST_NS);
    warm_up();
    assert_near(fetch(700), 400 * FAST_NS, 10);
    for (uint32_t i = FIRST; i <= THIRD; i++)
        assert_near(places[i].asked_blocks, 100 << i, 15);
    stop();
}
END_TEST

START_TEST(what_peers_have_sent_by_the_deadline_is_a_leading_part)
{
    start();
    for (uint32_t i = FIRST; i <= THIRD; i++)
        hold(i, IN_RAM, FAST_NS);
    warm_up();
    begin(0, store_lookup, ++last_chain, 1200, 200 * FAST_NS);
    ck_assert_int_le(finish(0), 200 * FAST_NS);
    assert_near(ended[0].count, 3 * 200, 10);
    stop();
}
END_TEST

/* Each of the three is the slow one in turn, so also the one that plans name. */
START_TEST(a_slow_peer_delays_the_first_hit_a_little_and_later_ones_not_at_all)
{
    start();
    for (uint32_t i = FIRST; i <= THIRD; i++)
        hold(i, IN_RAM, i == (uint32_t)_i ? SLOW_NS : FAST_NS);
    ck_assert_int_lt(fetch(200), 100 * FAST_NS + 30 * MILLISECOND);
    ck_assert_uint_le(places[_i].asked_blocks, 2 * MIB / BLOCK_BYTES);
    uint32_t tried_blocks = 0;
    for (uint32_t i = 0; i < 100; i++) {
        pass_time(100 * MILLISECOND);
        ck_assert_int_lt(fetch(100), 50 * FAST_NS * 6 / 5);
        tried_blocks += places[_i].asked_blocks;
    }
    ck_assert_uint_gt(tried_blocks, 0);
    ck_assert_uint_lt(tried_blocks, 100);
    stop();
}
END_TEST

/* As when another holder has served the hit while this peer was still being connected to. */
START_TEST(a_peer_that_has_sent_nothing_yet_is_still_asked_for_little)
{
    start();
    hold(FIRST, IN_RAM, SLOW_NS);
    begin(0, store_lookup, ++last_chain, 1, MILLISECOND);
    finish(0);
    source_deliver_leading(flights[--flight_count].batch, 0);
    places[FIRST].asked_blocks = 0;
    begin(0, store_lookup, ++last_chain, 100, MINUTE);
    settle();
    ck_assert_uint_eq(places[FIRST].asked_blocks, 2 * MIB / BLOCK_BYTES);
    stop();
}
END_TEST

START_TEST(a_slow_peer_that_recovers_gets_its_share_again)
{
    start();
    hold(FIRST, IN_RAM, SLOW_NS);
    hold(SECOND_PEER, IN_RAM, FAST_NS);
    warm_up();
    hold(FIRST, IN_RAM, FAST_NS);
    pass_time(3 * SECOND);
    warm_up();
    fetch(400);
    assert_near(places[FIRST].asked_blocks, 200, 15);
    stop();
}
END_TEST

/* The other is a peer if _i is 0, and else the disk. */
START_TEST(another_holder_takes_over_from_a_fast_one_that_stalls)
{
    start();
    hold(FIRST, IN_RAM, FAST_NS);
    hold(_i ? DISK : SECOND_PEER, _i ? ON_SSD : IN_RAM, FAST_NS);
    warm_up();
    places[FIRST].free_ns = rig.now_ns + 20 * SECOND;
    ck_assert_int_lt(fetch(200), 200 * FAST_NS + 60 * MILLISECOND);
    ck_assert_int_lt(fetch(200), 200 * FAST_NS * 11 / 10);
    ck_assert_uint_eq(places[FIRST].asked_blocks, 0);
    stop();
}
END_TEST

START_TEST(a_lookup_leaves_the_queue_of_a_peer_that_stalls_with_the_reads_of_another)
{
    start();
    hold(DISK, ON_SSD, 200 * FAST_NS);
    fetch(8);
    places[DISK].tier = 0;
    hold(FIRST, IN_RAM, FAST_NS);
    warm_up();
    places[FIRST].free_ns = rig.now_ns + 20 * SECOND;
    begin(1, store_lookup, ++last_chain, 200, MINUTE);
    settle();
    places[DISK].tier = ON_SSD;
    ck_assert_int_lt(fetch(4), SECOND);
    ck_assert_uint_eq(ended[0].hit_blocks[HIT_SSD], 4);
    stop();
}
END_TEST

/* The disk against a peer's RAM, and against its SSD, with either being the slow one. */
START_TEST(the_order_of_tiers_gives_way_to_measured_speed)
{
    uint32_t slow = _i & 1 ? DISK : FIRST, fast = _i & 1 ? FIRST : DISK;
    start();
    hold(DISK, ON_SSD, slow == DISK ? SLOW_NS : FAST_NS);
    hold(FIRST, _i & 2 ? ON_SSD : IN_RAM, slow == FIRST ? SLOW_NS : FAST_NS);
    warm_up();
    ck_assert_int_lt(fetch(40), 40 * FAST_NS * 6 / 5);
    ck_assert_uint_eq(places[fast].asked_blocks, 40);
    stop();
}
END_TEST

START_TEST(a_peers_slow_ssd_is_not_held_against_its_ram)
{
    start();
    hold(FIRST, IN_RAM, FAST_NS);
    warm_up();
    hold(FIRST, ON_SSD, 20 * FAST_NS);
    warm_up();
    assert_near(probe(++last_chain, 200), 200 * 20 * FAST_NS, 15);
    ck_assert_uint_gt(ended[0].probe.pages[HIT_PEER_SSD], 0);
    hold(FIRST, IN_RAM, FAST_NS);
    assert_near(probe(++last_chain, 200), 200 * FAST_NS, 15);
    stop();
}
END_TEST

/* With _i other lookups at the same peers. */
START_TEST(a_probe_foretells_a_prefetch_from_several_peers_before_and_while_it_runs)
{
    start();
    for (uint32_t i = FIRST; i <= THIRD; i++)
        hold(i, IN_RAM, FAST_NS * (i == THIRD ? 100 : 4));
    warm_up();
    for (uint32_t i = 0; i < (uint32_t)_i; i++)
        begin(2 + i, store_lookup, ++last_chain, 200, MINUTE);
    settle();
    int64_t before_ns = probe(++last_chain, 400);
    begin(1, store_prefetch, last_chain, 400, MINUTE);
    pass_time(before_ns * 3 / 4);
    int64_t meanwhile_ns = probe(last_chain, 400), rest_ns = finish(1);
    ck_assert_uint_eq(ended[1].count, 400);
    int64_t took_ns = before_ns * 3 / 4 + rest_ns;
    assert_near(before_ns, took_ns, 20);
    assert_near(meanwhile_ns, rest_ns, 25);
    stop();
}
END_TEST

START_TEST(a_lookup_does_not_wait_for_a_source_that_is_too_slow_and_yet_finds_it_recovered)
{
    start();
    hold(FIRST, IN_RAM, 100 * MILLISECOND);
    fetch(8);
    uint32_t asked_blocks = places[FIRST].asked_blocks;
    begin(0, store_lookup, ++last_chain, 8, 20 * MILLISECOND);
    ck_assert_int_eq(finish(0), 0);
    ck_assert_uint_eq(ended[0].found, 8);
    ck_assert_uint_eq(places[FIRST].asked_blocks, asked_blocks);
    ck_assert_uint_eq(store_stats(rig.store).late_lookups, 1);

    hold(FIRST, IN_RAM, FAST_NS);
    for (uint32_t tries = 0; ended[0].count < 8; tries++) {
        ck_assert_uint_lt(tries, 8);
        pass_time(SECOND);
        begin(0, store_lookup, ++last_chain, 8, 20 * MILLISECOND);
        finish(0);
    }
    stop();
}
END_TEST

/* 25 MiB a second, from the first lookup on. */
START_TEST(a_slow_link_gives_most_of_what_it_could_send_in_time_and_is_foretold)
{
    start();
    hold(FIRST, IN_RAM, 10 * MILLISECOND);
    for (uint32_t i = 0; i < 10; i++) {
        begin(0, store_lookup, ++last_chain, 100, 75 * MILLISECOND);
        finish(0);
        ck_assert_uint_ge(ended[0].count, 6);
        pass_time(SECOND);
    }
    assert_near(probe(++last_chain, 100), SECOND, 20);
    stop();
}
END_TEST

START_TEST(a_probe_forgets_a_slow_spell_though_nothing_is_read)
{
    start();
    hold(FIRST, ON_SSD, SECOND);
    fetch(4);
    ck_assert_int_gt(probe(++last_chain, 4), 2 * SECOND);
    pass_time(2 * MINUTE);
    ck_assert_int_lt(probe(last_chain, 4), 2 * MILLISECOND);
    stop();
}
END_TEST

void add_source_tests(TCase *tests)
{
    tcase_add_test(tests, peers_share_a_hit_by_their_rates);
    tcase_add_test(tests, what_peers_have_sent_by_the_deadline_is_a_leading_part);
    tcase_add_loop_test(tests, a_slow_peer_delays_the_first_hit_a_little_and_later_ones_not_at_all,
                        0, 3);
    tcase_add_test(tests, a_peer_that_has_sent_nothing_yet_is_still_asked_for_little);
    tcase_add_test(tests, a_slow_peer_that_recovers_gets_its_share_again);
    tcase_add_loop_test(tests, another_holder_takes_over_from_a_fast_one_that_stalls, 0, 2);
    tcase_add_test(tests,
                   a_lookup_leaves_the_queue_of_a_peer_that_stalls_with_the_reads_of_another);
    tcase_add_loop_test(tests, the_order_of_tiers_gives_way_to_measured_speed, 0, 4);
    tcase_add_test(tests, a_peers_slow_ssd_is_not_held_against_its_ram);
    tcase_add_loop_test(
        tests, a_probe_foretells_a_prefetch_from_several_peers_before_and_while_it_runs, 0, 4);
    tcase_add_test(tests,
                   a_lookup_does_not_wait_for_a_source_that_is_too_slow_and_yet_finds_it_recovered);
    tcase_add_test(tests, a_slow_link_gives_most_of_what_it_could_send_in_time_and_is_foretold);
    tcase_add_test(tests, a_probe_forgets_a_slow_spell_though_nothing_is_read);
}
