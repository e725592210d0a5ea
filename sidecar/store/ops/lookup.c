/*
 * A lookup pins every block that it finds, asks the directory for the others, works out the hit,
 * fetches what of it lies on the SSD or at peers, and then keeps only what the hit needs. The hit
 * is the largest multiple of every span at which each group holds its window. When a fetch falls
 * short, it is worked out again; in a cluster, after another look for sources.
 */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

#define PROBE_COST 4 /* of asking the tier, in blocks' worth of the budget */
#define BYTES_PER_BUDGET 16
#define ROUNDS_WITH_PEERS 4 /* the last only looks again at this host */

enum phase {
    PHASE_BEGIN,
    PHASE_SCAN,
    PHASE_RESCAN,
    PHASE_FALL_BACK,
    PHASE_DESCRIBE,
    PHASE_INQUIRE,
    PHASE_STAGE,
    PHASE_AWAIT,
    PHASE_USE,
    PHASE_TRIM,
};

static const struct geometry *geometry_of(const struct request *request)
{
    return request_space(request)->geometry;
}

static uint32_t window_start(const struct group_geometry *group, uint32_t end)
{
    return group->window && end > group->window ? end - group->window : 0;
}

static const struct key *key_of(const struct request *request, uint32_t g, uint32_t at)
{
    return &request->keys[(at + 1) * geometry_of(request)->groups[g].span - 1];
}

static bool is_published(const struct store *store, uint32_t id)
{
    return id && id != ELSEWHERE && block_state(block_at(store, id)) == BLOCK_PUBLISHED;
}

static bool find_in_tier(struct store *store, const struct request *request, uint32_t g,
                         uint32_t at, struct tier_copy *copy)
{
    struct block_name name = {&request_space(request)->record->id, g, *key_of(request, g, at)};
    return tier_find_readable(store, &name, copy);
}

/* 1 + the owner to fetch a block from, or 0. */
static uint32_t source_of(const struct request *request, uint32_t g, uint32_t at)
{
    return request->state.query ? request->state.query->groups[g].sources[at] : 0;
}

/* ---- Finding ---- */

/* Pins a block that is there, or on its way from the tier: two lookups share one read. */
static uint32_t pin_if_usable(struct store *store, struct request *request, uint32_t id)
{
    if (!is_published(store, id)) {
        if (!lease_is_reading(store, id))
            return 0;
        request->state.fetches = true;
    }
    block_pin(store, id);
    return id;
}

/* What the lease is to hold for a block, of which the index has `id`. */
static uint32_t find_here(struct store *store, struct request *request, uint32_t g, uint32_t at,
                          uint32_t id, int *budget)
{
    struct tier_copy copy;
    if (id)
        return pin_if_usable(store, request, id);
    *budget -= store->config.tier ? PROBE_COST : 0;
    if (!find_in_tier(store, request, g, at, &copy))
        return 0;
    request->state.fetches = true;
    return ELSEWHERE;
}

/* A gap in a group without a window ends the search for all, unless a peer may fill it. */
static enum step scan_group(struct store *store, struct request *request, uint32_t g, int *budget)
{
    const struct group_geometry *geometry = &geometry_of(request)->groups[g];
    struct lease *lease = request->state.lease;
    struct lease_group *found = &lease->groups[g];
    const struct key *keys_end = request->keys + lease->key_count;
    uint16_t kind = space_kind(request_space(request), g);

    for (uint32_t end = lease->key_count / geometry->span; found->end < end; found->end++) {
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        const struct key *key = &request->keys[(found->end + 1) * geometry->span - 1];
        uint32_t id = index_find_in_sequence(&store->index, kind, key, geometry->span, keys_end);
        id = find_here(store, request, g, found->end, id, budget);
        if (!id && !geometry->window && !request->state.rounds_with_peers) {
            lease->key_count = found->end * geometry->span;
            break;
        }
        found->blocks[found->end] = id;
    }
    return STEP_DONE;
}

static enum step rescan_group(struct store *store, struct request *request, uint32_t g, int *budget)
{
    const struct lease_group *found = &request->state.lease->groups[g];
    uint16_t kind = space_kind(request_space(request), g);
    for (uint32_t *at = &request->state.position; *at < found->end; ++*at) {
        uint32_t *id = &found->blocks[*at];
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        if (is_published(store, *id) || lease_is_reading(store, *id))
            continue;
        if (*id && *id != ELSEWHERE)
            block_unpin(store, *id);
        uint32_t indexed = index_find(&store->index, kind, *key_of(request, g, *at));
        *id = find_here(store, request, g, *at, indexed, budget);
        if (!*id && source_of(request, g, *at) && request->state.phase == PHASE_FALL_BACK)
            *id = ELSEWHERE;
    }
    return STEP_DONE;
}

/* With `hopeful`, blocks that have yet to be fetched count as held. */
static uint32_t largest_hit(const struct store *store, const struct request *request, bool hopeful)
{
    const struct geometry *geometry = geometry_of(request);
    const struct lease *lease = request->state.lease;
    /* Each group's blocks are checked once, from the end: the hit only ever shrinks. */
    uint32_t checked_from[MAX_GROUPS];
    memset(checked_from, 0xff, sizeof checked_from);
    uint32_t hit = (uint32_t)round_down(lease->key_count, geometry->key_step);
    for (uint32_t g = 0; g < geometry->group_count && hit > 0;) {
        const struct group_geometry *group = &geometry->groups[g];
        const uint32_t *blocks = lease->groups[g].blocks;
        uint32_t start = window_start(group, hit / group->span);
        uint32_t at = MIN(hit / group->span, checked_from[g]);
        while (at > start && (hopeful ? blocks[at - 1] != 0 : is_published(store, blocks[at - 1])))
            at--;
        checked_from[g] = at;
        if (at > start) {
            hit = (uint32_t)round_down((uint64_t)(at - 1) * group->span, geometry->key_step);
            g = 0;
        } else {
            g++;
        }
    }
    return hit;
}

/* ---- Asking the directory ---- */

static enum step describe_group(struct store *store, struct request *request, uint32_t g,
                                int *budget)
{
    (void)store;
    const struct lease_group *found = &request->state.lease->groups[g];
    const struct query_group *asked = &request->state.query->groups[g];
    if (*budget <= 0)
        return STEP_AGAIN;
    for (uint32_t at = 0; at < found->end; at++)
        asked->held[at] = found->blocks[at] == ELSEWHERE ? ON_SSD : found->blocks[at] ? IN_RAM : 0;
    memset(asked->sources, 0, found->end);
    *budget -= (int)(found->end / BYTES_PER_BUDGET);
    return STEP_DONE;
}

static enum step take_sources(struct store *store, struct request *request, uint32_t g, int *budget)
{
    (void)store;
    const struct lease_group *found = &request->state.lease->groups[g];
    const struct source_query *query = request->state.query;
    if (query->pending)
        return STEP_WAIT;
    if (*budget <= 0)
        return STEP_AGAIN;
    for (uint32_t at = 0; at < found->end; at++) {
        if (query->groups[g].sources[at] && !found->blocks[at]) {
            found->blocks[at] = ELSEWHERE;
            request->state.fetches = true;
        }
    }
    *budget -= (int)(found->end / BYTES_PER_BUDGET);
    return STEP_DONE;
}

static void forget_query(struct store *store, struct request *request)
{
    query_forget(store, request->state.query);
    request->state.query = NULL;
}

/* ---- Fetching ---- */

/* The block pinned, or 0. It never waits for memory: without room, the prefix ends here. */
static uint32_t start_read(struct store *store, struct request *request, uint32_t g, uint32_t at,
                           int *budget)
{
    struct space *space = request_space(request);
    uint32_t id = index_find(&store->index, space_kind(space, g), *key_of(request, g, at));
    uint32_t source = source_of(request, g, at);
    struct tier_copy copy;
    *budget -= PROBE_COST;
    if (id && source)
        request->state.query->groups[g].sources[at] = 0; /* another lookup was first */
    if (id || (!source && !find_in_tier(store, request, g, at, &copy)))
        return pin_if_usable(store, request, id);
    id = block_reserve(store, space, g, *key_of(request, g, at), request->zone, budget);
    if (!id) {
        request->state.setback = MISS_NO_ROOM;
        return 0;
    }
    policy_admit(store, id, traits_after_hit(0));
    block_at(store, id)->flags |= BLOCK_FROM_TIER;
    block_at(store, id)->flags |= source ? BLOCK_FROM_PEER | BLOCK_RECLAIMABLE : 0;
    if (source ? query_fetch(store, request, at, id) : tier_submit(store, id, false, &copy))
        return id;
    block_drop(store, id);
    block_unpin(store, id);
    return 0;
}

/* Whether one of the group's blocks ends at the request's position, within the hit's window. */
static bool hit_needs_block(const struct request *request, const struct group_geometry *group,
                            uint32_t *at)
{
    *at = request->state.position;
    if (group->span > 1) {
        if ((*at + 1) % group->span != 0)
            return false;
        *at /= group->span;
    }
    return !group->window || *at >= window_start(group, request->count / group->span);
}

/*
 * Uses the blocks that the hit needs, and starts the reads among them. All groups go abreast, so
 * that what fits the pool, what arrives first and what is evicted last is a leading part.
 */
static enum step walk_hit(struct store *store, struct request *request, int *budget)
{
    const struct geometry *geometry = geometry_of(request);
    /* Only then does a block's successor in its chain follow it in the lease. */
    bool has_runs =
        geometry->group_count == 1 && geometry->key_step == 1 && !geometry->groups->window;
    for (; request->state.position < request->count; request->state.position++) {
        if (*budget <= 0)
            return STEP_AGAIN;
        if (request->state.phase == PHASE_STAGE && query_is_full(store, request->state.query))
            return STEP_WAIT;
        for (uint32_t g = 0; g < geometry->group_count; g++, --*budget) {
            const struct group_geometry *group = &geometry->groups[g];
            uint32_t at;
            if (!hit_needs_block(request, group, &at))
                continue;
            uint32_t *id = &request->state.lease->groups[g].blocks[at];
            if (*id == ELSEWHERE && !(*id = start_read(store, request, g, at, budget)))
                return STEP_DONE;
            uint32_t most = has_runs ? MIN(request->count - at, (uint32_t)MAX(*budget, 1)) : 1;
            bool is_final = request->state.phase == PHASE_USE;
            uint32_t more = hit_use_blocks(store, request, id, most, !group->window, is_final) - 1;
            request->state.position += more;
            *budget -= (int)more;
        }
    }
    return STEP_DONE;
}

/* Waits for the group's reads, and forgets the blocks whose reads failed. */
static enum step await_group(struct store *store, struct request *request, uint32_t g, int *budget)
{
    const struct group_geometry *geometry = &geometry_of(request)->groups[g];
    uint32_t *blocks = request->state.lease->groups[g].blocks;
    uint32_t end = request->count / geometry->span;
    uint32_t *at = &request->state.position;
    for (*at = MAX(*at, window_start(geometry, end)); *at < end; ++*at) {
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        if (lease_is_reading(store, blocks[*at]))
            return STEP_WAIT;
        if (is_published(store, blocks[*at]))
            continue;
        if (blocks[*at] && blocks[*at] != ELSEWHERE) {
            request->state.read_failed = request->state.rounds_with_peers > 0;
            request->state.setback =
                store->now_ns < request->deadline_ns ? MISS_READ_FAILED : MISS_DEADLINE;
            block_unpin(store, blocks[*at]);
            blocks[*at] = 0;
        }
        request->state.fetches = true;
        if (!geometry->window && !request->state.read_failed)
            break;
    }
    return STEP_DONE;
}

/* ---- Answering ---- */

/* Unpins what lies before the window and after the hit. */
static enum step trim_group(struct store *store, struct request *request, uint32_t g, int *budget)
{
    const struct group_geometry *geometry = &geometry_of(request)->groups[g];
    struct lease_group *found = &request->state.lease->groups[g];
    uint32_t end = request->count / geometry->span;
    while (found->end > end || found->first < window_start(geometry, end)) {
        if ((*budget)-- <= 0)
            return STEP_AGAIN;
        uint32_t id = found->blocks[found->end > end ? --found->end : found->first++];
        if (id && id != ELSEWHERE)
            block_unpin(store, id);
    }
    return STEP_DONE;
}

static enum step each_group(struct store *store, struct request *request, int *budget,
                            enum step (*work)(struct store *, struct request *, uint32_t, int *))
{
    for (; request->state.group < request->state.lease->group_count; request->state.group++) {
        enum step step = work(store, request, request->state.group, budget);
        if (step != STEP_DONE)
            return step;
        request->state.position = 0;
    }
    return STEP_DONE;
}

static bool begin(struct store *store, struct request *request)
{
    request->state.began_at = ++store->requests;
    store->stats.lookups++;
    request->member->instance->lookups++;
    request->member->instance->asked_keys += request->key_count;
    if (!request_space(request)) {
        miss_note(store, request, MISS_CAUSES);
        return false;
    }
    struct lease *lease = lease_create(request->member, request->key_count);
    if (lease && lease->capacity <= MAX_REQUEST_BLOCKS) {
        struct remote *remote = store->config.remote;
        request->state.lease = lease;
        request->state.setback = MISS_READ_FAILED;
        request->state.rounds_with_peers =
            remote && remote->is_reachable(remote) ? ROUNDS_WITH_PEERS : 0;
        return true;
    }
    if (lease)
        request->outcome = OUTCOME_TOO_MANY_BLOCKS;
    store->stats.refused_lookups++;
    miss_note(store, request, MISS_REFUSED);
    free(lease);
    return false;
}

static void finish(struct store *store, struct request *request)
{
    struct lease *lease = request->state.lease;
    forget_query(store, request);
    miss_note(store, request,
              request->count < request->state.hoped_for ? request->state.setback : MISS_CAUSES);
    if (request->count == 0) {
        free(lease);
        return;
    }
    lease->key_count = request->count;
    lease_grant(store, lease, request->member);
    request->lease = lease->number;
    request->member->instance->hit_keys += request->count;
}

static void enter(struct request *request, enum phase phase)
{
    request->state.phase = phase;
    request->state.group = request->state.position = 0;
    request->state.previous[0] = request->state.previous[1] = 0;
    request->state.chain = request->state.ancestor = 0;
}

/* After the scan, and after each round of fetching. Every further round aims at a shorter hit. */
static void decide(struct store *store, struct request *request, bool out_of_time)
{
    bool fetches = request->state.fetches && !out_of_time;
    request->state.fetches = false;
    request->count = largest_hit(store, request, !out_of_time);
    store->stats.late_lookups += out_of_time && request->deadline_ns > 0; /* else it gave no time */
    request->found = MAX(request->found, request->count);
    request->state.hoped_for = MAX(request->state.hoped_for, request->count);
    if (out_of_time) {
        request->state.setback = MISS_DEADLINE;
        query_give_up(store, request, false);
    }
    enter(request, fetches && request->count > 0 ? PHASE_STAGE : PHASE_USE);
}

static bool is_worth_asking(const struct store *store, const struct request *request)
{
    return store->now_ns < request->deadline_ns &&
           largest_hit(store, request, false) <
               round_down(request->key_count, geometry_of(request)->key_step);
}

static void after_scan(struct store *store, struct request *request)
{
    uint32_t *rounds = &request->state.rounds_with_peers;
    struct source_query **query = &request->state.query;
    *rounds -= *rounds > 0;
    if (*rounds > 0 && is_worth_asking(store, request) &&
        (*query || (*query = query_create(request)))) {
        /* Other hosts get half of the time, so that the local SSD still has the other half. */
        request->state.remote_deadline_ns =
            store->now_ns + (request->deadline_ns - store->now_ns) / 2;
        enter(request, PHASE_DESCRIBE);
    } else {
        forget_query(store, request);
        decide(store, request, false);
    }
}

static void after_description(struct store *store, struct request *request)
{
    struct source_query *query = request->state.query;
    enter(request, PHASE_INQUIRE);
    query->deadline_ns = request_wake_ns(request);
    query->pending = store->config.remote->inquire(store->config.remote, query);
}

static void after_query(struct store *store, struct request *request)
{
    if (request->state.query->pending) {
        store->stats.late_inquiries++;
        request->state.hoped_for = request->key_count;
        request->state.setback = MISS_DEADLINE;
        forget_query(store, request);
    }
    decide(store, request, false);
}

static void after_reads(struct store *store, struct request *request)
{
    bool retries = request->state.read_failed && store->now_ns < request->deadline_ns;
    request->state.read_failed = false;
    if (retries)
        enter(request, PHASE_RESCAN);
    else
        decide(store, request, false);
}

static void after_staging(struct store *store, struct request *request)
{
    (void)store;
    enter(request, PHASE_AWAIT);
}

static void after_use(struct store *store, struct request *request)
{
    (void)store;
    enter(request, PHASE_TRIM);
}

/* Blocks that peers are slow to send are read from this host's SSD, if it has them. */
static void stop_waiting(struct store *store, struct request *request)
{
    request->state.remote_deadline_ns = 0;
    if (request->state.phase == PHASE_INQUIRE) {
        after_query(store, request);
    } else if (store->now_ns >= request->deadline_ns) {
        decide(store, request, true);
    } else if (query_give_up(store, request, true)) {
        request->state.fetches = true;
        enter(request, PHASE_FALL_BACK);
    }
}

static enum step advance(struct store *store, struct request *request, int *budget)
{
    static const struct {
        enum step (*work)(struct store *, struct request *, uint32_t, int *); /* or walk_hit() */
        void (*then)(struct store *, struct request *);
    } phases[] = {
        [PHASE_SCAN] = {scan_group, after_scan},
        [PHASE_RESCAN] = {rescan_group, after_scan},
        [PHASE_FALL_BACK] = {rescan_group, after_query},
        [PHASE_DESCRIBE] = {describe_group, after_description},
        [PHASE_INQUIRE] = {take_sources, after_query},
        [PHASE_STAGE] = {NULL, after_staging},
        [PHASE_AWAIT] = {await_group, after_reads},
        [PHASE_USE] = {NULL, after_use},
    };
    enum phase phase = request->state.phase;
    enum step step = phases[phase].work ? each_group(store, request, budget, phases[phase].work)
                                        : walk_hit(store, request, budget);
    if (phase == PHASE_STAGE && step != STEP_AGAIN)
        query_send_batches(store, request->state.query);
    if (step == STEP_DONE)
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): PHASE_BEGIN never comes here
        phases[phase].then(store, request);
    else if (step == STEP_WAIT && store->now_ns >= request_wake_ns(request))
        stop_waiting(store, request);
    else
        return step;
    return STEP_AGAIN;
}

enum step store_lookup(struct store *store, struct request *request, int *budget)
{
    if (request->state.phase == PHASE_BEGIN) {
        if (!begin(store, request))
            return STEP_DONE;
        enter(request, PHASE_SCAN);
    }
    while (request->state.phase != PHASE_TRIM) {
        enum step step = advance(store, request, budget);
        if (step == STEP_WAIT || *budget <= 0)
            return step;
    }
    enum step step = each_group(store, request, budget, trim_group);
    if (step == STEP_DONE)
        finish(store, request);
    return step;
}
