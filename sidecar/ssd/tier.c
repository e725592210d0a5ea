/* The rings as the tier that the store writes to. All but answer() runs on the control thread. */
#include <stdlib.h>

#include "sidecar/ssd/tier.h"

#define MAX_PINNED_BYTES (96 * MIB)
#define SPACIOUS_DIVISOR 64

static struct ssd *ssd_of(struct tier *tier)
{
    return CONTAINER_OF(tier, struct ssd, tier);
}

static struct ssd_ring *ring_at(const struct ssd *ssd, uint32_t share, uint32_t disk)
{
    return ssd->rings[share * ssd->disk_count + disk];
}

/* ---- Finding ---- */

struct holder *ssd_holder_of(struct ssd *ssd, uint32_t ring)
{
    const struct ssd_ring *of = ssd->rings[ring];
    return ssd_ring_serves_reads(of) ? &ssd->holders[of->plan.disk] : NULL;
}

/* How far the head has come round towards it. Space on the share's other disks is used first. */
static uint32_t age_ticks(const struct ssd *ssd, const struct ssd_ring *ring, uint64_t offset)
{
    if (ring->is_resizing || ring->plan.share == FORMER_SSD_SHARE)
        return 0;
    uint64_t lap = ring->lap_bytes;
    uint64_t ahead = (offset - ring->data_offset + lap - ring->head % lap) % lap;
    for (uint32_t disk = 0; disk < ssd->disk_count; disk++) {
        const struct ssd_ring *other = ring_at(ssd, ring->plan.share, disk);
        uint64_t free_bytes = other != ring && other->health == HEALTH_UP ? other->free_bytes : 0;
        ahead += free_bytes > SSD_EXTENT_BYTES ? free_bytes - SSD_EXTENT_BYTES : 0;
    }
    return (uint32_t)((lap - MIN(ahead, lap)) * SSD_CLOCK_TICKS / lap);
}

static bool find(struct tier *tier, const struct block_name *name, struct tier_copy *copy)
{
    struct ssd *ssd = ssd_of(tier);
    struct found_record found;
    if (!ssd_find_live(ssd, name, &found))
        return false;
    *copy = (struct tier_copy){found.generation, found.pages,
                               age_ticks(ssd, ssd->rings[found.generation.ring], found.offset),
                               ssd_holder_of(ssd, found.generation.ring), found.annex_pages > 0};
    return true;
}

static void claim(struct tier *tier, const struct block_name *name, const char *tenant)
{
    struct ssd *ssd = ssd_of(tier);
    generations_claim(&ssd->generations, name, &ssd->namespaces,
                      namespaces_find_tenant(&ssd->namespaces, tenant));
}

/* ---- Choosing a ring ---- */

static uint32_t share_of(const struct ssd *ssd, const char *name)
{
    const struct ssd_tenant *tenant =
        ssd->share_count > 1 ? namespaces_find_tenant(&ssd->namespaces, name) : NULL;
    return tenant ? tenant->share : COMMON_SSD_SHARE;
}

static enum tier_room room_in(const struct ssd *ssd, const struct ssd_ring *ring)
{
    if (ring->health != HEALTH_UP || ring->is_out_of_order)
        return TIER_DOWN;
    return ring->pause == PAUSE_NONE && ring->pinned_bytes < ssd->max_pinned_bytes ? TIER_READY
                                                                                   : TIER_BUSY;
}

/* More than a full ring ever has between its head and its oldest record. */
static uint64_t slack_of(const struct ssd_ring *ring)
{
    return MAX(SSD_EXTENT_BYTES, ring->lap_bytes / SPACIOUS_DIVISOR);
}

static struct tier_share measure_share(struct tier *tier, const char *tenant)
{
    const struct ssd *ssd = ssd_of(tier);
    struct tier_share share = {0};
    uint64_t all_bytes = 0;
    for (uint32_t disk = 0; disk < ssd->disk_count; disk++) {
        const struct ssd_ring *ring = ring_at(ssd, share_of(ssd, tenant), disk);
        all_bytes += ring->lap_bytes;
        if (room_in(ssd, ring) == TIER_DOWN)
            continue;
        share.bytes += ring->lap_bytes;
        share.free_bytes += ring->free_bytes;
        share.slack_bytes += MIN(slack_of(ring) + ring->pinned_bytes, ring->free_bytes);
    }
    uint64_t submitted = ssd->submitted_by_share[share_of(ssd, tenant)];
    share.clock = (uint32_t)(1 + submitted * SSD_CLOCK_TICKS / MAX(all_bytes, 1));
    return share;
}

static bool has_free_space(const struct ssd_ring *ring, uint64_t bytes)
{
    return ring->free_bytes >= ring->pinned_bytes + ring->writes * PAGE_BYTES + bytes;
}

static bool is_spacious(const struct ssd_ring *ring)
{
    return has_free_space(ring, slack_of(ring));
}

/* Then a write waits for that ring, and does not go over the records of a full one. */
static bool any_is_spacious(const struct ssd *ssd, uint32_t share)
{
    for (uint32_t disk = 0; disk < ssd->disk_count; disk++) {
        const struct ssd_ring *ring = ring_at(ssd, share, disk);
        if (room_in(ssd, ring) != TIER_DOWN && is_spacious(ring))
            return true;
    }
    return false;
}

/* A batch's worth goes to one disk, then to the next that has room, so reads use all disks too. */
static enum tier_room room_to_write(struct tier *tier, const char *tenant)
{
    struct ssd *ssd = ssd_of(tier);
    uint32_t share = share_of(ssd, tenant);
    struct stripe *stripe = &ssd->stripes[share];
    enum tier_room room = TIER_DOWN;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        /* Until every ring knows what it holds, the store would write much of that again. */
        if (ssd->rings[i]->health == HEALTH_RECOVERING || ssd->rings[i]->is_resizing)
            return TIER_BUSY;
    }
    bool needs_space = any_is_spacious(ssd, share);
    for (uint32_t tried = 0; tried <= ssd->disk_count; tried++) {
        const struct ssd_ring *ring = ring_at(ssd, share, stripe->disk);
        enum tier_room own = room_in(ssd, ring);
        if (own == TIER_READY && stripe->bytes < BATCH_BYTES && (!needs_space || is_spacious(ring)))
            return TIER_READY;
        room = own == TIER_DOWN ? room : TIER_BUSY;
        *stripe = (struct stripe){stripe->disk + 1 < ssd->disk_count ? stripe->disk + 1 : 0};
    }
    return room;
}

/* A rewrite stays on its ring where it can. A full ring is spared while another has space. */
static struct ssd_ring *ring_for(const struct ssd *ssd, uint32_t share,
                                 const struct generation *replaced, uint64_t bytes)
{
    struct ssd_ring *ring = replaced ? ssd->rings[replaced->ring] : NULL;
    if (!ring || ring->plan.share != share || room_in(ssd, ring) != TIER_READY ||
        ring->reads_stalled)
        ring = ring_at(ssd, share, ssd->stripes[share].disk);
    for (uint32_t disk = 0; disk < ssd->disk_count && !has_free_space(ring, bytes); disk++) {
        struct ssd_ring *other = ring_at(ssd, share, disk);
        if (room_in(ssd, other) == TIER_READY && has_free_space(other, bytes))
            return other;
    }
    return ring;
}

/* ---- Jobs ---- */

static void deliver_answer(struct event *event)
{
    struct ssd_job *job = CONTAINER_OF(event, struct ssd_job, event);
    struct ssd *ssd = job->ring->setup.context;
    if (job->spec.is_write) {
        job->ring->writes--;
        job->ring->pinned_bytes -= job->spec.pages * PAGE_BYTES;
        store_write_done(ssd->store, job->block, job->succeeded);
    } else {
        ssd_end_read(ssd, job);
    }
    free(job->annex);
    free(job);
}

/* On a ring's thread. */
static void answer(struct ssd_job *job)
{
    struct ssd *ssd = job->ring->setup.context;
    event_queue_post(ssd->store_events, &job->event, deliver_answer);
}

struct ssd_ring_setup ssd_ring_setup(struct ssd *ssd, uint32_t number, int64_t io_timeout_ns)
{
    return (struct ssd_ring_setup){number, &ssd->generations, io_timeout_ns, answer,
                                   ssd,    &ssd->namespaces,  ssd->date_ms,  &ssd->erased_records};
}

uint64_t ssd_stuck_writes(const struct ssd *ssd)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        count += ssd->rings[i]->health == HEALTH_DOWN ? ssd->rings[i]->writes : 0;
    return count;
}

struct ssd_job *ssd_job_create(struct ssd_ring *ring, struct ssd_job_spec spec,
                               const struct extent *extents)
{
    size_t label_bytes = spec.label ? strnlen(spec.label, LABEL_BYTES - 1) + 1 : 0;
    struct ssd_job *job = malloc(sizeof *job + spec.extent_count * sizeof *job->pieces +
                                 label_bytes + spec.annex.bytes);
    if (!job)
        return NULL;
    *job = (struct ssd_job){.ring = ring, .spec = spec, .space.id = *spec.name.id};
    job->spec.name.id = &job->space.id;
    for (uint32_t i = 0; i < spec.extent_count; i++)
        job->pieces[i] = (struct iovec){ring->engine->setup.pool + extents[i].page * PAGE_BYTES,
                                        extents[i].count * PAGE_BYTES};
    if (spec.label) {
        char *label = memcpy(job->pieces + spec.extent_count, spec.label, label_bytes - 1);
        label[label_bytes - 1] = '\0';
        job->spec.label = label;
    }
    if (spec.annex.bytes)
        job->spec.annex.data = memcpy((char *)(job->pieces + spec.extent_count) + label_bytes,
                                      spec.annex.data, spec.annex.bytes);
    return job;
}

static bool write_block(struct tier *tier, const struct tier_write *write)
{
    struct ssd *ssd = ssd_of(tier);
    uint32_t share = share_of(ssd, write->tenant);
    uint64_t bytes = record_bytes(write->shape.pages, record_annex_pages(write->annex.bytes));
    struct ssd_ring *ring = ring_for(ssd, share, write->replaces, bytes);
    struct ssd_job_spec spec = {
        .is_write = true,
        .name = write->name,
        .segments = write->shape.segments,
        .extent_count = write->extent_count,
        .pages = write->shape.pages,
        .has_generation = write->replaces != NULL,
        .generation = write->replaces ? *write->replaces : (struct generation){0},
        .stamp = write->stamp,
        .label = write->label,
        .parent = write->parent,
        .annex = write->annex,
        .annex_pages = record_annex_pages(write->annex.bytes),
    };
    struct ssd_job *job =
        bytes <= ring->lap_bytes ? ssd_job_create(ring, spec, write->extents) : NULL;
    if (!job)
        return false;
    memcpy(job->space.tenant, write->tenant, strnlen(write->tenant, sizeof job->space.tenant - 1));
    job->block = write->block;
    ring->writes++;
    ring->pinned_bytes += spec.pages * PAGE_BYTES;
    ssd->stripes[share].bytes += bytes;
    ssd->submitted_bytes += bytes;
    ssd->submitted_by_share[share] += bytes;
    ssd_ring_post_job(job);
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
            ssd_ring_post_announce(ring);
            return true;
        }
    }
    return false;
}

void ssd_tier_init(struct ssd *ssd, uint64_t pool_bytes)
{
    ssd->tier =
        (struct tier){find, room_to_write, write_block, read_clock, announce, claim, measure_share};
    ssd_source_init(ssd);
    /* What hung disks can keep pinned: an eighth of the pool between them. */
    uint64_t share = pool_bytes / 8 / MAX(ssd->disk_count * ssd->share_count, 1);
    ssd->max_pinned_bytes = MIN(share, MAX_PINNED_BYTES);
}
