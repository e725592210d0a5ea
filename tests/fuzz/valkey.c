/* What Valkey or Redis answers: the slot map, redirections, records, owners and marks. */
#include <errno.h>

#include "base/clock.h"
#include "meta/back_end.h"
#include "tests/fuzz/erasure_calls.h"

#define RECORD "$12\r\nownerAnonce\1\r\n"
#define OWNER "$18\r\nownerAnonceother:1\r\n"
#define MAP "*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n$0\r\n\r\n:1\r\n"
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

static int the_socket;

/* Linked in place of address_connect(), so that no address in an input is ever dialled. */
int connect_once(const char *text, int64_t deadline_ns,
                 struct error *error) __asm__("__wrap_address_connect");

int connect_once(const char *text, int64_t deadline_ns, struct error *error)
{
    (void)deadline_ns;
    int fd = the_socket;
    the_socket = -1;
    return fd >= 0 ? fd : FAIL(error, ECONNREFUSED, "%s is not there", text);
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

bool fuzz_try(struct reader input)
{
    static const struct directory_location location = {&valkey_back_end, .seeds = {{"server:1"}},
                                                       .seed_count = 1};
    static struct plan plan;
    if (announces_a_huge_list(input))
        return false;
    struct directory_update update = {.key = {1}, .tiers = IN_RAM};
    struct plan_question question = {&update.id, 0, &update.key, (uint8_t[1]){0}, 1, ANY_TIER};
    struct directory *directory;
    struct error error;
    int64_t deadline_ns = clock_now_ns() + MINUTE;
    the_socket = fuzz_socket_open(input);
    bool failed = directory_connect(&directory, &location, deadline_ns, &error) ||
                  directory_plan(directory, &question, &plan, deadline_ns, &error) ||
                  directory_begin_epoch(directory, &(struct address){"host:1"}, MINUTE, deadline_ns,
                                        &error) ||
                  directory_publish(directory, &update, 1, deadline_ns, &error) ||
                  directory_heartbeat(directory, deadline_ns, &error) ||
                  !fuzz_follow_erasures(directory, deadline_ns) ||
                  directory_end_epoch(directory, deadline_ns, &error);
    directory_close(directory);
    fuzz_socket_close(NULL);
    return !failed && plan.leg_count == 1;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    static const char alone[] =
        "-ERR no cluster\r\n" PLAN BEGIN PUBLISH RENEW SWEEP HOSTS NEWS REPORTS END;
    static const char clustered[] = MAP "-MOVED 1 :1\r\n-ASK 1 :1\r\n+OK\r\n" PLAN MAP BEGIN PUBLISH
        MAP RENEW SWEEP MAP HOSTS NEWS REPORTS END;
    if (number < 2)
        write_bytes(out, number ? clustered : alone,
                    (number ? sizeof clustered : sizeof alone) - 1);
    return number < 2;
}
