/* The rings as the tier that the store writes to. All of it runs on the control thread, except
 * ssd_answer(). */
#include <stdlib.h>

#include "sidecar/ssd/tier.h"

#define MAX_PINNED_BYTES (96 * MIB)

static struct ssd *ssd_of(struct tier *tier)
{
    return CONTAINER_OF(tier, struct ssd, tier);
}

static bool find(struct tier *tier, const struct block_name *name, struct tier_copy *copy)
{
    struct ssd *ssd = ssd_of(tier);
    if ((ssd->rings_dropping && namespace_id_equal(name->id, &ssd->hidden)) ||
        !generations_find(&ssd->generations, name, copy))
        return false;
    const struct ssd_ring *ring = ssd->rings[copy->generation.ring];
    copy->age_ticks = (uint32_t)((ring->head - copy->generation.begin) * SSD_CLOCK_TICKS /
                                 ring_file_data_bytes(&ring->file));
    bool is_readable = ring->health != HEALTH_DOWN && !ring->reads_stalled;
    copy->holder = is_readable ? &ssd->holders[copy->generation.ring] : NULL;
    return true;
}

/* A batch's worth goes to one ring, then to the next that has room, so reads use all disks too. */
static enum tier_room room_to_write(struct tier *tier)
{
    struct ssd *ssd = ssd_of(tier);
    enum tier_room room = TIER_DOWN;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        /* Until every ring knows what it holds, the store would write much of that again. */
        if (ssd->rings[i]->health == HEALTH_RECOVERING)
            return TIER_BUSY;
    }
    for (uint32_t tried = 0; tried <= ssd->ring_count; tried++) {
        if (ssd->rings[ssd->writing_to]->health == HEALTH_UP) {
            if (ssd->stripe_bytes < BATCH_BYTES &&
                ssd->pinned_bytes[ssd->writing_to] < ssd->max_pinned_bytes)
                return TIER_READY;
            room = TIER_BUSY;
        }
        ssd->writing_to = ssd->writing_to + 1 < ssd->ring_count ? ssd->writing_to + 1 : 0;
        ssd->stripe_bytes = 0;
    }
    return room;
}

static void deliver_answer(struct event *event)
{
    struct ssd_job *job = CONTAINER_OF(event, struct ssd_job, event);
    struct ssd *ssd = job->ring->setup.context;
    if (job->order.is_write) {
        ssd->writes[job->ring->setup.number]--;
        ssd->pinned_bytes[job->ring->setup.number] -= job->order.pages * PAGE_BYTES;
        store_write_done(ssd->store, job->block, job->succeeded);
    } else {
        source_deliver(job->batch, job->block, job->succeeded);
    }
    free(job);
}

void ssd_answer(struct ssd_job *job)
{
    struct ssd *ssd = job->ring->setup.context;
    event_queue_post(ssd->store_events, &job->event, deliver_answer);
}

/* A rewrite stays on its ring where it can, since recovery has no order between rings. */
static uint32_t ring_for(const struct ssd *ssd, const struct generation *replaced)
{
    uint32_t own = replaced ? replaced->ring : ssd->writing_to;
    bool stays = ssd->rings[own]->health == HEALTH_UP && !ssd->rings[own]->reads_stalled &&
                 ssd->pinned_bytes[own] < ssd->max_pinned_bytes;
    return stays ? own : ssd->writing_to;
}

uint64_t ssd_stuck_writes(const struct ssd *ssd)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        count += ssd->rings[i]->health == HEALTH_DOWN ? ssd->writes[i] : 0;
    return count;
}

struct ssd_job *ssd_job_create(struct ssd_ring *ring, struct ssd_order order,
                               const struct extent *extents)
{
    if (record_bytes(order.pages) > ring_file_data_bytes(&ring->file))
        return NULL;
    struct ssd_job *job = malloc(sizeof *job + order.extent_count * sizeof *job->pieces);
    if (!job)
        return NULL;
    *job = (struct ssd_job){.ring = ring, .order = order, .id = *order.name.id};
    job->order.name.id = &job->id;
    for (uint32_t i = 0; i < order.extent_count; i++)
        job->pieces[i] = (struct iovec){ring->engine->setup.pool + extents[i].page * PAGE_BYTES,
                                        extents[i].count * PAGE_BYTES};
    return job;
}

static bool write_block(struct tier *tier, const struct tier_write *write)
{
    struct ssd *ssd = ssd_of(tier);
    uint32_t number = ring_for(ssd, write->replaces);
    struct ssd_order order = {
        .is_write = true,
        .name = write->name,
        .segments = write->shape.segments,
        .extent_count = write->extent_count,
        .pages = write->shape.pages,
        .has_generation = write->replaces != NULL,
        .generation = write->replaces ? *write->replaces : (struct generation){0},
    };
    struct ssd_job *job = ssd_job_create(ssd->rings[number], order, write->extents);
    if (!job)
        return false;
    job->block = write->block;
    ssd->writes[number]++;
    ssd->pinned_bytes[number] += order.pages * PAGE_BYTES;
    ssd->stripe_bytes += record_bytes(order.pages);
    ssd->submitted_bytes += record_bytes(order.pages);
    ring_post_job(job);
    return true;
}

static uint32_t read_clock(struct tier *tier)
{
    const struct ssd *ssd = ssd_of(tier);
    return (uint32_t)(1 + ssd->submitted_bytes * SSD_CLOCK_TICKS / MAX(ssd->data_bytes, 1));
}

/* One ring at a time, so that a step is as large however many there are. */
static bool announce(struct tier *tier, bool from_start)
{
    struct ssd *ssd = ssd_of(tier);
    if (from_start) {
        ssd->announcing_ring = 0;
        ssd->announcing_has_begun = false;
    }
    for (; ssd->announcing_ring < ssd->ring_count; ssd->announcing_ring++) {
        struct ssd_ring *ring = ssd->rings[ssd->announcing_ring];
        if (ring->announce_posted)
            return true;
        if (!ssd->announcing_has_begun)
            ring->announcing = ANNOUNCE_FROM_START;
        ssd->announcing_has_begun =
            ring->health != HEALTH_UNUSABLE && ring->announcing != ANNOUNCE_DONE;
        if (ssd->announcing_has_begun) {
            ring_post_announce(ring);
            return true;
        }
    }
    return false;
}

void ssd_tier_init(struct ssd *ssd, uint64_t pool_bytes)
{
    ssd->tier = (struct tier){find, room_to_write, write_block, read_clock, announce};
    ssd_source_init(ssd);
    /* What hung disks can keep pinned: an eighth of the pool between them. */
    uint64_t share = pool_bytes / 8 / MAX(ssd->ring_count, 1);
    ssd->max_pinned_bytes = MIN(share, MAX_PINNED_BYTES);
}
