/*
 * A holder that is passed over as slow would never show that it has recovered. So now and then it
 * is given a trial: one batch of blocks that a search wants, which that search does not wait for.
 */
#include "base/clock.h"
#include "sidecar/store/ops/choice.h"

/* Enough to tell the rate from the latency. */
#define TRIAL_PAGES (MIB / PAGE_BYTES)
#define TRIAL_TIMEOUT_NS (10 * SECOND)

/* A holder rests between trials, for this many times as long as one should take. */
#define REST_FACTOR 4
#define MIN_REST_NS (500 * MILLISECOND)
#define MAX_REST_NS (10 * SECOND)

/* Between any two trials, however many holders are slow. */
#define GAP_NS (100 * MILLISECOND)

struct trial_turn {
    struct read_stream stream;
    struct search *search;
};

static bool is_idle(const struct holder *holder)
{
    return !holder->blocks_out && !holder->turns[READ_AWAITED].waiting &&
           !holder->turns[READ_AHEAD].waiting;
}

void trial_propose(struct search *search, uint32_t g, uint32_t at, const struct choice *slow)
{
    const struct reads *reads = &search->store->reads;
    enum read_path path = forecast_path(slow->holder, slow->tier);
    if (reads->now_ns < reads->next_trial_ns || search->trial.of.holder || !is_idle(slow->holder))
        return;
    int64_t rest_ns = REST_FACTOR * forecast_idle_ns(reads, slow->holder, path, TRIAL_PAGES);
    if (reads->now_ns - slow->holder->meters[path].noted_ns >=
        MIN(MAX(rest_ns, MIN_REST_NS), MAX_REST_NS))
        search->trial = (struct trial){*slow, g, at};
}

static bool holds(const struct trial *trial, uint32_t at)
{
    struct holder_sets sets = query_holders(trial->of.query, trial->group, at);
    return (trial->of.tier == IN_RAM ? sets.in_ram : sets.on_ssd) & holder_bit(trial->of.number);
}

/* Its blocks stay out of the index until they arrive, so no search joins their reads. */
static struct holder *take_turn(struct read_stream *stream, int *budget)
{
    struct search *search = CONTAINER_OF(stream, struct trial_turn, stream)->search;
    struct store *store = search->store;
    struct share *share = search->space->share;
    const struct trial *trial = &search->trial;
    struct holder *holder = trial->of.holder;
    const struct group_geometry *group = search_group(search, trial->group);
    for (uint32_t at = trial->at; at < search->limit / group->span; at++) {
        if (holder->pages_out >= TRIAL_PAGES || !holds(trial, at) ||
            !reads_may_add(&store->reads, stream, holder) ||
            !reads_can_afford(share, search->held_pages, group->pages) ||
            block_make_room(store, share, group->pages, budget) != ROOM_READY ||
            !search_add_read(search, stream, trial->group, at, &trial->of, false, budget))
            break;
        meter_doubt(&holder->meters[forecast_path(holder, trial->of.tier)]);
    }
    return NULL;
}

void trial_start(struct search *search, int *budget)
{
    struct reads *reads = &search->store->reads;
    const struct choice *of = &search->trial.of;
    if (of->holder && search->answered >> of->source & 1 && is_idle(of->holder) &&
        reads->now_ns >= reads->next_trial_ns) {
        struct trial_turn turn = {{take_turn, search->stream.id, search->stream.lane, READ_AHEAD,
                                   reads->now_ns + TRIAL_TIMEOUT_NS},
                                  search};
        reads->next_trial_ns = reads->now_ns + GAP_NS;
        reads_start(reads, &turn.stream, budget);
        reads_end(reads, &turn.stream, false);
    }
    search->trial = (struct trial){0};
}
