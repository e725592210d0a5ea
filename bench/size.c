/* The hit ratio of a trace against the sizes of RAM and SSD. */
#include <stdlib.h>

#include "base/json.h"
#include "base/units.h"
#include "bench/bare.h"
#include "bench/plot.h"
#include "bench/trace.h"

#define TOKEN_BYTES (128 * KIB) /* of Llama-3.1-8B in 16 bits */
#define DEFAULT_POOL_SIZES 7

struct sizing {
    struct trace trace;
    struct key *keys; /* for each of the trace's ids */
    struct bare_plan plan;
};

static int compare_ids(const void *left, const void *right)
{
    return (*(const uint64_t *)left > *(const uint64_t *)right) -
           (*(const uint64_t *)left < *(const uint64_t *)right);
}

/* Numbers the distinct ids from 0, as the model of the SSD needs. */
static void make_keys(struct sizing *sizing)
{
    const struct trace *trace = &sizing->trace;
    uint64_t *sorted = must_allocate(trace->id_count, sizeof *sorted);
    size_t distinct = 0;
    memcpy(sorted, trace->ids, trace->id_count * sizeof *sorted);
    qsort(sorted, trace->id_count, sizeof *sorted, compare_ids);
    for (size_t i = 0; i < trace->id_count; i++) {
        if (i == 0 || sorted[i] != sorted[distinct - 1])
            sorted[distinct++] = sorted[i];
    }
    sizing->keys = must_allocate(trace->id_count, sizeof *sizing->keys);
    for (size_t i = 0; i < trace->id_count; i++) {
        const uint64_t *found =
            bsearch(&trace->ids[i], sorted, distinct, sizeof *sorted, compare_ids);
        sizing->keys[i] = bare_key((uint64_t)(found - sorted));
    }
    sizing->plan.id_count = distinct;
    free(sorted);
}

static json_t *replay(const struct sizing *sizing)
{
    const struct trace *trace = &sizing->trace;
    struct bare *bare = bare_open(sizing->plan);
    uint64_t hits[HIT_SOURCES] = {0};
    for (size_t i = 0; i < trace->request_count; i++) {
        const struct key *keys = sizing->keys + trace->requests[i].first_id;
        uint32_t count = trace->requests[i].id_count;
        uint32_t hit = bare_lookup(bare, keys, count, hits);
        if (hit < count)
            bare_save(bare, keys + hit, count - hit, hit > 0);
    }
    bare_close(bare);
    json_t *row = json_object();
    double asked = (double)MAX(trace->id_count, 1);
    json_put_count(row, "ram_bytes", sizing->plan.pool_bytes);
    json_put_count(row, "ram_blocks",
                   sizing->plan.pool_bytes / round_up(sizing->plan.block_bytes, PAGE_BYTES));
    json_put_count(row, "ssd_bytes", sizing->plan.ssd_bytes);
    report_number(row, "hit_percent", 100 * (double)(hits[HIT_RAM] + hits[HIT_SSD]) / asked);
    report_number(row, "from_ssd_percent", 100 * (double)hits[HIT_SSD] / asked);
    return row;
}

struct sizes {
    uint64_t bytes[OPTION_LIST_MAX];
    unsigned count;
};

static struct sizes read_sizes(const char *flag, const struct option_list *list, uint64_t least,
                               uint64_t most)
{
    struct sizes sizes = {.count = list->count};
    struct error error;
    for (unsigned i = 0; i < list->count; i++) {
        if (units_parse_size(list->items[i], &sizes.bytes[i], &error) != 0)
            die("%s %s", flag, error.text);
        if (sizes.bytes[i] < least || sizes.bytes[i] > most)
            die("%s %s is not from %s to %s", flag, list->items[i], units_format_size(least).text,
                units_format_size(most).text);
    }
    qsort(sizes.bytes, sizes.count, sizeof *sizes.bytes, compare_ids);
    return sizes;
}

/* Powers of two, up to where little more is to be gained. */
static void choose_sizes(uint64_t distinct_bytes, struct sizes *pools, struct sizes *ssds)
{
    uint64_t top = PAGE_BYTES << DEFAULT_POOL_SIZES;
    while (4 * top < distinct_bytes && top < MAX_POOL_BYTES)
        top *= 2;
    for (unsigned i = pools->count ? DEFAULT_POOL_SIZES : 0; i < DEFAULT_POOL_SIZES; i++)
        pools->bytes[pools->count++] = top >> (DEFAULT_POOL_SIZES - 1 - i);
    if (ssds->count == 0)
        *ssds = (struct sizes){{0, top / 8, top / 2, 2 * top}, 4};
}

void bench_size(const struct bench_options *options, json_t *report)
{
    struct sizing sizing = {.plan = {options->block_bytes ? options->block_bytes
                                                          : options->tokens_per_block * TOKEN_BYTES,
                                     .eviction = options->eviction,
                                     .write_mode = options->write_mode}};
    struct sizes pools =
        read_sizes("--pool-sizes", &options->pool_sizes, PAGE_BYTES, MAX_POOL_BYTES);
    struct sizes ssds = read_sizes("--ssd-sizes", &options->ssd_sizes, 0, INT64_MAX);
    must_read_trace(&sizing.trace, options);
    make_keys(&sizing);
    uint64_t distinct_bytes = sizing.plan.id_count * round_up(sizing.plan.block_bytes, PAGE_BYTES);
    double most = 100 - 100 * (double)sizing.plan.id_count / (double)MAX(sizing.trace.id_count, 1);
    choose_sizes(distinct_bytes, &pools, &ssds);
    json_t *rows = json_array();
    for (unsigned i = 0; i < ssds.count * pools.count; i++) {
        sizing.plan.ssd_bytes = ssds.bytes[i / pools.count];
        sizing.plan.pool_bytes = pools.bytes[i % pools.count];
        json_array_append_new(rows, replay(&sizing));
    }
    json_put_count(report, "block_bytes", sizing.plan.block_bytes);
    json_put_count(report, "distinct_bytes", distinct_bytes);
    report_number(report, "hit_percent_without_limit", sizing.trace.id_count ? most : 0);
    json_object_set_new(report, "sizes", rows);
    if (options->plot)
        plot_sizes(options->plot, rows, pools.count, most);
    free(sizing.keys);
    trace_free(&sizing.trace);
}
