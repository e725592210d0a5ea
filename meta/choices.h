/*
 * A plan's choices between kvring-meta and a sidecar. With CLUSTER_CHOICES they follow the legs:
 * u32 spare owners, u32 choices, the spare owners, the choices. It keeps no state; any thread.
 */
#pragma once

#include "meta/back_end.h"
#include "meta/planner.h"
#include "meta/protocol.h"

_Static_assert(sizeof(struct plan_choice) == 6 && PLAN_OWNERS <= 8, "no padding, and a bit each");

static inline void choices_write(struct writer *out, const struct plan *plan, uint64_t features)
{
    if (!(features & CLUSTER_CHOICES))
        return;
    write_u32(out, plan->spare_count);
    write_u32(out, plan->choice_count);
    for (uint32_t i = 0; i < plan->spare_count; i++)
        write_text(out, plan->owners[plan->owner_count + i].text);
    write_bytes(out, plan->choices, plan->choice_count * sizeof *plan->choices);
}

/* After the legs were read. Counts that are too large fail the reader. */
static inline void choices_read(struct reader *reader, struct plan *plan, uint64_t features)
{
    plan->spare_count = plan->choice_count = 0;
    if (!(features & CLUSTER_CHOICES))
        return;
    uint32_t spare_count = read_u32(reader), choice_count = read_u32(reader);
    if (spare_count > PLAN_OWNERS - plan->owner_count || choice_count > PLAN_KEYS) {
        reader->failed = true;
        return;
    }
    plan->spare_count = spare_count;
    plan->choice_count = choice_count;
    for (uint32_t i = 0; i < spare_count; i++)
        read_address(reader, &plan->owners[plan->owner_count + i]);
    read_bytes(reader, plan->choices, choice_count * sizeof *plan->choices);
}

/* They lie in order within the plan, and name only owners and tiers that the question allows. */
static inline bool choices_are_sound(const struct plan_question *question, const struct plan *plan)
{
    uint32_t named = plan->owner_count + plan->spare_count, end = 0;
    for (uint32_t i = plan->owner_count; i < named; i++) {
        if (!owner_is_valid(plan->owners[i].text) || plan_excludes(question, plan->owners[i].text))
            return false;
    }
    for (uint32_t i = 0; i < plan->choice_count; i++) {
        const struct plan_choice *choice = &plan->choices[i];
        uint32_t tiers = (choice->in_ram ? IN_RAM : 0) | (choice->on_ssd ? ON_SSD : 0);
        if (choice->first < end || choice->count == 0 || choice->in_ram & choice->on_ssd ||
            (choice->in_ram | choice->on_ssd) >> named || tiers & ~question->tiers)
            return false;
        end = (uint32_t)choice->first + choice->count;
    }
    return end <= plan->key_count;
}
