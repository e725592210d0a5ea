/* A made-up engine on the real client: layer-major memory, and blocks that can be checked. */
#pragma once

#include "bench/server.h"

/* As long as the SHA-256 that vLLM uses. */
struct bench_key {
    uint64_t words[4];
};

struct engine_shape {
    uint32_t block_count;
    uint32_t piece_count; /* layers; each is one array of all blocks' pieces */
    uint64_t piece_bytes; /* a multiple of 8 */
    int64_t run;          /* engines share blocks only if their shapes are copies of one */
};

struct engine {
    struct engine_shape shape;
    char *memory;
    kvr_client *client;
};

/* Splits a block into pieces, or dies if it cannot be done evenly. */
struct engine_shape engine_shape_of(uint64_t block_count, uint64_t block_bytes, uint64_t pieces);

struct engine engine_attach(const struct server *sidecar, struct engine_shape shape,
                            int64_t poll_ns);
/* With memory of the caller's, on the host or a GPU. Close it with kvr_close(). */
struct engine engine_attach_to(const struct server *sidecar, struct engine_shape shape,
                               char *memory, int64_t poll_ns);
void engine_close(struct engine *engine);

static inline char *engine_piece(const struct engine *engine, uint32_t block, uint32_t piece)
{
    return engine->memory +
           ((uint64_t)piece * engine->shape.block_count + block) * engine->shape.piece_bytes;
}

struct bench_key key_of(uint64_t id);
/* The keys of `count` ids in a row. */
void keys_from(struct bench_key *keys, uint64_t first_id, uint32_t count);

/* Every word of a block depends on `id` and on its place. */
void engine_fill(const struct engine *engine, uint32_t block, uint64_t id);
bool engine_holds(const struct engine *engine, uint32_t block, uint64_t id);

/* These wait for the operation, and die if it fails. */
void engine_ping(const struct engine *engine);
struct kvr_result engine_lookup(const struct engine *engine, const struct bench_key *keys,
                                uint32_t count);
void engine_load(const struct engine *engine, const struct kvr_result *hit, const uint32_t *blocks);

/* With `chained`, keys[-1] is the parent. Returns how many are stored. */
uint32_t engine_save(const struct engine *engine, const struct bench_key *keys, uint32_t count,
                     const uint32_t *blocks, bool chained);
