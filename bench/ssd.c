/* The SSD tier beside fio on the same file system; what it costs RAM lookups; and its index. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/engine.h"

#define WORKING_SET_BYTES GIB
#define SAVE_BYTES (16 * MIB)
#define FIO_IN_FLIGHT_BYTES (32 * MIB) /* as much as a ring has */
#define FIO_MAX_DEPTH 256
#define PROBE_KEYS 64
#define PROBE_GAP_NS (200 * MICROSECOND)
#define INDEX_BLOCKS 262144

struct ssd_bench {
    const struct scratch *scratch;
    struct server sidecar;
    struct engine engine;
    uint64_t block_bytes;
    uint32_t count;
    struct bench_key *keys;
    uint32_t *blocks;
    struct samples write, read, fio_write, fio_read, idle_probe, busy_probe;
};

static void run_fio(const struct ssd_bench *bench, const char *direction, struct samples *samples)
{
    char file[sizeof bench->scratch->path + 16], mode[32], size[32], block[32], depth[32];
    snprintf(file, sizeof file, "--directory=%s", bench->scratch->path);
    snprintf(mode, sizeof mode, "--rw=%s", direction);
    snprintf(size, sizeof size, "--size=%" PRIu64, bench->count * bench->block_bytes);
    snprintf(block, sizeof block, "--bs=%" PRIu64, bench->block_bytes);
    snprintf(depth, sizeof depth, "--iodepth=%" PRIu64,
             MAX(MIN(FIO_IN_FLIGHT_BYTES / bench->block_bytes, FIO_MAX_DEPTH), 1));
    int output[2];
    if (pipe(output) != 0)
        die("cannot make a pipe: %m");
    pid_t pid = child_fork();
    if (pid == 0) {
        dup2(output[1], STDOUT_FILENO);
        execlp("fio", "fio", "--name=fio", file, mode, size, block, depth, "--ioengine=io_uring",
               "--direct=1", "--fixedbufs", "--output-format=json", NULL);
        _exit(EXIT_FAILURE);
    }
    close(output[1]);
    json_t *result = json_loadfd(output[0], 0, NULL);
    close(output[0]);
    waitpid(pid, NULL, 0);
    double rate = 0;
    json_unpack(result, "{s[{s{sF}}]}", "jobs", direction, "bw_bytes", &rate);
    json_decref(result);
    if (rate > 0)
        samples_add(samples, rate / 1e9);
}

static void add_rate(const struct ssd_bench *bench, struct samples *samples, int64_t start_ns)
{
    samples_add(samples,
                (double)(bench->count * bench->block_bytes) / (double)(clock_now_ns() - start_ns));
}

/* From the first save until the last record is committed, so the copy into the pool counts too. */
static void write_all(struct ssd_bench *bench, uint64_t round)
{
    uint32_t step = bench->engine.shape.block_count;
    for (uint32_t i = 0; i < bench->count; i++)
        bench->keys[i] = key_of(round << 32 | i);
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
                             struct samples *fio)
{
    char name[64];
    snprintf(name, sizeof name, "kvring %s, GB/s", direction);
    double rate = report_samples(report, name, ours);
    snprintf(name, sizeof name, "fio %s, GB/s", direction);
    if (fio->count == 0) {
        json_object_set_new(report, name,
                            json_string("skipped: fio is missing or cannot run here"));
        return;
    }
    rate /= report_samples(report, name, fio);
    snprintf(name, sizeof name, "%s / fio", direction);
    report_number(report, name, rate);
}

static json_t *report_on(struct ssd_bench *bench)
{
    json_t *report = json_pack("{sI}", "block_bytes", (json_int_t)bench->block_bytes);
    report_direction(report, "write", &bench->write, &bench->fio_write);
    report_direction(report, "read", &bench->read, &bench->fio_read);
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
        .scratch = &scratch,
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
    run_fio(&bench, "write", &bench.fio_write);
    bench.write.count = bench.fio_write.count = 0;
    for (uint64_t round = 0; round < options->rounds; round++) {
        write_all(&bench, round);
        read_all(&bench);
        probe_while_reading(&bench);
        run_fio(&bench, "write", &bench.fio_write);
        run_fio(&bench, "read", &bench.fio_read);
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
        for (uint32_t i = 0; i < CHAIN; i++)
            keys[i] = key_of(chain * CHAIN + i);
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
