/*
 * What a round of reads aims at. The target is the longest hit that was found and that the read
 * budget allows. A group with a window makes no use of a leading part unless it also holds the
 * window there, so on the way to the target such windows are read too, at checkpoints.
 */
#include "sidecar/store/ops/choice.h"

/* A checkpoint's windows cost at most this part of what the other groups read since the last. */
#define CHECKPOINT_COST_DIVISOR 4
/* Each gap is as long as all before it, or this part of that if time is short. */
#define HURRIED_GAP_DIVISOR 4

static bool has_prefetch(struct search *search, bool stops_them)
{
    bool any = false;
    struct search *prefetch;
    LIST_FOREACH (prefetch, &search->store->prefetches, prefetch_link) {
        if (prefetch->space->share != search->space->share)
            continue;
        if (stops_them && prefetch->held_pages > 0 && !prefetch->must_give_way) {
            prefetch->must_give_way = true;
            search->store->changes++;
        }
        any |= prefetch->must_give_way;
    }
    return any;
}

bool search_claim_room(struct search *search)
{
    return search->verb == VERB_LOOKUP && has_prefetch(search, true);
}

/* The pages of the windows at `checkpoint` that a longer hit no longer needs. */
static uint64_t pages_left_behind(const struct geometry *geometry, uint32_t checkpoint,
                                  uint32_t hit)
{
    uint64_t pages = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        uint32_t end = checkpoint / group->span;
        pages += (uint64_t)(MIN(end, window_start(group, hit / group->span)) -
                            window_start(group, end)) *
                 group->pages;
    }
    return pages;
}

/* The longest hit from `checkpoint` to `most_keys` that fits, beside that checkpoint's windows. */
static uint32_t keys_within(const struct geometry *geometry, uint32_t checkpoint,
                            uint32_t most_keys, uint64_t pages)
{
    uint32_t low = checkpoint, high = most_keys;
    for (uint32_t middle = high; low < high; middle = high - (high - low) / 2) {
        if (hit_pages(geometry, middle) + pages_left_behind(geometry, checkpoint, middle) <= pages)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* Whether the holder of either end might not deliver all of it in half the time left. */
static bool is_time_short(struct search *search, uint32_t in_ram, uint32_t target, uint64_t pages)
{
    int64_t left_ns = search->request->deadline_ns - search->store->now_ns;
    for (uint32_t g = 0; g < search->lease->group_count; g++) {
        uint32_t span = search_group(search, g)->span;
        for (uint32_t end = 0; end < 2 && target / span > in_ram / span; end++) {
            struct choice choice =
                choice_make(search, g, end ? target / span - 1 : in_ram / span, NULL);
            if (choice.query && choice_expected_ns(search, &choice, pages, NULL) > left_ns / 2)
                return true;
        }
    }
    return false;
}

static void add_checkpoints(struct search *search, uint32_t in_ram, uint32_t target)
{
    const struct geometry *geometry = search->space->geometry;
    uint64_t window_pages = 0, step_pages = 0;
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        const struct group_geometry *group = &geometry->groups[g];
        if (group->window)
            window_pages += (uint64_t)MIN(group->window, target / group->span) * group->pages;
        else
            step_pages += (uint64_t)(geometry->key_step / group->span) * group->pages;
    }
    if (!window_pages || !step_pages)
        return;
    bool hurries = is_time_short(
        search, in_ram, target, (target - in_ram) / geometry->key_step * step_pages + window_pages);
    uint64_t min_gap =
        geometry->key_step *
        divide_up(window_pages * (hurries ? 1 : CHECKPOINT_COST_DIVISOR), step_pages);
    for (uint64_t aim = in_ram + min_gap;
         aim < target && search->checkpoint_count < MAX_CHECKPOINTS - 1;
         aim += MAX(min_gap, (aim - in_ram) / (hurries ? HURRIED_GAP_DIVISOR : 1))) {
        uint32_t hit = hit_length(search, (uint32_t)aim, true, target);
        if (hit > search->checkpoints[search->checkpoint_count - 1])
            search->checkpoints[search->checkpoint_count++] = hit;
    }
}

/* Each checkpoint's windows stay pinned too. False if the plan had to be cut to fit `pages`. */
static bool fit_checkpoints(struct search *search, uint64_t pages)
{
    const struct geometry *geometry = search->space->geometry;
    uint32_t *checkpoints = search->checkpoints;
    for (uint32_t i = 1; i < search->checkpoint_count; i++) {
        uint32_t keys = keys_within(geometry, checkpoints[i - 1], checkpoints[i], pages);
        if (keys < checkpoints[i]) {
            checkpoints[i] = hit_length(search, keys, true, keys);
            search->checkpoint_count = i + (checkpoints[i] > checkpoints[i - 1]);
            return false;
        }
        pages -= pages_left_behind(geometry, checkpoints[i - 1], keys);
    }
    return true;
}

/* False if the read budget allows less than `target`. */
static bool aim_at(struct search *search, uint32_t in_ram, uint32_t target)
{
    uint64_t allowance = reads_allowance(search->space->share, search->held_pages);
    add_checkpoints(search, in_ram,
                    keys_within(search->space->geometry, in_ram, target, allowance));
    search->checkpoints[search->checkpoint_count++] = target;
    return fit_checkpoints(search, allowance);
}

bool search_plan(struct search *search)
{
    struct request *request = search->request;
    uint32_t in_ram = hit_length(search, search->limit, false, 0);
    uint32_t target =
        in_ram < search->limit ? hit_length(search, search->limit, true, in_ram) : in_ram;
    request->found = MAX(request->found, target);
    search->hoped_for = MAX(search->hoped_for, target);
    search->checkpoints[0] = in_ram;
    search->checkpoint_count = 1;
    if (target > in_ram && request->is_ram_only) {
        search->setback = MISS_DEADLINE;
    } else if (target > in_ram && !aim_at(search, in_ram, target)) {
        search->awaits_room =
            search->store->now_ns < request->deadline_ns &&
            (search->awaits_room ? has_prefetch(search, false) : search_claim_room(search));
        if (search->awaits_room)
            return false;
        search->setback = MISS_NO_ROOM;
    }
    search->awaits_room = false;
    return true;
}
