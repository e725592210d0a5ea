/* Lookup, lease and release among many blocks, beside Redis's EXISTS; and what a block costs. */
#include <hiredis/hiredis.h>
#include <stdio.h>

#include "bench/engine.h"

#define CHAIN_KEYS 1024
#define BLOCK_BYTES 4096
#define LOOKUPS_PER_ROUND 100

struct lookup_bench {
    struct server sidecar, redis_server;
    struct engine engine;
    redisContext *redis; /* NULL if Redis is not installed */
    uint64_t chain_count;
    uint64_t random;
    struct bench_key keys[CHAIN_KEYS];
};

static void choose_chain(struct lookup_bench *bench, uint64_t chain)
{
    keys_from(bench->keys, chain * CHAIN_KEYS, CHAIN_KEYS);
}

/* Keys that were saved apart, so that their blocks share nothing: the store's worst case. */
static void choose_scattered(struct lookup_bench *bench)
{
    for (uint32_t i = 0; i < CHAIN_KEYS; i++)
        bench->keys[i] = key_of(random_below(&bench->random, bench->chain_count * CHAIN_KEYS));
}

/* Returns microseconds. The command is formatted before the clock starts. */
static double ask_redis(struct lookup_bench *bench, bool setting)
{
    static const char *words[1 + 2 * CHAIN_KEYS];
    static size_t lengths[1 + 2 * CHAIN_KEYS];
    int count = 1;
    words[0] = setting ? "MSET" : "EXISTS";
    lengths[0] = setting ? 4 : 6;
    for (uint32_t i = 0; i < CHAIN_KEYS; i++) {
        words[count] = (const char *)&bench->keys[i];
        lengths[count++] = sizeof bench->keys[i];
        if (setting) {
            words[count] = "1";
            lengths[count++] = 1;
        }
    }
    void *answer = NULL;
    redisAppendCommandArgv(bench->redis, count, words, lengths);
    int64_t start_ns = clock_now_ns();
    redisGetReply(bench->redis, &answer);
    int64_t took_ns = clock_now_ns() - start_ns;
    const redisReply *reply = answer;
    if (!reply || reply->type == REDIS_REPLY_ERROR || (!setting && reply->integer != CHAIN_KEYS))
        die("Redis did not hold every key: %s", reply ? "wrong reply" : bench->redis->errstr);
    freeReplyObject(answer);
    return (double)took_ns / MICROSECOND;
}

/* The ping comes back only after the release has been done. */
static double ask_kvring(struct lookup_bench *bench)
{
    int64_t start_ns = clock_now_ns();
    struct kvr_result hit = engine_lookup(&bench->engine, bench->keys, CHAIN_KEYS);
    kvr_release(bench->engine.client, hit.lease);
    engine_ping(&bench->engine);
    if (hit.count != CHAIN_KEYS)
        die("only %u of %d resident keys hit", hit.count, CHAIN_KEYS);
    return (double)(clock_now_ns() - start_ns) / MICROSECOND;
}

/* All that the kernel counts against the process beyond the pool, code and stacks included. */
static void report_bookkeeping(const struct lookup_bench *bench, uint64_t chains, json_t *report)
{
    uint64_t resident = (server_status_number(&bench->sidecar, "VmRSS:") +
                         server_status_number(&bench->sidecar, "HugetlbPages:")) *
                        KIB;
    uint64_t pool = bench->chain_count * CHAIN_KEYS * BLOCK_BYTES;
    char name[64];
    snprintf(name, sizeof name, "bytes a block at %.0f", (double)chains * CHAIN_KEYS);
    report_number(report, name, (double)(resident - pool) / (double)(chains * CHAIN_KEYS));
}

static void fill(struct lookup_bench *bench, json_t *report)
{
    static const uint32_t blocks[CHAIN_KEYS];
    for (uint64_t chain = 1; chain <= bench->chain_count; chain++) {
        choose_chain(bench, chain - 1);
        engine_save(&bench->engine, bench->keys, CHAIN_KEYS, blocks, false);
        if (bench->redis)
            ask_redis(bench, true);
        if (chain == divide_up(bench->chain_count, 10) || chain == bench->chain_count)
            report_bookkeeping(bench, chain, report);
    }
}

static void compare(struct lookup_bench *bench, uint64_t rounds, bool scattered, json_t *report)
{
    struct samples ours = {0}, theirs = {0};
    for (uint64_t i = 0; i < 2 * rounds * LOOKUPS_PER_ROUND; i++) {
        if (scattered)
            choose_scattered(bench);
        else
            choose_chain(bench, random_below(&bench->random, bench->chain_count));
        if (i / LOOKUPS_PER_ROUND % 2 == 0)
            samples_add(&ours, ask_kvring(bench));
        else if (bench->redis)
            samples_add(&theirs, ask_redis(bench, false));
    }
    json_t *part = json_object();
    json_object_set_new(report, scattered ? "1,024 unrelated keys" : "a chain of 1,024 keys", part);
    double our_us = report_samples(part, "kvring, us", &ours);
    if (bench->redis)
        report_number(part, "Redis / kvring",
                      report_samples(part, "Redis EXISTS, us", &theirs) / our_us);
    else
        json_object_set_new(part, "Redis", json_string("skipped: redis-server is not installed"));
}

void bench_lookup(const struct bench_options *options, json_t *report)
{
    static struct lookup_bench bench;
    bench.chain_count = divide_up(options->blocks ? options->blocks : 1000000, CHAIN_KEYS);
    bench.sidecar =
        sidecar_start(bench.chain_count * CHAIN_KEYS * BLOCK_BYTES, (const char *[]){NULL});
    bench.engine = engine_attach(&bench.sidecar, engine_shape_of(1, BLOCK_BYTES, 1), 0);
    if (redis_start(&bench.redis_server))
        bench.redis = redisConnectUnix(bench.redis_server.socket);
    fill(&bench, report);
    compare(&bench, options->rounds, false, report);
    compare(&bench, options->rounds, true, report);
    redisFree(bench.redis);
    server_stop(&bench.redis_server);
    engine_close(&bench.engine);
    server_stop(&bench.sidecar);
}
