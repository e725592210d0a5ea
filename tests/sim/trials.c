/*
 * Once the faults have stopped and all has come to rest, each seed ends with trials whose outcome
 * is certain. Their operations have no deadline, so one that is never woken never ends. Their
 * chains are new, and the seed chooses their hosts, models and lengths.
 */
#include "sidecar/store/ops/keep.h"
#include "tests/sim/ops.h"

#define CHUNK_KEYS 2
#define SETTLE_NS (30 * MILLISECOND) /* enough for the writes, and for the directory to hear */

static uint32_t last_chain;

static uint32_t share_pages(const struct host *host, uint32_t m)
{
    return (uint32_t)(store_view_tenant(host->store, models[m].tenant).room_bytes / PAGE_BYTES);
}

static struct question new_prompt(uint32_t m, uint32_t keys)
{
    return (struct question){.model = m, .chain = ++last_chain, .end = MIN(keys, CHAIN_KEYS)};
}

static struct op *begin(struct host *host, enum op_kind kind, struct question asked,
                        struct request *answer)
{
    asked.kind = kind;
    asked.answer = answer;
    return op_begin(host, asked);
}

static void await(struct host *host)
{
    for (int64_t until_ns = world.now_ns + TIMEOUT_NS / 2; !TAILQ_EMPTY(&host->ops);)
        PROGRESS(world_step(until_ns), "an operation does not end, though nothing fails");
}

static struct request run(struct host *host, enum op_kind kind, struct question asked)
{
    struct request answer;
    begin(host, kind, asked, &answer);
    await(host);
    return answer;
}

static void settle(void)
{
    for (int64_t until_ns = world.now_ns + SETTLE_NS; world_step(until_ns);)
        continue;
}

static void write_out(struct host *host)
{
    store_flush(host->store, NEVER);
    host_tick(host);
    host_wake_threads(host);
    settle();
}

static void empty_ram(struct host *host)
{
    while (store_evict_some(host->store, &(uint64_t){0}))
        continue;
    PROGRESS(store_stats(host->store).used_bytes == 0, "an idle block cannot be evicted");
    host_tick(host);
}

static void load_and_release(struct host *host, struct question prompt, const struct request *hit)
{
    prompt.end = hit->count;
    prompt.lease = hit->lease;
    for (prompt.shard = 0; hit->count && prompt.shard < models[prompt.model].shard_count;
         prompt.shard++)
        PROGRESS(run(host, LOAD, prompt).count == hit->count, "a hit cannot be loaded");
    prompt.shard = 0;
    run(host, RELEASE, prompt);
}

/* A chunk at a time and without parents, so that it need not fit the pool. */
static void save_prompt(struct host *host, struct question prompt)
{
    struct question chunk = prompt;
    for (chunk.first = 0; chunk.first < prompt.end; chunk.first = chunk.end) {
        chunk.end = MIN(chunk.first + CHUNK_KEYS, prompt.end);
        for (chunk.shard = 0; chunk.shard < models[prompt.model].shard_count; chunk.shard++)
            begin(host, SAVE, chunk, NULL);
        await(host);
        if (world.ring_count)
            write_out(host);
    }
}

/* For where there is room for it, or an SSD. */
static void store_prompt(struct host *host, struct question prompt)
{
    save_prompt(host, prompt);
    PROGRESS(search_expected_hit(host, &prompt, world.ring_count ? ON_SSD : IN_RAM) == prompt.end,
             "a save was not kept, though nothing fails");
}

/* The longest prompt all of whose blocks, with a chunk to spare, fit what a hit may hold. */
static uint32_t keys_that_fit(const struct host *host, uint32_t m)
{
    const struct model *model = &models[m];
    uint32_t pages = share_pages(host, m), step = model_key_step(model), keys = 0;
    while (keys < CHAIN_KEYS && model_pages(model, keys + 2 * step) <= pages * 7 / 10)
        keys += step;
    return keys;
}

static void check_probe(struct host *host, struct question prompt, bool is_remote)
{
    struct request probe = run(host, PROBE, prompt);
    const uint64_t *pages = probe.probe.pages;
    PROGRESS(probe.count == prompt.end && probe.probe.ram_count == 0 &&
                 probe.probe.expected_ns > 0 &&
                 (is_remote ? pages[HIT_PEER_RAM] + pages[HIT_PEER_SSD] : pages[HIT_SSD]) ==
                     model_hit_pages(&models[prompt.model], prompt.end),
             "a probe misjudged a prefix on a healthy source");
}

static void prefetch_whole(struct host *host, struct question prompt)
{
    uint64_t pins = store_stats(host->store).pins;
    PROGRESS(run(host, PREFETCH, prompt).count == prompt.end,
             "a prefix that fits was not prefetched whole from a healthy source");
    SAFETY(store_stats(host->store).pins == pins, "a prefetch that has ended holds a pin");
}

/* One shard's save of one of its blocks, at any moment of a lookup. */
static void save_meanwhile(struct host *host, struct question prompt)
{
    uint32_t step = model_key_step(&models[prompt.model]);
    prompt.first = step * below(prompt.end / step);
    prompt.end = prompt.first + step;
    event_schedule(&begin(host, SAVE, prompt, NULL)->event,
                   world.now_ns + below(MILLISECOND + world.read_latency_ns));
}

static void try_a_prefix_that_fits(struct host *host, struct host *owner)
{
    uint32_t m = below(MODELS), step = model_key_step(&models[m]), most = keys_that_fit(host, m);
    if (most == 0)
        return;
    struct question prompt = new_prompt(m, below(2) ? most : step * (1 + below(most / step)));
    empty_ram(owner);
    store_prompt(owner, prompt);
    if (owner == host || (world.ring_count && below(2)))
        empty_ram(owner);
    settle();
    check_probe(host, prompt, owner != host);
    prompt.is_ram_only = below(3) == 0;
    if (prompt.is_ram_only)
        prefetch_whole(host, (struct question){PREFETCH, m, prompt.chain, .end = prompt.end});
    else if (below(2))
        save_meanwhile(host, prompt);
    struct request hit = run(host, LOOKUP, prompt);
    PROGRESS(hit.count == prompt.end, "a prefix that fits was not hit whole from a healthy source");
    load_and_release(host, prompt, &hit);
    ++*(owner == host ? &counts.ssd_trials : &counts.peer_trials);
}

/* A large lookup leaves room for a small one and for saves. A prefetch gives up what it holds. */
static void try_a_large_read(struct host *host)
{
    enum op_kind kind = PREFETCH + below(2);
    uint32_t m = kind == PREFETCH ? MODEL_PLAIN : below(MODEL_SMALL);
    uint32_t pages = share_pages(host, MODEL_SMALL);
    struct question large = new_prompt(m, CHAIN_KEYS);
    struct question small = new_prompt(MODEL_SMALL, pages / (kind == PREFETCH ? 4 : 10));
    struct request large_hit, small_hit;
    store_prompt(host, large);
    store_prompt(host, small);
    empty_ram(host);
    begin(host, kind, large, &large_hit);
    event_schedule(&begin(host, LOOKUP, small, &small_hit)->event,
                   world.now_ns + below(2 * MILLISECOND + 4 * world.read_latency_ns));
    await(host);
    FAIRNESS(small_hit.count == small.end, "a large %s left no room for a small lookup",
             kind == LOOKUP ? "lookup" : "prefetch");
    struct question saved = new_prompt(MODEL_SMALL, pages / 8);
    FAIRNESS(kind == PREFETCH || run(host, SAVE, saved).count == saved.end,
             "a large hit left no room for a save");
    uint32_t longer = large_hit.count + model_key_step(&models[m]);
    PROGRESS(kind == PREFETCH || longer > large.end ||
                 model_pages(&models[m], longer) > share_pages(host, m) / 2,
             "a hit that is larger than its share did not get a leading part");
    load_and_release(host, small, &small_hit);
    if (kind == LOOKUP)
        load_and_release(host, large, &large_hit);
    counts.large_read_trials++;
}

/* The retired blocks are the more recent ones, and saves then need exactly their room. */
static void try_retiring(struct host *host)
{
    uint32_t pages = share_pages(host, MODEL_SMALL);
    struct question live = new_prompt(MODEL_SMALL, pages / 3);
    empty_ram(host);
    store_prompt(host, live);
    store_prompt(host, new_prompt(MODEL_PLAIN, pages / 3));
    engine_retire(host, MODEL_PLAIN);
    for (uint32_t left = pages - live.end; left > 0; left -= MIN(left, CHAIN_KEYS))
        store_prompt(host, new_prompt(MODEL_SMALL, left));
    FAIRNESS(search_expected_hit(host, &live, IN_RAM) == live.end,
             "a live block was evicted before those of a retired namespace");
    engine_attach(host, MODEL_PLAIN);
    counts.retire_trials++;
}

/* The saves that follow need more room than the share has left. */
static void try_keeping(struct host *host)
{
    uint32_t m = below(MODELS), keys = keys_that_fit(host, m), step = model_key_step(&models[m]);
    if (keys == 0)
        return;
    struct question prompt = new_prompt(m, keys);
    uint64_t budget_pages = host->store->config.tenants[models[m].tenant].keep_pages;
    empty_ram(host);
    store_prompt(host, prompt);
    struct question keep = prompt;
    keep.hint = (struct hint_terms){HINT_FLAG_KEEP, MAX_KEEP_NS};
    prompt.end = run(host, PREFETCH, keep).count;
    PROGRESS(prompt.end == keys || model_hit_pages(&models[m], prompt.end + step) > budget_pages,
             "a keep was cut short of its budget");
    for (uint32_t i = 0; i < 3; i++)
        save_prompt(host, new_prompt(m, step * MAX(keys / step / 2, 1)));
    PROGRESS(search_expected_hit(host, &prompt, IN_RAM) == prompt.end, "a kept block was evicted");
    empty_ram(host);
    counts.keep_trials += prompt.end > 0;
}

void trials_run(void)
{
    struct host *host = &hosts[below(world.host_count)], *owner = &hosts[below(world.host_count)];
    last_chain = CHAINS;
    for (uint32_t i = 0; i < world.host_count; i++)
        engines_attach(&hosts[i]);
    /* These need more than a pool's worth on the SSD, which flushes would write round and round. */
    if (world.ring_count && (world.writes.mode == WRITE_ON_EVICT || world.writes.daily_bytes))
        empty_ram(host);
    else if (world.ring_count && below(2))
        try_a_large_read(host);
    else if (below(4) == 0)
        try_retiring(host);
    else if (below(2))
        try_keeping(host);
    settle();
    if (world.ring_count || owner != host)
        try_a_prefix_that_fits(host, owner);
}
