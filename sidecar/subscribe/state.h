/* A feed's state, for the files of this folder. */
#pragma once

#include "sidecar/subscribe/ref_queue.h"
#include "sidecar/subscribe/ref_table.h"
#include "sidecar/subscribe/subscribe.h"

#define FEED_BATCH 128U

/* An entry of the view has the tiers that the reader knows of, and above them those with an annex.
 */
#define ANNEXED_SHIFT 2

/* A block that may have to be announced. Its bits are these. */
struct pending {
    struct ref_entry entry;
    struct key parent;
};

#define PENDING_KNOWS_PARENT 1U
#define PENDING_IS_PLANNED 2U /* it is a seed of the plan, or an ancestor of one */
#define PENDING_IS_ORDERED 4U
#define PENDING_LACKS_HEADER 8U /* so its parent of none is only a guess */

/* Blocks that are looked at together. */
struct batch {
    uint32_t count;
    struct sighting sightings[FEED_BATCH];
    struct header_read *reads[FEED_BATCH]; /* NULL where no header is needed */
};

enum snapshot_phase {
    SNAPSHOT_AWAITS_RECOVERY,
    SNAPSHOT_LISTS_RAM,
    SNAPSHOT_LISTS_SSD,
    SNAPSHOT_LISTED,
};

struct feed {
    struct feed_config config;
    LIST_ENTRY(feed) link;
    struct watcher watcher;
    struct marks ssd_marks; /* written under the lock of all feeds */
    bool has_begun, has_failed, has_lost_events, is_listing;

    struct ref_table view;    /* what the reader has been told */
    struct ref_table pending; /* what it may yet have to be told */
    struct ref_queue backlog; /* of pending blocks that are not planned */

    /* The plan: some seeds from the backlog, and their ancestors that the reader lacks. */
    struct block_ref seeds[FEED_BATCH], tops[FEED_BATCH];
    uint32_t seed_count;    /* 0 once they are ordered */
    struct ref_queue order; /* parents first */
    struct batch batch;
    unsigned char *annexes; /* MAX_ANNEX_BYTES for each of the batch; NULL unless they are wanted */

    enum snapshot_phase phase;
    uint32_t next_slot;
    struct generations_walk walk;
    bool is_synced;
    uint64_t snapshot_end;                     /* in the backlog, once all is listed */
    uint64_t missed_rings[MAX_SSD_RINGS / 64]; /* a bit for each that could not be read */

    struct writer *events; /* during a call */
    uint32_t event_count;
};

/* ---- view.c ---- */

void feed_emit(struct feed *feed, struct block_event event, const void *annex);

/* The tiers in which the block is, and the reader does not know that, or lacks its annex. */
uint8_t view_news(const struct feed *feed, const struct sighting *sighting);

void view_store(struct feed *feed, const struct sighting *sighting, uint8_t tier, struct key parent,
                struct annex annex);

/* From the tiers that the reader knows of, and in which the block is not. */
void view_remove(struct feed *feed, const struct sighting *sighting);

/* ---- sight.c: what a feed asks of the control thread ---- */

void feed_watch(struct feed *feed, bool watches);
void feed_sight(struct feed *feed, struct sighting *sightings, uint32_t count);

/* Fills in some of FEED_BATCH sightings. False once all of RAM has been listed. */
bool feed_list_ram(struct feed *feed, struct sighting *sightings, uint32_t *count);

/* ---- plan.c ---- */

/* It will be announced after its ancestors, if it is still there. */
void plan_add(struct feed *feed, const struct sighting *sighting);

/* FEED_IDLE if nothing is pending. */
enum feed_state plan_advance(struct feed *feed);
void plan_clear(struct feed *feed);

static inline bool plan_is_empty(const struct feed *feed)
{
    return feed->seed_count == 0 && feed->batch.count == 0 && ref_queue_count(&feed->order) == 0;
}
