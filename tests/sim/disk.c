/* Disks under the real rings. An I/O moves a few pages at a time, so others see it half done. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "sidecar/ssd/tier.h"
#include "tests/sim/sim.h"

#define EXTENTS 2
#define LOG_END (HEAD_BYTES + EXTENTS * (SSD_EXTENT_BYTES + PAGE_BYTES))
#define FILE_PAGES ((LOG_END + erasures_bytes(MAX_ERASURES)) / PAGE_BYTES)

struct disk_io {
    struct sim_event event;
    struct disk *disk;
    struct io *io;
    uint32_t next_piece;
    uint64_t offset;
};

static void (*read_from_rings)(struct source *source, struct read_batch *batch);

/* The rings yield after each batch, and here there is no other thread to yield to. */
int sched_yield(void)
{
    return 0;
}

static void hold_pool_pages(struct host *host, const struct io *io, int step)
{
    for (const struct iovec *piece = io->pieces; piece < io->pieces + io->piece_count; piece++) {
        uint64_t page = ((uintptr_t)piece->iov_base - (uintptr_t)host->pool) / PAGE_BYTES;
        struct extent extent = {(uint32_t)page, (uint32_t)(piece->iov_len / PAGE_BYTES)};
        if (page < world.page_count)
            promises_hold_pages(host, &extent, 1, step);
    }
}

/* A disk may finish two writes of one page in either order. */
static void mark_written_pages(struct disk *disk, const struct io *io, bool begins)
{
    uint64_t page = io->offset / PAGE_BYTES;
    for (uint32_t i = 0; io->kind == IO_WRITE && i < io->piece_count; i++) {
        for (uint64_t end = page + io->pieces[i].iov_len / PAGE_BYTES; page < MIN(end, FILE_PAGES);
             page++) {
            PROMISE(3, disk->being_written[page] != begins, "two writes of one page overlap");
            disk->being_written[page] = begins;
        }
    }
}

static void write_piece(struct disk *disk, uint64_t offset, const struct iovec *piece)
{
    for (uint64_t at = offset; at < offset + piece->iov_len; at += PAGE_BYTES) {
        if (!disk->unsynced[at / PAGE_BYTES] && world.odds.crash)
            memcpy(disk->synced + at, disk->bytes + at, PAGE_BYTES);
        disk->unsynced[at / PAGE_BYTES] = true;
    }
    memcpy(disk->bytes + offset, piece->iov_base, piece->iov_len);
    if (strikes(8 * world.odds.rot)) {
        disk->bytes[offset + below(piece->iov_len)] ^= 1;
        disk->is_pristine = false;
    }
}

static void move_some(struct disk_io *going)
{
    const struct io *io = going->io;
    uint32_t end = below(2) ? io->piece_count : MIN(going->next_piece + 1, io->piece_count);
    for (; going->next_piece < end; going->next_piece++) {
        const struct iovec *piece = &io->pieces[going->next_piece];
        PROMISE(2, going->offset >= HEAD_BYTES && going->offset + piece->iov_len <= LOG_END,
                "an I/O leaves the ring's file");
        if (io->kind == IO_READ)
            memcpy(piece->iov_base, going->disk->bytes + going->offset, piece->iov_len);
        else
            write_piece(going->disk, going->offset, piece);
        going->offset += piece->iov_len;
    }
    if (io->kind == IO_SYNC)
        memset(going->disk->unsynced, false, FILE_PAGES);
}

static void advance_io(struct sim_event *event)
{
    struct disk_io *going = CONTAINER_OF(event, struct disk_io, event);
    struct io *io = going->io;
    if (event->host->is_dying || strikes(4 * world.odds.disk_error)) {
        io->error = EIO;
        counts.disk_errors++;
    } else {
        move_some(going);
    }
    if (!io->error && going->next_piece < io->piece_count) {
        event_schedule(event, soon_unless_stalled());
        return;
    }
    hold_pool_pages(event->host, io, -1);
    mark_written_pages(going->disk, io, false);
    event_queue_post(&io->ring->events, &io->event, io_deliver);
    event_remove(event);
    free(going);
}

/* After an error the records of an I/O are read again one by one, cancelled or not. */
static void check_reads_are_wanted(struct io *io, const struct host *host)
{
    if (io->kind != IO_READ || world.odds.disk_error || host->is_dying || io->ring->recovery ||
        io->piece_count == 1) /* a header alone */
        return;
    const struct io_batch *records = CONTAINER_OF(io, struct io_batch, io);
    for (uint32_t i = 0; i < records->job_count; i++)
        SAFETY(!records->jobs[i]->batch->is_cancelled, "a disk started a cancelled read");
}

static void submit(struct io_engine *engine, struct io *io)
{
    struct disk *disk = CONTAINER_OF(engine, struct disk, engine);
    struct disk_io *going = must_calloc(sizeof *going);
    *going = (struct disk_io){.disk = disk, .io = io, .offset = io->offset};
    check_reads_are_wanted(io, disk->host);
    hold_pool_pages(disk->host, io, 1);
    mark_written_pages(disk, io, true);
    event_add(&going->event, (struct sim_event){advance_io, disk->host, true},
              io->kind == IO_READ && !io->ring->recovery ? after_read_latency()
                                                         : soon_unless_stalled());
}

static bool nothing_has_ended(struct io_engine *engine)
{
    (void)engine;
    return false;
}

/* The head and the erasures, which are synced as they are written. */
static int transfer(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset, void *data,
                    size_t bytes)
{
    struct disk *disk =
        CONTAINER_OF(CONTAINER_OF(file, struct ssd_ring, file)->engine, struct disk, engine);
    if (kind == IO_READ)
        memcpy(data, disk->bytes + offset, bytes);
    else if (kind == IO_WRITE)
        memcpy(disk->bytes + offset, data, bytes);
    return 0;
}

static void take_turn(struct sim_event *event)
{
    struct disk *disk = CONTAINER_OF(event, struct disk, turn);
    struct ssd_ring *ring = disk->ring;
    bool was_down = ring->health == HEALTH_DOWN;
    uint64_t errors = logged_errors;
    event_schedule(event, ssd_ring_take_turn(ring, world.now_ns));
    if (ring->file.stored_era < ring->known_era && !disk->host->is_dying && below(16) == 0)
        ssd_ring_file_store_erasures(&ring->file, ring->known_era);
    if (!was_down && ring->health == HEALTH_DOWN) {
        PROMISE(9, logged_errors > errors && ring->down_because, "a ring went down without a word");
        counts.disk_outages++;
    }
    PROMISE(3, !disk->is_pristine || ring->counters.checksum_failures == 0,
            "a sound disk gave a damaged record, so its bytes were reused under an I/O or a "
            "generation");
}

static void repeat_generation(void *context, const struct block_name *name)
{
    struct host *host = context;
    publisher_mark(host, name);
    feeds_note_ssd_change(&host->feeds, name);
}

static void note_generation(void *context, const struct block_name *name,
                            struct generation generation, bool visible)
{
    struct host *host = context;
    struct disk *disk = &host->disks[generation.ring];
    const struct ssd_ring *ring = disk->ring;
    repeat_generation(host, name);
    if (visible || ring->recovery || ring->stopping || ring->sweep.is_running)
        return;
    uint64_t discarded = ring->counters.checksum_failures + ring->counters.read_errors;
    struct found_record successor;
    bool is_replaced = generations_find(&host->ssd.generations, name, &successor) &&
                       (successor.generation.ring != generation.ring ||
                        successor.generation.begin > generation.begin);
    PROMISE(1, is_replaced || generation.begin < ssd_ring_tail(ring) || discarded > disk->discarded,
            "a sound generation went for the sake of another");
    disk->discarded = discarded;
}

static int64_t read_date(void *ssd)
{
    return host_date_ms(CONTAINER_OF(ssd, struct host, ssd));
}

static void open_ring(struct host *host, struct disk *disk)
{
    struct ssd *ssd = &host->ssd;
    struct ssd_ring *ring = aligned_alloc(alignof(struct ssd_ring), sizeof *ring);
    struct error error;
    if (!ring)
        abort();
    disk->ring = ssd->rings[ssd->ring_count] = memset(ring, 0, sizeof *ring);
    ring->plan.disk = ssd->ring_count;
    ring->setup = ssd_ring_setup(ssd, ssd->ring_count++, SECOND);
    ring->engine = &disk->engine;
    ssd_ring_file_init(&ring->file, "disk", NULL);
    ring->file.transfer = transfer;
    ring->file.length = disk->is_new ? 0 : FILE_PAGES * PAGE_BYTES;
    PROMISE(10, ssd_ring_file_load(&ring->file, &error) == 0 && ring->file.is_new == disk->is_new,
            "a restart misread a ring's head");
    if (disk->is_new) {
        ssd_ring_file_format(&ring->file, EXTENTS, disk->seed);
        ssd_ring_file_store_head(&ring->file, ring->file.head);
    }
    if (ssd_ring_file_catch_up(&ring->file, &host->erasures, host_date_ms(host), &error) != 0)
        abort();
    ssd_ring_init(ring);
    ssd->data_bytes += ring->lap_bytes;
    disk->is_pristine &= disk->is_new; /* recovery takes up records that were half overwritten */
    disk->is_new = false;
    disk->discarded = 0;
    event_add(&disk->turn, (struct sim_event){take_turn, host}, soon());
}

static void check_and_read(struct source *source, struct read_batch *batch)
{
    struct host *host = CONTAINER_OF(source, struct host, ssd.source);
    batches_check(host, batch);
    for (const struct batch_block *block = batch->blocks; block < batch->blocks + batch->count;
         block++) {
        struct found_record found;
        if (ssd_find_live(&host->ssd, &(struct block_name){&batch->id, block->group, block->key},
                          &found))
            SAFETY(
                found.stamp.saved_ms >
                    erasure_list_match(&host->erasures, &batch->id, found.tenant->name, 0).made_ms,
                "a disk gives a block that was saved before its erasure");
    }
    read_from_rings(source, batch);
}

void disks_open(struct host *host, const struct tenant_config *tenants, uint32_t tenant_count)
{
    host->ssd = (struct ssd){.store_events = &host->events,
                             .disk_count = world.ring_count,
                             .share_count = 1,
                             .date_ms = read_date};
    namespaces_init(&host->ssd.namespaces, tenants, tenant_count, 0);
    struct generation_listener listener = {note_generation, host, repeat_generation};
    if (!generations_init(&host->ssd.generations, chain_key(below(CHAINS), 2), listener) ||
        !ssd_erasing_init(&host->ssd, &host->erasures))
        abort();
    for (uint32_t i = 0; i < world.ring_count; i++)
        open_ring(host, &host->disks[i]);
    /* As if the pool were larger, or hardly two writes could overlap. */
    ssd_tier_init(&host->ssd, 4 * PAGE_BYTES * world.page_count);
    read_from_rings = host->ssd.source.read;
    host->ssd.source.read = check_and_read;
}

void disks_close(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        PROMISE(4, ssd_ring_has_stopped(disk->ring),
                "a ring still waits for an I/O that has ended");
        counts.stale_reads += disk->ring->counters.stale_reads;
        counts.damaged_records += disk->ring->counters.checksum_failures;
        ssd_ring_free(disk->ring);
    }
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        event_remove(&disk->turn);
        ssd_ring_file_close(&disk->ring->file);
        free(disk->ring);
    }
    generations_free(&host->ssd.generations);
    namespaces_free(&host->ssd.namespaces);
    erasure_list_free(&host->ssd.erasures);
}

void disks_lose_power(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        uint32_t odds = 2U << below(6);
        for (uint64_t page = 0; page < FILE_PAGES; page++) {
            if (disk->unsynced[page] && below(odds) == 0)
                memcpy(disk->bytes + page * PAGE_BYTES, disk->synced + page * PAGE_BYTES,
                       PAGE_BYTES >> below(2));
            disk->unsynced[page] = false;
        }
    }
}

void disks_make(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        *disk = (struct disk){
            .engine = {"simulated", submit, nothing_has_ended, .setup.pool = host->pool},
            .host = host,
            .bytes = must_calloc(FILE_PAGES * PAGE_BYTES),
            .synced = must_calloc(FILE_PAGES * PAGE_BYTES),
            .unsynced = must_calloc(FILE_PAGES),
            .being_written = must_calloc(FILE_PAGES),
            .seed = below(UINT32_MAX),
            .is_new = true,
            .is_pristine = true,
        };
    }
}

void disks_free(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        free(disk->bytes);
        free(disk->synced);
        free(disk->unsynced);
        free(disk->being_written);
    }
}
