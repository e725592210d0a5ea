/*
 * A hint ends the keeps that it replaces, makes its own, and tells the policy the rest. For "soon"
 * and for a keep it first fetches the prefix as a prefetch does. That search pins the blocks until
 * the end, so none is evicted between the old keep and the new.
 */
#include <stdlib.h>

#include "sidecar/store/ops/keep.h"
#include "sidecar/store/ops/search.h"

#define KEY_COST 2

enum phase {
    PHASE_FIND,
    PHASE_FETCH,
    PHASE_END_KEEPS,
    PHASE_MEASURE,
    PHASE_KEEP,
    PHASE_TELL,
    PHASE_TRIM,
    PHASES,
};

/* Of the blocks that a hit needs. `new_pages` drifts if others keep blocks between slices. */
struct needs {
    int64_t missing, blocks, pages, new_pages;
};

struct hinting {
    struct store *store;
    struct request *request;
    struct space *space;
    uint32_t tenant;
    uint32_t key_count; /* in whole steps */
    uint32_t position;
    uint64_t replaced_pages;
    struct needs needs;
    uint32_t kept_keys, kept_blocks;
    struct keep *keep;
    struct hinted hinted;
};

static bool wants_keep(const struct hinting *hinting)
{
    return hinting->request->hint.flags & HINT_FLAG_KEEP && hinting->request->hint.keep_ns > 0;
}

static bool is_void(const struct hinting *hinting)
{
    const struct request *request = hinting->request;
    return request->state.search ? search_is_void(request->state.search)
                                 : request->is_cancelled || hinting->space->is_dropping;
}

static enum step find(struct hinting *hinting, int *budget)
{
    struct search *search = hinting->request->state.search;
    return search ? search_find(search, budget) : STEP_DONE;
}

static enum step fetch(struct hinting *hinting, int *budget)
{
    struct search *search = hinting->request->state.search;
    return search ? search_fetch(search, budget) : STEP_DONE;
}

/* ---- Keeps ---- */

static struct keep_name name_at(const struct hinting *hinting, uint32_t key_count, bool is_rolling)
{
    return (struct keep_name){hinting->space->record->id, hinting->request->keys[key_count - 1],
                              is_rolling};
}

static void end_keep_at(struct hinting *hinting, uint32_t key_count, bool is_rolling)
{
    struct keep_name name = name_at(hinting, key_count, is_rolling);
    uint64_t pages = keep_end(hinting->store, hinting->tenant, &name);
    hinting->replaced_pages = MAX(hinting->replaced_pages, pages);
}

static enum step end_keeps(struct hinting *hinting, int *budget)
{
    uint32_t flags = hinting->request->hint.flags, step = hinting->space->geometry->key_step;
    if (is_void(hinting) || !(flags & (HINT_FLAG_KEEP | HINT_FLAG_OVER)))
        return STEP_DONE;
    if (flags & (HINT_FLAG_ROLLING | HINT_FLAG_OVER)) {
        while (hinting->position < hinting->key_count &&
               keeps_may_be_rolling(hinting->store, hinting->tenant)) {
            if (*budget <= 0)
                return STEP_AGAIN;
            end_keep_at(hinting, hinting->position += step, true);
            *budget -= KEY_COST;
        }
    } else {
        end_keep_at(hinting, hinting->key_count, false);
    }
    return keeps_release(hinting->store, hinting->tenant, budget) ? STEP_DONE : STEP_AGAIN;
}

static void count_entry(struct hinting *hinting, uint32_t g, uint32_t at, int64_t sign)
{
    const struct search *search = hinting->request->state.search;
    uint32_t entry = search->lease->groups[g].blocks[at];
    int64_t pages = sign * search_group(search, g)->pages;
    hinting->needs.blocks += sign;
    hinting->needs.pages += pages;
    if (!entry || entry & COMING)
        hinting->needs.missing += sign;
    else if (!block_is_kept(hinting->store, entry))
        hinting->needs.new_pages += pages;
}

/* Like a hit that is read, a keep leaves saves their part. A renewal may hold what it held. */
static bool fits(const struct hinting *hinting)
{
    const struct search *search = hinting->request->state.search;
    const struct needs *needs = &hinting->needs;
    struct keep_room room = keep_room(hinting->store, hinting->tenant);
    uint64_t allowance = reads_allowance(hinting->space->share, search->held_pages);
    return !needs->missing && needs->new_pages <= (int64_t)room.new_pages &&
           needs->blocks <= (int64_t)room.blocks &&
           needs->pages <= (int64_t)MAX(allowance, hinting->replaced_pages);
}

/* Finds the longest hit that may be kept. A longer one can cost less, as windows move on. */
static enum step measure(struct hinting *hinting, int *budget)
{
    const struct geometry *geometry = hinting->space->geometry;
    while (wants_keep(hinting) && hinting->position < hinting->request->count &&
           !is_void(hinting)) {
        if (*budget <= 0)
            return STEP_AGAIN;
        uint32_t end = ++hinting->position;
        for (uint32_t g = 0; g < geometry->group_count; g++, *budget -= KEY_COST) {
            const struct group_geometry *group = &geometry->groups[g];
            if (end % group->span != 0)
                continue;
            count_entry(hinting, g, end / group->span - 1, 1);
            if (window_start(group, end / group->span) > 0)
                count_entry(hinting, g, window_start(group, end / group->span) - 1, -1);
        }
        if (end % geometry->key_step == 0 && fits(hinting)) {
            hinting->kept_keys = end;
            hinting->kept_blocks = (uint32_t)hinting->needs.blocks;
        }
    }
    return STEP_DONE;
}

/* False if a block has gone stale, or if another keep has taken the room since it was measured. */
static bool keep_key(struct hinting *hinting)
{
    struct store *store = hinting->store;
    const struct search *search = hinting->request->state.search;
    for (uint32_t g = 0, at; g < search->lease->group_count; g++) {
        if (!hit_needs_block(search_group(search, g), hinting->position, hinting->kept_keys, &at))
            continue;
        uint32_t id = search->lease->groups[g].blocks[at];
        if (!block_is_published(block_at(&store->blocks, id)) ||
            block_is_stale(store, hinting->space, id) || !keep_add(store, hinting->keep, id))
            return false;
    }
    return true;
}

/* A window is kept only where the hit was to end, so with one a leading part is worth nothing. */
static uint32_t usable_keys(const struct geometry *geometry, uint32_t key_count)
{
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        if (geometry->groups[g].window)
            return 0;
    }
    return (uint32_t)round_down(key_count, geometry->key_step);
}

static enum step keep(struct hinting *hinting, int *budget)
{
    const struct geometry *geometry = hinting->space->geometry;
    const struct hint_terms *terms = &hinting->request->hint;
    if (hinting->kept_keys > 0 && !hinting->keep) {
        struct keep_name name =
            name_at(hinting, hinting->key_count, terms->flags & HINT_FLAG_ROLLING);
        hinting->keep = keep_begin(hinting->store, hinting->tenant, &name, hinting->kept_blocks);
    }
    if (!hinting->keep || is_void(hinting))
        hinting->kept_keys = 0;
    for (; hinting->position < hinting->kept_keys; hinting->position++) {
        if (*budget <= 0)
            return STEP_AGAIN;
        if (!keep_key(hinting))
            hinting->kept_keys = usable_keys(geometry, hinting->position);
        *budget -= KEY_COST * (int)geometry->group_count;
    }
    if (hinting->keep && hinting->kept_keys > 0)
        keep_grant(hinting->store, hinting->keep, terms->keep_ns);
    else if (hinting->keep)
        keep_abandon(hinting->keep);
    return STEP_DONE;
}

/* ---- The policy ---- */

static enum step tell(struct hinting *hinting, int *budget)
{
    static const struct {
        uint32_t flag;
        enum conversation_hint hint;
    } told[] = {
        {HINT_FLAG_TOOL_CALL, HINT_TOOL_CALL},
        {HINT_FLAG_END_OF_TURN, HINT_END_OF_TURN},
        {HINT_FLAG_SOON, HINT_SOON},
        {HINT_FLAG_OVER, HINT_OVER},
    };
    const struct request *request = hinting->request;
    for (; hinting->position < COUNT_OF(told) && !is_void(hinting); hinting->position++) {
        if (!(request->hint.flags & told[hinting->position].flag))
            continue;
        if (!hinting->hinted.space)
            hinting->hinted = (struct hinted){.space = hinting->space,
                                              .keys = request->keys,
                                              .key_count = hinting->key_count,
                                              .hint = told[hinting->position].hint};
        if (!policy_hint_conversation(hinting->store->policy, &hinting->hinted, budget))
            return STEP_AGAIN;
        hinting->hinted.space = NULL;
    }
    return STEP_DONE;
}

/* ---- The whole ---- */

static enum step trim(struct hinting *hinting, int *budget)
{
    struct search *search = hinting->request->state.search;
    return search ? search_trim(search, 0, budget) : STEP_DONE;
}

static bool begin(struct store *store, struct request *request)
{
    struct space *space = request_space(request);
    store->stats.hints++;
    if (!space || request->key_count < space->geometry->key_step)
        return false;
    struct hinting *hinting = malloc(sizeof *hinting);
    if (!hinting) {
        request->outcome = OUTCOME_NO_MEMORY;
        return false;
    }
    *hinting = (struct hinting){
        .store = store,
        .request = request,
        .space = space,
        .tenant = request->member->instance->tenant_number,
        .key_count = (uint32_t)round_down(request->key_count, space->geometry->key_step),
    };
    bool searches = request->hint.flags & HINT_FLAG_SOON ||
                    (wants_keep(hinting) && store->config.tenants[hinting->tenant].keep_pages);
    if (searches && !search_begin(store, request, VERB_PREFETCH)) {
        free(hinting);
        return false;
    }
    request->state.hinting = hinting;
    return true;
}

static void finish(struct hinting *hinting)
{
    struct request *request = hinting->request;
    bool is_cut = hinting->kept_keys < request->count || !request->state.search;
    hinting->store->stats.cut_keeps += wants_keep(hinting) && is_cut && !is_void(hinting);
    if (request->hint.flags & HINT_FLAG_KEEP)
        request->count = hinting->kept_keys;
    if (request->state.search)
        search_end(request->state.search);
    else if (request->is_cancelled)
        request->outcome = OUTCOME_CANCELLED;
    free(hinting);
}

enum step store_hint(struct store *store, struct request *request, int *budget)
{
    static enum step (*const phases[PHASES])(struct hinting *, int *) = {
        [PHASE_FIND] = find,       [PHASE_FETCH] = fetch, [PHASE_END_KEEPS] = end_keeps,
        [PHASE_MEASURE] = measure, [PHASE_KEEP] = keep,   [PHASE_TELL] = tell,
        [PHASE_TRIM] = trim,
    };
    if (!request->state.hinting && !begin(store, request))
        return STEP_DONE;
    struct hinting *hinting = request->state.hinting;
    for (; request->state.phase < PHASES; request->state.phase++, hinting->position = 0) {
        enum step step = phases[request->state.phase](hinting, budget);
        if (step != STEP_DONE)
            return step;
    }
    finish(hinting);
    return STEP_DONE;
}
