/* Lookup, lease and release in the store alone, among --blocks and among ten times as many. */
#include "bench/bench.h"
#include "sidecar/sizing/bare.h"

#define CHAIN_KEYS 1024
#define LONG_CHAINS 10 /* end to end, for a prompt ten times as long */
#define LOOKUPS_PER_ROUND 100

struct filled {
    struct bare *bare;
    uint64_t prompt_count;
    struct samples usual, long_prompt;
};

static struct key keys[LONG_CHAINS * CHAIN_KEYS];

static void choose_prompt(uint64_t prompt, uint32_t key_count)
{
    for (uint32_t i = 0; i < key_count; i++)
        keys[i] = bare_key(prompt * COUNT_OF(keys) + i);
}

static struct filled fill(uint64_t blocks, unsigned eviction)
{
    struct filled filled = {.prompt_count = divide_up(blocks, COUNT_OF(keys))};
    struct error error;
    filled.bare = bare_open(&(struct bare_plan){(uint32_t)(filled.prompt_count * COUNT_OF(keys)),
                                                .eviction = eviction, .has_huge_pages = true});
    if (!filled.bare || bare_enter(filled.bare, (struct bare_space){.block_pages = 1}, &error) != 0)
        die("out of memory");
    for (uint64_t prompt = 0; prompt < filled.prompt_count; prompt++) {
        choose_prompt(prompt, COUNT_OF(keys));
        bare_save(filled.bare, keys, COUNT_OF(keys), false);
    }
    return filled;
}

/* The usual prompt is any tenth of a long one, so that lookups range over every block. */
static void time_lookups(const struct filled *filled, uint32_t key_count, struct samples *samples,
                         uint64_t *random)
{
    for (unsigned i = 0; i < LOOKUPS_PER_ROUND * CHAIN_KEYS / key_count; i++) {
        uint32_t first = random_below(random, COUNT_OF(keys) / key_count) * key_count;
        choose_prompt(random_below(random, filled->prompt_count), first + key_count);
        int64_t start_ns = clock_now_ns();
        if (bare_lookup(filled->bare, keys + first, key_count, 0, NULL) != key_count)
            die("resident keys did not hit");
        samples_add(samples, (double)(clock_now_ns() - start_ns) / MICROSECOND);
    }
}

void bench_index(const struct bench_options *options, json_t *report)
{
    uint64_t blocks = options->blocks ? options->blocks : 1000000, random = 0;
    if (blocks > MAX_POOL_BYTES / PAGE_BYTES / 11)
        die("ten times --blocks do not fit a pool");
    struct filled sizes[] = {fill(blocks, options->eviction), fill(10 * blocks, options->eviction)};
    for (uint64_t turn = 0; turn < 2 * options->rounds; turn++) {
        struct filled *filled = &sizes[turn % 2];
        time_lookups(filled, CHAIN_KEYS, &filled->usual, &random);
        time_lookups(filled, COUNT_OF(keys), &filled->long_prompt, &random);
    }
    double usual = report_samples(report, "1,024 keys, us", &sizes[0].usual);
    double large = report_samples(report, "among ten times the blocks, us", &sizes[1].usual);
    double longer = report_samples(report, "10,240 keys, us", &sizes[0].long_prompt);
    report_samples(report, "both, us", &sizes[1].long_prompt);
    report_number(report, "ten times the blocks / usual", large / usual);
    report_number(report, "ten times the keys / usual", longer / usual);
    bare_close(sizes[0].bare);
    bare_close(sizes[1].bare);
}
