/*
 * Each block goes to the holder that should deliver it first. A holder's forecast grows with each
 * block that it is given, so several holders share a hit by their rates, and in prefix order.
 */
#include "sidecar/store/ops/choice.h"

#include "base/clock.h"

#define MAX_CANDIDATES (MAX_SOURCES * MAX_QUERY_HOLDERS)

/* A change of holder must gain this and an eighth, or batches would be small for nothing. */
#define CHANGE_NS (500 * MICROSECOND)
#define CHANGE_DIVISOR 8

/* A holder that was never measured may need a connection. Once it has its fill, it is left alone.
 */
#define UNKNOWN_NS (2 * MILLISECOND)
#define UNKNOWN_AND_FULL_NS (20 * MILLISECOND)

/* A peer's SSD costs that host a read, pages of its pool and a transfer. */
#define BEHIND_WEIGHT 2

/* A holder is slow beside another, or for a deadline, by this factor. */
#define SLOW_FACTOR 2

struct candidates {
    uint32_t count;
    uint32_t named; /* the one that the sources would take */
    struct choice all[MAX_CANDIDATES];
};

/* A remote source names a holder only where that should be the better one. */
static void list_candidates(const struct search *search, uint32_t g, uint32_t at,
                            struct candidates *candidates)
{
    bool has_named = false;
    candidates->count = candidates->named = 0;
    for (uint8_t i = 0; search->answered >> i; i++) {
        if (!(search->answered >> i & 1))
            continue;
        struct source_query *query = search->queries[i];
        struct holder_sets sets = query_holders(query, g, at);
        for (uint32_t left = sets.in_ram | sets.on_ssd; left; left &= left - 1) {
            uint8_t number = (uint8_t)(__builtin_ctz(left) + 1);
            if (number == query->groups[g].holders[at] &&
                (query->source->is_remote || !has_named)) {
                candidates->named = candidates->count;
                has_named = true;
            }
            candidates->all[candidates->count++] =
                (struct choice){query, query->holders[number - 1], i, number,
                                sets.in_ram & holder_bit(number) ? IN_RAM : ON_SSD};
        }
    }
}

bool choice_has_remote(const struct search *search, uint32_t g, uint32_t at)
{
    for (uint32_t i = 0; search->answered >> i; i++) {
        if (!(search->answered >> i & 1) || !search->queries[i]->source->is_remote)
            continue;
        struct holder_sets sets = query_holders(search->queries[i], g, at);
        if (sets.in_ram | sets.on_ssd)
            return true;
    }
    return false;
}

static enum read_path path_of(const struct choice *choice)
{
    return forecast_path(choice->holder, choice->tier);
}

static bool is_known(const struct search *search, const struct choice *choice)
{
    return meter_is_known(&choice->holder->meters[path_of(choice)], search->store->now_ns);
}

/* What follows a probe is mostly a prefetch. */
int64_t choice_expected_ns(const struct search *search, const struct choice *choice, uint64_t pages,
                           const struct tally *tally)
{
    struct demand demand = {.path = path_of(choice), .priority = search->stream.priority};
    if (tally) {
        memcpy(demand.pages, tally->of[choice->source][choice->number - 1].pages,
               sizeof demand.pages);
        demand.priority = READ_AHEAD;
        demand.queued_pages = tally->queued_pages;
    } else if (search->stream.waits_at == choice->holder) {
        demand.queued_pages = search->stream.pages_left;
    }
    demand.pages[demand.path] += pages;
    return forecast_ns(&search->store->reads, choice->holder, &demand);
}

static int64_t cost_ns(const struct search *search, const struct choice *choice, uint32_t pages,
                       const struct tally *tally)
{
    int64_t ns = choice_expected_ns(search, choice, pages, tally);
    if (path_of(choice) == PATH_BEHIND)
        ns *= BEHIND_WEIGHT;
    if (is_known(search, choice))
        return ns;
    return ns + (reads_has_room(choice->holder, search->stream.priority) ? UNKNOWN_NS
                                                                         : UNKNOWN_AND_FULL_NS);
}

/* The one that is kept unless another is clearly better. */
static uint32_t find_incumbent(const struct search *search, const struct candidates *candidates)
{
    const struct reads *reads = &search->store->reads;
    const struct holder *place = reads->turn_blocks ? NULL : reads->granted;
    uint32_t incumbent = candidates->named;
    for (uint32_t i = 0; i < candidates->count; i++) {
        const struct holder *holder = candidates->all[i].holder;
        if (holder == place || holder == search->stream.waits_at)
            return i;
        if (holder == search->favourite)
            incumbent = i;
    }
    return incumbent;
}

/* Those that are only a little slower get reads anyway, whenever the others are busy. */
static void propose_trials(struct search *search, uint32_t g, uint32_t at,
                           const struct candidates *candidates, const struct choice *chosen)
{
    const struct reads *reads = &search->store->reads;
    if (reads->now_ns < reads->next_trial_ns || search->trial.of.holder)
        return;
    uint64_t pages = READ_BATCH_BYTES / PAGE_BYTES;
    int64_t chosen_ns = forecast_idle_ns(reads, chosen->holder, path_of(chosen), pages);
    for (uint32_t i = 0; i < candidates->count; i++) {
        const struct choice *other = &candidates->all[i];
        if (is_known(search, other) &&
            forecast_idle_ns(reads, other->holder, path_of(other), pages) > SLOW_FACTOR * chosen_ns)
            trial_propose(search, g, at, other);
    }
}

struct choice choice_make(struct search *search, uint32_t g, uint32_t at, const struct tally *tally)
{
    struct candidates candidates;
    list_candidates(search, g, at, &candidates);
    if (candidates.count < 2)
        return candidates.count ? candidates.all[0] : (struct choice){0};
    uint32_t pages = search_group(search, g)->pages;
    uint32_t incumbent = find_incumbent(search, &candidates), best = incumbent;
    int64_t best_ns = cost_ns(search, &candidates.all[best], pages, tally);
    best_ns -= CHANGE_NS + best_ns / CHANGE_DIVISOR;
    for (uint32_t i = 0; i < candidates.count; i++) {
        int64_t ns = i == incumbent ? NEVER : cost_ns(search, &candidates.all[i], pages, tally);
        if (ns < best_ns) {
            best = i;
            best_ns = ns;
        }
    }
    search->has_choices = true;
    search->favourite = best == candidates.named ? NULL : candidates.all[best].holder;
    if (!tally)
        propose_trials(search, g, at, &candidates, &candidates.all[best]);
    return candidates.all[best];
}

static bool would_be_late(const struct search *search, uint32_t g, const struct choice *choice)
{
    int64_t deadline_ns = search->request->deadline_ns;
    return deadline_ns && deadline_ns != NEVER && is_known(search, choice) &&
           choice_expected_ns(search, choice, search_group(search, g)->pages, NULL) / SLOW_FACTOR >
               deadline_ns - search->store->now_ns;
}

bool choice_is_too_slow(struct search *search, uint32_t g, uint32_t at, const struct choice *choice)
{
    if (!would_be_late(search, g, choice))
        return false;
    trial_propose(search, g, at, choice);
    return true;
}

bool choice_has_timely_local(const struct search *search, uint32_t g, uint32_t at)
{
    struct candidates candidates;
    list_candidates(search, g, at, &candidates);
    for (const struct choice *it = candidates.all; it < candidates.all + candidates.count; it++) {
        if (!it->query->source->is_remote && !would_be_late(search, g, it))
            return true;
    }
    return false;
}
