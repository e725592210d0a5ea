/* Wires under TLS, both ends on one thread as under an event loop. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/net/handshake.h"
#include "base/net/tls_session.h"
#include "tests/unit/suites.h"

#define STREAM_BYTES (3 * MIB)

static struct credentials credentials;
static struct wire wires[2];
static struct error error;

static void connect_pair(void)
{
    int fds[2];
    signal(SIGPIPE, SIG_IGN);
    credentials = (struct credentials){{true, "a secret"}};
    ck_assert_int_eq(tls_open(&credentials.tls, TLS_FOR_CLUSTER, NULL, &error), 0);
    ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    struct handshake handshakes[2];
    int codes[2] = {-ETIMEDOUT, -ETIMEDOUT};
    for (unsigned side = DIALLER; side <= LISTENER; side++) {
        wires[side] = wire_open(fds[side]);
        handshake_begin(&handshakes[side], &wires[side], side, SERVICE_PEER, &credentials);
    }
    for (unsigned turn = 0; turn < 20; turn++) {
        if (codes[turn % 2] == -ETIMEDOUT)
            codes[turn % 2] = handshake_advance(&handshakes[turn % 2], &wires[turn % 2], 0, &error);
    }
    ck_assert_msg(codes[DIALLER] == 0 && codes[LISTENER] == 0, "%s", error.text);
    ck_assert_str_eq(handshake_encryption(&wires[DIALLER]), "secret");
}

static void close_pair(void)
{
    wire_close(&wires[DIALLER], NULL);
    wire_close(&wires[LISTENER], NULL);
    credentials_close(&credentials);
}

START_TEST(bytes_cross_whole_through_full_sockets_and_changes_of_key)
{
    uint64_t seed = (uint64_t)_i;
    char *sent = malloc(STREAM_BYTES);
    char *got = calloc(1, STREAM_BYTES);
    for (size_t i = 0; i < STREAM_BYTES; i++)
        sent[i] = (char)random_below(&seed, 256);
    connect_pair();
    struct tls_session *sender = wires[DIALLER].tls;
    unsigned changes = 0;
    for (size_t out = 0, in = 0; in < STREAM_BYTES;) {
        if (sender->records_left > RECORDS_PER_KEY / 2) {
            sender->records_left = 1 + random_below(&seed, 20);
            changes++;
        }
        struct iovec rest = {sent + out, STREAM_BYTES - out};
        ssize_t bytes = wire_send_some(&wires[DIALLER], &rest, rest.iov_len > 0, &error);
        ck_assert_msg(bytes >= 0, "%s", error.text);
        out += (size_t)bytes;
        size_t wanted = 1 + random_below(&seed, 64 * KIB);
        struct iovec room = {got + in, MIN(wanted, STREAM_BYTES - in)};
        bytes = wire_receive_some(&wires[LISTENER], &room, 1, &error);
        ck_assert_msg(bytes >= 0, "%s", error.text);
        in += (size_t)bytes;
    }
    ck_assert_uint_gt(changes, 3);
    ck_assert(memcmp(sent, got, STREAM_BYTES) == 0);
    free(sent);
    free(got);
    close_pair();
}

START_TEST(a_goodbye_is_read_before_the_close_behind_it)
{
    struct frame frame;
    connect_pair();
    wire_close(&wires[DIALLER], "a reason");
    ck_assert_int_eq(wire_receive(&wires[LISTENER], &frame, 0, 0, &error), -ECONNABORTED);
    ck_assert_contains(error.text, "a reason");
    ck_assert_int_eq(wire_receive(&wires[LISTENER], &frame, 0, 0, &error), -ECONNRESET);
    close_pair();
}

void add_tls_tests(TCase *tests)
{
    tcase_add_loop_test(tests, bytes_cross_whole_through_full_sockets_and_changes_of_key, 0, 4);
    tcase_add_test(tests, a_goodbye_is_read_before_the_close_behind_it);
}
