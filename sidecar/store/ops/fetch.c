/*
 * Bringing a hit into RAM, in rounds. A round plans, lets go of the blocks that the plan does not
 * need, reads the others in its turns, and waits for them. If some did not come, the next round
 * looks for them again, and settles for a shorter hit if nobody has them.
 */
#include "base/clock.h"
#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/choice.h"

#define MAX_ROUNDS 8
#define READ_COST 12

/* A search that has a choice of holders looks for overdue reads so often, and less as it ages. */
#define MIN_REVIEW_NS (4 * MILLISECOND)
#define REVIEW_AGE_DIVISOR 8

enum phase {
    PHASE_PLAN,
    PHASE_RELEASE,
    PHASE_READ,
    PHASE_AWAIT,
    PHASE_FIND_AGAIN,
    PHASE_LAST_LOOK,
    PHASE_FETCHED,
};

static void enter(struct search *search, enum phase phase)
{
    reads_dequeue(&search->store->reads, &search->stream);
    search->fetch_phase = phase;
    search->has_read_all = false;
    search_rewind(search);
}

static uint32_t target_of(const struct search *search)
{
    return search->checkpoints[search->checkpoint_count - 1];
}

/* The hit that the key at `position` serves: the first checkpoint after it. 0 if there is none. */
static uint32_t next_checkpoint(struct search *search, uint32_t position)
{
    uint32_t *at = &search->at.checkpoint;
    while (*at < search->checkpoint_count && search->checkpoints[*at] <= position)
        ++*at;
    return *at < search->checkpoint_count ? search->checkpoints[*at] : 0;
}

static bool is_out_of_time(const struct search *search)
{
    return search->store->now_ns >= search->request->deadline_ns || search->must_give_way;
}

/* Calls `visit` for each entry in turn, until it returns false. */
static enum step each_entry(struct search *search, int *budget,
                            bool (*visit)(struct search *, uint32_t g, uint32_t at))
{
    struct search_cursor *at = &search->at;
    for (; at->group < search->lease->group_count; at->group++, at->position = at->checkpoint = 0) {
        for (; at->position < search->lease->groups[at->group].end; at->position++) {
            if ((*budget)-- <= 0)
                return STEP_AGAIN;
            if (!visit(search, at->group, at->position))
                return STEP_WAIT;
        }
    }
    return STEP_DONE;
}

static bool release_if_needless(struct search *search, uint32_t g, uint32_t at)
{
    const struct group_geometry *group = search_group(search, g);
    uint32_t hit = next_checkpoint(search, (at + 1) * group->span - 1);
    if (!hit || at < window_start(group, hit / group->span))
        search_set_entry(search, g, at, 0);
    return true;
}

/* ---- Reading ---- */

enum start {
    START_DONE,
    START_LATER, /* at `*waits_at` */
    START_NO_ROOM,
    START_NO_TIME,
    START_FAILED,
};

uint32_t search_add_read(struct search *search, struct read_stream *stream, uint32_t g, uint32_t at,
                         const struct choice *choice, bool is_indexed, int *budget)
{
    struct store *store = search->store;
    const struct key *key = search_key(search, g, at);
    if (!search->turn)
        search->turn = policy_begin_prefetch(store->policy, search_prompt(search));
    uint32_t id = block_reserve(store, search->space, g, *key, search->request->zone, budget);
    if (!id)
        return 0;
    if (at > 0)
        block_set_parent_key(store, id, *search_key(search, g, at - 1));
    block_at(&store->blocks, id)->flags =
        BLOCK_FROM_SOURCE | (choice->query->source->is_remote ? BLOCK_FROM_PEER : 0);
    struct wanted_block wanted = {id,
                                  {*key, g, choice->tier, .at = at},
                                  geometry_shape(search->space->geometry, g),
                                  choice->holder,
                                  choice->query};
    if ((is_indexed && !block_enter(store, id)) || !reads_add(&store->reads, stream, &wanted)) {
        block_end_read(store, id, false, 0);
        return 0;
    }
    policy_admit(store->policy, search->turn, id);
    *budget -= READ_COST;
    return id;
}

static enum start begin_read(struct search *search, uint32_t g, uint32_t at, bool is_indexed,
                             const struct choice *choice, int *budget)
{
    uint32_t id = search_add_read(search, &search->stream, g, at, choice, is_indexed, budget);
    if (!id)
        return START_NO_ROOM;
    search->at.policy.turn = search->turn;
    policy_touch(search->store->policy, &search->at.policy, id);
    search_set_entry(search, g, at, id | COMING);
    return START_DONE;
}

/* It never waits for memory: without room, the prefix ends here. */
static enum start start_read(struct search *search, uint32_t g, uint32_t at,
                             struct holder **waits_at, int *budget)
{
    struct store *store = search->store;
    struct space *space = search->space;
    const struct key *key = search_key(search, g, at);
    uint32_t id = index_find(&store->blocks.index, space_kind(space, g), *key);
    if (block_is_stale(store, space, id)) {
        if (!block_remove_stale(store, id))
            return START_FAILED;
        id = 0;
    }
    const struct block *block = block_at(&store->blocks, id);
    if (block_is_unverified(block))
        return START_FAILED; /* the time for that ran out */
    if (block_is_published(block) || block_is_being_read(block)) {
        search_set_entry(search, g, at, block_is_published(block) ? id : id | COMING);
        return START_DONE;
    }
    struct choice choice = choice_make(search, g, at, NULL);
    const struct source_query *query = choice.query;
    uint32_t pages = search_group(search, g)->pages;
    if (!query)
        return START_FAILED;
    if (choice_is_too_slow(search, g, at, &choice))
        return START_NO_TIME;
    *waits_at = choice.holder;
    if (!reads_may_add(&store->reads, &search->stream, *waits_at))
        return START_LATER;
    if (!reads_can_afford(space->share, search->held_pages, pages))
        return START_NO_ROOM;
    enum room room = block_make_room(store, space->share, pages, budget);
    if (room != ROOM_READY)
        return room == ROOM_LATER ? START_LATER : START_NO_ROOM;
    /* A save of the key may take long, or never get its other shards. It keeps the index. */
    return begin_read(search, g, at, !id, &choice, budget);
}

static void note_late(struct search *search)
{
    search->store->stats.late_lookups +=
        !search->is_late && search->verb == VERB_LOOKUP && search->request->deadline_ns;
    search->is_late = true;
    search->setback = MISS_DEADLINE;
}

static void stop_reading(struct search *search, enum start why)
{
    search->has_read_all = true;
    search->store->changes++;
    if (why == START_NO_TIME)
        note_late(search);
    else
        search->needs_round = true;
    if (why != START_NO_ROOM)
        return;
    search->setback = MISS_NO_ROOM;
    if (!search_claim_room(search))
        search->limit =
            (uint32_t)round_down(search->at.position, search->space->geometry->key_step);
}

/* At least 1. */
static uint64_t pages_to_read(const struct search *search)
{
    uint64_t pages = hit_pages(search->space->geometry, target_of(search));
    return pages - MIN(search->held_pages, pages - 1);
}

/* All groups go abreast, so that what arrives first, and what is evicted last, is a leading part.
 */
static struct holder *take_turn(struct read_stream *stream, int *budget)
{
    struct search *search = CONTAINER_OF(stream, struct search, stream);
    struct search_cursor *cursor = &search->at;
    bool is_late = search->has_had_turn && search->request->deadline_ns && is_out_of_time(search);
    search->has_had_turn = true;
    for (; !is_late && !search_is_void(search) && cursor->position < target_of(search);
         cursor->position++, cursor->group = 0) {
        uint32_t hit = next_checkpoint(search, cursor->position);
        for (; cursor->group < search->lease->group_count; cursor->group++, --*budget) {
            const struct group_geometry *group = search_group(search, cursor->group);
            struct holder *waits_at = NULL;
            uint32_t at;
            if (!hit_needs_block(group, cursor->position, hit, &at))
                continue;
            const uint32_t *entry = &search->lease->groups[cursor->group].blocks[at];
            enum start start = entry_id(*entry)
                                   ? START_DONE
                                   : start_read(search, cursor->group, at, &waits_at, budget);
            if (start == START_LATER) {
                stream->pages_left = pages_to_read(search);
                return waits_at;
            }
            if (start != START_DONE) {
                stop_reading(search, start);
                return NULL;
            }
            if (!group->window)
                chain_append(search->store, &cursor->chain, entry_id(*entry));
        }
        if (*budget <= 0)
            break;
    }
    search->has_read_all = cursor->position == target_of(search);
    search->store->changes++;
    return NULL;
}

static enum step read_all(struct search *search, int *budget)
{
    struct reads *reads = &search->store->reads;
    bool is_due = !search->has_had_turn || !is_out_of_time(search);
    search->stream.take_turn = take_turn;
    if (is_due && !search->has_read_all && !search->stream.waits_at) {
        reads_start(reads, &search->stream, budget);
        reads_dispatch(reads, budget);
    }
    if (search->has_read_all) {
        trial_start(search, budget);
        return STEP_DONE;
    }
    return search->stream.waits_at || !is_due ? STEP_WAIT : STEP_AGAIN;
}

/* ---- Waiting ---- */

/* Takes the block that now has the entry's key, if that is in RAM: a save's, or another read's. */
static bool take_if_published(struct search *search, uint32_t g, uint32_t at)
{
    const struct blocks *blocks = &search->store->blocks;
    uint32_t id = entry_id(search->lease->groups[g].blocks[at]);
    if (!block_is_published(block_at(blocks, id)))
        id = block_find_fresh(search->store, search->space, g, *search_key(search, g, at));
    if (!id || block_is_unverified(block_at(blocks, id)))
        return false;
    search_set_entry(search, g, at, id);
    return true;
}

static bool has_ended(struct search *search, uint32_t g, uint32_t at)
{
    uint32_t entry = search->lease->groups[g].blocks[at];
    if (entry <= COMING || take_if_published(search, g, at))
        return true;
    if (block_is_being_read(block_at(&search->store->blocks, entry_id(entry))))
        return false;
    search_set_entry(search, g, at, 0);
    search->needs_round = true;
    search->setback = is_out_of_time(search) ? MISS_DEADLINE : MISS_READ_FAILED;
    return true;
}

static bool look_last(struct search *search, uint32_t g, uint32_t at)
{
    if (search->lease->groups[g].blocks[at] & COMING && !take_if_published(search, g, at))
        takeover_abandon_remote(search, g, at);
    return true;
}

/* False while nothing is due. */
static bool review(struct search *search, int *budget)
{
    int64_t now_ns = search->store->now_ns;
    if (!search->has_choices || now_ns < search->review_ns)
        return false;
    bool is_first = !search->review_ns;
    search->review_ns =
        clock_after(now_ns, MAX(MIN_REVIEW_NS, (now_ns - search->began_ns) / REVIEW_AGE_DIVISOR));
    return !is_first && takeover_review(search, budget);
}

/* STEP_AGAIN if the wait is over. */
static enum step wait_or_give_up(struct search *search, int *budget)
{
    struct request *request = search->request;
    int64_t remote_ns = search->remote_deadline_ns;
    if (is_out_of_time(search)) {
        note_late(search);
        enter(search, PHASE_LAST_LOOK);
    } else if (remote_ns && search->store->now_ns >= remote_ns) {
        search->remote_deadline_ns = 0;
        enter(search, PHASE_READ);
        takeover_by_local_sources(search, budget);
    } else if (review(search, budget)) {
        enter(search, PHASE_READ);
    } else {
        request->wake_ns = remote_ns ? MIN(remote_ns, request->deadline_ns) : request->deadline_ns;
        if (search->has_choices)
            request->wake_ns = MIN(request->wake_ns, search->review_ns);
        return STEP_WAIT;
    }
    return STEP_AGAIN;
}

/* ---- Rounds ---- */

static void end_round(struct search *search)
{
    bool again = search->needs_round && ++search->round < MAX_ROUNDS && !is_out_of_time(search);
    search->needs_round = false;
    search->trial = (struct trial){0};
    search->finding = (struct finding){0};
    enter(search, again ? PHASE_FIND_AGAIN : PHASE_LAST_LOOK);
}

/* What a lookup cannot read, its engine will compute and save. */
static void announce_missing(const struct search *search)
{
    uint32_t end = search->verb == VERB_LOOKUP ? search->request->key_count : target_of(search);
    if (search->round == 0)
        policy_expect_keys(search->store->policy, search->space, end - search->checkpoints[0]);
}

static enum step advance(struct search *search, int *budget)
{
    enum step step = STEP_DONE;
    switch (search->fetch_phase) {
    case PHASE_PLAN:
        search->request->wake_ns = search->request->deadline_ns;
        if (!search_plan(search))
            return STEP_WAIT;
        search->request->count = search->checkpoints[0];
        announce_missing(search);
        enter(search, search->checkpoint_count > 1 ? PHASE_RELEASE : PHASE_FETCHED);
        return STEP_AGAIN;
    case PHASE_RELEASE:
        if (each_entry(search, budget, release_if_needless) == STEP_DONE)
            enter(search, PHASE_READ);
        return STEP_AGAIN;
    case PHASE_READ:
        if ((step = read_all(search, budget)) == STEP_DONE)
            enter(search, PHASE_AWAIT);
        break;
    case PHASE_AWAIT:
        if ((step = each_entry(search, budget, has_ended)) == STEP_DONE)
            end_round(search);
        break;
    case PHASE_FIND_AGAIN:
        if ((step = search_find(search, budget)) == STEP_DONE)
            enter(search, PHASE_PLAN);
        return step == STEP_WAIT ? STEP_WAIT : STEP_AGAIN;
    default:
        if (each_entry(search, budget, look_last) == STEP_DONE) {
            search->request->count = hit_length(search, target_of(search), false, 0);
            enter(search, PHASE_FETCHED);
        }
    }
    return step == STEP_WAIT ? wait_or_give_up(search, budget) : STEP_AGAIN;
}

enum step search_fetch(struct search *search, int *budget)
{
    while (!search_is_void(search)) {
        if (search->fetch_phase == PHASE_FETCHED)
            return STEP_DONE;
        if (*budget <= 0)
            return STEP_AGAIN;
        if (advance(search, budget) == STEP_WAIT)
            return STEP_WAIT;
    }
    enter(search, PHASE_FETCHED);
    search->request->count = 0;
    return STEP_DONE;
}
