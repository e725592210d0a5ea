/* Where each share keeps what it has learnt: in the pool file if it can, and else on the heap. */
#include <stdlib.h>

#include "base/text.h"
#include "sidecar/store/policy/state.h"

static const char *name_of(const struct blocks *blocks, const struct share *share)
{
    for (uint32_t i = 0; share->number != COMMON_SHARE && i < blocks->tenant_count; i++) {
        if (blocks->tenants[i].share == share)
            return blocks->tenants[i].name;
    }
    return "";
}

static struct learnt *slot_at(const struct policy_config *config, uint32_t slot)
{
    return (struct learnt *)((char *)config->learnt.start + slot * LEARNT_SLOT_BYTES);
}

static bool back(const struct policy_config *config, uint32_t slot, uint64_t bytes)
{
    return config->learnt.start &&
           config->learnt.back(config->learnt.context, slot * LEARNT_SLOT_BYTES, bytes);
}

static bool is_taken(const struct policy *policy, const struct learnt *learnt)
{
    for (uint32_t i = 0; i < policy->blocks->share_count; i++) {
        if (policy->shares[i].learnt == learnt)
            return true;
    }
    return false;
}

/* Slots are used from the first, so the search ends at one that never was. NULL takes any. */
static struct learnt *claim(const struct policy *policy, const struct policy_config *config,
                            const char *name)
{
    for (uint32_t slot = 0; slot < LEARNT_SLOTS && back(config, slot, PAGE_BYTES); slot++) {
        struct learnt *learnt = slot_at(config, slot);
        if (name && !learnt->eviction[0])
            return NULL;
        if (!is_taken(policy, learnt) &&
            (!name || strncmp(learnt->share, name, sizeof learnt->share) == 0))
            return back(config, slot, LEARNT_SLOT_BYTES) ? learnt : NULL;
    }
    return NULL;
}

static bool is_usable(const struct policy *policy, const struct policy_config *config,
                      const struct learnt *learnt)
{
    return strncmp(learnt->eviction, eviction_name(config->eviction), sizeof learnt->eviction) ==
               0 &&
           learnt->state_version == policy->eviction->state_version &&
           policy->eviction->is_sound(learnt->state);
}

/* A kill halfway leaves a version that is nobody's. */
static void start_afresh(const struct policy *policy, const struct policy_config *config,
                         struct share_policy *share)
{
    struct learnt *learnt = share->learnt;
    *learnt = (struct learnt){0};
    text_copy(learnt->share, sizeof learnt->share, name_of(policy->blocks, share->share));
    text_copy(learnt->eviction, sizeof learnt->eviction, eviction_name(config->eviction));
    policy->eviction->reset(learnt->state);
    atomic_signal_fence(memory_order_seq_cst);
    learnt->state_version = policy->eviction->state_version;
}

bool learnt_open(struct policy *policy, const struct policy_config *config)
{
    size_t bytes = sizeof(struct learnt) + policy->eviction->state_bytes;
    if (!policy->eviction->learn)
        return true;
    INVARIANT(bytes <= LEARNT_SLOT_BYTES, "an eviction policy's state is larger than its slot");
    for (uint32_t i = 0; i < policy->blocks->share_count; i++) {
        struct share_policy *share = &policy->shares[i];
        share->learnt = claim(policy, config, name_of(policy->blocks, share->share));
        share->is_on_file = share->learnt != NULL;
        if (share->learnt && !is_usable(policy, config, share->learnt))
            start_afresh(policy, config, share);
    }
    for (uint32_t i = 0; i < policy->blocks->share_count; i++) {
        struct share_policy *share = &policy->shares[i];
        if (share->learnt)
            continue;
        share->learnt = claim(policy, config, NULL);
        share->is_on_file = share->learnt != NULL;
        if (!share->learnt && !(share->learnt = malloc(bytes)))
            return false;
        start_afresh(policy, config, share);
    }
    return true;
}

void learnt_close(struct share_policy *share)
{
    if (!share->is_on_file)
        free(share->learnt);
}
