/*
 * Finding where the blocks of a prefix are. It goes through the keys in growing chunks: RAM first,
 * then each local source. So a miss costs one small chunk, unless another host may fill the gap.
 * Remote sources are then asked once, for the whole prefix.
 */
#include "base/clock.h"
#include "sidecar/store/ops/checks.h"
#include "sidecar/store/ops/search.h"

#define FIRST_CHUNK_BLOCKS 8
#define MAX_CHUNK_BLOCKS 512
#define LOCATE_COST 4 /* of a block, at a local source */
#define BYTES_PER_UNIT 16
#define ROUNDS_WITH_REMOTE 3

enum phase {
    PHASE_BEGIN,
    PHASE_SCAN,
    PHASE_ASK_LOCAL,
    PHASE_ASK_REMOTE,
    PHASE_FOUND,
};

/* ---- RAM ---- */

/* It is not pinned until it has passed, so one that fails can go at once. A probe counts on it. */
static uint32_t entry_of_unverified(struct search *search, uint32_t id)
{
    if (search->verb == VERB_PROBE)
        return id;
    if (search->finding.unverified_pages < CHECK_AHEAD_PAGES)
        check_demand(search->store, id);
    search->finding.unverified_pages += block_pages(&search->store->blocks, id);
    return 0;
}

/* Two searches that want a block share its read. A block that is being saved is not there yet. */
static uint32_t entry_of(struct search *search, uint32_t id)
{
    const struct block *block = block_at(&search->store->blocks, id);
    if (block_is_published(block)) {
        if (block_is_stale(search->store, search->space, id))
            return 0;
        return block_is_unverified(block) ? entry_of_unverified(search, id) : id;
    }
    return search->verb != VERB_PROBE && block_is_being_read(block) ? id | COMING : 0;
}

/* Enters what the index has for `count` blocks of a group, from `at` on. */
static void enter_blocks(struct search *search, uint32_t g, uint32_t at, const uint32_t *ids,
                         uint32_t count)
{
    struct lease_group *entries = &search->lease->groups[g];
    uint32_t pins = 0;
    bool lacks = false;
    for (uint32_t i = 0; i < count; i++, at++) {
        uint32_t entry = entry_of(search, ids[i]);
        lacks |= !entry;
        if (at < entries->end) {
            search_set_entry(search, g, at, entry);
            continue;
        }
        entries->blocks[at] = entry;
        if (entry && search->verb != VERB_PROBE) {
            block_pin(&search->store->blocks, ids[i]);
            pins++;
        }
    }
    entries->end = MAX(entries->end, at);
    search->held_pages += (uint64_t)pins * search_group(search, g)->pages;
    search->finding.chunk_lacks |= lacks;
    search->finding.ram_lacks |= lacks;
}

static void scan_group(struct search *search, uint32_t g)
{
    const uint32_t *entries = search->lease->groups[g].blocks;
    uint32_t span = search_group(search, g)->span;
    uint32_t at = search->finding.first_key / span, end = search->finding.end_key / span;
    struct index_walk walk = {search_key(search, g, at), span, space_kind(search->space, g)};
    if (at >= 2) {
        walk.before_last = entry_id(entries[at - 2]);
        walk.last = entry_id(entries[at - 1]);
    }
    for (uint32_t ids[INDEX_WALK_KEYS], count; at < end; at += count) {
        count = index_find_next(&search->store->blocks.index, &walk, ids, end - at);
        enter_blocks(search, g, at, ids, count);
    }
}

/* True while there is time to wait for the chunk's blocks to be verified. */
static bool awaits_checks(struct search *search)
{
    if (search->finding.unverified_pages == 0)
        return false;
    search->request->wake_ns = check_deadline(search->request->deadline_ns, search->began_ns);
    if (search->store->now_ns < search->request->wake_ns && !search->must_give_way)
        return true;
    search->hoped_for = search->request->key_count;
    search->setback = MISS_DEADLINE;
    return false;
}

/* False if it must wait, and then scan the same chunk again. */
static bool scan_chunk(struct search *search, int *budget)
{
    const struct geometry *geometry = search->space->geometry;
    struct finding *finding = &search->finding;
    uint32_t keys =
        MIN(MAX(finding->end_key, FIRST_CHUNK_BLOCKS), MAX_CHUNK_BLOCKS / geometry->group_count);
    finding->first_key = finding->end_key;
    finding->end_key =
        (uint32_t)MIN(finding->first_key + round_up(keys, geometry->key_step), search->limit);
    finding->chunk_lacks = false;
    finding->unverified_pages = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        scan_group(search, g);
        *budget -= (int)((finding->end_key - finding->first_key) / geometry->groups[g].span);
    }
    if (!awaits_checks(search))
        return true;
    finding->end_key = finding->first_key;
    return false;
}

/* No hit can pass a gap in a group without a window. */
static void stop_at_gap(struct search *search)
{
    const struct geometry *geometry = search->space->geometry;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        uint32_t span = geometry->groups[g].span;
        uint32_t at = search->finding.first_key / span;
        uint32_t end = geometry->groups[g].window ? 0 : search->finding.end_key / span;
        while (at < end && search->lease->groups[g].blocks[at])
            at++;
        if (at < end)
            search->limit =
                MIN(search->limit, (uint32_t)round_down((uint64_t)at * span, geometry->key_step));
    }
}

/* ---- Sources ---- */

static void describe(const struct search *search, struct source_query *query, int *budget)
{
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct query_group *group = &query->groups[g];
        const uint32_t *entries = search->lease->groups[g].blocks;
        uint32_t first = search->finding.first_key / group->span;
        uint32_t end = search->finding.end_key / group->span;
        for (uint32_t at = first; at < end; at++)
            group->held[at] = entries[at] == COMING ? ON_SSD : entries[at] ? IN_RAM : 0;
        *budget -= (int)(query->source->is_remote ? (end - first) / BYTES_PER_UNIT
                                                  : (end - first) * LOCATE_COST);
    }
}

static void take_answer(struct search *search, const struct source_query *query)
{
    for (uint32_t g = 0; g < query->group_count; g++) {
        uint32_t *entries = search->lease->groups[g].blocks;
        uint32_t span = query->groups[g].span;
        for (uint32_t at = query->first_key / span; at < query->end_key / span; at++) {
            if (!entries[at] && query_holder(query, g, at))
                entries[at] = COMING;
        }
    }
}

static void give_up_on_query(struct search *search, uint32_t i)
{
    bool is_remote = search->queries[i]->source->is_remote;
    search->store->stats.late_inquiries += is_remote;
    search->gave_up_on_remote |= is_remote;
    search->hoped_for = search->request->key_count;
    search->setback = MISS_DEADLINE;
    search->answered &= ~(1U << i);
    query_release(search->queries[i]);
    search->queries[i] = NULL;
}

static bool can_ask(struct source *source, bool is_remote)
{
    return source && source->is_remote == is_remote &&
           (!source->is_reachable || source->is_reachable(source));
}

static bool is_last_to_ask(const struct search *search, bool is_remote)
{
    for (uint32_t i = search->finding.source + 1; i < MAX_SOURCES; i++) {
        if (can_ask(search->store->config.sources[i], is_remote))
            return false;
    }
    return is_remote || !search->finding.asks_remote;
}

/* Puts the chunk to each source of one sort in turn. False while it waits for an answer. */
static bool ask_sources(struct search *search, bool is_remote, int *budget)
{
    struct store *store = search->store;
    struct request *request = search->request;
    struct finding *finding = &search->finding;
    int64_t deadline_ns =
        is_remote ? MIN(search->remote_deadline_ns, request->deadline_ns) : request->deadline_ns;
    for (; finding->source < MAX_SOURCES; finding->source++, finding->is_asked = false) {
        struct source *source = store->config.sources[finding->source];
        struct source_query **query = &search->queries[finding->source];
        if (!finding->is_asked) {
            if (!can_ask(source, is_remote) ||
                !(*query = *query ? *query
                                  : query_create(&store->reads, source, search->space,
                                                 request->key_count)))
                continue;
            describe(search, *query, budget);
            (*query)->is_last_asked = is_last_to_ask(search, is_remote);
            query_send(*query, request->keys, finding->first_key, finding->end_key, deadline_ns);
            finding->is_asked = true;
        }
        if (!(*query)->is_pending) {
            search->answered |= 1U << finding->source;
            take_answer(search, *query);
        } else if (store->now_ns >= deadline_ns || search->must_give_way) {
            give_up_on_query(search, finding->source);
        } else {
            request->wake_ns = deadline_ns;
            return false;
        }
    }
    finding->source = 0;
    return true;
}

static bool may_ask_remote(const struct search *search)
{
    const struct store *store = search->store;
    if (search->round >= ROUNDS_WITH_REMOTE || search->gave_up_on_remote ||
        search->request->is_ram_only || store->now_ns >= search->request->deadline_ns)
        return false;
    for (uint32_t i = 0; i < MAX_SOURCES; i++) {
        if (can_ask(store->config.sources[i], true))
            return true;
    }
    return false;
}

static enum phase after_last_chunk(struct search *search)
{
    struct finding *finding = &search->finding;
    int64_t now_ns = search->store->now_ns;
    if (!finding->asks_remote || !finding->ram_lacks || now_ns >= search->request->deadline_ns ||
        hit_length(search, search->limit, false, 0) == search->limit)
        return PHASE_FOUND;
    /* Other hosts get half of the time, so that local sources still have the other half. */
    search->remote_deadline_ns = now_ns + (search->request->deadline_ns - now_ns) / 2;
    finding->first_key = 0;
    finding->end_key = search->limit;
    return PHASE_ASK_REMOTE;
}

enum step search_find(struct search *search, int *budget)
{
    struct finding *finding = &search->finding;
    while (finding->phase != PHASE_FOUND && !search_is_void(search)) {
        if (*budget <= 0)
            return STEP_AGAIN;
        if (finding->phase == PHASE_BEGIN) {
            search->answered = 0;
            search->remote_deadline_ns = 0;
            finding->asks_remote = may_ask_remote(search);
            finding->phase = PHASE_SCAN;
        } else if (finding->phase == PHASE_SCAN && finding->end_key >= search->limit) {
            finding->phase = after_last_chunk(search);
        } else if (finding->phase == PHASE_SCAN) {
            if (!scan_chunk(search, budget))
                return STEP_WAIT;
            finding->phase = finding->chunk_lacks ? PHASE_ASK_LOCAL : PHASE_SCAN;
        } else if (!ask_sources(search, finding->phase == PHASE_ASK_REMOTE, budget)) {
            return STEP_WAIT;
        } else {
            if (!finding->asks_remote)
                stop_at_gap(search);
            finding->phase = finding->phase == PHASE_ASK_LOCAL ? PHASE_SCAN : PHASE_FOUND;
        }
    }
    return STEP_DONE;
}
