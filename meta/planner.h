/* From who holds each key to a plan, for both back ends. It keeps no state; any thread. */
#pragma once

#include "meta/plan.h"

/* One owner's copy of a block in one tier is the owner's number, plus this if it is on SSD. */
#define COPY_ON_SSD 0x8000U
#define MAX_OWNERS (COPY_ON_SSD - 1) /* numbered from 0 */

/* In ascending order, so those in RAM come first. Dead owners may be among them. */
struct copies {
    const uint16_t *at;
    uint32_t count;
};

static inline uint16_t copy_of(uint32_t owner, uint32_t tier)
{
    return (uint16_t)(tier == ON_SSD ? owner | COPY_ON_SSD : owner);
}

static inline uint16_t copy_owner(uint16_t copy)
{
    return (uint16_t)(copy & ~COPY_ON_SSD);
}

/* Where `copy` is, or would be put. */
static inline uint32_t copies_place(struct copies copies, uint16_t copy)
{
    uint32_t first = 0;
    for (; copies.count > 1; copies.count -= copies.count / 2)
        first += copies.at[first + copies.count / 2 - 1] < copy ? copies.count / 2 : 0;
    return first + (copies.count && copies.at[first] < copy);
}

static inline bool copies_include(struct copies copies, uint16_t copy)
{
    uint32_t place = copies_place(copies, copy);
    return place < copies.count && copies.at[place] == copy;
}

struct plan_facts {
    const struct copies *copies; /* for each key */
    uint32_t key_count;          /* all that were asked for, or up to one that ends the plan */
    uint32_t owner_count;
    const char *(*address_of)(const void *context, uint16_t owner); /* NULL for a dead one */
    const void *context;
    uint64_t salt; /* chooses among equal owners; vary it */
};

void planner_run(const struct plan_question *question, const struct plan_facts *facts,
                 struct plan *plan);

/* True if no plan gets past this key, whoever is alive, so later ones need not be looked up. */
static inline bool plan_ends_at(const struct plan_question *question, uint32_t key,
                                struct copies copies)
{
    return copies.count == 0 && !question->held[key] && !question->with_gaps;
}

bool plan_excludes(const struct plan_question *question, const char *owner);
