/* A probe finds a hit, and says where its pages are and how long reading them should take. */
#include "sidecar/store/ops/search.h"

#define ENTRIES_PER_UNIT 4

struct tally {
    uint64_t pages[MAX_SOURCES][MAX_QUERY_HOLDERS];
};

static void count_block(const struct search *search, uint32_t g, uint32_t at, struct tally *tally)
{
    uint32_t pages = search_group(search, g)->pages;
    const struct source_query *query = search->lease->groups[g].blocks[at] == COMING
                                           ? search_choose_query(search, g, at, false)
                                           : NULL;
    enum hit_source source = HIT_RAM;
    if (query && query->source->is_remote)
        source = query->groups[g].tiers[at] == IN_RAM ? HIT_PEER_RAM : HIT_PEER_SSD;
    else if (query)
        source = HIT_SSD;
    search->request->probe.pages[source] += pages;
    for (uint32_t i = 0; query && i < MAX_SOURCES; i++) {
        if (search->queries[i] == query)
            tally->pages[i][query->groups[g].holders[at] - 1] += pages;
    }
}

/* Holders are read at the same time, so the slowest decides. */
static void answer(const struct search *search, int *budget)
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
    for (uint32_t i = 0; i < MAX_SOURCES; i++) {
        for (uint32_t n = 0; search->answered >> i & 1 && n < MAX_QUERY_HOLDERS; n++) {
            int64_t ns = tally.pages[i][n] == 0
                             ? 0
                             : reads_expected_ns(&search->store->reads,
                                                 search->queries[i]->holders[n], tally.pages[i][n]);
            request->probe.expected_ns = MAX(request->probe.expected_ns, ns);
        }
    }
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
