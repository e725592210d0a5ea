/* A feed's life: resets, the changes as they come, and the snapshot in the time that they leave. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/mapping.h"
#include "sidecar/subscribe/state.h"

#define ANNEXES_BYTES (FEED_BATCH * (size_t)MAX_ANNEX_BYTES)

/* ---- Opening and closing ---- */

void feeds_note_ssd_change(struct feeds *feeds, const struct block_name *name)
{
    if (feeds->count == 0)
        return;
    struct feed *feed;
    pthread_mutex_lock(&feeds->lock);
    LIST_FOREACH (feed, &feeds->all, link) {
        if (namespace_id_equal(&feed->config.id, name->id))
            marks_put(&feed->ssd_marks, (struct block_ref){name->key, name->group});
    }
    pthread_mutex_unlock(&feeds->lock);
}

/* Of both rings of marks. They are mapped, since each thread's malloc arena would keep as much. */
static size_t marks_bytes(const struct feed_config *config)
{
    return 2 * sizeof(struct block_ref) * config->max_marks;
}

static void free_feed(struct feed *feed)
{
    plan_clear(feed);
    ref_table_clear(&feed->view);
    if (feed->watcher.marks.refs)
        munmap(feed->watcher.marks.refs, marks_bytes(&feed->config));
    if (feed->annexes)
        munmap(feed->annexes, ANNEXES_BYTES);
    free(feed);
}

struct feed *feed_open(const struct feed_config *config)
{
    struct feed *feed = malloc(sizeof *feed);
    if (!feed)
        return NULL;
    struct block_ref *marks = mapping_reserve(marks_bytes(config));
    *feed = (struct feed){
        .config = *config,
        .watcher = {config->id, config->tenant, {marks, config->max_marks}},
        .ssd_marks = {marks ? marks + config->max_marks : NULL, config->max_marks},
        .view = {sizeof(struct ref_entry), config->seed},
        .pending = {sizeof(struct pending), config->seed},
        .annexes = config->wants_annexes ? mapping_reserve(ANNEXES_BYTES) : NULL,
    };
    if (!marks || (config->wants_annexes && !feed->annexes)) {
        free_feed(feed);
        return NULL;
    }
    mapping_prefault(marks, marks_bytes(config), false); /* the page faults are this thread's */
    pthread_mutex_lock(&config->feeds->lock);
    LIST_INSERT_HEAD(&config->feeds->all, feed, link);
    config->feeds->count++;
    pthread_mutex_unlock(&config->feeds->lock);
    config->ssd->namespaces.subscriptions++;
    feed_watch(feed, true);
    return feed;
}

void feed_close(struct feed *feed)
{
    struct feeds *feeds = feed->config.feeds;
    feed_watch(feed, false);
    feed->config.ssd->namespaces.subscriptions--;
    pthread_mutex_lock(&feeds->lock);
    LIST_REMOVE(feed, link);
    feeds->count--;
    pthread_mutex_unlock(&feeds->lock);
    free_feed(feed);
}

/* ---- Resets ---- */

bool feed_is_listing(const struct feed *feed)
{
    return feed->is_listing;
}

void feed_note_loss(struct feed *feed)
{
    feed->has_lost_events = true;
}

/* A backlog that has outgrown the view is mostly of blocks that have gone again. */
bool feed_will_reset(const struct feed *feed)
{
    if (feed->has_lost_events)
        return true;
    uint64_t max_backlog = feed->view.count + 2 * (uint64_t)feed->config.max_marks;
    if (feed->phase == SNAPSHOT_AWAITS_RECOVERY)
        return !feed->has_begun;
    return feed->watcher.marks.is_overrun || feed->ssd_marks.is_overrun ||
           ref_queue_count(&feed->backlog) > max_backlog + 2 * (uint64_t)FEED_BATCH;
}

static void reset(struct feed *feed)
{
    plan_clear(feed);
    ref_table_clear(&feed->view);
    feed->has_begun = true;
    feed->has_lost_events = false;
    feed->is_synced = false;
    feed->phase = SNAPSHOT_AWAITS_RECOVERY;
    feed_emit(feed, (struct block_event){EVENT_RESET}, NULL);
}

/* A parent that recovery has yet to find could not come first. False until it has ended. */
static bool begin_snapshot(struct feed *feed)
{
    marks_clear(&feed->watcher.marks);
    marks_clear(&feed->ssd_marks);
    if (ssd_is_recovering(feed->config.ssd))
        return false;
    feed->phase = SNAPSHOT_LISTS_RAM;
    feed->next_slot = 0;
    return true;
}

/* ---- Changes ---- */

/* True if there may be more. A removal waits for no disk, unless the block is new in its other
 * tier. */
static bool take_marks(struct feed *feed, struct marks *marks)
{
    struct block_ref refs[FEED_BATCH];
    struct sighting sightings[FEED_BATCH];
    uint32_t count = marks_take(marks, refs, FEED_BATCH);
    for (uint32_t i = 0; i < count; i++)
        sightings[i] = (struct sighting){refs[i]};
    feed_sight(feed, sightings, count);
    for (uint32_t i = 0; i < count; i++) {
        if (view_news(feed, &sightings[i]))
            plan_add(feed, &sightings[i]);
        else
            view_remove(feed, &sightings[i]);
    }
    return count == FEED_BATCH;
}

/* ---- The snapshot ---- */

static void begin_listing_ssd(struct feed *feed)
{
    feed->phase = SNAPSHOT_LISTS_SSD;
    feed->walk = (struct generations_walk){0};
    memset(feed->missed_rings, 0, sizeof feed->missed_rings);
}

static void list_ram(struct feed *feed)
{
    struct sighting sightings[FEED_BATCH];
    uint32_t count;
    if (!feed_list_ram(feed, sightings, &count))
        begin_listing_ssd(feed);
    for (uint32_t i = 0; i < count; i++) {
        if (view_news(feed, &sightings[i]))
            plan_add(feed, &sightings[i]);
    }
}

static void list_ssd(struct feed *feed)
{
    const struct ssd *ssd = feed->config.ssd;
    struct block_ref refs[FEED_BATCH];
    uint32_t count = 0;
    bool has_more =
        ssd->ring_count > 0 && generations_list(&ssd->generations, &feed->walk, &feed->config.id,
                                                refs, &count, FEED_BATCH);
    for (uint32_t i = 0; i < count; i++) {
        struct sighting sighting = {refs[i], .tiers = ON_SSD, .annexed_tiers = ON_SSD};
        if (view_news(feed, &sighting))
            plan_add(feed, &sighting);
    }
    if (has_more)
        return;
    feed->phase = SNAPSHOT_LISTED;
    feed->snapshot_end = feed->backlog.tail;
}

static bool missed_ring_is_back(const struct feed *feed)
{
    for (uint32_t i = 0; i < feed->config.ssd->ring_count; i++) {
        if (bit_is_set(feed->missed_rings, i) && ssd_ring_is_readable(feed->config.ssd, i))
            return true;
    }
    return false;
}

static void advance_snapshot(struct feed *feed)
{
    bool has_time = ref_queue_count(&feed->backlog) < FEED_BATCH;
    if (feed->phase == SNAPSHOT_LISTS_RAM && has_time) {
        list_ram(feed);
    } else if (feed->phase == SNAPSHOT_LISTS_SSD && has_time) {
        list_ssd(feed);
    } else if (feed->phase == SNAPSHOT_LISTED && missed_ring_is_back(feed)) {
        begin_listing_ssd(feed);
    } else if (feed->phase == SNAPSHOT_LISTED && !feed->is_synced && plan_is_empty(feed) &&
               feed->backlog.head >= feed->snapshot_end) {
        feed->is_synced = true;
        feed_emit(feed, (struct block_event){EVENT_SYNCED}, NULL);
    }
}

/* Marks go first, since only they can be overrun. */
static enum feed_state advance(struct feed *feed, uint32_t wanted)
{
    if (feed_will_reset(feed))
        reset(feed);
    if (feed->phase == SNAPSHOT_AWAITS_RECOVERY && !begin_snapshot(feed))
        return FEED_IDLE;
    bool has_marks = true;
    for (uint32_t taken = 0; has_marks && taken < feed->config.max_marks; taken += FEED_BATCH) {
        has_marks = take_marks(feed, &feed->watcher.marks);
        has_marks |= take_marks(feed, &feed->ssd_marks);
        if (has_marks && feed->event_count >= wanted)
            return FEED_BUSY;
    }
    enum feed_state state = plan_advance(feed);
    advance_snapshot(feed);
    feed->is_listing = !feed->is_synced && !has_marks;
    bool has_work = has_marks || feed->phase != SNAPSHOT_LISTED || !feed->is_synced ||
                    ref_queue_count(&feed->backlog) > 0;
    return state == FEED_IDLE && has_work ? FEED_BUSY : state;
}

enum feed_state feed_advance(struct feed *feed, struct writer *events, uint32_t wanted)
{
    feed->events = events;
    feed->event_count = 0;
    feed->is_listing = false;
    enum feed_state state = advance(feed, wanted);
    return feed->has_failed || events->failed ? FEED_FAILED : state;
}
