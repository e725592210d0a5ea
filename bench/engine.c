#include "bench/engine.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define TIMEOUT_NS (60 * SECOND)
#define WORD_STEP UINT64_C(0x9e3779b97f4a7c15)

static void must(int code)
{
    if (code < 0)
        die("%s", kvr_last_error());
}

struct engine_shape engine_shape_of(uint64_t block_count, uint64_t block_bytes, uint64_t pieces)
{
    if (block_bytes % (pieces * sizeof(uint64_t)) != 0)
        die("a block of %" PRIu64 " bytes is not %" PRIu64
            " equal pieces of whole 8-byte words; change --block-size or --pieces",
            block_bytes, pieces);
    return (struct engine_shape){(uint32_t)block_count, (uint32_t)pieces, block_bytes / pieces,
                                 clock_now_ns()};
}

struct engine engine_attach(const struct server *sidecar, struct engine_shape shape,
                            int64_t poll_ns)
{
    void *memory;
    must(kvr_alloc(shape.piece_bytes * shape.piece_count * shape.block_count, &memory));
    return engine_attach_to(sidecar, shape, memory, poll_ns);
}

struct engine engine_attach_to(const struct server *sidecar, struct engine_shape shape,
                               char *memory, int64_t poll_ns)
{
    struct engine engine = {.shape = shape};
    engine.memory = memory;
    struct kvr_run *runs = must_allocate(shape.piece_count, sizeof *runs);
    for (uint32_t i = 0; i < shape.piece_count; i++)
        runs[i] = (struct kvr_run){.start = engine_piece(&engine, 0, i),
                                   .block_stride = (int64_t)shape.piece_bytes,
                                   .length = shape.piece_bytes,
                                   .layer = i};
    /* A namespace of its own, so that a second run on one sidecar starts as cold as the first. */
    char run[32];
    snprintf(run, sizeof run, "%" PRId64, shape.run);
    struct kvr_factor factors[] = {{"model", "kvring-bench"}, {"run", run}};
    struct kvr_group group = {
        .runs = runs, .run_count = shape.piece_count, .block_count = shape.block_count};
    struct kvr_attach_options options = {.size = sizeof options,
                                         .socket = sidecar->socket,
                                         .factors = factors,
                                         .factor_count = COUNT_OF(factors),
                                         .groups = &group,
                                         .group_count = 1,
                                         .poll_ns = poll_ns};
    must(kvr_attach(&options, &engine.client));
    free(runs);
    struct kvr_status status = {.size = sizeof status};
    must(kvr_get_status(engine.client, &status));
    if (!status.connected)
        die("%s", status.problem);
    return engine;
}

void engine_close(struct engine *engine)
{
    kvr_close(engine->client);
    must(kvr_free(engine->memory));
}

struct bench_key key_of(uint64_t id)
{
    return (struct bench_key){{mix64(id), mix64(id + 1), mix64(~id), id}};
}

void keys_from(struct bench_key *keys, uint64_t first_id, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        keys[i] = key_of(first_id + i);
}

void engine_fill(const struct engine *engine, uint32_t block, uint64_t id)
{
    uint64_t word = mix64(id + 1);
    for (uint32_t piece = 0; piece < engine->shape.piece_count; piece++) {
        uint64_t *words = (uint64_t *)engine_piece(engine, block, piece);
        for (uint64_t i = 0, end = engine->shape.piece_bytes / sizeof word; i < end; i++)
            words[i] = word += WORD_STEP;
    }
}

bool engine_holds(const struct engine *engine, uint32_t block, uint64_t id)
{
    uint64_t word = mix64(id + 1);
    uint64_t difference = 0;
    for (uint32_t piece = 0; piece < engine->shape.piece_count; piece++) {
        const uint64_t *words = (const uint64_t *)engine_piece(engine, block, piece);
        for (uint64_t i = 0, end = engine->shape.piece_bytes / sizeof word; i < end; i++)
            difference |= words[i] ^ (word += WORD_STEP);
    }
    return difference == 0;
}

static struct kvr_result finish(const struct engine *engine, kvr_op op)
{
    struct kvr_result result;
    must(kvr_wait(engine->client, op, KVR_FOREVER, &result));
    if (result.status != 0)
        die("an operation failed: %s", result.reason);
    return result;
}

void engine_ping(const struct engine *engine)
{
    kvr_op op;
    must(kvr_ping(engine->client, &op));
    finish(engine, op);
}

static struct kvr_result run(const struct engine *engine,
                             int (*submit)(kvr_client *, const struct kvr_request *, kvr_op *),
                             struct kvr_request request)
{
    kvr_op op;
    request.size = sizeof request;
    request.key_bytes = request.parent_bytes = sizeof(struct bench_key);
    request.timeout_ns = TIMEOUT_NS;
    must(submit(engine->client, &request, &op));
    return finish(engine, op);
}

struct kvr_result engine_lookup(const struct engine *engine, const struct bench_key *keys,
                                uint32_t count)
{
    return run(engine, kvr_lookup, (struct kvr_request){.keys = keys, .key_count = count});
}

void engine_load(const struct engine *engine, const struct kvr_result *hit, const uint32_t *blocks)
{
    run(engine, kvr_load,
        (struct kvr_request){.lease = hit->lease, .key_count = hit->count, .blocks = blocks});
}

uint32_t engine_save(const struct engine *engine, const struct bench_key *keys, uint32_t count,
                     const uint32_t *blocks, bool chained)
{
    struct kvr_request request = {
        .keys = keys, .key_count = count, .blocks = blocks, .parent = chained ? keys - 1 : NULL};
    return run(engine, kvr_save, request).count;
}
