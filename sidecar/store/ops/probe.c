/*
 * A probe finds a hit, and says where its pages are and how long reading them should take. For that
 * it shares the blocks out among their holders, as a fetch would.
 */
#include "sidecar/store/ops/choice.h"

#define ENTRIES_PER_UNIT 4

static bool is_being_read(const struct search *search, uint32_t g, uint32_t at)
{
    const struct store *store = search->store;
    if (store->reads.pending_blocks[false] + store->reads.pending_blocks[true] == 0)
        return false;
    uint32_t id =
        index_find(&store->blocks.index, space_kind(search->space, g), *search_key(search, g, at));
    return block_is_being_read(block_at(&store->blocks, id));
}

/* A block that is on its way is among its holder's reads already, and so is whoever reads it. */
static void count_block(struct search *search, uint32_t g, uint32_t at, struct tally *tally)
{
    uint32_t pages = search_group(search, g)->pages;
    struct choice choice = search->lease->groups[g].blocks[at] == COMING
                               ? choice_make(search, g, at, tally)
                               : (struct choice){0};
    enum hit_source source = HIT_RAM;
    if (choice.query && choice.query->source->is_remote)
        source = choice.tier == IN_RAM ? HIT_PEER_RAM : HIT_PEER_SSD;
    else if (choice.query)
        source = HIT_SSD;
    search->request->probe.pages[source] += pages;
    if (!choice.query)
        return;
    struct tally_entry *entry = &tally->of[choice.source][choice.number - 1];
    enum read_path path = forecast_path(choice.holder, choice.tier);
    entry->paths |= (uint8_t)(1U << path);
    if (is_being_read(search, g, at))
        tally->queued_pages = MAX(tally->queued_pages, 1);
    else
        entry->pages[path] += pages;
    tally->queued_pages += tally->queued_pages ? pages : 0;
}

/* Holders are read at the same time, so the slowest decides. */
static int64_t expected_ns(const struct search *search, const struct tally *tally)
{
    int64_t longest_ns = 0;
    for (uint8_t i = 0; search->answered >> i; i++) {
        struct source_query *query = search->queries[i];
        for (uint8_t n = 0; search->answered >> i & 1 && n < query->holder_count; n++) {
            uint8_t paths = tally->of[i][n].paths;
            struct choice choice = {query, query->holders[n], i, n + 1,
                                    paths >> PATH_BEHIND ? ON_SSD : IN_RAM};
            int64_t ns = paths ? choice_expected_ns(search, &choice, 0, tally) : 0;
            longest_ns = MAX(longest_ns, ns);
        }
    }
    return longest_ns;
}

static void answer(struct search *search, int *budget)
{
    struct request *request = search->request;
    struct tally tally = {0};
    request->probe.ram_count = hit_length(search, search->limit, false, 0);
    request->count = request->found =
        hit_length(search, search->limit, true, request->probe.ram_count);
    for (uint32_t g = 0; g < search->lease->group_count; g++) {
        uint32_t end = request->count / search_group(search, g)->span;
        for (uint32_t at = window_start(search_group(search, g), end); at < end; at++)
            count_block(search, g, at, &tally);
        *budget -= (int)(end / ENTRIES_PER_UNIT);
    }
    request->probe.expected_ns = expected_ns(search, &tally);
}

enum step store_probe(struct store *store, struct request *request, int *budget)
{
    if (!request->state.search && !search_begin(store, request, VERB_PROBE))
        return STEP_DONE;
    struct search *search = request->state.search;
    enum step step = search_find(search, budget);
    if (step != STEP_DONE)
        return step;
    if (!search_is_void(search))
        answer(search, budget);
    search_end(search);
    return STEP_DONE;
}
