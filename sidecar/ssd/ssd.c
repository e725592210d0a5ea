#include "sidecar/ssd/ssd.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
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

/* A mistake in the flags stops the start, where a failing disk would not. */
static int check_directories(const struct option_list *directories, struct error *error)
{
    struct stat found[MAX_RINGS];
    for (unsigned i = 0; i < directories->count; i++) {
        const char *path = directories->items[i];
        mkdir(path, 0700);
        if (stat(path, &found[i]) != 0 || access(path, W_OK) != 0) {
            if (errno == ENOENT || errno == ENOTDIR || errno == EACCES || errno == ENAMETOOLONG)
                return FAIL_ERRNO(error, "cannot use or create --ssd-dir %s", path);
            found[i] = (struct stat){.st_mode = S_IFDIR, .st_ino = i};
        }
        if (!S_ISDIR(found[i].st_mode))
            return FAIL(error, ENOTDIR, "--ssd-dir %s is not a folder", path);
        for (unsigned j = 0; j < i; j++) {
            if (found[j].st_dev == found[i].st_dev && found[j].st_ino == found[i].st_ino)
                return FAIL(error, EINVAL, "--ssd-dir %s is given twice", path);
        }
    }
    return 0;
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

static int open_ring(struct ssd *ssd, const struct ssd_config *config, const struct pool *pool,
                     struct error *error)
{
    struct ssd_ring *ring = aligned_alloc(alignof(struct ssd_ring), sizeof *ring);
    if (!ring)
        return FAIL_MEMORY(error);
    uint32_t number = ssd->ring_count++;
    ssd->rings[number] = memset(ring, 0, sizeof *ring);
    ring->setup = (struct ring_setup){number, &ssd->generations, (int64_t)config->timeout_ns,
                                      ssd_answer, ssd};
    ring->events.event_fd = -1;
    int code = ring_file_open(&ring->file, config->directories.items[number],
                              config->bytes / config->directories.count, config->direct, error);
    if (code == -EADDRINUSE || code == -EMEDIUMTYPE || code == -EACCES)
        return code;
    if (code != 0) {
        ring->unusable_because = *error;
        log_error("serving without one ring: %s", error->text);
        return 0;
    }
    if ((code = event_queue_open(&ring->events, error)) != 0 ||
        (code = make_engine(ring, config->io, pool, error)) != 0)
        return code;
    ssd->data_bytes += ring_file_data_bytes(&ring->file);
    log_info("%s: %s for records, by %s, %s", ring->file.path,
             units_format_size(ring_file_data_bytes(&ring->file)).text, ring->engine->name,
             ring->file.direct ? "O_DIRECT" : "through the page cache");
    return ring_start(ring, error);
}

int ssd_check(struct ssd *ssd, const struct ssd_config *config, struct erasure_list *erasures,
              struct error *error)
{
    (void)ssd, (void)config, (void)erasures, (void)error;
    return 0;
}

int ssd_open(struct ssd *ssd, const struct ssd_config *config, const struct pool *pool,
             const struct erasure_list *erasures, struct ssd_watcher watcher, struct error *error)
{
    (void)erasures;
    *ssd = (struct ssd){.watcher = watcher, .drop_lock = PTHREAD_MUTEX_INITIALIZER};
    if (config->directories.count == 0)
        return 0;
    struct key seed;
    randombytes_buf(&seed, sizeof seed);
    if (!generations_init(&ssd->generations, seed,
                          (struct generation_listener){note_change, ssd, tell_watcher}))
        return FAIL_MEMORY(error);
    log_info("SSD size %s (%" PRIu64 " bytes)", units_format_size(config->bytes).text,
             config->bytes);
    int code = check_directories(&config->directories, error);
    while (code == 0 && ssd->ring_count < config->directories.count)
        code = open_ring(ssd, config, pool, error);
    ssd_tier_init(ssd, pool_bytes(pool));
    return code;
}

bool ssd_stop(struct ssd *ssd, int64_t deadline_ns)
{
    bool stopped = true;
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        stopped &=
            ring_stop(ssd->rings[i], deadline_ns) && ring_state_is_stored(ssd->rings[i], SECOND);
    return stopped;
}

void ssd_close(struct ssd *ssd)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        struct ssd_ring *ring = ssd->rings[i];
        if (ring->engine)
            ring->engine->destroy(ring->engine);
        ring_file_close(&ring->file);
        event_queue_close(&ring->events);
        free(ring);
    }
    generations_free(&ssd->generations);
}
