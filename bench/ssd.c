/* The SSD tier beside fio on the same file system; what it costs RAM lookups; and its index. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/engine.h"
#include "bench/fio.h"

#define WORKING_SET_BYTES GIB
#define SAVE_BYTES (16 * MIB)
#define PROBE_KEYS 64
#define PROBE_GAP_NS (200 * MICROSECOND)
#define INDEX_BLOCKS 262144

struct ssd_bench {
    struct fio fio;
    struct server sidecar;
    struct engine engine;
    uint64_t block_bytes;
    uint32_t count;
    struct bench_key *keys;
    uint32_t *blocks;
    struct samples write, read, idle_probe, busy_probe;
};

static void add_rate(const struct ssd_bench *bench, struct samples *samples, int64_t start_ns)
{
    samples_add(samples,
                (double)(bench->count * bench->block_bytes) / (double)(clock_now_ns() - start_ns));
}

/* From the first save until the last record is committed, so the copy into the pool counts too. */
static void write_all(struct ssd_bench *bench, uint64_t round)
{
    uint32_t step = bench->engine.shape.block_count;
    keys_from(bench->keys, round << 32, bench->count);
    int64_t start_ns = clock_now_ns();
    for (uint32_t i = 0; i < bench->count; i += step)
        engine_save(&bench->engine, bench->keys + i, MIN(step, bench->count - i), bench->blocks,
                    i > 0);
    sidecar_tell(&bench->sidecar, "flush");
    add_rate(bench, &bench->write, start_ns);
}

static void check_whole(const struct ssd_bench *bench, const struct kvr_result *hit)
{
    if (hit->hit_blocks[KVR_SOURCE_SSD] != bench->count)
        die("only %u of %u blocks came back from the SSD", hit->hit_blocks[KVR_SOURCE_SSD],
            bench->count);
}

static void read_all(struct ssd_bench *bench)
{
    sidecar_tell(&bench->sidecar, "evict");
    int64_t start_ns = clock_now_ns();
    struct kvr_result hit = engine_lookup(&bench->engine, bench->keys, bench->count);
    add_rate(bench, &bench->read, start_ns);
    check_whole(bench, &hit);
    hit.count = MIN(hit.count, bench->engine.shape.block_count);
    for (uint32_t i = 0; i < hit.count; i++)
        engine_fill(&bench->engine, i, ~(uint64_t)i);
    engine_load(&bench->engine, &hit, bench->blocks);
    for (uint32_t i = 0; i < hit.count; i++) {
        if (!engine_holds(&bench->engine, i, i))
            die("block %u came back wrong from the SSD", i);
    }
    kvr_release(bench->engine.client, hit.lease);
}

static void probe(const struct engine *prober, const struct bench_key *keys,
                  struct samples *samples)
{
    clock_sleep(PROBE_GAP_NS);
    int64_t start_ns = clock_now_ns();
    kvr_release(prober->client, engine_lookup(prober, keys, PROBE_KEYS).lease);
    samples_add(samples, (double)(clock_now_ns() - start_ns) / MICROSECOND);
}

/* Another engine looks up blocks in RAM: while the whole set is read, then with the disk idle. */
static void probe_while_reading(struct ssd_bench *bench)
{
    static const uint32_t blocks[PROBE_KEYS];
    sidecar_tell(&bench->sidecar, "evict");
    struct engine prober = engine_attach(&bench->sidecar, engine_shape_of(1, 4096, 1), 0);
    engine_save(&prober, bench->keys, PROBE_KEYS, blocks, false);
    struct kvr_request request = {.size = sizeof request,
                                  .keys = bench->keys,
                                  .key_bytes = sizeof *bench->keys,
                                  .key_count = bench->count,
                                  .timeout_ns = KVR_FOREVER};
    struct kvr_result hit;
    kvr_op op;
    if (kvr_lookup(bench->engine.client, &request, &op) != 0)
        die("%s", kvr_last_error());
    do
        probe(&prober, bench->keys, &bench->busy_probe);
    while (kvr_wait(bench->engine.client, op, 0, &hit) != 0);
    check_whole(bench, &hit);
    kvr_release(bench->engine.client, hit.lease);
    sidecar_tell(&bench->sidecar, "flush");
    while (bench->idle_probe.count < bench->busy_probe.count)
        probe(&prober, bench->keys, &bench->idle_probe);
    engine_close(&prober);
}

static void report_direction(json_t *report, const char *direction, struct samples *ours,
                             double fio_rate)
{
    char name[64];
    snprintf(name, sizeof name, "kvring %s, GB/s", direction);
    double rate = report_samples(report, name, ours);
    snprintf(name, sizeof name, "%s / fio", direction);
    if (fio_rate > 0)
        report_number(report, name, rate / fio_rate);
}

static json_t *report_on(struct ssd_bench *bench)
{
    json_t *report = json_pack("{sI}", "block_bytes", (json_int_t)bench->block_bytes);
    report_direction(report, "write", &bench->write,
                     fio_report_best(&bench->fio, FIO_WRITE, report));
    report_direction(report, "read", &bench->read, fio_report_best(&bench->fio, FIO_READ, report));
    fio_report_each(&bench->fio, report);
    double idle_us = samples_quantile(&bench->idle_probe, 0.99);
    double busy_us = samples_quantile(&bench->busy_probe, 0.99);
    report_samples(report, "RAM lookup, idle, us", &bench->idle_probe);
    report_samples(report, "RAM lookup, reading, us", &bench->busy_probe);
    report_number(report, "p99 idle, us", idle_us);
    report_number(report, "p99 reading / idle", busy_us / idle_us);
    return report;
}

static json_t *measure_size(const struct bench_options *options, uint64_t block_bytes)
{
    struct scratch scratch = scratch_create(options->ssd_dir);
    uint64_t count = options->blocks ? options->blocks : WORKING_SET_BYTES / block_bytes;
    count = MIN(MAX(count, PROBE_KEYS), KVR_MAX_KEYS);
    uint64_t stored_bytes = count * (round_up(block_bytes, 4096) + 4096);
    /* A hit that is read may hold only 70% of the pool. */
    uint64_t pool_bytes = stored_bytes * 3 / 2 + MIB;
    struct ssd_bench bench = {
        .fio = {.folder = scratch.path, .bytes = count * block_bytes, .block_bytes = block_bytes},
        /* Room for two sets, or blocks would grow old, and be written again, as they are read. */
        .sidecar = sidecar_start_with_ssd(pool_bytes, &scratch, 2 * stored_bytes + 2 * MIB),
        .block_bytes = block_bytes,
        .count = (uint32_t)count,
        .keys = must_allocate(count, sizeof *bench.keys),
        .blocks = must_allocate(count, sizeof *bench.blocks),
    };
    uint64_t step = MIN(divide_up(SAVE_BYTES, block_bytes), count);
    bench.engine = engine_attach(&bench.sidecar, engine_shape_of(step, block_bytes, 1), 0);
    for (uint32_t i = 0; i < step; i++)
        engine_fill(&bench.engine, bench.blocks[i] = i, i);

    /* Unmeasured, so that both then write over what was written before. */
    write_all(&bench, options->rounds);
    write_all(&bench, options->rounds + 1);
    fio_prepare(&bench.fio);
    bench.write.count = 0;
    for (uint64_t round = 0; round < options->rounds; round++) {
        write_all(&bench, round);
        read_all(&bench);
        probe_while_reading(&bench);
        fio_run_round(&bench.fio);
    }
    engine_close(&bench.engine);
    server_stop(&bench.sidecar);
    scratch_remove(&scratch);
    free(bench.keys);
    free(bench.blocks);
    return report_on(&bench);
}

/* The growth of the process while one-page blocks pass through a small pool into the ring. */
static double index_bytes_per_block(const struct bench_options *options)
{
    enum {
        CHAIN = 1024
    };
    static const uint32_t blocks[CHAIN];
    static struct bench_key keys[CHAIN];
    uint64_t chains = 2 + divide_up(options->blocks ? options->blocks : INDEX_BLOCKS, CHAIN);
    struct scratch scratch = scratch_create(options->ssd_dir);
    struct server sidecar = sidecar_start_with_ssd(8 * MIB, &scratch, chains * 9 * MIB);
    struct engine engine = engine_attach(&sidecar, engine_shape_of(1, 4096, 1), 0);
    uint64_t before_kib = 0;
    for (uint64_t chain = 0; chain < chains; chain++) {
        if (chain == 2)
            before_kib = server_status_number(&sidecar, "VmRSS:");
        keys_from(keys, chain * CHAIN, CHAIN);
        engine_save(&engine, keys, CHAIN, blocks, false);
        sidecar_tell(&sidecar, "flush");
    }
    double grown_kib = (double)server_status_number(&sidecar, "VmRSS:") - (double)before_kib;
    engine_close(&engine);
    server_stop(&sidecar);
    scratch_remove(&scratch);
    return grown_kib * KIB / (double)((chains - 2) * CHAIN);
}

void bench_ssd(const struct bench_options *options, json_t *report)
{
    json_t *sizes = json_array();
    json_array_append_new(
        sizes, measure_size(options, options->block_bytes ? options->block_bytes : 2 * MIB));
    if (!options->block_bytes)
        json_array_append_new(sizes, measure_size(options, 64 * KIB));
    json_object_set_new(report, "blocks", sizes);
    report_number(report, "index bytes a block", index_bytes_per_block(options));
}
