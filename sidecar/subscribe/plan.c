/*
 * Announcing blocks, parents first. Some seeds are taken from the backlog. All climb abreast to the
 * first ancestor that the reader knows, so that their headers are read together. Then the blocks on
 * those paths are announced from the top, each as it is at that moment.
 */
#include "sidecar/subscribe/state.h"

static struct pending *find_or_add(struct feed *feed, struct block_ref ref)
{
    struct pending *pending = ref_table_find_or_add(&feed->pending, ref);
    feed->has_failed |= !pending;
    return pending;
}

static void learn_parent(struct pending *pending, struct key parent)
{
    pending->parent = parent;
    pending->entry.bits |= PENDING_KNOWS_PARENT;
}

void plan_add(struct feed *feed, const struct sighting *sighting)
{
    uint64_t count = feed->pending.count;
    struct pending *pending = find_or_add(feed, sighting->ref);
    if (feed->pending.count == count)
        return;
    if (sighting->tiers & IN_RAM)
        learn_parent(pending, sighting->parent);
    feed->has_failed |= !ref_queue_push(&feed->backlog, sighting->ref);
}

/* ---- Batches ---- */

static void read_header(struct feed *feed, uint32_t i)
{
    struct block_ref ref = feed->batch.sightings[i].ref;
    struct block_name name = {&feed->config.id, ref.group, ref.key};
    header_read_let_go(feed->batch.reads[i]);
    feed->batch.reads[i] = ssd_read_header(feed->config.ssd, &name);
    feed->has_failed |= !feed->batch.reads[i];
}

static bool is_waiting(const struct batch *batch)
{
    struct header_contents ignored;
    for (uint32_t i = 0; i < batch->count; i++) {
        if (batch->reads[i] && header_read_state(batch->reads[i], &ignored) == HEADER_PENDING)
            return true;
    }
    return false;
}

static enum header_state header_of(const struct batch *batch, uint32_t i,
                                   struct header_contents *contents)
{
    *contents = (struct header_contents){0};
    return batch->reads[i] ? header_read_state(batch->reads[i], contents) : HEADER_GONE;
}

static void end_batch(struct batch *batch)
{
    for (uint32_t i = 0; i < batch->count; i++) {
        if (batch->sightings[i].annex)
            explicit_bzero(batch->sightings[i].annex, batch->sightings[i].annex_bytes);
        header_read_let_go(batch->reads[i]);
        batch->reads[i] = NULL;
    }
    batch->count = 0;
}

/* ---- Climbing ---- */

/* Those that were announced as somebody's ancestors are no longer pending. */
static void take_seeds(struct feed *feed)
{
    while (feed->seed_count < FEED_BATCH && ref_queue_count(&feed->backlog) > 0) {
        struct block_ref ref = *ref_queue_at(&feed->backlog, feed->backlog.head++);
        struct pending *pending = ref_table_find(&feed->pending, ref);
        if (!pending || pending->entry.bits & PENDING_IS_PLANNED)
            continue;
        pending->entry.bits |= PENDING_IS_PLANNED;
        feed->seeds[feed->seed_count] = feed->tops[feed->seed_count] = ref;
        feed->seed_count++;
    }
}

/* True if it stops at a block whose parent is not known. Another seed's path ends it, as a cycle
 * does. */
static bool climb(struct feed *feed, struct block_ref *top)
{
    const struct pending *pending = ref_table_find(&feed->pending, *top);
    while (pending->entry.bits & PENDING_KNOWS_PARENT) {
        struct block_ref parent = {pending->parent, top->group};
        if (key_is_none(parent.key) || ref_table_find(&feed->view, parent))
            return false;
        struct pending *above = find_or_add(feed, parent);
        if (!above || above->entry.bits & PENDING_IS_PLANNED)
            return false;
        above->entry.bits |= PENDING_IS_PLANNED;
        pending = above;
        *top = parent;
    }
    return true;
}

static void order_path(struct feed *feed, struct block_ref ref)
{
    uint64_t from = feed->order.tail;
    for (struct pending *pending;
         (pending = ref_table_find(&feed->pending, ref)) &&
         (pending->entry.bits & (PENDING_IS_PLANNED | PENDING_IS_ORDERED)) == PENDING_IS_PLANNED;
         ref.key = pending->parent) {
        pending->entry.bits |= PENDING_IS_ORDERED;
        feed->has_failed |= !ref_queue_push(&feed->order, ref);
    }
    ref_queue_reverse(&feed->order, from);
}

static void look_for_parents(struct feed *feed)
{
    struct batch *batch = &feed->batch;
    for (uint32_t i = 0; i < feed->seed_count; i++) {
        if (climb(feed, &feed->tops[i]))
            batch->sightings[batch->count++] = (struct sighting){feed->tops[i]};
    }
    feed_sight(feed, batch->sightings, batch->count);
    for (uint32_t i = 0; i < batch->count; i++) {
        if (batch->sightings[i].tiers == ON_SSD)
            read_header(feed, i);
    }
    if (batch->count > 0)
        return;
    for (uint32_t i = 0; i < feed->seed_count; i++)
        order_path(feed, feed->seeds[i]);
    feed->seed_count = 0;
}

/* A block that is nowhere, or whose header could not be read, ends its path. */
static void take_parents(struct feed *feed)
{
    const struct batch *batch = &feed->batch;
    for (uint32_t i = 0; i < batch->count; i++) {
        const struct sighting *sighting = &batch->sightings[i];
        struct header_contents header;
        enum header_state state = header_of(batch, i, &header);
        bool is_read = state == HEADER_READ;
        if (state == HEADER_GONE && batch->reads[i])
            continue; /* it may have moved, so it is looked for again */
        struct pending *pending = ref_table_find(&feed->pending, sighting->ref);
        learn_parent(pending, is_read ? header.parent : sighting->parent);
        if (!is_read && !(sighting->tiers & IN_RAM))
            pending->entry.bits |= PENDING_LACKS_HEADER;
    }
    end_batch(&feed->batch);
}

/* ---- Announcing ---- */

static bool needs_header(const struct feed *feed, const struct sighting *sighting)
{
    const struct pending *pending = ref_table_find(&feed->pending, sighting->ref);
    bool lacks_parent = sighting->tiers == ON_SSD && pending->entry.bits & PENDING_LACKS_HEADER;
    bool lacks_annex = feed->config.wants_annexes && sighting->annexed_tiers == ON_SSD;
    return (lacks_parent || lacks_annex) && view_news(feed, sighting) & ON_SSD;
}

static void take_next(struct feed *feed)
{
    struct batch *batch = &feed->batch;
    for (; batch->count < FEED_BATCH && ref_queue_count(&feed->order) > 0; batch->count++)
        batch->sightings[batch->count] = (struct sighting){
            *ref_queue_at(&feed->order, feed->order.head++),
            feed->annexes ? feed->annexes + batch->count * (size_t)MAX_ANNEX_BYTES : NULL};
}

/* False if it had to ask for some. */
static bool has_all_headers(struct feed *feed)
{
    bool has_all = true;
    for (uint32_t i = 0; i < feed->batch.count; i++) {
        const struct sighting *sighting = &feed->batch.sightings[i];
        struct header_contents header;
        enum header_state state = header_of(&feed->batch, i, &header);
        bool is_outdated =
            state == HEADER_GONE ||
            (state == HEADER_READ && !generation_equal(header.generation, sighting->generation));
        if (is_outdated && needs_header(feed, sighting)) {
            read_header(feed, i);
            has_all = false;
        }
    }
    return has_all;
}

/* A block is stored in its new tier before it is removed from its old one. */
static void announce(struct feed *feed, uint32_t i)
{
    const struct sighting *sighting = &feed->batch.sightings[i];
    struct pending *pending = ref_table_find(&feed->pending, sighting->ref);
    struct key parent = sighting->tiers & IN_RAM ? sighting->parent : pending->parent;
    struct annex in_ram = {sighting->annex, sighting->annex_bytes};
    struct header_contents header = {sighting->generation, parent};
    enum header_state state = HEADER_READ;
    if (needs_header(feed, sighting))
        state = header_of(&feed->batch, i, &header);
    else if (sighting->annexed_tiers & ON_SSD)
        header.annex = in_ram;
    ref_table_remove(&feed->pending, &pending->entry);

    uint8_t news = view_news(feed, sighting);
    if (news & IN_RAM)
        view_store(feed, sighting, IN_RAM, parent, in_ram);
    if (sighting->tiers & IN_RAM)
        header.parent = parent; /* which is the one that was climbed to */
    if (!feed->config.wants_annexes)
        header.annex = (struct annex){0};
    if (state != HEADER_READ || !generation_equal(header.generation, sighting->generation))
        set_bit(feed->missed_rings, sighting->generation.ring);
    else if (news & ON_SSD)
        view_store(feed, sighting, ON_SSD, header.parent, header.annex);
    view_remove(feed, sighting);
}

/* Marks are taken while the disk reads, so only a look after that is true. */
static void announce_batch(struct feed *feed)
{
    feed_sight(feed, feed->batch.sightings, feed->batch.count);
    if (!has_all_headers(feed))
        return;
    for (uint32_t i = 0; i < feed->batch.count; i++)
        announce(feed, i);
    end_batch(&feed->batch);
}

enum feed_state plan_advance(struct feed *feed)
{
    if (plan_is_empty(feed))
        take_seeds(feed);
    if (plan_is_empty(feed))
        return FEED_IDLE;
    if (feed->batch.count == 0 && feed->seed_count > 0)
        look_for_parents(feed);
    if (feed->batch.count == 0)
        take_next(feed);
    if (feed->has_failed)
        return FEED_FAILED;
    if (is_waiting(&feed->batch))
        return FEED_AWAITS_DISK;
    if (feed->seed_count > 0)
        take_parents(feed);
    else
        announce_batch(feed);
    return FEED_BUSY;
}

void plan_clear(struct feed *feed)
{
    end_batch(&feed->batch);
    feed->seed_count = 0;
    ref_table_clear(&feed->pending);
    ref_queue_clear(&feed->backlog);
    ref_queue_clear(&feed->order);
}
