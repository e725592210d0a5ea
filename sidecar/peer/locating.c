#include "sidecar/peer/locating.h"

#include <stdlib.h>

/* Spare owners leave the rest of a query's holders to the legs of later plans. */
#define MAX_HOLDERS_WITH_SPARES (MAX_QUERY_HOLDERS / 2)

struct locating {
    struct source_query *query;
    struct known_owners *owners;
    /* Groups without a window take the first turns, since they bound what the others are asked. */
    uint32_t turn, at;
    uint32_t key_count; /* the leading keys that those groups can have */
    uint32_t always_excluded;
    struct plan_question question;
    struct address excluded[PLAN_EXCLUDED];
    struct key keys[];
};

struct locating *locating_begin(struct source_query *query, struct known_owners *owners,
                                const struct address *self, uint8_t peer_tiers)
{
    struct locating *locating =
        malloc(sizeof *locating + MIN(query->end_key, PLAN_KEYS) * sizeof(struct key));
    if (!locating)
        return NULL;
    *locating = (struct locating){query, owners, .key_count = query->end_key, .excluded = {*self}};
    uint32_t own = *self->text != '\0';
    locating->always_excluded =
        own + owners->to_exclude(owners, locating->excluded + own, PLAN_EXCLUDED - own - 1);
    locating->question = (struct plan_question){.id = &query->id,
                                                .keys = locating->keys,
                                                .tiers = peer_tiers,
                                                .excluded = locating->excluded};
    return locating;
}

/* A question covers blocks that the same owner, or none, was found to lack. */
static void fill_question(struct locating *locating, const struct query_group *group)
{
    const struct source_query *query = locating->query;
    struct plan_question *question = &locating->question;
    uint32_t end = MIN(locating->key_count / group->span, locating->at + PLAN_KEYS);
    uint8_t refuser = group->refusers[locating->at];
    question->held = group->held + locating->at;
    question->key_count = 0;
    for (uint32_t at = locating->at; at < end && group->refusers[at] == refuser; at++)
        locating->keys[question->key_count++] = query->keys[(at + 1) * group->span - 1];
    question->excluded_count = locating->always_excluded;
    if (refuser)
        locating->excluded[question->excluded_count++] =
            *locating->owners->address_of(query->holders[refuser - 1]);
}

const struct plan_question *locating_question(struct locating *locating, int64_t now_ns)
{
    const struct source_query *query = locating->query;
    struct plan_question *question = &locating->question;
    if (now_ns >= query->deadline_ns) /* so that a backlog clears at once */
        return NULL;
    for (; locating->turn < 2 * query->group_count; locating->turn++, locating->at = 0) {
        question->with_gaps = locating->turn >= query->group_count;
        question->group = locating->turn % query->group_count;
        const struct query_group *group = &query->groups[question->group];
        uint32_t end =
            group->has_window == question->with_gaps ? locating->key_count / group->span : 0;
        while (locating->at < end && group->held[locating->at] == IN_RAM)
            locating->at++;
        if (locating->at < end) {
            fill_question(locating, group);
            return question;
        }
    }
    return NULL;
}

/* From a set of the plan's owners to one of the query's holders. */
static uint32_t holders_of(uint32_t owners, const uint8_t *numbers)
{
    uint32_t holders = 0;
    for (; owners; owners &= owners - 1) {
        uint8_t number = numbers[__builtin_ctz(owners)];
        holders |= number ? 1U << (number - 1) : 0;
    }
    return holders;
}

static void take_choices(struct holder_sets *sets, const struct plan *plan, const uint8_t *numbers)
{
    for (uint32_t i = 0; i < plan->choice_count; i++) {
        const struct plan_choice *choice = &plan->choices[i];
        struct holder_sets holders = {holders_of(choice->in_ram, numbers),
                                      holders_of(choice->on_ssd, numbers)};
        for (uint32_t at = choice->first; at < (uint32_t)choice->first + choice->count; at++)
            sets[at] = holders;
    }
}

void locating_take_plan(struct locating *locating, const struct plan *plan)
{
    const struct query_group *group = &locating->query->groups[locating->question.group];
    uint8_t numbers[PLAN_OWNERS] = {0};
    for (uint32_t i = 0; i < plan->owner_count + plan->spare_count; i++) {
        if (i < plan->owner_count || locating->query->holder_count < MAX_HOLDERS_WITH_SPARES)
            numbers[i] = locating->owners->add(locating->owners, locating->query, &plan->owners[i]);
    }
    if (group->choices)
        take_choices(group->choices + locating->at, plan, numbers);
    for (const struct plan_leg *leg = plan->legs; leg < plan->legs + plan->leg_count; leg++) {
        memset(group->holders + locating->at + leg->first, numbers[leg->owner], leg->count);
        memset(group->tiers + locating->at + leg->first, leg->tier, leg->count);
    }
    if (plan->key_count < locating->question.key_count)
        locating->key_count = (locating->at + plan->key_count) * group->span;
    locating->at += locating->question.key_count;
}

void locating_end(struct locating *locating)
{
    free(locating);
}
