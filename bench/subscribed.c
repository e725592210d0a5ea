/* Saves into a full pool, with a subscriber that reads, with one that is frozen, and with none. */
#include <stdlib.h>

#include "base/json.h"
#include "bench/subscriber.h"

#define SAVE_KEYS 32
#define POOL_BYTES (256 * MIB)
#define SPELL_BYTES (2 * GIB)

enum company {
    ALONE,
    LIVE,
    FROZEN,
    COMPANIES,
};

struct saver {
    struct engine engine;
    uint32_t blocks[SAVE_KEYS];
    uint64_t next_id, spell_blocks;
    uint64_t events, resets;
};

/* Returns blocks a second. */
static double save_for_a_spell(struct saver *saver)
{
    int64_t began_ns = clock_now_ns();
    for (uint64_t done = 0; done < saver->spell_blocks; done += SAVE_KEYS) {
        struct bench_key keys[SAVE_KEYS];
        keys_from(keys, saver->next_id, SAVE_KEYS);
        saver->next_id += SAVE_KEYS;
        if (engine_save(&saver->engine, keys, SAVE_KEYS, saver->blocks, false) != SAVE_KEYS)
            die("a save was cut short");
    }
    return (double)saver->spell_blocks / clock_seconds(clock_now_ns() - began_ns);
}

static void *read_until_stopped(void *subscriber)
{
    while (subscriber_read(subscriber))
        continue;
    return NULL;
}

static double save_in(struct saver *saver, enum company company)
{
    if (company == ALONE)
        return save_for_a_spell(saver);
    struct subscriber subscriber = subscriber_open(&saver->engine);
    pthread_t thread;
    subscriber_sync(&subscriber);
    subscriber.events = 0;
    if (company == LIVE)
        must_start_thread(&thread, "subscriber", read_until_stopped, &subscriber);
    double rate = save_for_a_spell(saver);
    kvr_subscription_stop(subscriber.subscription);
    if (company == LIVE)
        pthread_join(thread, NULL);
    saver->events += subscriber.events;
    saver->resets += subscriber.resets;
    subscriber_close(&subscriber);
    return rate;
}

void bench_subscribed(const struct bench_options *options, json_t *report)
{
    uint64_t block_bytes = options->block_bytes ? options->block_bytes : 256 * KIB;
    uint64_t pool_bytes = options->pool_bytes ? options->pool_bytes : POOL_BYTES;
    uint64_t pool_blocks = pool_bytes / round_up(block_bytes, 4096);
    if (pool_blocks < 2 * (uint64_t)SAVE_KEYS)
        die("the pool must hold %d blocks; change --pool-size or --block-size", 2 * SAVE_KEYS);
    struct server sidecar = sidecar_start_for_copies(pool_bytes);
    struct saver saver = {
        engine_attach(&sidecar, engine_shape_of(SAVE_KEYS, block_bytes, options->pieces), 0),
        .spell_blocks = round_up(pool_blocks, SAVE_KEYS)};
    for (uint32_t i = 0; i < SAVE_KEYS; i++)
        engine_fill(&saver.engine, saver.blocks[i] = i, i);
    save_for_a_spell(&saver);
    saver.spell_blocks = round_up(
        options->blocks ? options->blocks : divide_up(SPELL_BYTES, block_bytes), SAVE_KEYS);
    struct samples rates[COMPANIES] = {0}, ratios[COMPANIES] = {0};
    for (uint64_t round = 0; round < options->rounds; round++) {
        double rate[COMPANIES];
        for (uint64_t turn = round; turn < round + COMPANIES; turn++)
            rate[turn % COMPANIES] = save_in(&saver, turn % COMPANIES);
        for (unsigned company = 0; company < COMPANIES; company++)
            samples_add(&rates[company], rate[company]);
        samples_add(&ratios[LIVE], rate[LIVE] / rate[ALONE]);
        samples_add(&ratios[FROZEN], rate[FROZEN] / rate[ALONE]);
    }
    json_put_count(report, "block bytes", block_bytes);
    json_put_count(report, "blocks in a spell", saver.spell_blocks);
    json_put_count(report, "events read", saver.events);
    json_put_count(report, "resets of the live one", saver.resets);
    report_samples(report, "alone, blocks a second", &rates[ALONE]);
    report_samples(report, "live, blocks a second", &rates[LIVE]);
    report_samples(report, "frozen, blocks a second", &rates[FROZEN]);
    report_samples(report, "live / alone", &ratios[LIVE]);
    report_samples(report, "frozen / alone", &ratios[FROZEN]);
    engine_close(&saver.engine);
    server_stop(&sidecar);
}
