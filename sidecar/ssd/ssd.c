#include "sidecar/ssd/ssd.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "base/units.h"
#include "sidecar/ssd/resize.h"
#include "sidecar/ssd/tier.h"

static void tell_watcher(void *context, const struct block_name *name)
{
    const struct ssd *ssd = context;
    ssd->watcher.changed(ssd->watcher.context, name);
}

static void note_change(void *context, const struct block_name *name, struct generation generation,
                        bool visible)
{
    tell_watcher(context, name);
    struct ssd_ring *ring = ((struct ssd *)context)->rings[generation.ring];
    ++*(visible ? &ring->counters.commits : &ring->counters.retirements);
}

static int64_t read_date(void *ssd)
{
    (void)ssd;
    return clock_date_ms();
}

static int make_engine(struct ssd_ring *ring, enum ssd_io io, const struct pool *pool,
                       struct error *error)
{
    struct io_setup setup = {ring->file.fd,    pool->fd,           pool->pages,
                             pool_bytes(pool), &pool->ready_bytes, &ring->events};
    if (io != SSD_IO_THREADS && (ring->engine = io_uring_engine(&setup, error)))
        return 0;
    if (io == SSD_IO_URING)
        return FAIL(error, ENOTSUP, "%s; allow it in the seccomp profile, or use --ssd-io auto",
                    error->text);
    if (io == SSD_IO_AUTO)
        log_warning("%s uses threads, because %s; allow io_uring in the seccomp profile for more "
                    "speed",
                    ring->file.path, error->text);
    return (ring->engine = io_thread_engine(&setup, error)) ? 0 : -ENOMEM;
}

/* ---- The files ---- */

static void make_folders(const struct option_list *directories)
{
    for (unsigned i = 0; i < directories->count; i++) {
        if (mkdir(directories->items[i], 0700) == 0)
            log_warning(
                "--ssd-dir %s did not exist, and was made. If it is mistyped or its disk is "
                "not mounted, stop kvringd, remove the folder, and correct that",
                directories->items[i]);
    }
}

static bool is_usable(const struct ssd_ring *ring)
{
    return !*ring->unusable_because.text;
}

static bool needs_resize(const struct ssd_ring *ring, uint32_t era)
{
    const struct ring_head *head = &ring->file.head;
    if (ring->file.is_new || ring->plan.max_bytes == 0)
        return ring->plan.share != COMMON_SSD_SHARE; /* a new share's records are elsewhere */
    struct ring_layout layout = layout_within(&head->layout, ring->plan.max_bytes, era);
    return head->flags & RING_IS_RESIZING || memcmp(&layout, &head->layout, sizeof layout) != 0;
}

static bool any_needs_resize(const struct ssd *ssd)
{
    bool is_needed = false, has_records = false;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        const struct ssd_ring *ring = ssd->rings[i];
        is_needed |= is_usable(ring) && needs_resize(ring, ssd->opening_era);
        has_records |= is_usable(ring) && (!ring->file.is_new || ring->plan.max_bytes == 0);
    }
    return is_needed && has_records;
}

/* In a resize it takes its space as the others give theirs up. */
static int create_file(struct ssd_ring *ring, bool resizes, struct error *error)
{
    struct ssd_ring_file *file = &ring->file;
    uint64_t seed;
    randombytes_buf(&seed, sizeof seed);
    if (file->length > 0)
        log_warning("the head of %s is damaged or was never finished, so it starts empty",
                    file->path);
    ssd_ring_file_format(file, format_extents_within(MAX(ring->plan.max_bytes, MIN_SSD_RING_BYTES)),
                         seed);
    file->head.flags = resizes ? RING_IS_RESIZING : 0;
    return ssd_ring_file_create(file, resizes, error);
}

static int prepare_file(struct ssd_ring *ring, const struct ssd_config *config,
                        const struct erasure_list *erasures, bool resizes, struct error *error)
{
    struct ssd_ring_file *file = &ring->file;
    bool migrates = !file->is_new && file->head.version != SSD_VERSION;
    int code = file->is_new ? create_file(ring, resizes, error) : 0;
    if (code != 0 || (code = ssd_ring_file_catch_up(file, erasures, clock_date_ms(), error)) != 0)
        return code;
    if (migrates)
        log_info("%s now has format version %d, which release 0.1 cannot read", file->path,
                 SSD_VERSION);
    if (file->first_era)
        log_warning("%s has a damaged erasure, so the blocks that it held before are gone",
                    file->path);
    if (config->direct)
        ssd_ring_file_use_direct(file);
    file->transfer = ssd_ring_transfer;
    return 0;
}

/* ---- Starting and stopping ---- */

static void *keep_up(void *argument)
{
    struct ssd *ssd = argument;
    bool resizes = false;
    generations_register_thread();
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        resizes |= ssd->rings[i]->is_resizing;
    if (resizes)
        ssd_resize(ssd);
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        if (!is_usable(ring) || ring->is_removed || !(ring->file.head.flags & RING_OWES_OVERWRITE))
            continue;
        int code = ssd_ring_overwrite(ring, &ssd->is_stopping);
        if (code == 0)
            log_info("%s was away for an erasure, and is now overwritten", ring->file.path);
        else if (!ssd->is_stopping)
            log_error(
                "cannot overwrite %s, which was away for an erasure: %s; the next start tries "
                "again",
                ring->file.path, strerror(-code));
    }
    generations_unregister_thread();
    ssd->is_in_upkeep = false;
    return NULL;
}

static int open_ring(struct ssd *ssd, uint32_t number, const struct ssd_config *config,
                     const struct pool *pool, bool resizes, struct error *error)
{
    struct ssd_ring *ring = ssd->rings[number];
    struct error reason;
    ring->setup = ssd_ring_setup(ssd, number, (int64_t)config->timeout_ns);
    int code = is_usable(ring) ? prepare_file(ring, config, &ssd->erasures, resizes, &reason) : 0;
    if (code == -EADDRINUSE || code == -EEXIST)
        return FAIL(error, EADDRINUSE, "%s", reason.text);
    if (code != 0)
        ring->unusable_because = reason;
    if (!is_usable(ring)) {
        log_error("serving without one ring: %s", ring->unusable_because.text);
        return 0;
    }
    if ((code = event_queue_open(&ring->events, error)) != 0 ||
        (code = make_engine(ring, config->io, pool, error)) != 0)
        return code;
    const struct ring_head *head = &ring->file.head;
    uint64_t data_bytes = 0;
    if (ring->plan.max_bytes) {
        struct ring_layout layout =
            layout_within(&head->layout, ring->plan.max_bytes, ring->file.opening_era);
        data_bytes = layout_lap_bytes(&layout);
    }
    ssd->data_bytes += data_bytes;
    ssd->is_in_upkeep |= resizes || head->flags & RING_OWES_OVERWRITE;
    ring->is_resizing = resizes;
    log_info("%s: %s for records, by %s, %s", ring->file.path, units_format_size(data_bytes).text,
             ring->engine->name, ring->file.direct ? "O_DIRECT" : "through the page cache");
    return ssd_ring_start(ring, error);
}

int ssd_open(struct ssd *ssd, const struct ssd_config *config, const struct pool *pool,
             const struct erasure_list *erasures, struct ssd_watcher watcher, struct error *error)
{
    if (ssd->ring_count == 0)
        return 0;
    struct key seed;
    randombytes_buf(&seed, sizeof seed);
    ssd->watcher = watcher;
    ssd->date_ms = read_date;
    namespaces_init(&ssd->namespaces, config->tenants, config->tenant_count, config->ttl_ms);
    ssd_tier_init(ssd, pool_bytes(pool));
    if (!ssd_erasing_init(ssd, erasures) ||
        !generations_init(&ssd->generations, seed,
                          (struct generation_listener){note_change, ssd, tell_watcher}) ||
        !generations_add_filter(&ssd->generations, config->bytes / record_bytes(1, 0)))
        return FAIL_MEMORY(error);
    log_info("SSD size %s (%" PRIu64 " bytes)", units_format_size(config->bytes).text,
             config->bytes);
    make_folders(&config->directories);
    bool resizes = any_needs_resize(ssd);
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < ssd->ring_count; i++)
        code = open_ring(ssd, i, config, pool, resizes, error);
    if (code != 0 || !ssd->is_in_upkeep)
        return code;
    if (resizes)
        log_info(
            "the SSD's size, disks or shares have changed; it serves reads while it is resized");
    code = thread_start(&ssd->upkeep_thread, "ssd-upkeep", keep_up, ssd, error);
    ssd->has_upkeep_thread = code == 0;
    return code;
}

bool ssd_stop(struct ssd *ssd, int64_t deadline_ns)
{
    ssd->is_stopping = true;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        ssd->rings[i]->refuses_transfers = true;
    if (ssd->has_upkeep_thread &&
        !thread_join_within(ssd->upkeep_thread, MAX(deadline_ns - clock_now_ns(), SECOND)))
        return false;
    ssd->has_upkeep_thread = false;
    bool stopped = true;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        stopped &= ssd_ring_stop(ssd->rings[i], deadline_ns);
    return stopped;
}

void ssd_close(struct ssd *ssd)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        if (ring->engine)
            ring->engine->destroy(ring->engine);
        ssd_ring_file_close(&ring->file);
        event_queue_close(&ring->events);
        free(ring);
    }
    generations_free(&ssd->generations);
    namespaces_free(&ssd->namespaces);
    erasure_list_free(&ssd->erasures);
    *ssd = (struct ssd){0};
}
