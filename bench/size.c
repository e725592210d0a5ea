/* The hit ratio of a trace against the sizes of RAM and SSD. */
#include <stdlib.h>

#include "base/json.h"
#include "base/units.h"
#include "bench/plot.h"
#include "bench/trace.h"
#include "sidecar/sizing/bare.h"

#define TOKEN_BYTES (128 * KIB) /* of Llama-3.1-8B in 16 bits */
#define DEFAULT_POOL_SIZES 7

struct sizing {
    const struct bench_options *options;
    struct trace trace;
    struct key *keys; /* for each of the trace's ids */
    uint64_t asked, recorded_hits;
    uint64_t block_bytes; /* the mean, by distinct block */
    uint64_t distinct_bytes, endless_hits;
};

static int compare_ids(const void *left, const void *right)
{
    return (*(const uint64_t *)left > *(const uint64_t *)right) -
           (*(const uint64_t *)left < *(const uint64_t *)right);
}

static uint64_t block_bytes_of(const struct sizing *sizing, const struct trace_event *event)
{
    if (sizing->options->block_bytes)
        return sizing->options->block_bytes;
    return event->block_bytes ? event->block_bytes
                              : sizing->options->tokens_per_block * TOKEN_BYTES;
}

/* An open-addressed set of places in the trace, each plus one. Returns where the id's belongs. */
static size_t *place_of(const struct sizing *sizing, size_t *set, size_t slots, size_t id)
{
    size_t slot = sizing->keys[id].low % slots;
    while (set[slot] && !key_equal(sizing->keys[set[slot] - 1], sizing->keys[id]))
        slot = (slot + 1) % slots;
    return &set[slot];
}

/* Makes the keys, and replays the trace through a cache without limit. */
static void survey(struct sizing *sizing)
{
    const struct trace *trace = &sizing->trace;
    size_t slots = 2 * trace->id_count, *set = must_allocate(slots, sizeof *set);
    uint64_t distinct = 0, exact_bytes = 0;
    sizing->keys = must_allocate(trace->id_count, sizeof *sizing->keys);
    for (const struct trace_event *event = trace->events;
         event < trace->events + trace->event_count; event++) {
        size_t first = event->ids.first_id;
        uint32_t count = event->ids.id_count, hit = 0;
        for (size_t id = first - event->has_parent; id < first + count; id++)
            sizing->keys[id] = bare_key(trace->ids[id] ^ mix64(event->space));
        while (hit < count && *place_of(sizing, set, slots, first + hit))
            hit++;
        for (uint32_t i = hit; i < (event->kind == TRAFFIC_SAVE ? count : event->saved); i++) {
            size_t *place = place_of(sizing, set, slots, first + i);
            if (*place)
                continue;
            *place = first + i + 1;
            distinct++;
            exact_bytes += block_bytes_of(sizing, event);
            sizing->distinct_bytes += round_up(block_bytes_of(sizing, event), PAGE_BYTES);
        }
        if (event->kind != TRAFFIC_LOOKUP)
            continue;
        sizing->asked += count;
        sizing->endless_hits += hit;
        sizing->recorded_hits += event->block_bytes ? event->saved : 0;
    }
    sizing->block_bytes =
        MAX(distinct ? exact_bytes / distinct : block_bytes_of(sizing, trace->events), 1);
    free(set);
}

static double percent(const struct sizing *sizing, uint64_t hits)
{
    return 100 * (double)hits / (double)sizing->asked;
}

static void play(const struct sizing *sizing, struct bare *bare, const struct trace_event *event,
                 uint64_t *hits)
{
    const struct key *keys = sizing->keys + event->ids.first_id;
    uint32_t pages = (uint32_t)divide_up(block_bytes_of(sizing, event), PAGE_BYTES);
    struct error error;
    if (bare_enter(bare, (struct bare_space){event->space, 0, pages}, &error) != 0)
        die("%s", error.text);
    if (event->kind == TRAFFIC_SAVE)
        bare_save(bare, keys, event->ids.id_count, event->has_parent);
    else
        bare_lookup(bare, keys, event->ids.id_count, event->saved,
                    event->kind == TRAFFIC_LOOKUP ? hits : NULL);
}

static json_t *replay(const struct sizing *sizing, uint64_t pool_bytes, uint64_t ssd_bytes)
{
    struct bare *bare = bare_open(&(struct bare_plan){
        .page_count = (uint32_t)(pool_bytes / PAGE_BYTES),
        .ssd_bytes = bare_ssd_room(ssd_bytes),
        .header_bytes = PAGE_BYTES,
        .eviction = sizing->options->eviction,
        .write_mode = sizing->options->write_mode,
    });
    if (!bare)
        die("out of memory");
    uint64_t hits[HIT_SOURCES] = {0};
    for (size_t i = 0; i < sizing->trace.event_count; i++)
        play(sizing, bare, &sizing->trace.events[i], hits);
    bare_close(bare);
    json_t *row = json_object();
    json_put_count(row, "ram_bytes", pool_bytes);
    json_put_count(row, "ram_blocks", pool_bytes / round_up(sizing->block_bytes, PAGE_BYTES));
    json_put_count(row, "ssd_bytes", ssd_bytes);
    report_number(row, "hit_percent", percent(sizing, hits[HIT_RAM] + hits[HIT_SSD]));
    report_number(row, "from_ssd_percent", percent(sizing, hits[HIT_SSD]));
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
    struct sizing sizing = {options};
    struct sizes pools =
        read_sizes("--pool-sizes", &options->pool_sizes, PAGE_BYTES, MAX_POOL_BYTES);
    struct sizes ssds = read_sizes("--ssd-sizes", &options->ssd_sizes, 0, INT64_MAX);
    if (options->plot)
        plot_require_gnuplot();
    must_read_trace(&sizing.trace, options);
    survey(&sizing);
    double most = percent(&sizing, sizing.endless_hits);
    choose_sizes(sizing.distinct_bytes, &pools, &ssds);
    json_t *rows = json_array();
    for (unsigned i = 0; i < ssds.count * pools.count; i++)
        json_array_append_new(
            rows, replay(&sizing, pools.bytes[i % pools.count], ssds.bytes[i / pools.count]));
    json_put_count(report, "requests", sizing.trace.request_count);
    json_put_count(report, "block_bytes", sizing.block_bytes);
    json_put_count(report, "distinct_bytes", sizing.distinct_bytes);
    if (sizing.trace.events->block_bytes) {
        json_put_count(report, "lost_requests", sizing.trace.lost);
        report_number(report, "hit_percent_as_recorded", percent(&sizing, sizing.recorded_hits));
    }
    report_number(report, "hit_percent_without_limit", most);
    json_object_set_new(report, "sizes", rows);
    if (options->plot)
        plot_sizes(options->plot, rows, pools.count, most);
    free(sizing.keys);
    trace_free(&sizing.trace);
}
