/* Choosing addresses and cards, for hosts unlike the one that runs the tests. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

#include "sidecar/peer/link.h"
#include "sidecar/peer/verbs/fabric.h"
#include "tests/unit/suites.h"

#define V1 IBV_GID_TYPE_ROCE_V1
#define V2 IBV_GID_TYPE_ROCE_V2

static struct ibv_gid_entry gid(uint32_t index, uint32_t port, uint32_t type, const char *text)
{
    struct ibv_gid_entry entry = {.gid_index = index, .port_num = port, .gid_type = type};
    ck_assert_int_eq(inet_pton(AF_INET6, text, entry.gid.raw), 1);
    return entry;
}

START_TEST(the_routable_v2_entry_comes_first_wherever_it_stands)
{
    struct ibv_gid_entry table[] = {
        gid(0, 1, V1, "fe80::1"),
        gid(1, 1, V2, "fe80::1"),
        gid(2, 1, V2, "::"),
        gid(3, 1, V1, "::ffff:192.0.2.1"),
        gid(4, 1, V2, "::ffff:169.254.0.1"),
        gid(5, 1, V2, "2001:db8::1"),
        gid(0, 2, V2, "::ffff:198.51.100.1"),
        gid(9, 1, V2, "::ffff:192.0.2.1"),
        gid(10, 1, V2, "::ffff:192.0.2.2"),
    };
    static const uint32_t expected[] = {9, 5, 4, 1, 3, 0};
    struct ibv_gid_entry chosen[MAX_CARD_OFFERS];
    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 1, ANY_GID, chosen), COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        ck_assert_uint_eq(chosen[i].gid_index, expected[i]);
    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 3, ANY_GID, chosen), 0);

    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 1, 10, chosen), 1);
    ck_assert_uint_eq(chosen[0].gid_index, 10);
    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 2, 0, chosen), 1);
    ck_assert_uint_eq(chosen[0].port_num, 2);
    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 1, 2, chosen), 0);
    ck_assert_uint_eq(choose_gids(table, COUNT_OF(table), 1, 6, chosen), 0);

    table[0] = gid(0, 1, IBV_GID_TYPE_IB, "fe80::1");
    ck_assert_uint_eq(choose_gids(table, 1, 1, ANY_GID, chosen), 1);
    ck_assert_str_eq(rank_name(rank_gid(chosen)), "InfiniBand");
}

static struct offers dialler, owner;
static struct pairings past;

static void offer(struct offers *host, uint32_t card, const char *name, uint32_t type,
                  const char *address)
{
    struct ibv_gid_entry entry = gid(0, 1, type, address);
    struct offer *made = &host->items[host->count++];
    *made = (struct offer){.card = card, .rank = rank_gid(&entry)};
    snprintf(made->name, sizeof made->name, "%s", name);
    memcpy(made->gid, entry.gid.raw, sizeof made->gid);
}

/* As positions among the offers: "0-1 1-0 ". */
static const char *next_round(void)
{
    static char text[256];
    struct pairing round[MAX_PAIRS];
    uint32_t count = choose_pairings(&past, &dialler, &owner, round);
    text[0] = '\0';
    for (uint32_t i = 0; i < count; i++)
        snprintf(text + strlen(text), 8, "%u-%u ", round[i].dialler, round[i].owner);
    return text;
}

static void assert_next_round(const char *expected)
{
    const char *round = next_round();
    ck_assert_str_eq(round, expected);
}

static void forget_hosts(void)
{
    dialler.count = owner.count = 0;
    past = (struct pairings){0};
}

START_TEST(rails_are_paired_by_subnet_and_crossed_only_when_that_fails)
{
    offer(&dialler, 0, "a", V2, "::ffff:192.0.2.1");
    offer(&dialler, 1, "b", V2, "::ffff:198.51.100.1");
    offer(&owner, 0, "a", V2, "::ffff:198.51.100.2");
    offer(&owner, 1, "b", V2, "::ffff:192.0.2.2");
    assert_next_round("0-1 1-0 ");
    assert_next_round("0-0 1-1 ");
    assert_next_round("");
}

START_TEST(in_one_subnet_equal_names_are_paired_and_proved_cards_are_left_alone)
{
    offer(&dialler, 0, "a", IBV_GID_TYPE_IB, "fe80::1");
    offer(&dialler, 1, "b", IBV_GID_TYPE_IB, "fe80::2");
    offer(&owner, 0, "b", IBV_GID_TYPE_IB, "fe80::3");
    offer(&owner, 1, "a", IBV_GID_TYPE_IB, "fe80::4");
    assert_next_round("0-1 1-0 ");
    past.dialler_cards = past.owner_cards = 3;
    assert_next_round("");
}

START_TEST(a_card_is_shared_when_the_other_host_has_more)
{
    offer(&dialler, 0, "a", V2, "::ffff:192.0.2.1");
    offer(&owner, 0, "a", V2, "::ffff:192.0.2.2");
    offer(&owner, 1, "b", V2, "::ffff:192.0.2.3");
    assert_next_round("0-0 0-1 ");
}

START_TEST(only_addresses_of_one_kind_are_paired_and_the_best_kind_first)
{
    offer(&dialler, 0, "a", V2, "::ffff:192.0.2.1");
    offer(&dialler, 0, "a", V2, "2001:db8::1");
    offer(&dialler, 0, "a", V1, "fe80::1");
    offer(&owner, 0, "a", V2, "2001:db8:1::2");
    offer(&owner, 0, "a", V1, "fe80::2");
    offer(&owner, 1, "b", IBV_GID_TYPE_IB, "fe80::3");
    assert_next_round("1-0 ");
    assert_next_round("2-1 ");
    assert_next_round("");
}

START_TEST(ipv6_rails_are_paired_by_their_prefix)
{
    offer(&dialler, 0, "a", V2, "2001:db8:0:1::1");
    offer(&dialler, 1, "b", V2, "2001:db8:0:2::1");
    offer(&owner, 0, "a", V2, "2001:db8:0:2:ffff::2");
    offer(&owner, 1, "b", V2, "2001:db8:0:1:ffff::2");
    assert_next_round("0-1 1-0 ");
}

START_TEST(a_path_carries_the_fabrics_settings)
{
    struct nic_config config = {
        .traffic_class = 106, .service_level = 3, .gid_index = " 010", .partition_key = "'0X800a'"};
    struct fabric fabric;
    struct error error;
    ck_assert_int_eq(fabric_read(&fabric, &config, &error), 0);
    ck_assert_int_eq(fabric.gid_index, 10);
    ck_assert_uint_eq(fabric.partition, 10);
    offer(&owner, 0, "a", V2, "2001:db8::2");
    owner.items[0].lid = 7;
    for (int by_lid = 0; by_lid < 2; by_lid++) {
        struct ibv_ah_attr path =
            fabric_path(&fabric, 2, by_lid, &(struct offer){.gid_index = 10}, owner.items);
        ck_assert(path.sl == 3 && path.port_num == 2 && path.dlid == 7);
        ck_assert(path.grh.traffic_class == 106 && path.grh.sgid_index == 10);
        ck_assert_int_eq(path.is_global, !by_lid);
        ck_assert_mem_eq(path.grh.dgid.raw, owner.items[0].gid, sizeof path.grh.dgid.raw);
    }
}

START_TEST(a_value_that_no_fabric_has_is_refused_by_name_even_without_a_card)
{
    static const char *const indexes[] = {"", "-1", "256", "3.0", "three", "0x", "4294967299"};
    static const char *const keys[] = {"", "0", "0x8000", "0x18001", "ffff", "-1", "0x8001,0x8002"};
    struct nics *nics;
    struct error error;
    for (size_t i = 0; i < COUNT_OF(indexes); i++) {
        struct nic_config config = {{{"none"}, 1}, .gid_index = indexes[i]};
        ck_assert_int_eq(nics_open(&nics, &config, &error), -EINVAL);
        ck_assert_ptr_nonnull(strstr(error.text, "--nic-gid-index '"));
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        struct nic_config config = {{{"none"}, 1}, .partition_key = keys[i]};
        ck_assert_int_eq(nics_open(&nics, &config, &error), -EINVAL);
        ck_assert_ptr_nonnull(strstr(error.text, "--nic-partition-key '"));
    }
}

START_TEST(reads_go_evenly_to_the_cards_of_their_node_or_else_to_all)
{
    static const struct {
        int node;
        uint64_t shares[4];
    } cases[] = {{0, {0, 60, 0, 60}}, {1, {120}}, {2, {30, 30, 30, 30}}, {-1, {30, 30, 30, 30}}};
    struct pair_load pairs[] = {{1}, {0}, {-1}, {0}};
    for (int read = 0; read < 120; read++)
        pairs[choose_pair(pairs, COUNT_OF(pairs), cases[_i].node)].waiting_bytes++;
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        ck_assert_uint_eq(pairs[i].waiting_bytes, cases[_i].shares[i]);
}

void add_link_choice_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, forget_hosts, NULL);
    tcase_add_test(tests, the_routable_v2_entry_comes_first_wherever_it_stands);
    tcase_add_test(tests, rails_are_paired_by_subnet_and_crossed_only_when_that_fails);
    tcase_add_test(tests, in_one_subnet_equal_names_are_paired_and_proved_cards_are_left_alone);
    tcase_add_test(tests, a_card_is_shared_when_the_other_host_has_more);
    tcase_add_test(tests, only_addresses_of_one_kind_are_paired_and_the_best_kind_first);
    tcase_add_test(tests, ipv6_rails_are_paired_by_their_prefix);
    tcase_add_test(tests, a_path_carries_the_fabrics_settings);
    tcase_add_test(tests, a_value_that_no_fabric_has_is_refused_by_name_even_without_a_card);
    tcase_add_loop_test(tests, reads_go_evenly_to_the_cards_of_their_node_or_else_to_all, 0, 4);
}
