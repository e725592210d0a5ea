/* The rings as a source, each disk a holder. For the control thread. */
#include "sidecar/ssd/tier.h"

static struct holder *find_readable(struct ssd *ssd, const struct block_name *name,
                                    struct found_record *found)
{
    return ssd_find_live(ssd, name, found) ? ssd_holder_of(ssd, found->generation.ring) : NULL;
}

/* An engine's lookup tells whose a namespace from release 0.1 is. */
static struct holder *find_for(struct ssd *ssd, const struct block_name *name, const char *tenant)
{
    struct found_record found = {0};
    struct holder *holder = find_readable(ssd, name, &found);
    if (holder || !found.is_unnamed || found.tenant)
        return holder;
    ssd->tier.claim(&ssd->tier, name, tenant);
    return find_readable(ssd, name, &found);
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
            struct holder *holder = group->held[at] ? NULL : find_for(ssd, &name, query->tenant);
            if (!holder && !group->held[at] && !group->has_window && query->is_last_asked)
                break;
            if (!holder)
                continue;
            group->holders[at] = source_query_number(query, holder);
            group->tiers[at] = ON_SSD;
        }
    }
    source_located(query);
}

/* Of the generation that is visible now, which may be a later one than was located. */
static bool start_read(struct ssd *ssd, struct read_batch *batch, uint32_t i,
                       const struct generation *failed)
{
    const struct batch_block *block = &batch->blocks[i];
    const struct transfer_block *pages = &batch->transfer.blocks[i];
    struct block_name name = {&batch->id, block->group, block->key};
    struct found_record found;
    if (!find_readable(ssd, &name, &found) ||
        (failed && generation_equal(found.generation, *failed)))
        return false;
    if (found.tenant->ttl_ms)
        found.stamp.expires_ms = stamp_expiry_ms(&found.stamp, found.tenant->ttl_ms);
    struct ssd_job_spec spec = {
        .name = name,
        .segments = batch->shapes[block->group].segments,
        .extent_count = pages->extent_count,
        .pages = batch->shapes[block->group].pages,
        .has_generation = true,
        .generation = found.generation,
        .offset = found.offset,
        .stamp = found.stamp,
        .annex_pages = found.annex_pages,
    };
    struct ssd_job *job = ssd_job_create(ssd->rings[found.generation.ring], spec,
                                         batch->transfer.extents + pages->first_extent);
    if (!job)
        return false;
    job->batch = batch;
    job->block = i;
    ssd_ring_post_job(job);
    return true;
}

static void read_batch(struct source *source, struct read_batch *batch)
{
    for (uint32_t i = 0, count = batch->count; i < count; i++) {
        if (!start_read(CONTAINER_OF(source, struct ssd, source), batch, i, NULL))
            source_deliver(batch, i, false);
    }
}

/* A record that was moved while it was being read is read in its new place. */
void ssd_end_read(struct ssd *ssd, const struct ssd_job *job)
{
    struct read_batch *batch = job->batch;
    if (!job->succeeded && !batch->is_cancelled &&
        start_read(ssd, batch, job->block, &job->spec.generation))
        return;
    batch->blocks[job->block].stamp = job->spec.stamp;
    batch->blocks[job->block].parent = job->spec.parent;
    batch->blocks[job->block].annex = (struct annex){job->annex, job->annex_bytes};
    source_deliver(batch, job->block, job->succeeded);
}

void ssd_source_init(struct ssd *ssd)
{
    ssd->source = (struct source){.locate = locate,
                                  .read = read_batch,
                                  .cancel = source_mark_cancelled,
                                  .estimate = source_measured_speed};
    for (uint32_t i = 0; i < ssd->disk_count; i++)
        ssd->holders[i] = (struct holder){.source = &ssd->source};
}
