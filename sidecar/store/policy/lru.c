/* `--eviction lru`: all blocks are of one class, so the one that was used longest ago goes. */
#include "sidecar/store/policy/eviction.h"

static unsigned list_of(unsigned reuse_class)
{
    (void)reuse_class;
    return 0;
}

static unsigned admit(void *state, const struct newcomer *newcomer)
{
    (void)state, (void)newcomer;
    return 0;
}

static unsigned hit(void *state, unsigned reuse_class, uint64_t age, uint32_t count)
{
    (void)state, (void)reuse_class, (void)age, (void)count;
    return 0;
}

static unsigned restore(void *state, unsigned reuse_class, uint64_t now)
{
    (void)state, (void)reuse_class, (void)now;
    return 0;
}

static float value(void *state, const struct candidate *candidate)
{
    (void)state, (void)candidate;
    return 0;
}

const struct eviction lru_eviction = {
    .list_of = list_of, .admit = admit, .hit = hit, .restore = restore, .value = value};
