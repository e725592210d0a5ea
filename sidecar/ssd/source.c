/* The rings as a source, each a holder. For the control thread. */
#include "sidecar/ssd/tier.h"

static bool find_readable(struct ssd *ssd, const struct block_name *name, struct tier_copy *copy)
{
    return ssd->tier.find(&ssd->tier, name, copy) && copy->holder;
}

/* The generation table needs no lock, so the answer comes at once. */
static void locate(struct source *source, struct source_query *query)
{
    struct ssd *ssd = CONTAINER_OF(source, struct ssd, source);
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct query_group *group = &query->groups[g];
        uint32_t end = query->end_key / group->span;
        for (uint32_t at = query->first_key / group->span; at < end; at++) {
            struct block_name name = {&query->id, g, query->keys[(at + 1) * group->span - 1]};
            struct tier_copy copy;
            if (group->held[at] || !find_readable(ssd, &name, &copy))
                continue;
            group->holders[at] = source_query_number(query, copy.holder);
            group->tiers[at] = ON_SSD;
        }
    }
    source_located(query);
}

/* Of the generation that is visible now, which may be a later one than was located. */
static struct ssd_job *make_job(struct ssd *ssd, const struct read_batch *batch, uint32_t i)
{
    const struct batch_block *block = &batch->blocks[i];
    const struct transfer_block *pages = &batch->transfer.blocks[i];
    struct block_name name = {&batch->id, block->group, block->key};
    struct tier_copy copy;
    if (!find_readable(ssd, &name, &copy))
        return NULL;
    struct ssd_order order = {
        .name = name,
        .segments = batch->shapes[block->group].segments,
        .extent_count = pages->extent_count,
        .pages = batch->shapes[block->group].pages,
        .has_generation = true,
        .generation = copy.generation,
    };
    return ssd_job_create(ssd->rings[copy.generation.ring], order,
                          batch->transfer.extents + pages->first_extent);
}

static void read_batch(struct source *source, struct read_batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        struct ssd_job *job = make_job(CONTAINER_OF(source, struct ssd, source), batch, i);
        if (!job) {
            source_deliver(batch, i, false);
            continue;
        }
        job->batch = batch;
        job->block = i;
        ring_post_job(job);
    }
}

void ssd_source_init(struct ssd *ssd)
{
    ssd->source = (struct source){.locate = locate,
                                  .read = read_batch,
                                  .cancel = source_mark_cancelled,
                                  .estimate = source_measured_speed};
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        ssd->holders[i] = (struct holder){.source = &ssd->source};
}
