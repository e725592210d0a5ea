/* Links that need no card. */
#include <errno.h>

#include "sidecar/peer/verbs/choice.h"
#include "tests/unit/link_rig.h"

START_TEST(a_flipped_bit_fails_the_checksum)
{
    /* After the count of pages: the first byte, one of a later piece, the last, the checksum. */
    static const size_t offsets[] = {8, 8 + 150 * PAGE_BYTES, 7 + 200 * PAGE_BYTES,
                                     8 + 200 * PAGE_BYTES};
    struct host owner, requester;
    host_start(&owner, "none", 0, 1);
    host_start(&requester, "none", 0, 2);
    struct connection connection = {
        .damage = {.type = FRAME_BYTES, .offset = offsets[_i], .flip = 1, .times = 1}};
    connection_open(&connection, &owner, &requester, "tcp");
    struct transfer_case transfer = transfer_cut(0, 0, 200, 10, &(uint64_t){1});
    ck_assert_int_eq(transfers_move(&connection, &transfer, 1), -EBADMSG);
    ck_assert(!transfer.pull.arrived);
    transfer_case_free(&transfer);
    connection_close(&connection);
    host_close(&owner);
    host_close(&requester);
}

#define SOUND .mtu = IBV_MTU_1024, .reads_at_once = 1, .read_pages = 1

static const struct {
    uint32_t type, count, sent;
    struct offer offer;
    const char *complaint;
} crafted[] = {
    {FRAME_OFFERS, 1, 1, {"a:1", SOUND}, NULL},
    {FRAME_BYTES, 1, 1, {"a:1", SOUND}, "a frame of type"},
    {FRAME_OFFERS, 2, 1, {"a:1", SOUND}, "too short"},
    {FRAME_OFFERS, 1, 2, {"a:1", SOUND}, "too long"},
    {FRAME_OFFERS, UINT32_MAX, 1, {"a:1", SOUND}, "where the most is 128"},
    {FRAME_OFFERS, 1000, 1000, {"a:1", SOUND}, "a frame of 116009 bytes"},
    {FRAME_OFFERS, 1, 1, {"a\n", SOUND}, "cannot exist"},
    {FRAME_OFFERS, 1, 1, {"a:1", SOUND, .card = MAX_CARDS}, "cannot exist"},
    {FRAME_OFFERS, 1, 1, {"a:1", SOUND, .rank = 9}, "cannot exist"},
    {FRAME_OFFERS, 1, 1, {"a:1", .mtu = 6, .reads_at_once = 1, .read_pages = 1}, "cannot exist"},
    {FRAME_OFFERS, 1, 1, {"a:1", .mtu = 1, .reads_at_once = 1}, "cannot exist"},
    {FRAME_OFFERS, 1, 1, {"a:1", .mtu = 1, .read_pages = 1}, "cannot exist"},
};

START_TEST(a_crafted_list_of_cards_is_refused_by_either_side)
{
    struct host host;
    struct error error;
    host_start(&host, "none", 0, 1);
    for (size_t i = 0; i < COUNT_OF(crafted); i++) {
        int fds[2];
        rig_sockets(fds);
        struct wire ours = wire_open(fds[0]), theirs = wire_open(fds[1]);
        struct writer *out = wire_begin(&theirs, crafted[i].type);
        write_u32(out, 1000);
        write_u32(out, crafted[i].count);
        for (uint32_t sent = 0; sent < crafted[i].sent; sent++)
            write_bytes(out, &crafted[i].offer, sizeof(struct offer));
        write_text(out, "");
        wire_end(&theirs);
        wire_flush(&theirs, 0, &error);
        struct link *link;
        int code = (_i ? link_dial : link_accept)(&link, host.nics, &ours, SOON, &error);
        ck_assert_int_eq(code, crafted[i].complaint ? -EPROTO : 0);
        if (code == 0)
            ck_assert_str_eq(link_note(link), "no RDMA on this host: it runs with --nics none");
        else
            ck_assert_contains(error.text, crafted[i].complaint);
        link_close(link);
        wire_close(&ours, NULL);
        wire_close(&theirs, NULL);
    }
    host_close(&host);
}

START_TEST(auto_needs_no_card)
{
    struct host owner, requester;
    struct connection connection = {0};
    host_start(&owner, "auto", 0, 1);
    host_start(&requester, "none", 0, 2);
    connection_open(&connection, &owner, &requester, "tcp");
    connection_assert_works(&connection, 0, 10);
    connection_close(&connection);
    host_close(&owner);
    host_close(&requester);
}

START_TEST(a_wrong_list_of_cards_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {"no_such_0", "--nics 'no_such_0': th"},
        {"auto,none", "--nics 'auto': it cannot be one of a list"},
        {"mlx5_0:0", "as in mlx5_0:1"},
        {"mlx5_0:1x", "as in mlx5_0:1"},
        {"mlx5_0:256", "from 1 to 255"},
    };
    struct host host;
    struct error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ck_assert_int_lt(host_open_nics(&host, cases[i][0], 0, &error), 0);
        ck_assert_contains(error.text, cases[i][1]);
        ck_assert_ptr_null(host.nics);
    }
    ck_assert_int_eq(host_open_nics(&host, "none", 100, &error), -EINVAL);
    ck_assert_contains(error.text, "--nic-region-size");
}

void add_link_tcp_tests(TCase *tests)
{
    add_link_tests(tests);
    tcase_add_loop_test(tests, a_flipped_bit_fails_the_checksum, 0, 4);
    tcase_add_loop_test(tests, a_crafted_list_of_cards_is_refused_by_either_side, 0, 2);
    tcase_add_test(tests, auto_needs_no_card);
    tcase_add_test(tests, a_wrong_list_of_cards_is_refused_by_name);
}
