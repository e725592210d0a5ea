/* From SIGKILL to a client's next hit, with a pool file full of blocks. */
#include <stdio.h>

#include "base/json.h"
#include "bench/engine.h"

#define CHAIN_KEYS 1024

static const struct bench_key *chain_keys(uint64_t chain)
{
    static struct bench_key keys[CHAIN_KEYS];
    keys_from(keys, chain * CHAIN_KEYS, CHAIN_KEYS);
    return keys;
}

static void await_attach(const struct engine *engine, uint64_t attaches)
{
    struct kvr_status status = {.size = sizeof status};
    while (kvr_get_status(engine->client, &status) == 0 && status.attaches < attaches)
        clock_sleep(MILLISECOND);
}

void bench_restart(const struct bench_options *options, json_t *report)
{
    static const uint32_t blocks[CHAIN_KEYS];
    uint64_t chains = divide_up(options->blocks ? options->blocks : 1000000, CHAIN_KEYS);
    struct scratch scratch = scratch_create("/dev/shm");
    char file[sizeof scratch.path + 8];
    snprintf(file, sizeof file, "%s/pool", scratch.path);
    struct server sidecar =
        sidecar_start(chains * CHAIN_KEYS * 4096, (const char *[]){"--pool-file", file, NULL});
    struct engine engine = engine_attach(&sidecar, engine_shape_of(1, 4096, 1), 0);
    for (uint64_t chain = 0; chain < chains; chain++)
        engine_save(&engine, chain_keys(chain), CHAIN_KEYS, blocks, false);

    sidecar_tell(&sidecar, "flush"); /* so that every block must be verified */

    struct samples serving = {0}, attached = {0};
    for (uint64_t round = 0; round < options->rounds; round++) {
        int64_t killed_ns = clock_now_ns();
        server_kill_and_restart(&sidecar);
        int64_t serving_ns = clock_now_ns();
        await_attach(&engine, round + 2);
        samples_add(&serving, clock_seconds(serving_ns - killed_ns));
        samples_add(&attached, clock_seconds(clock_now_ns() - serving_ns));
        for (uint64_t chain = 0; chain < chains; chain++) {
            struct kvr_result hit = engine_lookup(&engine, chain_keys(chain), CHAIN_KEYS);
            if (hit.count != CHAIN_KEYS)
                die("a chain of %d blocks has %u after the restart", CHAIN_KEYS, hit.count);
            kvr_release(engine.client, hit.lease);
        }
    }
    json_put_count(report, "blocks found", chains * CHAIN_KEYS);
    report_samples(report, "kill to serving, s", &serving);
    report_samples(report, "serving to attached, s", &attached);
    engine_close(&engine);
    server_stop(&sidecar);
    scratch_remove(&scratch);
}
