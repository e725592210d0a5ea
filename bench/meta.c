/* Both directories: updates a second, bytes an entry, and a plan beside a bare TCP round trip. */
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/json.h"
#include "base/net/wire.h"
#include "bench/server.h"
#include "meta/directory.h"

#define CHAIN_KEYS 1024
#define CHAINS_PER_CALL (DIRECTORY_UPDATES / CHAIN_KEYS)
#define OWNERS 8
#define CROWD 1000
#define MAX_REDIS_ENTRIES 1000000
#define ROUND_NS (20 * MILLISECOND)
#define LIFETIME_NS (3600 * SECOND)

static const struct namespace_id namespace_id = {{1}};

struct meta_bench {
    struct server server;
    struct directory_location location;
    struct directory *owners[OWNERS], *asker;
    uint64_t rounds, chain_count, random;
    int echo_fd;
    struct error error;
    struct directory_update updates[DIRECTORY_UPDATES];
    struct key keys[CHAIN_KEYS];
    struct plan plan;
};

static void must(const struct meta_bench *bench, int code)
{
    if (code < 0)
        die("%s: %s", bench->location.shown, bench->error.text);
}

static struct key chain_key(uint64_t chain, uint32_t place)
{
    return (struct key){mix64(chain * CHAIN_KEYS + place), chain};
}

static struct directory *connect_owner(struct meta_bench *bench, uint32_t number)
{
    struct directory *owner;
    struct address address;
    snprintf(address.text, sizeof address.text, "host%u:7200", number);
    must(bench, directory_connect(&owner, &bench->location, NEVER, &bench->error));
    must(bench, directory_begin_epoch(owner, &address, LIFETIME_NS, NEVER, &bench->error));
    return owner;
}

/* Returns how long the call took. */
static int64_t publish(struct meta_bench *bench, struct directory *owner, uint64_t chain,
                       uint32_t chain_count, uint8_t tiers)
{
    uint32_t count = chain_count * CHAIN_KEYS;
    for (uint32_t i = 0; i < count; i++)
        bench->updates[i] = (struct directory_update){
            namespace_id, chain_key(chain + i / CHAIN_KEYS, i % CHAIN_KEYS), 0, tiers};
    int64_t start_ns = clock_now_ns();
    must(bench, directory_publish(owner, bench->updates, count, NEVER, &bench->error));
    return clock_now_ns() - start_ns;
}

/* Gives the first `chain_count` chains these tiers, and reports the rate with the slowest call. */
static void publish_all(struct meta_bench *bench, uint64_t chain_count, uint8_t tiers,
                        const char *name, json_t *report)
{
    int64_t total_ns = 0, slowest_ns = 0;
    for (uint64_t call = 0; call < chain_count / CHAINS_PER_CALL; call++) {
        int64_t took_ns = publish(bench, bench->owners[call % OWNERS], call * CHAINS_PER_CALL,
                                  CHAINS_PER_CALL, tiers);
        total_ns += took_ns;
        slowest_ns = MAX(slowest_ns, took_ns);
    }
    json_t *part = json_object();
    json_object_set_new(report, name, part);
    report_number(part, "updates a second",
                  (double)(chain_count * CHAIN_KEYS) / clock_seconds(total_ns));
    report_number(part, "slowest call, us", (double)slowest_ns / MICROSECOND);
}

/* Of `chain`, or of any chain that was filled. Both return microseconds. */
static double time_plan(struct meta_bench *bench, const uint64_t *chain, uint32_t expected)
{
    static const uint8_t held[CHAIN_KEYS];
    uint64_t chosen = chain ? *chain : random_below(&bench->random, bench->chain_count);
    for (uint32_t i = 0; i < CHAIN_KEYS; i++)
        bench->keys[i] = chain_key(chosen, i);
    struct plan_question question = {&namespace_id, 0, bench->keys, held, CHAIN_KEYS, ANY_TIER};
    int64_t start_ns = clock_now_ns();
    must(bench, directory_plan(bench->asker, &question, &bench->plan, NEVER, &bench->error));
    if (bench->plan.key_count != expected)
        die("a plan covered %u keys in place of %u", bench->plan.key_count, expected);
    return (double)(clock_now_ns() - start_ns) / MICROSECOND;
}

static double time_round_trip(const struct meta_bench *bench)
{
    char byte = 0;
    int64_t start_ns = clock_now_ns();
    if (write(bench->echo_fd, &byte, 1) != 1 || read(bench->echo_fd, &byte, 1) != 1)
        die("the echo socket failed: %m");
    return (double)(clock_now_ns() - start_ns) / MICROSECOND;
}

static void compare_plans(struct meta_bench *bench, const uint64_t *chain, uint32_t expected,
                          const char *name, json_t *report)
{
    struct samples plans = {0}, trips = {0};
    int64_t cpu_ns = server_cpu_ns(&bench->server);
    for (uint64_t round = 0; round < bench->rounds; round++) {
        for (int64_t end_ns = clock_now_ns() + ROUND_NS; clock_now_ns() < end_ns;)
            samples_add(&plans, time_plan(bench, chain, expected));
        for (int64_t end_ns = clock_now_ns() + ROUND_NS; clock_now_ns() < end_ns;)
            samples_add(&trips, time_round_trip(bench));
    }
    json_t *part = json_object();
    json_object_set_new(report, name, part);
    cpu_ns = server_cpu_ns(&bench->server) - cpu_ns;
    report_number(part, "server's processor, us",
                  (double)cpu_ns / MICROSECOND / (double)plans.count);
    double plan_us = report_samples(part, "plan, us", &plans);
    report_number(part, "plan / round trip",
                  plan_us / report_samples(part, "TCP round trip, us", &trips));
}

/* Epochs outlive their connections, so a crowd needs few descriptors. */
static void measure_crowd(struct meta_bench *bench, uint32_t hosts, json_t *report)
{
    int64_t last_ns = 0;
    for (uint32_t i = 0; i < hosts; i++) {
        struct directory *owner = connect_owner(bench, OWNERS + i);
        last_ns = publish(bench, owner, bench->chain_count, 1, IN_RAM);
        directory_close(owner);
    }
    char name[64];
    snprintf(name, sizeof name, "1,024 keys that %u hosts hold", hosts);
    compare_plans(bench, &bench->chain_count, CHAIN_KEYS, name, report);
    report_number(json_object_get(report, name), "updates a second",
                  CHAIN_KEYS / clock_seconds(last_ns));
}

static void measure(struct meta_bench *bench, uint64_t entries, uint32_t crowd, json_t *report)
{
    bench->chain_count = divide_up(entries, DIRECTORY_UPDATES) * CHAINS_PER_CALL;
    entries = bench->chain_count * CHAIN_KEYS;
    must(bench, directory_connect(&bench->asker, &bench->location, NEVER, &bench->error));
    for (uint32_t i = 0; i < OWNERS; i++)
        bench->owners[i] = connect_owner(bench, i);
    json_put_count(report, "entries", entries);
    publish_all(bench, bench->chain_count, IN_RAM, "adding", report);
    report_number(report, "bytes an entry",
                  (double)(server_status_number(&bench->server, "VmRSS:") * KIB) / (double)entries);
    compare_plans(bench, NULL, CHAIN_KEYS, "1,024 keys", report);
    compare_plans(bench, &bench->chain_count, 0, "1,024 keys that all miss", report);
    measure_crowd(bench, (uint32_t)MIN(crowd, bench->chain_count), report);
    uint64_t tenth = round_up(divide_up(bench->chain_count, 10), CHAINS_PER_CALL);
    publish_all(bench, tenth, ANY_TIER, "changing tiers", report);
    publish_all(bench, tenth, 0, "removing", report);
    for (uint32_t i = 0; i < OWNERS; i++)
        directory_close(bench->owners[i]);
    directory_close(bench->asker);
}

static int blocking(int fd)
{
    if (fd < 0 || fcntl(fd, F_SETFL, 0) != 0)
        die("cannot open a TCP socket on loopback");
    return wire_open(fd).fd; /* for TCP_NODELAY */
}

/* Another process, which sends back each byte. */
static pid_t start_echo(struct meta_bench *bench)
{
    int listener = blocking(address_listen(&(struct address_parts){"127.0.0.1"}, &bench->error));
    struct address_parts bound = address_of_socket(listener, OUR_END);
    pid_t pid = child_fork();
    if (pid == 0) {
        int fd = blocking(accept(listener, NULL, NULL));
        for (char byte; read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1;)
            continue;
        _exit(EXIT_SUCCESS);
    }
    close(listener);
    bench->echo_fd = blocking(address_connect(address_join(&bound).text, NEVER, &bench->error));
    return pid;
}

static json_t *measure_server(struct meta_bench *bench, const char *scheme, uint64_t entries,
                              uint32_t crowd)
{
    char url[sizeof bench->server.socket + 16];
    snprintf(url, sizeof url, "%s://%s", scheme, bench->server.socket);
    must(bench,
         directory_locate(&bench->location, url, NULL, &(struct credentials){0}, &bench->error));
    json_t *report = json_object();
    measure(bench, entries, crowd, report);
    return report;
}

void bench_meta(const struct bench_options *options, json_t *report)
{
    static struct meta_bench bench;
    uint64_t entries = options->blocks ? options->blocks : 10000000;
    if (sodium_init() < 0)
        die("libsodium found no source of randomness");
    bench.rounds = options->rounds;
    pid_t echo = start_echo(&bench);

    bench.server = meta_start();
    json_object_set_new(report, "kvring-meta", measure_server(&bench, "kvring", entries, CROWD));
    server_stop(&bench.server);

    json_object_set_new(
        report, "Redis",
        redis_start_on_tcp(&bench.server)
            ? measure_server(&bench, "redis", MIN(entries, MAX_REDIS_ENTRIES), CROWD / 10)
            : json_string("skipped: redis-server is not installed"));
    server_stop(&bench.server);
    close(bench.echo_fd);
    child_stop(echo);
}
