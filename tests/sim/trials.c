/*
 * Once the faults have stopped and all has come to rest, each seed ends with trials whose outcome
 * is certain. Their operations have no deadline, so one that is never woken never ends. Their
 * chains are new, and the seed chooses their hosts, models and lengths.
 */
#include "sidecar/store/ops/keep.h"
#include "tests/sim/ops.h"
#include "tests/sim/tasks.h"

#define CHUNK_KEYS 2
#define SETTLE_NS (30 * MILLISECOND) /* enough for the writes, and for the directory to hear */

static uint32_t last_chain;

static uint32_t share_pages(const struct host *host, uint32_t m)
{
    return (uint32_t)(store_view_tenant(host->store, models[m].tenant).room_bytes / PAGE_BYTES);
}

/* One of the first so many, whose blocks do not expire during a trial. */
static uint32_t choose_model(uint32_t count)
{
    uint32_t m = below(count);
    return m == MODEL_LARGE && world.tenant_ttl_ms ? MODEL_PLAIN : m;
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

static bool is_in_use(const struct host *host)
{
    struct store_stats stats = store_stats(host->store);
    return stats.incomplete_blocks || stats.loans || stats.ssd_pending_writes;
}

/* A peer that has its blocks has yet to say so, and a save of one shard alone has to expire. */
static void empty_ram(struct host *host)
{
    for (int64_t until_ns = world.now_ns + 2 * TIMEOUT_NS; is_in_use(host) && world_step(until_ns);)
        continue;
    while (store_evict_some(host->store, &(uint64_t){0}))
        continue;
    PROGRESS(store_stats(host->store).used_bytes == 0, "an idle block cannot be evicted");
    host_tick(host);
}

static void load_and_release(struct host *host, struct question prompt, const struct request *hit)
{
    prompt.end = hit->count;
    prompt.lease = hit->lease;
    prompt.looked_up_ns = world.now_ns;
    for (prompt.shard = 0; hit->count && prompt.shard < models[prompt.model].shard_count;
         prompt.shard++)
        PROGRESS(run(host, LOAD, prompt).count == hit->count, "a hit cannot be loaded");
    prompt.shard = 0;
    run(host, RELEASE, prompt);
}

/* A chunk at a time and without parents, so that it need not fit the pool. */
static void save_prompt(struct host *host, struct question prompt, bool flushes)
{
    struct question chunk = prompt;
    for (chunk.first = 0; chunk.first < prompt.end; chunk.first = chunk.end) {
        chunk.end = MIN(chunk.first + CHUNK_KEYS, prompt.end);
        for (chunk.shard = 0; chunk.shard < models[prompt.model].shard_count; chunk.shard++)
            begin(host, SAVE, chunk, NULL);
        await(host);
        if (flushes)
            write_out(host);
    }
}

/* For where there is room for it, or an SSD. */
static void store_prompt(struct host *host, struct question prompt)
{
    save_prompt(host, prompt, world.ring_count);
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
    uint32_t m = choose_model(MODELS), step = model_key_step(&models[m]);
    uint32_t most = MIN(keys_that_fit(host, m), keys_that_fit(owner, m));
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
    uint32_t m = kind == PREFETCH ? MODEL_PLAIN : choose_model(MODEL_SMALL);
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
    uint32_t m = choose_model(MODELS), keys = keys_that_fit(host, m),
             step = model_key_step(&models[m]);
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
        save_prompt(host, new_prompt(m, step * MAX(keys / step / 2, 1)), world.ring_count);
    PROGRESS(search_expected_hit(host, &prompt, IN_RAM) == prompt.end, "a kept block was evicted");
    empty_ram(host);
    counts.keep_trials += prompt.end > 0;
}

/* ---- The second day ---- */

static bool is_busy(const struct host *host)
{
    bool any = false;
    for (enum task_kind kind = 0; kind < TASK_KINDS; kind++)
        any |= task_is_running(host, kind);
    for (uint32_t i = 0; i < world.ring_count; i++)
        any |= !host->disks[i].ring->is_recovered;
    return any;
}

static void await_tasks(const struct host *host)
{
    for (int64_t until_ns = world.now_ns + MINUTE; is_busy(host);)
        PROGRESS(world_step(until_ns), "a task does not end, though nothing fails");
}

/* A prompt that fits both hosts, and is all that the first one's pool holds. It may be empty. */
static struct question fill_pool(struct host *host, const struct host *other, bool flushes)
{
    uint32_t m = choose_model(MODELS);
    struct question prompt = new_prompt(m, MIN(keys_that_fit(host, m), keys_that_fit(other, m)));
    empty_ram(host);
    settle();
    save_prompt(host, prompt, flushes);
    return prompt;
}

/* A start lists such an erasure again, as its latest, so it takes later blocks too. */
static bool has_damaged_erasure(const struct host *host)
{
    bool any = false;
    for (uint32_t i = 0; i < world.ring_count; i++)
        any |= host->disks[i].ring->file.opening_era > host->erasures.count;
    return any;
}

/* The lookup asks for no more than the pool now has room for. */
static void check_it_is_held(struct host *host, struct question prompt, const char *after)
{
    await_tasks(host);
    if (has_damaged_erasure(host))
        return;
    PROGRESS(search_expected_hit(host, &prompt, ANY_TIER) == prompt.end, "a block was lost in %s",
             after);
    prompt.end = MIN(prompt.end, keys_that_fit(host, prompt.model));
    struct request hit = run(host, LOOKUP, prompt);
    PROGRESS(hit.count == prompt.end, "a block that is held does not hit after %s", after);
    load_and_release(host, prompt, &hit);
}

static void try_a_drain(struct host *host)
{
    struct question prompt = fill_pool(host, host, false);
    drain_start(host, NULL, UINT64_MAX);
    await_tasks(host);
    host_kill(host);
    host_lose_power(host);
    host_boot(host, host->page_count);
    check_it_is_held(host, prompt, "a drain and a power cut");
    counts.drain_trials += prompt.end > 0;
}

static void try_a_handover(struct host *host, struct host *receiver)
{
    struct question prompt = fill_pool(host, receiver, false);
    empty_ram(receiver);
    drain_start(host, receiver, model_pages(&models[prompt.model], prompt.end));
    await_tasks(host);
    check_it_is_held(receiver, prompt, "a drain to a peer");
    counts.handover_trials += prompt.end > 0;
}

/* A smaller SSD keeps the newest blocks, and one that has not shrunk keeps all. */
static void try_resizing(struct host *host)
{
    struct question prompt = fill_pool(host, host, world.ring_count);
    uint32_t page_count = world.has_pool_file ? choose_page_count() : host->page_count;
    uint64_t shed = counts.shed_records;
    struct disk before[RINGS];
    memcpy(before, host->disks, sizeof before);
    host_kill(host);
    disks_plan(host, false);
    /* What is left in RAM is written out again, and on rings this small over any record. */
    if (world.ring_count && (page_count < host->page_count || below(2)))
        pool_wipe(host);
    host_boot(host, world.ring_count ? page_count : MAX(page_count, host->page_count));
    check_it_is_held(host, prompt, "a resize");
    bool has_shrunk = false;
    for (uint32_t i = 0; i < world.ring_count; i++)
        has_shrunk |= host->disks[i].extent_count < before[i].extent_count;
    PROGRESS(has_shrunk || counts.shed_records == shed, "an SSD that grew has lost blocks");
    counts.resize_trials += prompt.end > 0;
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
    if (owner != host && below(2))
        try_a_handover(owner, host);
    if (world.ring_count && below(2))
        try_a_drain(host);
    if (world.resizes)
        try_resizing(host);
}
