/* The made-up models. Their keys are the same, and every word of their blocks is another. */
#include "tests/sim/sim.h"

#define MAX_SEGMENTS 3
#define SHARED_KEYS 2 /* by the chains of a class */

struct model models[MODELS] = {
    [MODEL_PLAIN] = {"plain", 0, 1, 1, {{1, 0, 2, 2048}}},
    [MODEL_HYBRID] = {"hybrid", 0, 2, 2, {{1, 0, 2, 1000}, {2, 2, 1, 3000}}},
    [MODEL_LARGE] = {"large", 1, 1, 1, {{1, 0, 3, 3000}}},
    [MODEL_SMALL] = {"small", 2, 1, 1, {{1, 0, 1, 512}}},
};

uint32_t model_key_step(const struct model *model)
{
    return model->groups[model->group_count - 1].span;
}

static uint32_t count_pages(const struct model *model, uint32_t keys, bool only_windows)
{
    uint64_t pages = 0;
    for (const struct model_group *group = model->groups;
         group < model->groups + model->group_count; group++) {
        uint64_t shard_bytes =
            round_up((uint64_t)group->segments * group->segment_bytes, CACHE_LINE_BYTES);
        uint32_t blocks = keys / group->span;
        if (only_windows && group->window)
            blocks = MIN(blocks, group->window);
        pages += blocks * divide_up(model->shard_count * shard_bytes, PAGE_BYTES);
    }
    return (uint32_t)pages;
}

uint32_t model_pages(const struct model *model, uint32_t keys)
{
    return count_pages(model, keys, false);
}

uint32_t model_hit_pages(const struct model *model, uint32_t keys)
{
    return count_pages(model, keys, true);
}

struct key chain_key(uint32_t chain, uint32_t at)
{
    uint64_t number =
        (at < SHARED_KEYS && chain < CHAINS ? chain % CLASSES : chain) * CHAIN_KEYS + at + 1;
    return (struct key){mix64(number), number};
}

/* A segment of all blocks, then the next. The second shard leaves gaps between its blocks. */
struct engine_memory model_memory(const struct model *model, uint32_t shard)
{
    static struct described {
        struct attach_spec spec;
        struct run_spec runs[GROUPS * MAX_SEGMENTS];
        uint64_t bytes;
    } all[MODELS][SHARDS];
    struct described *made = &all[model - models][shard];
    struct attach_spec *spec = &made->spec;
    for (; spec->group_count < model->group_count; spec->group_count++) {
        const struct model_group *group = &model->groups[spec->group_count];
        spec->groups[spec->group_count] =
            (struct group_spec){"",         group->span,     group->window,
                                CHAIN_KEYS, group->segments, made->runs + spec->run_count};
        for (uint32_t i = 0; i < group->segments; i++, spec->run_count++) {
            uint32_t stride = group->segment_bytes + 8 * shard;
            made->runs[spec->run_count] = (struct run_spec){
                made->bytes, stride, .length = group->segment_bytes, .repeat = 1, .layer = i};
            made->bytes += (uint64_t)CHAIN_KEYS * stride;
        }
    }
    spec->instance = model->name;
    spec->shard = shard;
    spec->shard_count = model->shard_count;
    spec->runs = made->runs;
    return (struct engine_memory){spec, made->bytes};
}
