/* A lookup finds a hit, fetches it, uses it, and keeps its pins as a lease. */
#include "sidecar/store/ops/search.h"

#define LINK_LOOKAHEAD 12

enum phase {
    PHASE_FIND,
    PHASE_FETCH,
    PHASE_USE,
    PHASE_TRIM,
    PHASES,
};

static bool begin(struct store *store, struct request *request)
{
    store->stats.lookups++;
    request->member->instance->lookups++;
    request->member->instance->asked_keys += request->key_count;
    if (search_begin(store, request, VERB_LOOKUP)) {
        struct search *search = request->state.search;
        if (request->key_count > 0)
            search->turn = policy_begin_lookup(store->policy, search_prompt(search));
        return true;
    }
    store->stats.refused_lookups += request_space(request) != NULL;
    miss_note(store, request, MISS_REFUSED);
    return false;
}

static enum hit_source source_of(const struct block *block)
{
    if (!(block->flags & BLOCK_FROM_SOURCE))
        return HIT_RAM;
    if (!(block->flags & BLOCK_FROM_PEER))
        return HIT_SSD;
    return block->flags & BLOCK_FROM_PEER_SSD ? HIT_PEER_SSD : HIT_PEER_RAM;
}

/* Uses `ids[0]`, and perhaps some of the `count` that follow it in its chain. Returns how many. */
static uint32_t use_blocks(struct search *search, const uint32_t *ids, uint32_t count,
                           bool is_chained)
{
    struct store *store = search->store;
    const struct block *first = block_at(&store->blocks, ids[0]);
    INVARIANT(block_is_published(first) && first->pins > 0, "a hit has a block that is not there");
    enum hit_source source = source_of(first);
    if (is_chained)
        chain_append(store, &search->at.chain, ids[0]);
    count = policy_hit(store->policy, &search->at.policy, ids, count);
    if (count > 1)
        search->at.chain.last = ids[count - 1];
    search->request->hit_blocks[source] += count;
    for (uint32_t i = 0; source != HIT_RAM && i < count; i++)
        block_at(&store->blocks, ids[i])->flags &= (uint8_t)~BLOCK_FROM_SOURCE;
    return count;
}

/*
 * A block that is used by itself touches its parent and its neighbours in a list of the policy.
 * Unless this is inlined first, gcc takes it for a call without effect and removes it.
 */
__attribute__((always_inline)) static inline void prefetch_links(const struct blocks *blocks,
                                                                 uint32_t id)
{
    const struct block *block = block_at(blocks, id);
    __builtin_prefetch(block_at(blocks, block->parent));
    __builtin_prefetch(block_at(blocks, block->colder), 1);
    __builtin_prefetch(block_at(blocks, block->hotter), 1);
}

/* While the lookup waited for its reads. */
static bool has_gone_stale(const struct search *search, const uint32_t *ids, uint32_t count)
{
    for (uint32_t i = 0; i < count && space_may_be_stale(search->store, search->space); i++) {
        if (block_check_stale(search->store, search->space, ids[i]))
            return true;
    }
    return false;
}

static enum step use_hit(struct search *search, int *budget)
{
    const struct geometry *geometry = search->space->geometry;
    uint32_t count = search->request->count;
    /* Only then does a block's successor in its chain follow it in the lease. */
    bool is_one_chain =
        geometry->group_count == 1 && geometry->key_step == 1 && !geometry->groups->window;
    search->at.policy.turn = search->turn;
    if (search_is_void(search))
        count = search->request->count = 0;
    for (uint32_t *position = &search->at.position; *position < count; ++*position) {
        if (*budget <= 0)
            return STEP_AGAIN;
        for (uint32_t g = 0; g < geometry->group_count; g++, --*budget) {
            const struct group_geometry *group = &geometry->groups[g];
            uint32_t at;
            if (!hit_needs_block(group, *position, count, &at))
                continue;
            const uint32_t *ids = &search->lease->groups[g].blocks[at];
            if ((at + LINK_LOOKAHEAD + 1) * group->span <= count)
                prefetch_links(&search->store->blocks, ids[LINK_LOOKAHEAD]);
            uint32_t most = is_one_chain ? MIN(count - at, (uint32_t)*budget) : 1;
            uint32_t more = use_blocks(search, ids, most, !group->window) - 1;
            if (has_gone_stale(search, ids, more + 1)) {
                search->request->count = 0;
                search->setback = MISS_DROPPED;
                return STEP_DONE;
            }
            *position += more;
            *budget -= (int)more;
        }
    }
    return STEP_DONE;
}

static enum step trim(struct search *search, int *budget)
{
    return search_trim(search, search->request->count, budget);
}

static enum miss_cause known_cause(const struct search *search)
{
    const struct request *request = search->request;
    if (search_is_void(search))
        return request->is_cancelled ? MISS_DEADLINE : MISS_DROPPED;
    return request->count < search->hoped_for ? search->setback : MISS_CAUSES;
}

static void finish(struct store *store, struct request *request)
{
    struct search *search = request->state.search;
    if (request->count == 0)
        memset(request->hit_blocks, 0, sizeof request->hit_blocks);
    miss_note(store, request, known_cause(search));
    if (request->count > 0 && request->count < request->key_count) /* its hit may be saved too */
        policy_expect_save(store->policy, search->space, search->turn, request->keys[0]);
    if (request->count < request->key_count)
        policy_expect_save(store->policy, search->space, search->turn,
                           request->keys[request->count]);
    if (request->count > 0) {
        search->lease->key_count = request->count;
        lease_grant(store, search->lease, request->member);
        request->lease = search->lease->number;
        request->member->instance->hit_keys += request->count;
        search->lease = NULL;
    }
    search_end(search);
}

enum step store_lookup(struct store *store, struct request *request, int *budget)
{
    static enum step (*const phases[PHASES])(struct search *, int *) = {
        [PHASE_FIND] = search_find,
        [PHASE_FETCH] = search_fetch,
        [PHASE_USE] = use_hit,
        [PHASE_TRIM] = trim,
    };
    if (!request->state.search && !begin(store, request))
        return STEP_DONE;
    for (; request->state.phase < PHASES; request->state.phase++) {
        enum step step = phases[request->state.phase](request->state.search, budget);
        if (step != STEP_DONE)
            return step;
    }
    finish(store, request);
    return STEP_DONE;
}
