/*
 * What Valkey, Redis or a Sentinel answers: roles, the master's address, the slot map,
 * redirections, records, owners and marks. An input's first byte chooses the kind of URL. The rest
 * is what each connection receives, in the order of their opening, with a bar between them.
 */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "meta/back_end.h"
#include "tests/fuzz/erasure_calls.h"

#define RECORD "$12\r\nownerAnonce\1\r\n"
#define OWNER "$18\r\nownerAnonceother:1\r\n"
#define MAP "*1\r\n*4\r\n:0\r\n:16383\r\n*2\r\n$0\r\n\r\n:1\r\n*2\r\n$3\r\n::1\r\n:2\r\n"
#define PLAN "*1\r\n" RECORD OWNER
#define BEGIN "+OK\r\n+OK\r\n"
#define PUBLISH "*1\r\n" RECORD ":1\r\n$1\r\n0\r\n" OWNER
#define RENEW ":1\r\n$1\r\n1\r\n"
#define HEX "0000000000000000"
#define PART "$83\r\nkvring1:blocks:" HEX HEX HEX HEX ":0:0\r\n"
#define NO_PARTS "$-1\r\n$-1\r\n$-1\r\n$-1\r\n$-1\r\n"
#define SWEEP                                                                                      \
    PART NO_PARTS NO_PARTS NO_PARTS "*2\r\n$16\r\n" HEX "\r\n" RECORD "$-1\r\n*1\r\n:0\r\n"
#define HOSTS "*2\r\n$1\r\n0\r\n*1\r\n$15\r\nkvring1:owner:0\r\n" OWNER
#define NEWS "*4\r\n:9\r\n:0\r\n:1\r\n*1\r\n$112\r\n" HEX HEX HEX HEX HEX HEX HEX "\r\n"
#define REPORTS "*2\r\n$1\r\n0\r\n*3\r\n:9\r\n:1\r\n$24\r\n" HEX "a\0a:1\0b\0\r\n"
#define END ":1\r\n:1\r\n"
#define PING ":0\r\n"
#define ALONE "-ERR no cluster\r\n"
#define MASTER "*4\r\n$4\r\nmode\r\n$10\r\nstandalone\r\n$4\r\nrole\r\n$6\r\nmaster\r\n"
#define REPLICA "*2\r\n$4\r\nrole\r\n$7\r\nreplica\r\n"
#define INFO "$35\r\n#\r\nmaster_host:::1\r\nmaster_port:2\r\n\r\n"
#define ADDRESS "*2\r\n$3\r\n::1\r\n$1\r\n2\r\n"
#define CALLS ALONE MASTER PLAN PING BEGIN PUBLISH RENEW SWEEP HOSTS NEWS REPORTS END

#define MAX_CONNECTIONS 16

static struct reader unread;
static int far_ends[MAX_CONNECTIONS];
static unsigned connection_count;

/* Linked in place of address_connect(), so that no address in an input is ever dialled. */
int connect_once(const char *text, int64_t deadline_ns,
                 struct error *error) __asm__("__wrap_address_connect");

int connect_once(const char *text, int64_t deadline_ns, struct error *error)
{
    (void)deadline_ns;
    if (unread.left == 0 || connection_count == MAX_CONNECTIONS)
        return FAIL(error, ECONNREFUSED, "%s is not there", text);
    const char *bar = memchr(unread.at, '|', unread.left);
    size_t bytes = bar ? (size_t)(bar - unread.at) : unread.left;
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    MUST(bytes == 0 || write(ends[1], unread.at, bytes) == (ssize_t)bytes);
    shutdown(far_ends[connection_count++] = ends[1], SHUT_WR);
    bytes += bar != NULL;
    unread = (struct reader){unread.at + bytes, unread.left - bytes};
    return ends[0];
}

/* hiredis allocates for as many elements as a list announces. That is not ours to test. */
static bool announces_a_huge_list(struct reader input)
{
    for (unsigned digits = 0, in_count = 0; input.left > 0;) {
        uint8_t byte = read_u8(&input);
        in_count = byte == '*' || (in_count && byte != '\r');
        digits = in_count ? digits + 1 : 0;
        if (digits > 5)
            return true;
    }
    return false;
}

/* True if all went well. */
static bool make_calls(const struct directory_location *location)
{
    static const struct claim claim = {{1, 2}};
    static struct plan plan;
    struct directory_update update = {.key = {1}, .tiers = IN_RAM};
    struct plan_question question = {&update.id, 0, &update.key, (uint8_t[1]){0}, 1, ANY_TIER};
    struct directory *directory;
    struct error error;
    int64_t deadline_ns = clock_now_ns() + MINUTE;
    bool failed = directory_connect(&directory, location, deadline_ns, &error) ||
                  directory_plan(directory, &question, &plan, deadline_ns, &error) ||
                  valkey_back_end.ping(directory, deadline_ns, &error) ||
                  valkey_back_end.claim_epoch(directory, &(struct address){"host:1"}, MINUTE,
                                              &claim, &(struct claim){0}, deadline_ns, &error);
    if (!failed) {
        directory->has_epoch = true;
        failed = directory_publish(directory, &update, 1, deadline_ns, &error) ||
                 directory_heartbeat(directory, deadline_ns, &error) ||
                 !fuzz_follow_erasures(directory, deadline_ns) ||
                 directory_end_epoch(directory, deadline_ns, &error);
    }
    directory_close(directory);
    return !failed && plan.leg_count == 1;
}

bool fuzz_try(struct reader input)
{
    static struct directory_location location;
    if (announces_a_huge_list(input))
        return false;
    const char *url =
        read_u8(&input) == 'S' ? "redis+sentinel://:a@one:1,two:1/name" : "redis://server:1";
    struct error error;
    MUST(directory_locate(&location, url, NULL, &(struct credentials){0}, &error) == 0 &&
         directory_location_open(&location, &(struct tls_files){0}, &error) == 0);
    unread = input;
    bool went_well = make_calls(&location);
    /* A second connection goes by what the first has learned. */
    if (unread.left > 0)
        went_well = make_calls(&location);
    directory_location_close(&location);
    while (connection_count > 0)
        close(far_ends[--connection_count]);
    return went_well;
}

#define EXAMPLE(text)                                                                              \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }

bool fuzz_example(unsigned number, struct writer *out)
{
    static const struct reader examples[] = {
        EXAMPLE("R" CALLS),
        EXAMPLE("R" MAP PING "-MOVED 1 :1\r\n-ASK 1 :1\r\n+OK\r\n" PLAN PING MAP BEGIN PUBLISH MAP
                    RENEW SWEEP MAP HOSTS NEWS REPORTS END),
        EXAMPLE("R" ALONE REPLICA INFO "|" CALLS "|" REPLICA),
        EXAMPLE("S-NOAUTH\r\n+OK\r\n*-1\r\n|" ADDRESS "|+OK\r\n" CALLS "|" ADDRESS),
    };
    if (number < COUNT_OF(examples))
        write_bytes(out, examples[number].at, examples[number].left);
    return number < COUNT_OF(examples);
}
