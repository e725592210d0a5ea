/* What a large drop, a snapshot, idle clients and a huge SSD hit cost another engine's hits. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/json.h"
#include "bench/subscriber.h"

#define SMALL_BLOCK_BYTES 4096
#define REQUEST_KEYS 16
#define REQUEST_GAP_NS MILLISECOND
#define SPARE_POOL_BYTES MIB
#define CHAIN_KEYS 1024
#define IDLE_SPELL_NS (300 * MILLISECOND)
#define SETTLE_NS (100 * MILLISECOND)

/* ---- The bystander ---- */

struct bystander {
    struct engine engine;
    struct bench_key keys[REQUEST_KEYS];
    uint32_t blocks[REQUEST_KEYS];
    struct samples alone, beside, spells;
};

/* Something that goes on in a thread of its own while the bystander is timed. */
struct spell {
    void (*run)(void *argument);
    void *argument;
    _Atomic int64_t began_ns, ended_ns;
};

static void bystander_save(struct bystander *bystander)
{
    for (uint32_t i = 0; i < REQUEST_KEYS; i++) {
        bystander->keys[i] = key_of(i);
        engine_fill(&bystander->engine, bystander->blocks[i] = i, i);
    }
    engine_save(&bystander->engine, bystander->keys, REQUEST_KEYS, bystander->blocks, false);
}

static struct bystander bystander_attach(const struct server *sidecar)
{
    struct bystander bystander = {
        .engine = engine_attach(sidecar, engine_shape_of(REQUEST_KEYS, SMALL_BLOCK_BYTES, 1), 0)};
    bystander_save(&bystander);
    return bystander;
}

/* Returns when the last byte was loaded. */
static int64_t bystander_ask(const struct bystander *bystander)
{
    const struct engine *engine = &bystander->engine;
    struct kvr_result hit = engine_lookup(engine, bystander->keys, REQUEST_KEYS);
    if (hit.hit_blocks[KVR_SOURCE_RAM] != REQUEST_KEYS)
        die("only %u of the bystander's %d blocks hit in RAM", hit.hit_blocks[KVR_SOURCE_RAM],
            REQUEST_KEYS);
    engine_load(engine, &hit, bystander->blocks);
    int64_t loaded_ns = clock_now_ns();
    kvr_release(engine->client, hit.lease);
    for (uint32_t i = 0; i < REQUEST_KEYS; i++) {
        if (!engine_holds(engine, i, i))
            die("the bystander's block %u came back wrong", i);
        engine_fill(engine, i, ~(uint64_t)i);
    }
    return loaded_ns;
}

static void *run_spell(void *argument)
{
    struct spell *spell = argument;
    spell->began_ns = clock_now_ns();
    spell->run(spell->argument);
    spell->ended_ns = clock_now_ns();
    return NULL;
}

/*
 * Times the requests that fall due during the spell, and returns its length. One that is held up by
 * the request before it counts from when it was due. Otherwise a long stall would be one sample.
 */
static int64_t time_during(const struct bystander *bystander, void (*run)(void *), void *argument,
                           struct samples *samples)
{
    struct spell spell = {run, argument, NEVER, NEVER};
    pthread_t thread;
    must_start_thread(&thread, "spell", run_spell, &spell);
    while (spell.began_ns == NEVER)
        clock_sleep(10 * MICROSECOND);
    int64_t due_ns = clock_now_ns();
    do {
        samples_add(samples, (double)(bystander_ask(bystander) - due_ns) / MICROSECOND);
        due_ns += REQUEST_GAP_NS;
        int64_t early_ns = due_ns - clock_now_ns();
        if (early_ns > 0) {
            clock_sleep(early_ns);
            due_ns = clock_now_ns();
        }
    } while (due_ns < spell.ended_ns);
    pthread_join(thread, NULL);
    return spell.ended_ns - spell.began_ns;
}

static void do_nothing(void *duration_ns)
{
    clock_sleep(*(const int64_t *)duration_ns);
}

static int64_t time_beside(struct bystander *bystander, void (*run)(void *), void *argument)
{
    int64_t took_ns = time_during(bystander, run, argument, &bystander->beside);
    samples_add(&bystander->spells, (double)took_ns / MILLISECOND);
    return took_ns;
}

static void time_alone(struct bystander *bystander, int64_t duration_ns)
{
    clock_sleep(SETTLE_NS);
    time_during(bystander, do_nothing, &duration_ns, &bystander->alone);
}

static json_t *bystander_finish(struct bystander *bystander)
{
    json_t *report = json_object();
    double alone_us = samples_quantile(&bystander->alone, 0.99);
    double beside_us = samples_quantile(&bystander->beside, 0.99);
    json_put_count(report, "requests beside it", bystander->beside.count);
    report_samples(report, "it lasts, ms", &bystander->spells);
    report_samples(report, "alone, us", &bystander->alone);
    report_samples(report, "beside it, us", &bystander->beside);
    report_number(report, "p99 alone, us", alone_us);
    report_number(report, "p99 beside it, us", beside_us);
    report_number(report, "p99 beside / alone", beside_us / alone_us);
    engine_close(&bystander->engine);
    return report;
}

/* ---- A drop ---- */

struct drop {
    const struct server *sidecar;
    char namespace[80];
    uint64_t blocks;
};

/* Of a new namespace, with so many blocks. */
static struct engine attach_and_fill(const struct server *sidecar, uint64_t count)
{
    static const uint32_t blocks[CHAIN_KEYS];
    static struct bench_key keys[CHAIN_KEYS];
    struct engine engine = engine_attach(sidecar, engine_shape_of(1, SMALL_BLOCK_BYTES, 1), 0);
    for (uint64_t first = 0; first < count; first += CHAIN_KEYS) {
        keys_from(keys, first, CHAIN_KEYS);
        engine_save(&engine, keys, CHAIN_KEYS, blocks, false);
    }
    return engine;
}

/* A new namespace, which no engine is left in. */
static void fill_namespace(struct drop *drop)
{
    struct engine engine = attach_and_fill(drop->sidecar, drop->blocks);
    engine_close(&engine);
    json_t *namespaces = sidecar_ask(drop->sidecar, "namespaces");
    drop->namespace[0] = '\0';
    for (size_t i = 0; i < json_array_size(namespaces); i++) {
        const json_t *one = json_array_get(namespaces, i);
        if (json_count(one, "blocks") == drop->blocks)
            text_copy(drop->namespace, sizeof drop->namespace, json_text(one, "namespace"));
    }
    json_decref(namespaces);
    if (!drop->namespace[0])
        die("the pool did not keep all the blocks that were to be dropped");
}

/* The answer comes once the last block has gone. */
static void drop_namespace(void *argument)
{
    const struct drop *drop = argument;
    json_decref(sidecar_ask_about(drop->sidecar, "drop", drop->namespace));
}

static json_t *beside_drop(const struct bench_options *options)
{
    uint64_t blocks = round_up(options->blocks ? options->blocks : 1000000, CHAIN_KEYS);
    struct server sidecar =
        sidecar_start(blocks * SMALL_BLOCK_BYTES + SPARE_POOL_BYTES, (const char *[]){NULL});
    struct bystander bystander = bystander_attach(&sidecar);
    struct drop drop = {.sidecar = &sidecar, .blocks = blocks};
    for (uint64_t round = 0; round < options->rounds; round++) {
        fill_namespace(&drop);
        time_alone(&bystander, time_beside(&bystander, drop_namespace, &drop));
    }
    json_t *report = bystander_finish(&bystander);
    json_put_count(report, "dropped blocks", blocks);
    server_stop(&sidecar);
    return report;
}

/* ---- A snapshot ---- */

struct snapshot {
    struct engine engine;
    uint64_t blocks;
};

static void take_snapshot(void *argument)
{
    const struct snapshot *snapshot = argument;
    struct subscriber subscriber = subscriber_open(&snapshot->engine);
    subscriber_sync(&subscriber);
    if (subscriber.blocks != snapshot->blocks)
        die("the snapshot had %" PRIu64 " of %" PRIu64 " blocks", subscriber.blocks,
            snapshot->blocks);
    subscriber_close(&subscriber);
}

void bench_snapshot(const struct bench_options *options, json_t *report)
{
    uint64_t blocks = round_up(options->blocks ? options->blocks : 1000000, CHAIN_KEYS);
    struct server sidecar =
        sidecar_start(blocks * SMALL_BLOCK_BYTES + SPARE_POOL_BYTES, (const char *[]){NULL});
    struct bystander bystander = bystander_attach(&sidecar);
    struct snapshot snapshot = {attach_and_fill(&sidecar, blocks), blocks};
    for (uint64_t round = 0; round < options->rounds; round++)
        time_alone(&bystander, time_beside(&bystander, take_snapshot, &snapshot));
    json_object_update_new(report, bystander_finish(&bystander));
    json_put_count(report, "listed blocks", blocks);
    engine_close(&snapshot.engine);
    server_stop(&sidecar);
}

/* ---- Idle clients ---- */

static json_t *beside_idle_clients(const struct bench_options *options)
{
    allow_all_descriptors();
    /* The sidecar warns of a pool that is smaller than its engines' memory. */
    struct server sidecar = sidecar_start(
        2 * (options->clients + 1) * REQUEST_KEYS * SMALL_BLOCK_BYTES, (const char *[]){NULL});
    struct bystander bystander = bystander_attach(&sidecar);
    struct engine *idle = must_allocate(options->clients, sizeof *idle);
    for (uint64_t round = 0; round < options->rounds; round++) {
        for (uint64_t i = 0; i < options->clients; i++) {
            idle[i] =
                engine_attach_to(&sidecar, bystander.engine.shape, bystander.engine.memory, 0);
            engine_ping(&idle[i]);
        }
        clock_sleep(SETTLE_NS);
        int64_t took_ns = time_beside(&bystander, do_nothing, &(int64_t){IDLE_SPELL_NS});
        for (uint64_t i = 0; i < options->clients; i++)
            kvr_close(idle[i].client);
        time_alone(&bystander, took_ns);
    }
    json_t *report = bystander_finish(&bystander);
    json_put_count(report, "idle clients", options->clients);
    free(idle);
    server_stop(&sidecar);
    return report;
}

/* ---- An SSD hit of twice the pool ---- */

struct large_hit {
    struct engine engine;
    struct bench_key *keys;
    uint32_t count, read_blocks;
};

/* In parts that the SSD has taken before the pool must evict them. */
static void store_prompt(struct large_hit *hit, const struct server *sidecar)
{
    uint32_t step = (uint32_t)divide_up(hit->count, 8);
    uint32_t *blocks = must_allocate(step, sizeof *blocks);
    keys_from(hit->keys, 0, hit->count);
    for (uint32_t i = 0; i < hit->count; i += step) {
        engine_save(&hit->engine, hit->keys + i, MIN(step, hit->count - i), blocks, false);
        sidecar_tell(sidecar, "flush");
    }
    free(blocks);
    if (sidecar_ssd_records(sidecar) < hit->count)
        die("the SSD did not keep the whole prompt");
}

static void read_prompt(void *argument)
{
    struct large_hit *hit = argument;
    struct kvr_result result = engine_lookup(&hit->engine, hit->keys, hit->count);
    hit->read_blocks = result.hit_blocks[KVR_SOURCE_SSD];
    if (hit->read_blocks == 0)
        die("nothing of the large hit came from the SSD");
    kvr_release(hit->engine.client, result.lease);
}

static json_t *beside_large_hit(const struct bench_options *options)
{
    uint64_t pool_bytes = options->pool_bytes ? options->pool_bytes : GIB;
    uint64_t block_bytes = options->block_bytes ? options->block_bytes : 2 * MIB;
    uint64_t count = 2 * pool_bytes / round_up(block_bytes, 4096);
    if (count < 16 || count > KVR_MAX_KEYS || pool_bytes < SPARE_POOL_BYTES)
        die("the pool must have at least 1MiB, and room for 8 to %d blocks; change --pool-size or "
            "--block-size",
            KVR_MAX_KEYS / 2);
    struct scratch scratch = scratch_create(options->ssd_dir);
    /* Room for twice the prompt, or its blocks would be written again as they are read. */
    struct server sidecar =
        sidecar_start_with_ssd(pool_bytes, &scratch, 4 * pool_bytes + 2 * count * 4096 + 2 * MIB);
    struct large_hit hit = {engine_attach(&sidecar, engine_shape_of(1, block_bytes, 1), 0),
                            must_allocate(count, sizeof *hit.keys), (uint32_t)count};
    store_prompt(&hit, &sidecar);
    struct bystander bystander = bystander_attach(&sidecar);
    for (uint64_t round = 0; round < options->rounds; round++) {
        sidecar_tell(&sidecar, "evict");
        bystander_save(&bystander);
        sidecar_tell(&sidecar, "flush");
        time_alone(&bystander, time_beside(&bystander, read_prompt, &hit));
    }
    json_t *report = bystander_finish(&bystander);
    json_put_count(report, "stored blocks", count);
    json_put_count(report, "read blocks", hit.read_blocks);
    engine_close(&hit.engine);
    free(hit.keys);
    server_stop(&sidecar);
    scratch_remove(&scratch);
    return report;
}

void bench_bystander(const struct bench_options *options, json_t *report)
{
    json_object_set_new(report, "an SSD hit of twice the pool", beside_large_hit(options));
    json_object_set_new(report, "a drop", beside_drop(options));
    json_object_set_new(report, "idle clients", beside_idle_clients(options));
}
