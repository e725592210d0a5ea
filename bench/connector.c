/* The figures are those of kvring/connector/lookups.py and costs.py. */
#include "bench/connector.h"

#include <errno.h>
#include <string.h>

#define STEP_NS ((double)MILLISECOND)
#define RISKED_SHARE 0.02
#define MARGIN 1.25
#define READ_MARGIN 1.5
#define MIN_DIRECTORY_NS ((double)(2 * MILLISECOND))
#define LOAD_MEMORY_NS MINUTE
#define PREFETCH_TIMEOUT_NS MINUTE

struct search {
    const struct engine *engine;
    const struct bench_key *keys;
    uint32_t count;
    double risked_ns;
    double gain_ns; /* for each block that is loaded from RAM and not computed */
};

void connector_note_load(struct connector *connector, uint32_t blocks, int64_t load_ns)
{
    pthread_mutex_lock(&connector->lock);
    connector->loads[connector->load_count++ % REMEMBERED_LOADS] =
        (struct load_sample){clock_now_ns(), load_ns / blocks};
    pthread_mutex_unlock(&connector->lock);
}

/* The median of recent loads. The first one maps memory, so until there are two, loads are free. */
static double load_block_ns(struct connector *connector)
{
    double recent[REMEMBERED_LOADS];
    struct samples samples = {recent};
    int64_t now_ns = clock_now_ns();
    pthread_mutex_lock(&connector->lock);
    for (uint32_t i = 0; i < MIN(connector->load_count, REMEMBERED_LOADS); i++) {
        if (now_ns - connector->loads[i].ended_ns < LOAD_MEMORY_NS)
            recent[samples.count++] = (double)connector->loads[i].block_ns;
    }
    pthread_mutex_unlock(&connector->lock);
    return samples.count < 2 ? 0 : samples_quantile(&samples, 0.49);
}

static kvr_op submit(const struct search *search,
                     int (*verb)(kvr_client *, const struct kvr_request *, kvr_op *),
                     int64_t timeout_ns, uint32_t flags)
{
    struct kvr_request request = {.size = sizeof request,
                                  .flags = flags,
                                  .keys = search->keys,
                                  .key_bytes = sizeof *search->keys,
                                  .key_count = search->count,
                                  .timeout_ns = timeout_ns};
    kvr_op op;
    if (verb(search->engine->client, &request, &op) != 0)
        die("%s", kvr_last_error());
    return op;
}

/* False if it has not ended by then. One that has failed is a miss. */
static bool collect(const struct search *search, kvr_op op, int64_t timeout_ns,
                    struct kvr_result *result)
{
    int code = kvr_wait(search->engine->client, op, timeout_ns, result);
    if (code != 0 && code != -ETIMEDOUT)
        die("%s", kvr_last_error());
    return code == 0;
}

static struct kvr_result probe(const struct search *search)
{
    struct kvr_result estimate;
    int64_t timeout_ns = (int64_t)(2 * MAX(search->risked_ns, MIN_DIRECTORY_NS));
    collect(search, submit(search, kvr_probe, timeout_ns, 0), KVR_FOREVER, &estimate);
    return estimate;
}

/* 0 declines the rest. `first` is the estimate with which the wait began. */
static int64_t time_to_next_probe(const struct search *search, const struct kvr_result *first,
                                  const struct kvr_result *latest, double waited_ns)
{
    double gain_ns = search->gain_ns * (latest->count - latest->ram_count);
    double earned_ns = search->gain_ns * ((double)latest->ram_count - first->ram_count);
    double risked_ns = MAX(search->risked_ns, STEP_NS);
    double allowed_ns =
        MAX(MAX(risked_ns, READ_MARGIN * (double)first->expected_ns), earned_ns - STEP_NS);
    double left_ns = MIN(allowed_ns, earned_ns + gain_ns - STEP_NS) - waited_ns;
    if (left_ns <= 0 || MARGIN * MAX((double)latest->expected_ns, STEP_NS) >= gain_ns)
        return 0;
    return (int64_t)MIN(MAX(risked_ns, waited_ns), left_ns);
}

static void await_reads(const struct search *search, const struct kvr_result *first)
{
    int64_t began_ns = clock_now_ns(), wait_ns = time_to_next_probe(search, first, first, 0);
    if (wait_ns == 0)
        return;
    kvr_op prefetch = submit(search, kvr_prefetch, PREFETCH_TIMEOUT_NS, 0);
    for (struct kvr_result result; wait_ns > 0;) {
        if (collect(search, prefetch, wait_ns, &result))
            return;
        result = probe(search);
        wait_ns = time_to_next_probe(search, first, &result, (double)(clock_now_ns() - began_ns));
    }
    kvr_cancel(search->engine->client, prefetch);
    kvr_forget(search->engine->client, prefetch);
}

struct kvr_result connector_find(struct connector *connector, const struct engine *engine,
                                 const struct bench_key *keys, uint32_t count)
{
    double block_ns = (double)connector->block_ns;
    struct search search = {engine, keys, count, RISKED_SHARE * block_ns * count,
                            block_ns - MARGIN * load_block_ns(connector)};
    struct kvr_result estimate = probe(&search), hit;
    await_reads(&search, &estimate);
    collect(&search, submit(&search, kvr_lookup, 0, KVR_RAM_ONLY), KVR_FOREVER, &hit);
    hit.found = MAX(hit.count, estimate.count);
    if (search.gain_ns <= 0) {
        hit.count = 0;
        memset(hit.hit_blocks, 0, sizeof hit.hit_blocks);
    }
    return hit;
}
