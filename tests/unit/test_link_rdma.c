/* Links on the two cards that TEST_NICS names, which reach each other. See tests/rdma/run. */
#include <errno.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/xxh3.h"
#include "sidecar/peer/verbs/agreement.h"
#include "tests/unit/link_rig.h"

#define AWAIT(condition)                                                                           \
    for (int64_t until_ns = SOON; !(condition); clock_sleep(MILLISECOND))                          \
    ck_assert_msg(clock_now_ns() < until_ns, "never: %s", #condition)

static struct host owner, requester;
static struct connection connection;

static void use_cards(void)
{
    static char first[CARD_NAME_BYTES];
    const char *both = getenv("TEST_NICS"), *comma = both ? strchr(both, ',') : NULL;
    ck_assert_msg(comma, "TEST_NICS must name two cards, as in rxe0,rxe1");
    snprintf(first, sizeof first, "%.*s", (int)(comma - both), both);
    rig_cards = (struct rig_cards){first, comma + 1, both, "rdma"};
    connection = (struct connection){0};
}

static void start_hosts(const char *owner_cards, const char *requester_cards)
{
    host_start(&owner, owner_cards, 0, 1);
    host_start(&requester, requester_cards, 0, 2);
}

static void connect_hosts(const char *transport)
{
    start_hosts(rig_cards.owner, rig_cards.requester);
    connection_open(&connection, &owner, &requester, transport);
}

static void close_hosts(void)
{
    connection_close(&connection);
    host_close(&owner);
    host_close(&requester);
}

static uint64_t hash_pool(const struct host *host)
{
    return XXH3_64bits(host->pool.pages, pool_bytes(&host->pool));
}

/* ---- Agreeing ---- */

START_TEST(two_cards_share_the_reads)
{
    start_hosts(_i ? rig_cards.owner : rig_cards.both, rig_cards.both);
    connection_open(&connection, &owner, &requester, "rdma");
    ck_assert_uint_eq(connection.requester.link->pair_count, 2);
    ck_assert_contains(link_note(connection.requester.link), rig_cards.owner);
    ck_assert_contains(link_note(connection.requester.link), rig_cards.requester);
    connection_assert_works(&connection, 0, 2048);
    for (size_t card = 0; card < 2; card++)
        ck_assert_uint_gt(host_count(&requester, card, "read_bytes"), 3 * MIB);
    close_hosts();
}

START_TEST(a_card_on_one_side_only_means_tcp_and_both_say_why)
{
    start_hosts(_i ? "auto" : "none", _i ? "none" : "auto");
    const struct side *with = _i ? &connection.owner : &connection.requester;
    const struct side *without = _i ? &connection.requester : &connection.owner;
    connection_open(&connection, &owner, &requester, "tcp");
    ck_assert_uint_ge(nics_count(with->host->nics), 2);
    ck_assert_str_eq(link_note(with->link), "no RDMA on the other host: it runs with --nics none");
    ck_assert_str_eq(link_note(without->link), "no RDMA on this host: it runs with --nics none");
    connection_assert_works(&connection, 0, 100);
    close_hosts();
}

START_TEST(a_misspelt_card_or_a_missing_port_is_refused_with_the_right_one)
{
    struct error error;
    char wrong[CARD_NAME_BYTES], right[2 * CARD_NAME_BYTES];
    int length = (int)strcspn(rig_cards.requester, ":");
    snprintf(wrong, sizeof wrong, "x%.*s", length, rig_cards.requester);
    snprintf(right, sizeof right, "did you mean %s?", wrong + 1);
    ck_assert_int_eq(host_open_nics(&owner, wrong, 0, &error), -ENODEV);
    ck_assert_contains(error.text, right);
    snprintf(wrong, sizeof wrong, "%.*s:99", length, rig_cards.requester);
    ck_assert_int_eq(host_open_nics(&owner, wrong, 0, &error), -ENXIO);
    ck_assert_contains(error.text, "has no port 99");
}

static struct damage spoil_proofs(size_t offset, unsigned times)
{
    return (struct damage){.type = FRAME_READY, .offset = offset, .flip = 0x1000, .times = times};
}

START_TEST(another_pairing_is_tried_when_the_likeliest_gets_no_answer)
{
    start_hosts(rig_cards.both, rig_cards.both);
    connection.damage = spoil_proofs(offsetof(struct trial_answer, end.number), 1);
    connection_open(&connection, &owner, &requester, "rdma");
    const struct link *link = connection.requester.link;
    ck_assert_uint_ge(link->pair_count, 2);
    ck_assert_uint_eq(link->pairs[0]->ours.card, 1);
    ck_assert_uint_eq(link->pairs[0]->theirs.card, 1);
    connection_assert_works(&connection, 0, 500);
    close_hosts();
}

START_TEST(both_sides_agree_on_tcp_in_time_when_no_read_is_proved)
{
    static const struct {
        size_t offset;
        const char *note;
    } cases[] = {
        {offsetof(struct trial_answer, end.number), "got no answer"},
        {offsetof(struct trial_answer, proof_key), "remote access error"},
        {offsetof(struct trial_answer, proof_checksum), "gave wrong bytes"},
    };
    connection.damage = spoil_proofs(cases[_i].offset, MAX_ROUNDS);
    connection.owner_timeout_ns = _i == 0 ? 4 * SECOND : 0;
    connect_hosts("tcp");
    ck_assert_contains(link_note(connection.requester.link), cases[_i].note);
    ck_assert_int_eq(link_fd(connection.requester.link), -1);
    connection_assert_works(&connection, 0, 100);
    close_hosts();
}

START_TEST(crafted_frames_end_the_agreement)
{
    static const struct {
        struct damage damage;
        const char *complaint;
    } cases[] = {
        {{true, FRAME_TRY, 0, .value = MAX_PAIRS + 1}, "where the most is 32"},
        {{true, FRAME_TRY, 0, .value = 2}, "too short"},
        {{true, FRAME_TRY, 4, .value = MAX_OFFERS}, "no pair"},
        {{true, FRAME_TRY, 8, .value = UINT32_MAX}, "no pair"},
        {{true, FRAME_TRY, 12, .value = 1}, "queue pair 1 "},
        {{true, FRAME_TRY, 16, .value = 1 << 24}, "packet 16777216"},
        {{true, FRAME_PROVED, 0, .value = 3}, "never connected"},
        {{false, FRAME_READY, 0, .value = 1 << 24}, "queue pair 16777216"},
    };
    start_hosts(rig_cards.owner, rig_cards.requester);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        connection = (struct connection){.damage = cases[i].damage};
        connection.damage.set = true;
        connection.damage.times = 1;
        connection_try(&connection, &owner, &requester);
        struct side *side = cases[i].damage.to_owner ? &connection.owner : &connection.requester;
        ck_assert_int_eq(side->code, -EPROTO);
        ck_assert_contains(side->error.text, cases[i].complaint);
        connection_close(&connection);
    }
    host_close(&owner);
    host_close(&requester);
}

/* ---- Reading ---- */

START_TEST(crafted_places_fail_the_pull_and_change_no_page)
{
    static const struct {
        struct damage damage;
        int code;
        const char *complaint;
    } cases[] = {
        {{.offset = 16, .flip = 4}, -EPROTO, "a place of 0 pages"},
        {{.offset = 16, .flip = 1}, -EPROTO, "a place of 5 pages where 4 were left"},
        {{.offset = 12, .flip = 1}, -EIO, "remote access error"}, /* its address */
        {{.offset = 20, .flip = 1}, -EIO, "remote access error"}, /* its key */
    };
    start_hosts(rig_cards.owner, rig_cards.requester);
    uint64_t before = hash_pool(&requester);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        connection = (struct connection){.damage = cases[i].damage};
        connection.damage.type = FRAME_PLACES;
        connection.damage.times = 1;
        connection_open(&connection, &owner, &requester, "rdma");
        struct transfer_case transfer = {
            &(struct extent){0, 4}, NULL, 1, {&(struct extent){0, 4}, 1}};
        ck_assert_int_eq(transfers_move(&connection, &transfer, 1), cases[i].code);
        ck_assert_contains(connection.requester.error.text, cases[i].complaint);
        ck_assert(!transfer.pull.arrived);
        connection_close(&connection);
    }
    ck_assert_uint_eq(hash_pool(&requester), before);
    host_close(&owner);
    host_close(&requester);
}

/* Works on the first page of each pool, with the key that a transfer of it carries. */
static enum ibv_wc_status reach(const struct side *from, const struct side *to,
                                enum ibv_wr_opcode opcode)
{
    const struct pair *pair = from->link->pairs[0];
    struct ibv_sge ours = {(uintptr_t)from->host->pool.pages, PAGE_BYTES,
                           pair->card->regions[0]->lkey};
    struct ibv_send_wr *refused, request = {
                                     .sg_list = &ours,
                                     .num_sge = 1,
                                     .opcode = opcode,
                                     .send_flags = IBV_SEND_SIGNALED,
                                     .wr.rdma = {(uintptr_t)to->host->pool.pages,
                                                 to->link->pairs[0]->card->regions[0]->rkey},
                                 };
    struct ibv_wc done;
    ck_assert_int_eq(ibv_post_send(pair->queue, &request, &refused), 0);
    AWAIT(ibv_poll_cq(pair->completions, 1, &done) == 1);
    return done.status;
}

static void assert_refused(enum ibv_wc_status status)
{
    ck_assert_msg(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR, "%s",
                  ibv_wc_status_str(status));
}

START_TEST(a_write_with_the_granted_key_is_refused_by_the_queue_pair_and_by_the_region)
{
    connect_hosts("rdma");
    uint64_t before = hash_pool(&owner);
    ck_assert_int_eq(reach(&connection.requester, &connection.owner, IBV_WR_RDMA_READ),
                     IBV_WC_SUCCESS);
    struct ibv_qp *queue = connection.owner.link->pairs[0]->queue;
    struct ibv_qp_attr state;
    ck_assert_int_eq(
        ibv_query_qp(queue, &state, IBV_QP_ACCESS_FLAGS, &(struct ibv_qp_init_attr){0}), 0);
    ck_assert_uint_eq(state.qp_access_flags, IBV_ACCESS_REMOTE_READ);
    state.qp_access_flags |= IBV_ACCESS_REMOTE_WRITE;
    if (_i)
        ck_assert_int_eq(ibv_modify_qp(queue, &state, IBV_QP_ACCESS_FLAGS), 0);
    memset(requester.pool.pages, 0, PAGE_BYTES);
    assert_refused(reach(&connection.requester, &connection.owner, IBV_WR_RDMA_WRITE));
    ck_assert_uint_eq(hash_pool(&owner), before);
    close_hosts();
}

START_TEST(an_owner_cannot_read_its_requester)
{
    connect_hosts("rdma");
    assert_refused(reach(&connection.owner, &connection.requester, IBV_WR_RDMA_READ));
    close_hosts();
}

static uint32_t use_up_a_number(struct host *host)
{
    struct error error;
    struct pair *pair =
        pair_open(host->nics, PAIR_SERVES, &(struct offer){0}, &(struct offer){0}, &error);
    ck_assert_msg(pair, "%s", error.text);
    uint32_t number = pair->end.number;
    pair_close(pair);
    return number;
}

/* Soft-RoCE counts each device's queue pairs upwards, so two devices can be brought level. */
START_TEST(two_owners_may_have_the_same_queue_pair_number)
{
    struct host other;
    struct connection second = {0};
    start_hosts(rig_cards.owner, rig_cards.owner);
    host_start(&other, rig_cards.requester, 0, 3);
    for (uint32_t floor = use_up_a_number(&other); use_up_a_number(&owner) < floor;)
        continue;
    connection_open(&connection, &owner, &requester, "rdma");
    uint32_t number = connection.owner.link->pairs[0]->end.number;
    while (use_up_a_number(&other) + 1 < number)
        continue;
    connection_open(&second, &other, &requester, "rdma");
    ck_assert_uint_eq(second.owner.link->pairs[0]->end.number, number);

    struct error error;
    struct connection *both[] = {&connection, &second};
    struct transfer_case transfers[2];
    for (uint32_t i = 0; i < 2; i++) {
        transfers[i] = transfer_cut(0, 500 * i, 500, 20, &(uint64_t){i});
        ck_assert_ok(link_send(both[i]->owner.link, transfers[i].from, transfers[i].from_count,
                               SOON, &error));
        ck_assert_ok(link_pull(both[i]->requester.link, &transfers[i].pull, SOON, &error));
    }
    for (uint32_t i = 0; i < 2; i++) {
        ck_assert_ok(pull_finish(both[i]->requester.link, &transfers[i].pull, &error));
        transfer_assert_arrived(&transfers[i], both[i]);
        transfer_case_free(&transfers[i]);
    }
    connection_close(&second);
    host_close(&other);
    close_hosts();
}

START_TEST(no_byte_lands_once_a_link_with_reads_in_flight_is_closed)
{
    struct error error;
    struct extent laps[] = {{0, RIG_PAGES}, {0, RIG_PAGES}, {0, RIG_PAGES}, {0, RIG_PAGES}};
    struct pull pull = {laps, COUNT_OF(laps)};
    connect_hosts("rdma");
    struct link *link = connection.requester.link;
    ck_assert_ok(link_send(connection.owner.link, laps, COUNT_OF(laps), SOON, &error));
    ck_assert_ok(link_pull(link, &pull, SOON, &error));
    AWAIT(link_advance(link, &error) > 0);
    ck_assert_uint_gt(link->pairs[0]->posted, link->pairs[0]->ended);
    link_close(link);
    connection.requester.link = NULL;
    memset(requester.pool.pages, 0, pool_bytes(&requester.pool));
    clock_sleep(SECOND);
    ck_assert_msg(requester.pool.pages[0] == 0 &&
                      memcmp(requester.pool.pages, requester.pool.pages + 1,
                             pool_bytes(&requester.pool) - 1) == 0,
                  "a byte landed after link_close()");
    close_hosts();
}

/* ---- Registering, and events ---- */

#define TAIL_PAGES 1024U

/* The second slab is held back from the cards' thread, as if it were not prefaulted yet. */
static void start_with_a_late_slab(struct host *host, const char *cards, uint64_t seed)
{
    struct error error;
    host_open_pool(host, SLAB_PAGES + TAIL_PAGES, seed);
    AWAIT(host->pool.ready_bytes == pool_bytes(&host->pool));
    pthread_join(host->pool.preparer, NULL);
    host->pool.preparing = false;
    host->pool.ready_bytes = SLAB_BYTES;
    ck_assert_ok(host_open_nics(host, cards, MIB, &error));
    ck_assert_ok(nics_start(host->nics, &host->pool, &error));
    ck_assert_uint_eq(host_count(host, 0, "registered_bytes"), SLAB_BYTES);
}

START_TEST(a_region_is_registered_when_it_is_needed_or_else_when_it_is_ready)
{
    start_with_a_late_slab(&owner, rig_cards.owner, 1);
    start_with_a_late_slab(&requester, rig_cards.requester, 2);
    connection_open(&connection, &owner, &requester, "rdma");
    connection_assert_works(&connection, SLAB_PAGES - 100, 200);
    ck_assert_uint_eq(host_count(&owner, 0, "registered_bytes"), SLAB_BYTES + MIB);
    ck_assert_uint_eq(host_count(&requester, 0, "registered_bytes"), SLAB_BYTES + MIB);
    owner.pool.ready_bytes = pool_bytes(&owner.pool);
    AWAIT(host_count(&owner, 0, "registered_bytes") == pool_bytes(&owner.pool));
    close_hosts();
}

static void limit_locked_memory(rlim_t bytes)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct powers[_LINUX_CAPABILITY_U32S_3];
    ck_assert_int_eq(syscall(SYS_capget, &header, powers), 0);
    powers[0].effective &= ~(1U << CAP_IPC_LOCK);
    ck_assert_int_eq(syscall(SYS_capset, &header, powers), 0);
    ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}), 0);
}

START_TEST(a_low_memlock_limit_means_tcp_and_names_the_fix)
{
    host_start(&requester, rig_cards.requester, 0, 2);
    limit_locked_memory(8 * MIB);
    host_start(&owner, rig_cards.owner, 0, 1);
    connection_open(&connection, &owner, &requester, "tcp");
    ck_assert_contains(link_note(connection.owner.link), "ulimit -l");
    ck_assert_contains(link_note(connection.requester.link), "no RDMA on the other host");
    connection_assert_works(&connection, 0, 100);
    close_hosts();
}

START_TEST(a_limit_that_is_met_later_fails_one_link_and_the_next_uses_tcp)
{
    start_with_a_late_slab(&owner, rig_cards.owner, 1);
    host_start(&requester, rig_cards.requester, 0, 2);
    connection_open(&connection, &owner, &requester, "rdma");
    limit_locked_memory(8 * MIB);
    struct transfer_case transfer = transfer_cut(SLAB_PAGES, 0, 10, 3, &(uint64_t){1});
    ck_assert_int_eq(transfers_move(&connection, &transfer, 1), -ECONNABORTED);
    ck_assert_contains(connection.requester.error.text, "cannot register more than 256MiB");
    connection_close(&connection);
    connection_open(&connection, &owner, &requester, "tcp");
    ck_assert_int_eq(transfers_move(&connection, &transfer, 1), 0);
    transfer_assert_arrived(&transfer, &connection);
    transfer_case_free(&transfer);
    close_hosts();
}

/* A completion queue that overflows is an event that any card can be made to raise. */
START_TEST(a_cards_events_are_taken_and_counted)
{
    host_start(&owner, rig_cards.owner, 0, 1);
    struct card *card = &owner.nics->cards[0];
    struct ibv_cq *completions = ibv_create_cq(card->context, 1, NULL, NULL, 0);
    struct ibv_qp *queue =
        ibv_create_qp(card->domain, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC,
                                                               .send_cq = completions,
                                                               .recv_cq = completions,
                                                               .cap = {1, 64, 1, 1}});
    ck_assert_ptr_nonnull(queue);
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT, .port_num = card->port};
    ck_assert_int_eq(
        ibv_modify_qp(queue, &state,
                      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        0);
    struct ibv_recv_wr *refused;
    for (int i = 0; i < 64; i++)
        ck_assert_int_eq(ibv_post_recv(queue, &(struct ibv_recv_wr){0}, &refused), 0);
    state.qp_state = IBV_QPS_ERR;
    ck_assert_int_eq(ibv_modify_qp(queue, &state, IBV_QP_STATE), 0);
    AWAIT(host_count(&owner, 0, "events") > 0);
    /* These would wait for ever on an event that was not acknowledged. */
    ck_assert_int_eq(ibv_destroy_qp(queue), 0);
    ck_assert_int_eq(ibv_destroy_cq(completions), 0);
    host_close(&owner);
}

static void say_skipped(void)
{
    const char *chosen = getenv("CK_RUN_CASE");
    if (chosen && strcmp(chosen, "link rdma") != 0)
        return;
    printf("Skipping the case 'link rdma': %s; `make test-rdma` runs it in a guest\n",
           access("/dev/infiniband", F_OK) == 0 ? "TEST_NICS does not name two cards"
                                                : "this host has no RDMA card");
    fflush(stdout);
}

void add_link_rdma_tests(TCase *tests)
{
    const char *cards = getenv("TEST_NICS");
    if (!cards) {
        say_skipped();
        return;
    }
    tcase_add_checked_fixture(tests, use_cards, NULL);
    add_link_tests(tests);
    tcase_add_loop_test(tests, two_cards_share_the_reads, 0, 2);
    tcase_add_loop_test(tests, a_card_on_one_side_only_means_tcp_and_both_say_why, 0, 2);
    tcase_add_test(tests, a_misspelt_card_or_a_missing_port_is_refused_with_the_right_one);
    tcase_add_test(tests, another_pairing_is_tried_when_the_likeliest_gets_no_answer);
    tcase_add_loop_test(tests, both_sides_agree_on_tcp_in_time_when_no_read_is_proved, 0, 3);
    tcase_add_test(tests, crafted_frames_end_the_agreement);
    tcase_add_test(tests, crafted_places_fail_the_pull_and_change_no_page);
    tcase_add_loop_test(
        tests, a_write_with_the_granted_key_is_refused_by_the_queue_pair_and_by_the_region, 0, 2);
    tcase_add_test(tests, an_owner_cannot_read_its_requester);
    if (strncmp(cards, "rxe", 3) == 0)
        tcase_add_test(tests, two_owners_may_have_the_same_queue_pair_number);
    tcase_add_test(tests, no_byte_lands_once_a_link_with_reads_in_flight_is_closed);
    tcase_add_test(tests, a_region_is_registered_when_it_is_needed_or_else_when_it_is_ready);
    tcase_add_test(tests, a_low_memlock_limit_means_tcp_and_names_the_fix);
    tcase_add_test(tests, a_limit_that_is_met_later_fails_one_link_and_the_next_uses_tcp);
    tcase_add_test(tests, a_cards_events_are_taken_and_counted);
}
