/*
 * Save and load of scattered blocks with one copy thread, beside memcpy of the same pieces, and
 * beside the sidecar's own streaming stores with nothing around them. Or else with checksums,
 * beside the same without.
 */
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "bench/engine.h"
#include "sidecar/copy/stream.h"

#define WORKING_SET_BYTES GIB
/* With the default working set, long enough that most checksums no longer wait for a pause. */
#define SUSTAINED_SAVES 40

struct copy_bench {
    struct engine engine;
    char *plain_pool; /* the same kind of memory as the sidecar's */
    struct bench_key *keys;
    uint64_t bytes;
    uint64_t random;
    struct samples save, load, plain_save, plain_load, streamed_save, streamed_load, sustained;
};

static void add_rate(struct samples *samples, uint64_t bytes, int64_t start_ns)
{
    samples_add(samples, (double)bytes / (double)(clock_now_ns() - start_ns));
}

static void copy_by_memcpy(void *to, const void *from, size_t bytes, const void *next)
{
    (void)next;
    memcpy(to, from, bytes);
}

static void copy_plainly(const struct copy_bench *bench, const uint32_t *blocks, bool saving,
                         copy_function *copy, struct samples *rates)
{
    const struct engine *engine = &bench->engine;
    const struct engine_shape *shape = &engine->shape;
    char *stored = bench->plain_pool;
    int64_t start_ns = clock_now_ns();
    for (uint32_t i = 0; i < shape->block_count; i++) {
        for (uint32_t piece = 0; piece < shape->piece_count; piece++) {
            char *scattered = engine_piece(engine, blocks[i], piece);
            char *next = piece + 1 < shape->piece_count
                             ? engine_piece(engine, blocks[i], piece + 1)
                             : engine_piece(engine, blocks[(i + 1) % shape->block_count], 0);
            if (saving)
                copy(stored, scattered, shape->piece_bytes, next);
            else
                copy(scattered, stored, shape->piece_bytes, stored + shape->piece_bytes);
            stored += shape->piece_bytes;
        }
    }
    stream_copy_fence();
    add_rate(rates, bench->bytes, start_ns);
}

/* New keys every round, so each save evicts the round before and copies everything. */
static void run_round(struct copy_bench *bench, uint64_t first_id)
{
    const struct engine *engine = &bench->engine;
    uint32_t count = engine->shape.block_count;
    uint32_t *from = shuffled(count, &bench->random);
    uint32_t *to = shuffled(count, &bench->random);
    for (uint32_t i = 0; i < count; i++) {
        bench->keys[i] = key_of(first_id + i);
        engine_fill(engine, from[i], first_id + i);
    }
    if (bench->plain_pool) {
        copy_plainly(bench, from, true, copy_by_memcpy, &bench->plain_save);
        copy_plainly(bench, from, true, stream_copy_choose().copy, &bench->streamed_save);
    }
    int64_t start_ns = clock_now_ns();
    uint32_t stored = engine_save(engine, bench->keys, count, from, false);
    add_rate(&bench->save, bench->bytes, start_ns);

    start_ns = clock_now_ns();
    struct kvr_result hit = engine_lookup(engine, bench->keys, count);
    engine_load(engine, &hit, to);
    add_rate(&bench->load, bench->bytes, start_ns);
    kvr_release(engine->client, hit.lease);
    for (uint32_t i = 0; i < count; i++) {
        if (stored != count || hit.count != count || !engine_holds(engine, to[i], first_id + i))
            die("block %u came back wrong (%u stored, %u hit)", i, stored, hit.count);
    }
    if (bench->plain_pool) {
        copy_plainly(bench, to, false, copy_by_memcpy, &bench->plain_load);
        copy_plainly(bench, to, false, stream_copy_choose().copy, &bench->streamed_load);
    }
    free(from);
    free(to);
}

static void save_without_pause(struct copy_bench *bench, uint64_t first_id)
{
    uint32_t count = bench->engine.shape.block_count;
    uint32_t *from = shuffled(count, &bench->random);
    int64_t start_ns = clock_now_ns();
    for (unsigned save = 0; save < SUSTAINED_SAVES; save++) {
        keys_from(bench->keys, first_id, count);
        first_id += count;
        if (engine_save(&bench->engine, bench->keys, count, from, false) != count)
            die("a save was cut short");
    }
    add_rate(&bench->sustained, SUSTAINED_SAVES * bench->bytes, start_ns);
    free(from);
}

/* Each sidecar finishes its checksums before the other has its turn. */
static void compare_checksums(const struct bench_options *options, struct engine_shape shape,
                              uint64_t block_bytes, json_t *report)
{
    uint64_t count = shape.block_count, pool_bytes = (count + 1) * round_up(block_bytes, 4096);
    struct scratch scratch = scratch_create("/dev/shm");
    struct server sidecars[] = {sidecar_start_for_copies_to_file(pool_bytes, &scratch),
                                sidecar_start_for_copies(pool_bytes)};
    struct copy_bench benches[COUNT_OF(sidecars)], *with = &benches[0], *without = &benches[1];
    for (size_t i = 0; i < COUNT_OF(sidecars); i++)
        benches[i] = (struct copy_bench){.engine = engine_attach(&sidecars[i], shape, 0),
                                         .keys = must_allocate(count, sizeof(struct bench_key)),
                                         .bytes = count * block_bytes};
    /* A, B, B, A: each follows the other as often as itself. */
    uint64_t first_id = 0;
    for (uint64_t turn = 0; turn < 8 * options->rounds; turn++, first_id += count) {
        run_round(&benches[(turn + 1) / 2 % 2], first_id);
        sidecar_tell(&sidecars[(turn + 1) / 2 % 2], "flush");
    }
    for (uint64_t turn = 0; turn < 2 * options->rounds;
         turn++, first_id += SUSTAINED_SAVES * count) {
        save_without_pause(&benches[(turn + 1) / 2 % 2], first_id);
        sidecar_tell(&sidecars[(turn + 1) / 2 % 2], "flush");
    }
    double save = report_samples(report, "save with checksums, GB/s", &with->save);
    double plain_save = report_samples(report, "save without, GB/s", &without->save);
    double load = report_samples(report, "load with checksums, GB/s", &with->load);
    double plain_load = report_samples(report, "load without, GB/s", &without->load);
    double sustained =
        report_samples(report, "sustained save with checksums, GB/s", &with->sustained);
    double plain = report_samples(report, "sustained save without, GB/s", &without->sustained);
    report_number(report, "save with / without", save / plain_save);
    report_number(report, "load with / without", load / plain_load);
    report_number(report, "sustained save with / without", sustained / plain);
    for (size_t i = 0; i < COUNT_OF(sidecars); i++) {
        free(benches[i].keys);
        engine_close(&benches[i].engine);
        server_stop(&sidecars[i]);
    }
    scratch_remove(&scratch);
}

void bench_copy(const struct bench_options *options, json_t *report)
{
    uint64_t block_bytes = options->block_bytes ? options->block_bytes : 2 * MIB;
    uint64_t count = options->blocks ? options->blocks : MAX(WORKING_SET_BYTES / block_bytes, 1);
    count = MIN(count, KVR_MAX_KEYS);
    struct engine_shape shape = engine_shape_of(count, block_bytes, options->pieces);
    json_put_count(report, "block_bytes", block_bytes);
    json_put_count(report, "pieces", shape.piece_count);
    json_put_count(report, "working_set_bytes", count * block_bytes);
    if (options->checksums) {
        compare_checksums(options, shape, block_bytes, report);
        return;
    }
    struct server sidecar = sidecar_start_for_copies((count + 1) * round_up(block_bytes, 4096));
    struct copy_bench bench = {
        .engine = engine_attach(&sidecar, shape, 0),
        .keys = must_allocate(count, sizeof(struct bench_key)),
        .bytes = count * block_bytes,
    };
    void *plain_pool;
    if (kvr_alloc(bench.bytes, &plain_pool) != 0)
        die("%s", kvr_last_error());
    bench.plain_pool = plain_pool;
    for (uint64_t round = 0; round < options->rounds; round++)
        run_round(&bench, round * count);

    double save = report_samples(report, "kvring save, GB/s", &bench.save);
    double plain_save = report_samples(report, "memcpy gather, GB/s", &bench.plain_save);
    double load = report_samples(report, "kvring load, GB/s", &bench.load);
    double plain_load = report_samples(report, "memcpy scatter, GB/s", &bench.plain_load);
    double streamed_save = report_samples(report, "streaming gather, GB/s", &bench.streamed_save);
    double streamed_load = report_samples(report, "streaming scatter, GB/s", &bench.streamed_load);
    report_number(report, "save / streaming", save / streamed_save);
    report_number(report, "load / streaming", load / streamed_load);
    report_number(report, "save / memcpy", save / plain_save);
    report_number(report, "load / memcpy", load / plain_load);
    kvr_free(plain_pool);
    free(bench.keys);
    engine_close(&bench.engine);
    server_stop(&sidecar);
}
