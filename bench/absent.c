/* A lookup of a key that is nowhere, with many SSD records and with none, at many starts. */
#include <inttypes.h>
#include <stdio.h>

#include "base/json.h"
#include "bench/engine.h"

#define BLOCK_BYTES 4096
#define RECORD_BYTES (2 * BLOCK_BYTES + 128) /* with its header, and its part of the summaries */
#define POOL_BYTES (64 * MIB)
#define SPARE_RING_BYTES (16 * MIB)
#define CHAIN_KEYS 1024
#define CHAINS_PER_FLUSH 8
#define MAX_TURNS 20
#define LOOKUPS_PER_TURN 500

struct host {
    struct scratch ring_folder;
    struct server sidecar;
    struct engine engine;
    uint64_t records;
};

static struct host host_start(const struct bench_options *options, uint64_t records)
{
    static const uint32_t blocks[CHAIN_KEYS];
    static struct bench_key keys[CHAIN_KEYS];
    struct host host = {.ring_folder = scratch_create(options->ssd_dir), .records = records};
    host.sidecar = sidecar_start_with_ssd(POOL_BYTES, &host.ring_folder,
                                          records * RECORD_BYTES + SPARE_RING_BYTES);
    host.engine = engine_attach(&host.sidecar, engine_shape_of(1, BLOCK_BYTES, 1), 0);
    for (uint64_t chain = 0; chain < records / CHAIN_KEYS; chain++) {
        keys_from(keys, chain * CHAIN_KEYS, CHAIN_KEYS);
        engine_save(&host.engine, keys, CHAIN_KEYS, blocks, false);
        if (chain % CHAINS_PER_FLUSH == 0)
            sidecar_tell(&host.sidecar, "flush");
    }
    sidecar_tell(&host.sidecar, "evict");
    return host;
}

static void host_restart(struct host *host)
{
    engine_close(&host->engine);
    server_kill_and_restart(&host->sidecar);
    host->engine = engine_attach(&host->sidecar, host->engine.shape, 0);
}

static void host_stop(struct host *host)
{
    engine_close(&host->engine);
    server_stop(&host->sidecar);
    scratch_remove(&host->ring_folder);
}

static void await_records(const struct host *host)
{
    uint64_t records = sidecar_ssd_records(&host->sidecar);
    if (records < host->records)
        die("the SSD has only %" PRIu64 " of %" PRIu64 " records", records, host->records);
}

static void time_misses(const struct host *host, uint64_t *next_id, struct samples *samples)
{
    for (unsigned i = 0; i < LOOKUPS_PER_TURN; i++) {
        struct bench_key key = key_of((*next_id)++);
        int64_t start_ns = clock_now_ns();
        if (engine_lookup(&host->engine, &key, 1).count != 0)
            die("a key hit that was never saved");
        samples_add(samples, (double)(clock_now_ns() - start_ns) / MICROSECOND);
    }
}

/* Shows that these lookups do reach the SSD's index. */
static void hit_last_record(const struct host *host)
{
    struct bench_key key = key_of(host->records - 1);
    struct kvr_result hit = engine_lookup(&host->engine, &key, 1);
    if (hit.hit_blocks[KVR_SOURCE_SSD] != 1)
        die("a block on the SSD did not hit");
    kvr_release(host->engine.client, hit.lease);
}

/* Returns the ratio. */
static double measure_start(const struct host *full, const struct host *empty, uint64_t *next_id,
                            json_t *report)
{
    struct samples with = {0}, without = {0};
    await_records(full);
    await_records(empty);
    for (uint64_t turn = 0; turn < MIN(full->records / CHAIN_KEYS, MAX_TURNS); turn++) {
        time_misses(full, next_id, &with);
        time_misses(empty, next_id, &without);
    }
    hit_last_record(full);
    double with_us = report_samples(report, "with records, us", &with);
    double ratio = with_us / report_samples(report, "with none, us", &without);
    report_number(report, "with / without", ratio);
    return ratio;
}

/* The first start is the one that wrote the records. Each later one has recovered them. */
void bench_absent(const struct bench_options *options, json_t *report)
{
    uint64_t records = round_up(options->blocks ? options->blocks : 1000000, CHAIN_KEYS);
    uint64_t next_id = records;
    struct host full = host_start(options, records), empty = host_start(options, 0);
    json_t *starts = json_object();
    double worst = 0;
    for (uint64_t start = 0; start <= options->rounds; start++) {
        if (start > 0) {
            host_restart(&full);
            host_restart(&empty);
        }
        json_t *one = json_object();
        double ratio = measure_start(&full, &empty, &next_id, one);
        worst = MAX(worst, ratio);
        char name[32];
        snprintf(name, sizeof name, "start %" PRIu64, start + 1);
        json_object_set_new(starts, name, one);
    }
    json_put_count(report, "records", records);
    json_object_set_new(report, "starts", starts);
    report_number(report, "with / without, at the worst start", worst);
    host_stop(&full);
    host_stop(&empty);
}
