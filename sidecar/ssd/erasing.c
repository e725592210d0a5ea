/* The rings as a target of erasures. */
#include <errno.h>

#include "base/clock.h"
#include "base/invariant.h"
#include "sidecar/ssd/maintenance.h"
#include "sidecar/ssd/tier.h"

#define POLL_NS (100 * MICROSECOND)
#define UPKEEP_WAIT_NS (30 * SECOND)

static struct ssd *ssd_of(struct erase_target *target)
{
    return CONTAINER_OF(target, struct ssd, erase_target);
}

/* A ring's list has another order up to its opening, and from then on grows with the host's. */
static uint32_t era_in_ring(const struct ssd *ssd, const struct ssd_ring *ring, uint32_t era)
{
    return ring->file.opening_era + (era - MIN(era, ssd->opening_era));
}

/* ---- On the control thread ---- */

static void hide(struct erase_target *target, const struct erasure *erasure)
{
    struct ssd *ssd = ssd_of(target);
    bool is_listed = erasure_list_add(&ssd->erasures, erasure);
    INVARIANT(is_listed, "there is no memory to note an erasure");
    ssd->has_unswept = true;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (ssd->rings[i]->health != HEALTH_UNUSABLE)
            ssd_ring_post_erasure(ssd->rings[i], erasure);
    }
}

static bool any_is_unswept(const struct ssd *ssd)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        const struct ssd_ring *ring = ssd->rings[i];
        if (ring->health != HEALTH_UNUSABLE &&
            ring->swept_era < era_in_ring(ssd, ring, ssd->erasures.count))
            return true;
    }
    return false;
}

bool ssd_find_live(struct ssd *ssd, const struct block_name *name, struct found_record *found)
{
    /* Before the lookup, or a sweep could end between the two. */
    ssd->has_unswept = ssd->has_unswept && any_is_unswept(ssd);
    if (!generations_find(&ssd->generations, name, found) || !found->tenant)
        return false;
    int64_t expiry_ms = stamp_expiry_ms(&found->stamp, found->tenant->ttl_ms);
    if (expiry_ms != NO_EXPIRY && ssd->date_ms(ssd) >= expiry_ms)
        return false;
    if (!ssd->has_unswept && !found->is_unnamed)
        return true;
    /* Its ring has judged it by the erasures up to the opening, unless it lacked the tenant. */
    uint32_t opening_era = ssd->rings[found->generation.ring]->file.opening_era;
    uint32_t era =
        found->is_unnamed ? 0 : ssd->opening_era + (found->era - MIN(found->era, opening_era));
    return erasure_list_match(&ssd->erasures, name->id, found->tenant->name, found->stamp.tag)
               .era <= era;
}

/* ---- On the eraser's thread ---- */

static bool await_era(const _Atomic uint32_t *present, uint32_t era, int64_t deadline_ns)
{
    while (*present < era && clock_now_ns() < deadline_ns)
        clock_sleep(POLL_NS);
    return *present >= era;
}

static int store_in(struct ssd_ring *ring, uint32_t era, int64_t deadline_ns)
{
    if (ring->file.stored_era >= era)
        return 0;
    if (!await_era(&ring->known_era, era, deadline_ns))
        return -ETIMEDOUT;
    while (pthread_mutex_trylock(&ring->file.head_lock) != 0) {
        if (clock_now_ns() >= deadline_ns)
            return -EBUSY;
        clock_sleep(POLL_NS);
    }
    int code = ring->is_removed ? 0 : ssd_ring_file_store_erasures(&ring->file, era);
    pthread_mutex_unlock(&ring->file.head_lock);
    return code;
}

static int fail_unusable(const struct ssd_ring *ring, struct error *error)
{
    return FAIL(error, EIO, "%s; repair that disk or take it out of --ssd-dir, and restart",
                ring->unusable_because.text);
}

/* Every ring is tried. The sweeps are waited for only so that `erased_records` is complete. */
static int persist(struct erase_target *target, uint32_t era, int64_t deadline_ns,
                   struct error *error)
{
    struct ssd *ssd = ssd_of(target);
    int code = 0;
    for (uint32_t i = 0; era > 0 && i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        if (ring->health == HEALTH_UNUSABLE) {
            code = fail_unusable(ring, error);
            continue;
        }
        int own =
            store_in(ring, era_in_ring(ssd, ring, era), MAX(deadline_ns, clock_now_ns() + SECOND));
        if (own != 0)
            code = FAIL(error, -own, "cannot write it to %s: %s; see `ipcctl ssd`", ring->file.path,
                        strerror(-own));
    }
    for (uint32_t i = 0; code == 0 && era > 0 && i < ssd->ring_count; i++)
        await_era(&ssd->rings[i]->swept_era, era_in_ring(ssd, ssd->rings[i], era), deadline_ns);
    return code;
}

static int overwrite(struct erase_target *target, const _Atomic bool *stopping, struct error *error)
{
    struct ssd *ssd = ssd_of(target);
    for (int64_t deadline_ns = clock_now_ns() + UPKEEP_WAIT_NS; ssd->is_in_upkeep;) {
        if (*stopping || clock_now_ns() >= deadline_ns)
            return FAIL(error, EBUSY, "the SSD is overwritten once its resize has ended");
        clock_sleep(MILLISECOND);
    }
    int code = 0;
    generations_register_thread();
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        int own = 0;
        if (ring->health == HEALTH_UNUSABLE)
            code = fail_unusable(ring, error);
        else if (!ring->is_removed && (own = ssd_ring_overwrite(ring, stopping)) != 0)
            code = FAIL(error, -own, "cannot overwrite %s: %s; see `ipcctl ssd`", ring->file.path,
                        strerror(-own));
    }
    generations_unregister_thread();
    return code;
}

bool ssd_erasing_init(struct ssd *ssd, const struct erasure_list *erasures)
{
    ssd->erase_target = (struct erase_target){hide, .persist = persist, .overwrite = overwrite};
    ssd->opening_era = erasures->count;
    for (uint32_t i = 0; i < erasures->count; i++) {
        if (!erasure_list_add(&ssd->erasures, &erasures->all[i]))
            return false;
    }
    return true;
}
