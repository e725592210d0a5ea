/*
 * A TCP fetch from another sidecar's RAM and SSD, plain and encrypted, beside a bare stream of the
 * same kind and a local read. One owner serves both requesters.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "bench/bare_stream.h"
#include "bench/engine.h"
#include "sidecar/store/store.h"

#define WORKING_SET_BYTES (512 * MIB)
#define SMALL_LOOKUPS 200

struct host {
    struct server sidecar;
    struct engine engine;
};

struct requester {
    struct host host;
    struct bare_stream bare;
    struct samples bare_speeds, ram_speeds, ssd_speeds;
};

struct peer_bench {
    struct secret_file secret;
    struct scratch ring_folder;
    struct server meta;
    struct host owner;
    struct requester requesters[STREAM_KINDS];
    struct bench_key *keys;
    uint32_t *blocks;
    uint32_t count;
    uint64_t bytes;
    uint64_t first_id;
};

static double speed_since(const struct peer_bench *bench, int64_t start_ns)
{
    return (double)bench->bytes / (double)(clock_now_ns() - start_ns);
}

static double copy_bare(const struct peer_bench *bench, const struct requester *requester)
{
    int64_t start_ns = clock_now_ns();
    bare_stream_copy(&requester->bare, requester->host.engine.memory);
    return speed_since(bench, start_ns);
}

static void save_fresh_blocks(struct peer_bench *bench)
{
    bench->first_id += bench->count;
    for (uint32_t i = 0; i < bench->count; i++) {
        bench->keys[i] = key_of(bench->first_id + i);
        engine_fill(&bench->owner.engine, i, bench->first_id + i);
    }
    engine_save(&bench->owner.engine, bench->keys, bench->count, bench->blocks, false);
    sidecar_tell(&bench->owner.sidecar, "flush");
}

static void evict(const struct host *host)
{
    engine_ping(&host->engine); /* after which its releases have been seen */
    sidecar_tell(&host->sidecar, "evict");
}

/* Times the lookup alone, which ends with the blocks in that host's pool. Leaves its RAM empty. */
static double fetch(const struct peer_bench *bench, const struct host *host, enum kvr_source source)
{
    const struct engine *engine = &host->engine;
    int64_t start_ns = clock_now_ns();
    struct kvr_result hit = engine_lookup(engine, bench->keys, bench->count);
    double speed = speed_since(bench, start_ns);
    if (hit.hit_blocks[source] != bench->count)
        die("only %u of %u blocks came from the expected source", hit.hit_blocks[source],
            bench->count);
    for (uint32_t i = 0; i < bench->count; i++)
        engine_fill(engine, i, 0);
    engine_load(engine, &hit, bench->blocks);
    for (uint32_t i = 0; i < bench->count; i++) {
        if (!engine_holds(engine, i, bench->first_id + i))
            die("wrong bytes were loaded for block %u", i);
    }
    kvr_release(engine->client, hit.lease);
    evict(host);
    return speed;
}

static void report_speeds(struct requester *requester, enum stream_kind kind, double disk_speed,
                          json_t *report)
{
    bool is_plain = kind == STREAM_PLAIN;
    double bare = report_samples(report, is_plain ? "socket_copy_gb_per_s" : "tls_stream_gb_per_s",
                                 &requester->bare_speeds);
    double ram = report_samples(report, "peer_ram_gb_per_s", &requester->ram_speeds);
    double ssd = report_samples(report, "peer_ssd_gb_per_s", &requester->ssd_speeds);
    report_number(report, is_plain ? "peer_ram_to_socket_copy" : "peer_ram_to_tls_stream",
                  ram / bare);
    report_number(report, "peer_ssd_time_to_slower_part", MIN(disk_speed, ram) / ssd);
}

static void measure_speeds(struct peer_bench *bench, uint64_t rounds,
                           json_t *const reports[STREAM_KINDS])
{
    struct requester *const end = bench->requesters + STREAM_KINDS;
    struct samples disk = {0};
    for (uint64_t round = 0; round < rounds; round++) {
        save_fresh_blocks(bench);
        for (struct requester *at = bench->requesters; at < end; at++) {
            samples_add(&at->bare_speeds, copy_bare(bench, at));
            samples_add(&at->ram_speeds, fetch(bench, &at->host, KVR_SOURCE_PEER_RAM));
        }
        evict(&bench->owner);
        samples_add(&disk, fetch(bench, &bench->owner, KVR_SOURCE_SSD));
        for (struct requester *at = bench->requesters; at < end; at++)
            samples_add(&at->ssd_speeds, fetch(bench, &at->host, KVR_SOURCE_PEER_SSD));
    }
    double disk_speed = report_samples(reports[STREAM_PLAIN], "local_ssd_gb_per_s", &disk);
    for (unsigned kind = 0; kind < STREAM_KINDS; kind++)
        report_speeds(&bench->requesters[kind], kind, disk_speed, reports[kind]);
}

static double lookup_seconds(const struct engine *engine, const struct bench_key *key)
{
    int64_t start_ns = clock_now_ns();
    struct kvr_result hit = engine_lookup(engine, key, 1);
    int64_t took_ns = clock_now_ns() - start_ns;
    kvr_release(engine->client, hit.lease);
    return clock_seconds(took_ns);
}

static void measure_latencies(const struct peer_bench *bench, const struct host *host,
                              json_t *report)
{
    struct samples hits = {0};
    struct samples misses = {0};
    for (uint32_t i = 0; i < MIN(bench->count, SMALL_LOOKUPS); i++) {
        struct bench_key unknown = key_of(~(uint64_t)i);
        samples_add(&hits, lookup_seconds(&host->engine, &bench->keys[i]));
        samples_add(&misses, lookup_seconds(&host->engine, &unknown));
    }
    report_samples(report, "one_block_from_peer_seconds", &hits);
    report_samples(report, "miss_through_directory_seconds", &misses);
    evict(host);
}

static void start_hosts(struct peer_bench *bench, const struct bench_options *options,
                        uint64_t block_bytes)
{
    struct engine_shape shape = engine_shape_of(bench->count, block_bytes, options->pieces);
    uint64_t pool_bytes = 2 * round_up(block_bytes, PAGE_BYTES) * bench->count;
    uint64_t record_bytes = pool_bytes + 2 * PAGE_BYTES * bench->count; /* each has a header */
    char ssd_size[32];
    snprintf(ssd_size, sizeof ssd_size, "%" PRIu64, record_bytes + record_bytes / 64 + 2 * MIB);
    const char *eviction = eviction_name(options->eviction);
    bench->secret = secret_file_create();
    bench->ring_folder = scratch_create(options->ssd_dir);
    bench->meta = meta_start_with_secret(&bench->secret);
    bench->owner.sidecar = sidecar_start_in_cluster(
        pool_bytes, &bench->meta, &bench->secret,
        (const char *[]){"--eviction", eviction, "--ssd-dir", bench->ring_folder.path, "--ssd-size",
                         ssd_size, NULL});
    sidecar_tell(&bench->owner.sidecar, "flush");
    bench->owner.engine = engine_attach(&bench->owner.sidecar, shape, -1);
    for (unsigned kind = 0; kind < STREAM_KINDS; kind++) {
        struct host *host = &bench->requesters[kind].host;
        /* Neither value lets a connection of the other kind through. */
        const char *encryption = kind == STREAM_PLAIN ? "off" : "required";
        host->sidecar = sidecar_start_in_cluster(
            pool_bytes, &bench->meta, &bench->secret,
            (const char *[]){"--eviction", eviction, "--encryption", encryption, NULL});
        host->engine = engine_attach(&host->sidecar, shape, -1);
    }
}

static void stop_host(struct host *host)
{
    engine_close(&host->engine);
    server_stop(&host->sidecar);
}

void bench_peer(const struct bench_options *options, json_t *report)
{
    uint64_t block_bytes = options->block_bytes ? options->block_bytes : 2 * MIB;
    uint64_t count = options->blocks ? options->blocks : divide_up(WORKING_SET_BYTES, block_bytes);
    if (count > KVR_MAX_KEYS)
        die("a lookup takes at most %d blocks; lower --blocks", KVR_MAX_KEYS);
    struct peer_bench bench = {.keys = must_allocate(count, sizeof *bench.keys),
                               .blocks = must_allocate(count, sizeof *bench.blocks),
                               .count = (uint32_t)count,
                               .bytes = count * block_bytes};
    for (uint32_t i = 0; i < count; i++)
        bench.blocks[i] = i;
    start_hosts(&bench, options, block_bytes);
    for (unsigned kind = 0; kind < STREAM_KINDS; kind++) {
        struct requester *requester = &bench.requesters[kind];
        requester->bare = bare_stream_open(kind, bench.owner.engine.memory, bench.bytes);
        copy_bare(&bench, requester); /* so that no page is touched for the first time later */
    }

    json_t *const reports[] = {[STREAM_PLAIN] = report, [STREAM_TLS] = json_object()};
    json_put_count(report, "block_bytes", block_bytes);
    json_put_count(report, "fetched_bytes", bench.bytes);
    json_put_text(reports[STREAM_PLAIN], "encryption", "none");
    json_put_text(reports[STREAM_TLS], "encryption", "TLS 1.3, " BARE_TLS_SUITE);
    measure_speeds(&bench, options->rounds, reports);
    save_fresh_blocks(&bench);
    for (unsigned kind = 0; kind < STREAM_KINDS; kind++) {
        measure_latencies(&bench, &bench.requesters[kind].host, reports[kind]);
        bare_stream_close(&bench.requesters[kind].bare);
    }
    json_object_set_new(report, "encrypted", reports[STREAM_TLS]);

    for (unsigned kind = 0; kind < STREAM_KINDS; kind++)
        stop_host(&bench.requesters[kind].host);
    stop_host(&bench.owner);
    server_stop(&bench.meta);
    scratch_remove(&bench.ring_folder);
    scratch_remove(&bench.secret.home);
    free(bench.keys);
    free(bench.blocks);
}
