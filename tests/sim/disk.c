/* Disks under the real rings. An I/O moves a few pages at a time, so others see it half done. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "sidecar/ssd/resize.h"
#include "sidecar/ssd/tier.h"
#include "tests/sim/tasks.h"

#define MIN_EXTENT_COUNT 2
#define MAX_EXTENT_COUNT 4
#define MAX_FILE_BYTES (16 * MIB) /* each resize that breaks off may leave a ring wider */
#define FILE_PAGES (MAX_FILE_BYTES / PAGE_BYTES)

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

/* No real descriptor is negative. */
static int descriptor_of(const struct disk *disk)
{
    return -2 - (int)((disk->host - hosts) * RINGS + (disk - disk->host->disks));
}

static struct disk *disk_of(int fd)
{
    return &hosts[(-2 - fd) / RINGS].disks[(-2 - fd) % RINGS];
}

static void discard(struct disk *disk, uint64_t offset, uint64_t end)
{
    memset(disk->bytes + offset, 0, end - offset);
    memset(disk->unsynced + offset / PAGE_BYTES, false, (end - offset) / PAGE_BYTES);
}

static void extend(struct disk *disk, uint64_t end)
{
    PROMISE(6, end <= MAX_FILE_BYTES, "a ring's file grows without bound");
    disk->length = MAX(disk->length, end);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

int ftruncate(int fd, off_t length)
{
    struct disk *disk = disk_of(fd);
    if (disk->host->is_dying)
        return 0;
    extend(disk, (uint64_t)length);
    discard(disk, (uint64_t)length, disk->length);
    disk->length = (uint64_t)length;
    return 0;
}

int fallocate(int fd, int mode, off_t offset, off_t bytes)
{
    if (mode & FALLOC_FL_PUNCH_HOLE && !disk_of(fd)->host->is_dying)
        discard(disk_of(fd), (uint64_t)offset, (uint64_t)(offset + bytes));
    return 0;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void hold_pool_pages(struct host *host, const struct io *io, int step)
{
    for (const struct iovec *piece = io->pieces; piece < io->pieces + io->piece_count; piece++) {
        uint64_t page = ((uintptr_t)piece->iov_base - (uintptr_t)host->pool) / PAGE_BYTES;
        struct extent extent = {(uint32_t)page, (uint32_t)(piece->iov_len / PAGE_BYTES)};
        if (page < POOL_PAGES)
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
    extend(disk, offset + piece->iov_len);
    for (uint64_t at = offset; at < offset + piece->iov_len; at += PAGE_BYTES) {
        if (!disk->unsynced[at / PAGE_BYTES] && (world.odds.crash || world.is_calm))
            memcpy(disk->synced + at, disk->bytes + at, PAGE_BYTES);
        disk->unsynced[at / PAGE_BYTES] = true;
    }
    memcpy(disk->bytes + offset, piece->iov_base, piece->iov_len);
    if (offset >= HEAD_BYTES && strikes(8 * world.odds.rot)) {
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
        if (io->kind == IO_READ)
            memcpy(piece->iov_base, going->disk->bytes + going->offset, piece->iov_len);
        else
            write_piece(going->disk, going->offset, piece);
        going->offset += piece->iov_len;
    }
    if (io->kind == IO_SYNC)
        memset(going->disk->unsynced, false, going->disk->length / PAGE_BYTES);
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

static void check_reads_are_wanted(struct io *io, const struct host *host)
{
    if (io->kind != IO_READ || host->is_dying || io->ring->recovery ||
        io->piece_count == 1) /* a header alone */
        return;
    const struct io_batch *records = CONTAINER_OF(io, struct io_batch, io);
    for (uint32_t i = 0; i < records->job_count; i++)
        SAFETY(!records->jobs[i]->batch->is_cancelled, "a disk started a cancelled read");
}

/* One of a single piece may be a task's, which can go anywhere in the file. */
static void check_bounds(const struct io *io)
{
    const struct ring_layout *layout = &io->ring->file.head.layout;
    uint64_t end = io->offset;
    for (uint32_t i = 0; i < io->piece_count; i++)
        end += io->pieces[i].iov_len;
    PROMISE(2,
            io->piece_count > 1
                ? io->offset >= layout->data_offset && end <= layout_data_end(layout)
                : end <= MAX_FILE_BYTES,
            "an I/O leaves the ring's extents");
}

static void submit(struct io_engine *engine, struct io *io)
{
    struct disk *disk = CONTAINER_OF(engine, struct disk, engine);
    struct disk_io *going = must_calloc(sizeof *going);
    *going = (struct disk_io){.disk = disk, .io = io, .offset = io->offset};
    check_bounds(io);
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

/* Before the ring runs, with no fault. */
static int transfer_at_once(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset,
                            void *data, size_t bytes)
{
    struct disk *disk = disk_of(file->fd);
    if (kind == IO_READ) {
        memcpy(data, disk->bytes + offset, bytes);
    } else if (kind == IO_WRITE) {
        extend(disk, offset + bytes);
        memcpy(disk->bytes + offset, data, bytes);
    } else {
        memset(disk->unsynced, false, FILE_PAGES);
    }
    return 0;
}

static void take_turn(struct sim_event *event)
{
    struct disk *disk = CONTAINER_OF(event, struct disk, turn);
    struct ssd_ring *ring = disk->ring;
    bool was_down = ring->health == HEALTH_DOWN;
    uint64_t errors = logged_errors;
    event_schedule(event, ssd_ring_take_turn(ring, world.now_ns));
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
    if (visible && host->has_ssd_share && !host->owes_resize) {
        RULE("fairness", namespace_id_equal(name->id, &models[MODEL_LARGE].id) == generation.ring,
             "a record lies in another tenant's share of the SSD");
        counts.records_in_an_ssd_share += generation.ring;
    }
    if (visible || ring->recovery || ring->stopping || ring->sweep.is_running ||
        ring->is_resizing || ring->pause == PAUSE_GRANTED)
        return;
    uint64_t discarded = ring->counters.checksum_failures + ring->counters.read_errors;
    struct found_record successor;
    bool is_replaced = generations_find(&host->ssd.generations, name, &successor) &&
                       (successor.generation.ring != generation.ring ||
                        successor.generation.begin > generation.begin);
    PROMISE(1,
            is_replaced || generation.begin < MAX(ssd_ring_tail(ring), ring->start) ||
                discarded > disk->discarded,
            "a sound generation went for the sake of another");
    disk->discarded = discarded;
}

static int64_t read_date(void *ssd)
{
    return host_date_ms(CONTAINER_OF(ssd, struct host, ssd));
}

static struct ring_plan plan_of(const struct host *host, uint32_t number)
{
    uint64_t spare_bytes = erasures_bytes(MAX_ERASURES) + 24 * PAGE_BYTES;
    return (struct ring_plan){.disk = host->has_ssd_share ? 0 : number,
                              .share = host->has_ssd_share ? number : COMMON_SSD_SHARE,
                              .max_bytes = HEAD_BYTES +
                                           host->disks[number].extent_count * BYTES_PER_EXTENT +
                                           spare_bytes};
}

static void open_ring(struct host *host, struct disk *disk)
{
    struct ssd *ssd = &host->ssd;
    struct ssd_ring *ring = aligned_alloc(alignof(struct ssd_ring), sizeof *ring);
    struct error error;
    if (!ring)
        abort();
    disk->ring = ssd->rings[ssd->ring_count] = memset(ring, 0, sizeof *ring);
    ring->plan = plan_of(host, ssd->ring_count);
    ring->setup = ssd_ring_setup(ssd, ssd->ring_count++, SECOND);
    ring->engine = &disk->engine;
    ssd_ring_file_init(&ring->file, "disk", NULL);
    ring->file.fd = descriptor_of(disk);
    ring->file.transfer = transfer_at_once;
    ring->file.length = disk->length;
    PROMISE(10, ssd_ring_file_load(&ring->file, &error) == 0 && ring->file.is_new == disk->is_new,
            "a restart misread a ring's head");
    if (disk->is_new) {
        ssd_ring_file_format(&ring->file, disk->extent_count, disk->seed);
        ssd_ring_file_allocate(&ring->file);
        ssd_ring_file_store_head(&ring->file, ring->file.head);
    }
    if (ssd_ring_file_catch_up(&ring->file, &host->erasures, host_date_ms(host), &error) != 0)
        abort();
    ring->file.transfer = ssd_ring_transfer;
    ring->is_resizing = host->owes_resize;
    ssd_ring_init(ring);
    ssd->data_bytes += disk->extent_count * SSD_EXTENT_BYTES;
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
        if (!ssd_find_live(&host->ssd, &(struct block_name){&batch->id, block->group, block->key},
                           &found))
            continue;
        struct erasure_match match =
            erasure_list_match(&host->erasures, &batch->id, found.tenant->name, found.stamp.tag);
        SAFETY(found.stamp.saved_ms > match.made_ms,
               "a disk gives a block that was saved before its erasure");
    }
    read_from_rings(source, batch);
}

static void resize(struct host *host)
{
    uint64_t errors = logged_errors;
    ssd_resize(&host->ssd);
    host->owes_resize = host->is_dying || logged_errors > errors;
    ++*(host->owes_resize ? &counts.broken_resizes : &counts.ring_resizes);
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++) {
        const struct ssd_ring *ring = disk->ring;
        PROMISE(10,
                host->owes_resize || (ring->lap_bytes == disk->extent_count * SSD_EXTENT_BYTES &&
                                      disk->length <= ring->plan.max_bytes &&
                                      !(ring->file.head.flags & RING_IS_RESIZING)),
                "a resize has ended, and a ring is not of its size");
        counts.moved_records += ring->counters.moved_records;
        counts.shed_records += ring->counters.shed_records;
        disk->discarded = ring->counters.checksum_failures + ring->counters.read_errors;
    }
}

void disks_plan(struct host *host, bool changes_shares)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++)
        disk->extent_count = MIN_EXTENT_COUNT + below(MAX_EXTENT_COUNT - MIN_EXTENT_COUNT + 1);
    host->has_ssd_share ^= changes_shares && world.ring_count == 2;
    host->owes_resize = world.ring_count > 0;
}

void disks_open(struct host *host)
{
    host->ssd = (struct ssd){.store_events = &host->events,
                             .disk_count = world.ring_count - host->has_ssd_share,
                             .share_count = 1 + host->has_ssd_share,
                             .date_ms = read_date};
    host->tenants[1].ssd_bytes = host->has_ssd_share ? plan_of(host, 1).max_bytes : 0;
    namespaces_init(&host->ssd.namespaces, host->tenants, TENANTS, 0);
    struct generation_listener listener = {note_generation, host, repeat_generation};
    if (!generations_init(&host->ssd.generations, chain_key(below(CHAINS), 2), listener) ||
        !generations_add_filter(&host->ssd.generations, 256) ||
        !ssd_erasing_init(&host->ssd, &host->erasures))
        abort();
    for (uint32_t i = 0; i < world.ring_count; i++)
        open_ring(host, &host->disks[i]);
    /* As if the pool were larger, or hardly two writes could overlap. */
    ssd_tier_init(&host->ssd, 4 * PAGE_BYTES * host->page_count);
    read_from_rings = host->ssd.source.read;
    host->ssd.source.read = check_and_read;
    if (host->owes_resize)
        task_start(host, TASK_UPKEEP, resize);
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
        for (uint64_t page = 0; page < disk->length / PAGE_BYTES; page++) {
            if (disk->unsynced[page] && below(odds) == 0)
                memcpy(disk->bytes + page * PAGE_BYTES, disk->synced + page * PAGE_BYTES,
                       PAGE_BYTES >> below(2));
            disk->unsynced[page] = false;
        }
    }
}

void disks_make(struct host *host)
{
    /* Kept from seed to seed, since fresh memory would cost more than a seed's I/O. */
    static struct file {
        alignas(PAGE_BYTES) char bytes[MAX_FILE_BYTES], synced[MAX_FILE_BYTES];
        bool unsynced[FILE_PAGES], being_written[FILE_PAGES];
    } files[HOSTS][RINGS];
    host->has_ssd_share = world.ring_count == 2 && below(3) == 0;
    for (uint32_t i = 0; i < world.ring_count; i++) {
        struct file *file = &files[host - hosts][i];
        host->disks[i] = (struct disk){
            .engine = {"simulated", submit, nothing_has_ended, .setup.pool = host->pool},
            .host = host,
            .bytes = file->bytes,
            .synced = file->synced,
            .unsynced = file->unsynced,
            .being_written = file->being_written,
            .seed = below(UINT32_MAX),
            .extent_count = world.resizes && below(2) ? MAX_EXTENT_COUNT : MIN_EXTENT_COUNT,
            .is_new = true,
            .is_pristine = true,
        };
    }
}

void disks_free(struct host *host)
{
    for (struct disk *disk = host->disks; disk < host->disks + world.ring_count; disk++)
        discard(disk, 0, disk->length);
}
