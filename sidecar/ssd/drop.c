/* Dropping a namespace from every ring, so that it stays dropped. */
#include <errno.h>

#include "base/clock.h"
#include "base/thread.h"
#include "sidecar/ssd/ssd.h"

static void *store_state(void *argument)
{
    struct ssd_ring *ring = argument;
    struct state_store *store = &ring->state_store;
    store->code = ring_file_store_state(&ring->file, &store->state, &store->error);
    return NULL;
}

bool ring_state_is_stored(struct ssd_ring *ring, int64_t timeout_ns)
{
    struct state_store *store = &ring->state_store;
    store->running = store->running && !thread_join_within(store->thread, timeout_ns);
    return !store->running;
}

/* On its own thread, so that a disk that hangs keeps neither RAM nor other rings from a drop. */
static int store_tombstone(struct ssd_ring *ring, const struct namespace_id *id,
                           struct error *error)
{
    struct state_store *store = &ring->state_store;
    if (ring->health == HEALTH_UNUSABLE)
        return FAIL(error, EIO, "%s", ring->unusable_because.text);
    state_bury(&ring->file.state, id);
    if (!ring_state_is_stored(ring, 0))
        return FAIL(error, ETIMEDOUT, "its disk has not answered an earlier drop");
    store->state = ring->file.state;
    int code = thread_start(&store->thread, "ssd-drop", store_state, ring, error);
    store->running = code == 0;
    if (code != 0)
        return code;
    if (!ring_state_is_stored(ring, MIN(ring->setup.io_timeout_ns, 30 * SECOND)))
        return FAIL(error, ETIMEDOUT, "its disk did not answer in time");
    *error = store->error;
    return store->code;
}

/* The wall clock, because ThreadSanitizer does not know the calls that take another. */
static struct timespec on_wall_clock(int64_t deadline_ns)
{
    return clock_timespec(clock_read_ns(CLOCK_REALTIME) + MAX(deadline_ns - clock_now_ns(), 0));
}

/* It leaves the semaphores posted, so it can be called again. */
static int wait_for_rings(struct ssd *ssd, int64_t deadline_ns, struct error *error)
{
    struct timespec until = on_wall_clock(deadline_ns);
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        while (sem_timedwait(&ssd->drops[i].done, &until) != 0) {
            if (errno != EINTR)
                return FAIL(error, ETIMEDOUT,
                            "%s has not finished dropping namespace %.12s, whose blocks are misses "
                            "meanwhile; see `ipcctl ssd`",
                            ssd->rings[i]->file.path, namespace_id_text(&ssd->hidden).text);
        }
        sem_post(&ssd->drops[i].done);
    }
    return 0;
}

int ssd_drop_lock(struct ssd *ssd, int64_t deadline_ns, struct error *error)
{
    struct timespec until = on_wall_clock(deadline_ns);
    if (pthread_mutex_timedlock(&ssd->drop_lock, &until) != 0)
        return FAIL(error, ETIMEDOUT, "another drop is still under way; try again");
    int code = ssd->hiding ? wait_for_rings(ssd, deadline_ns, error) : 0;
    if (code != 0)
        pthread_mutex_unlock(&ssd->drop_lock);
    return code;
}

/* The tombstone is on the disk before any record of the new era can be. */
int ssd_drop_begin(struct ssd *ssd, const struct namespace_id *id, struct error *error)
{
    int code = 0;
    ssd->hidden = *id;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        struct error reason;
        ssd->drops[i] = (struct ring_drop){
            .ring = ring, .id = *id, .stored = store_tombstone(ring, id, &reason) == 0};
        sem_init(&ssd->drops[i].done, 0, 0);
        if (!ssd->drops[i].stored)
            code = FAIL(
                error, EIO,
                "dropped for now, but it may come back after a restart unless you remove %s: %s",
                ring->file.path, reason.text);
    }
    return code;
}

void ssd_drop_now(struct ssd *ssd)
{
    ssd->hiding = true;
    ssd->rings_dropping = ssd->ring_count;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        ssd->drops[i].rings_left = &ssd->rings_dropping;
        if (ssd->rings[i]->health == HEALTH_UNUSABLE)
            ring_drop_done(&ssd->drops[i]);
        else
            ring_post_drop(&ssd->drops[i]);
    }
}

uint64_t ssd_drop_end(struct ssd *ssd)
{
    uint64_t records = 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        records += ssd->drops[i].hidden_records;
    ssd->hiding = false;
    pthread_mutex_unlock(&ssd->drop_lock);
    return records;
}

int ssd_drop_wait(struct ssd *ssd, int64_t deadline_ns, uint64_t *records, struct error *error)
{
    int code = wait_for_rings(ssd, deadline_ns, error);
    if (code == 0)
        *records = ssd_drop_end(ssd);
    else
        pthread_mutex_unlock(&ssd->drop_lock);
    return code;
}
