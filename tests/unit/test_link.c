/* What a link promises whatever its transport. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/xxh3.h"
#include "tests/unit/link_rig.h"

static struct host owner, requester;
static struct connection connection;

static void connect_hosts(uint64_t owner_region_bytes, uint64_t requester_region_bytes)
{
    host_start(&owner, rig_cards.owner, owner_region_bytes, 1);
    host_start(&requester, rig_cards.requester, requester_region_bytes, 2);
    connection = (struct connection){0};
    connection_open(&connection, &owner, &requester, rig_cards.transport);
}

static void close_hosts(void)
{
    connection_close(&connection);
    host_close(&owner);
    host_close(&requester);
}

static void move_and_check(struct transfer_case *transfers, uint32_t count)
{
    ck_assert_msg(transfers_move(&connection, transfers, count) == 0, "%s",
                  connection.requester.error.text);
    for (uint32_t i = 0; i < count; i++) {
        transfer_assert_arrived(&transfers[i], &connection);
        transfer_case_free(&transfers[i]);
    }
}

static uint64_t hash_pages(uint32_t page, uint32_t count)
{
    return XXH3_64bits(requester.pool.pages + page * PAGE_BYTES, count * PAGE_BYTES);
}

START_TEST(a_pull_is_exact_however_the_two_sides_are_cut_and_touches_no_other_page)
{
    static const uint32_t longest[] = {3, 40, 1000};
    uint64_t seed = (uint64_t)_i;
    uint32_t pages = 500 + random_below(&seed, 500), first = 1 + random_below(&seed, 100);
    connect_hosts(0, 0);
    uint64_t before = hash_pages(0, first), after = hash_pages(first + pages, 100);
    struct transfer_case transfer =
        transfer_cut(RIG_PAGES - pages, first, pages, longest[_i], &seed);
    move_and_check(&transfer, 1);
    ck_assert_uint_eq(hash_pages(0, first), before);
    ck_assert_uint_eq(hash_pages(first + pages, 100), after);
    close_hosts();
}

START_TEST(many_pulls_are_under_way_at_once_and_some_are_empty)
{
    struct transfer_case transfers[100];
    uint64_t seed = 1;
    connect_hosts(0, 0);
    for (uint32_t i = 0; i < COUNT_OF(transfers); i++)
        transfers[i] =
            transfer_cut(40 * i, 40 * (99 - i), i % 10 ? random_below(&seed, 41) : 0, 9, &seed);
    move_and_check(transfers, COUNT_OF(transfers));
    close_hosts();
}

START_TEST(a_pull_may_have_more_pieces_than_a_queue_or_a_frame_holds)
{
    connect_hosts(0, 0);
    struct transfer_case transfer = transfer_cut(0, 0, RIG_PAGES, 1, &(uint64_t){1});
    move_and_check(&transfer, 1);
    connection_assert_works(&connection, 0, 10);
    close_hosts();
}

START_TEST(extents_may_cross_regions_of_unequal_size)
{
    static const uint64_t region_bytes[][2] = {{64 * KIB, MIB}, {700 * KIB, 32 * KIB}};
    connect_hosts(region_bytes[_i][0], region_bytes[_i][1]);
    struct transfer_case transfer = transfer_cut(5, 11, 1500, 600, &(uint64_t){(uint64_t)_i});
    move_and_check(&transfer, 1);
    close_hosts();
}

START_TEST(a_transfer_of_another_size_is_refused_before_a_byte_lands)
{
    connect_hosts(0, 0);
    uint64_t before = hash_pages(0, 10);
    struct transfer_case transfer = {
        &(struct extent){0, _i ? 5 : 3}, NULL, 1, {&(struct extent){0, 4}, 1}};
    ck_assert_int_eq(transfers_move(&connection, &transfer, 1), -EPROTO);
    ck_assert_contains(connection.requester.error.text, "pages in place of 4");
    ck_assert(!transfer.pull.arrived);
    ck_assert_uint_eq(hash_pages(0, 10), before);
    close_hosts();
}

START_TEST(a_pull_from_a_silent_owner_ends_at_its_deadline)
{
    struct error error;
    struct pull pull = {&(struct extent){0, 4}, 1};
    connect_hosts(0, 0);
    int64_t deadline_ns = clock_now_ns() + 50 * MILLISECOND;
    ck_assert_int_eq(link_pull(connection.requester.link, &pull, deadline_ns, &error), -ETIMEDOUT);
    ck_assert_int_ge(clock_now_ns(), deadline_ns);
    ck_assert(!pull.arrived);
    close_hosts();
}

/* The whole pool several times over: more than the sockets hold, and than a queue does. */
#define LAPS 32

static void fill_laps(struct extent laps[static LAPS])
{
    for (int i = 0; i < LAPS; i++)
        laps[i] = (struct extent){0, RIG_PAGES};
}

static void send_until_killed(int fd)
{
    struct error error;
    struct link *link;
    struct extent laps[LAPS];
    struct wire wire = wire_open(fd);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fill_laps(laps);
    host_start(&owner, rig_cards.owner, 0, 1);
    ck_assert_ok(link_accept(&link, owner.nics, &wire, SOON, &error));
    wire_begin(&wire, FIRST_SERVICE_FRAME);
    wire_end(&wire);
    ck_assert_ok(link_send(link, laps, LAPS, SOON, &error));
    for (;;)
        pause();
}

START_TEST(a_pull_fails_when_its_owner_dies)
{
    int fds[2];
    rig_sockets(fds);
    pid_t child = fork();
    if (child == 0)
        send_until_killed(fds[1]);
    ck_assert_int_gt(child, 0);
    close(fds[1]);

    struct error error;
    struct link *link;
    struct reader grant;
    struct extent laps[LAPS];
    struct pull pull = {laps, LAPS};
    struct wire wire = wire_open(fds[0]);
    fill_laps(laps);
    host_start(&requester, rig_cards.requester, 0, 2);
    ck_assert_ok(link_dial(&link, requester.nics, &wire, SOON, &error));
    ck_assert_str_eq(link_transport(link), rig_cards.transport);
    ck_assert_ok(wire_expect(&wire, FIRST_SERVICE_FRAME, &grant, 0, SOON, &error));
    bool waits = link_fd(link) < 0;
    if (!waits)
        ck_assert_ok(link_pull(link, &pull, SOON, &error));
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    if (waits)
        ck_assert_int_eq(link_pull(link, &pull, SOON, &error), -ECONNRESET);
    else
        ck_assert_int_eq(pull_finish(link, &pull, &error), -EIO);
    ck_assert(!pull.arrived);
    link_close(link);
    wire_close(&wire, NULL);
    host_close(&requester);
}

void add_link_tests(TCase *tests)
{
    tcase_add_loop_test(
        tests, a_pull_is_exact_however_the_two_sides_are_cut_and_touches_no_other_page, 0, 3);
    tcase_add_test(tests, many_pulls_are_under_way_at_once_and_some_are_empty);
    tcase_add_test(tests, a_pull_may_have_more_pieces_than_a_queue_or_a_frame_holds);
    tcase_add_loop_test(tests, extents_may_cross_regions_of_unequal_size, 0, 2);
    tcase_add_loop_test(tests, a_transfer_of_another_size_is_refused_before_a_byte_lands, 0, 2);
    tcase_add_test(tests, a_pull_from_a_silent_owner_ends_at_its_deadline);
    tcase_add_test(tests, a_pull_fails_when_its_owner_dies);
}
