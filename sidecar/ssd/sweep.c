/* Judging a ring's records by its erasures and by the date, and hiding the dead ones in slices. */
#include "base/clock.h"
#include "sidecar/ssd/ring.h"

#define SWEPT_PER_TURN 1024
#define REST_NS (100 * MILLISECOND)
/* So that expiry takes little of a large ring's time. */
#define REST_NS_PER_ENTRY (10 * MICROSECOND)
/* A subscriber hears of an expiry from the sweep, which may then take this many times as much. */
#define WATCHED_HASTE 10
#define MIN_WATCHED_REST_NS (400 * MILLISECOND)
/* The date can jump, a tenant can become known, and a subscriber can come. */
#define LOOK_AGAIN_MS 250

bool ssd_ring_has_erased(const struct ssd_ring *ring, const struct namespace_id *id,
                         const char *tenant, uint64_t tag, uint32_t era)
{
    const struct ssd_ring_file *file = &ring->file;
    return era < file->erasures.count &&
           (era < file->first_era ||
            erasure_list_match(&file->erasures, id, *tenant ? tenant : NULL, tag).era > era);
}

static bool is_erased(const struct ssd_ring *ring, const struct generation_entry *entry)
{
    const struct ssd_tenant *tenant = entry->kind->space->tenant;
    return ssd_ring_has_erased(ring, &entry->kind->id, tenant ? tenant->name : "", entry->stamp.tag,
                               entry->era);
}

/* If not, it notes when the entry must be looked at again. */
static bool has_expired(struct ssd_ring *ring, const struct generation_entry *entry)
{
    const struct ssd_tenant *tenant = entry->kind->space->tenant;
    int64_t expiry_ms = namespaces_expiry_ms(ring->setup.namespaces, tenant, &entry->stamp);
    if (expiry_ms != NO_EXPIRY && ring->setup.date_ms(ring->setup.context) >= expiry_ms)
        return true;
    ring->sweep.first_expiry_ms = MIN(ring->sweep.first_expiry_ms, expiry_ms);
    ring->sweep.has_unnamed |= !tenant;
    return false;
}

bool ssd_ring_commit(struct ssd_ring *ring, struct generation_entry *entry,
                     const struct generation *expected)
{
    return !is_erased(ring, entry) && !has_expired(ring, entry) &&
           generations_commit(ring->setup.generations, entry, expected);
}

static void sweep_entry(struct ssd_ring *ring, const struct generation_entry *entry)
{
    const struct generation_listener *listener = &ring->setup.generations->listener;
    if (is_erased(ring, entry)) {
        *ring->setup.erased_records += log_entries_hide(&ring->log_entries, entry);
    } else if (has_expired(ring, entry)) {
        log_entries_hide(&ring->log_entries, entry);
    } else if (ring->sweep.repeats_unnamed && entry->kind->is_unnamed &&
               entry->kind->space->tenant) {
        struct block_name name = entry_name(entry);
        listener->repeat(listener->context, &name);
    }
}

static int64_t next_sweep_ns(const struct ssd_ring *ring)
{
    const struct ring_sweep *sweep = &ring->sweep;
    if (sweep->era < ring->file.erasures.count ||
        (sweep->has_unnamed && sweep->named != ring->setup.namespaces->named))
        return ring->now_ns;
    if (sweep->first_expiry_ms == NO_EXPIRY && !sweep->has_unnamed)
        return NEVER;
    int64_t left_ms = sweep->first_expiry_ms - ring->setup.date_ms(ring->setup.context);
    if (left_ms > 0)
        return ring->now_ns + MIN(left_ms, LOOK_AGAIN_MS) * MILLISECOND;
    int64_t rest_ns = REST_NS + (int64_t)sweep->walked * REST_NS_PER_ENTRY;
    if (ring->setup.namespaces->subscriptions > 0)
        rest_ns = MIN(rest_ns, MAX(MIN_WATCHED_REST_NS, rest_ns / WATCHED_HASTE));
    return MIN(sweep->ended_ns + rest_ns, ring->now_ns + LOOK_AGAIN_MS * MILLISECOND);
}

int64_t sweep_pump(struct ssd_ring *ring)
{
    struct ring_sweep *sweep = &ring->sweep;
    struct generation_entry **next = &ring->log_entries.next_to_sweep;
    if (!sweep->is_running) {
        int64_t due_ns = next_sweep_ns(ring);
        if (due_ns > ring->now_ns)
            return due_ns;
        uint32_t named = ring->setup.namespaces->named;
        *sweep = (struct ring_sweep){.is_running = true,
                                     .era = ring->file.erasures.count,
                                     .named = named,
                                     .repeats_unnamed = named != sweep->named,
                                     .first_expiry_ms = NO_EXPIRY};
        *next = ring->log_entries.entries.first;
    }
    for (unsigned i = 0; i < SWEPT_PER_TURN && *next; i++, sweep->walked++, *next = (*next)->next)
        sweep_entry(ring, *next);
    if (*next)
        return ring->now_ns;
    sweep->is_running = false;
    sweep->ended_ns = ring->now_ns;
    ring->swept_era = sweep->era;
    return next_sweep_ns(ring);
}
