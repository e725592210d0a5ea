#include "sidecar/ssd/file.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/fd.h"
#include "base/file_lock.h"
#include "base/log.h"
#include "base/units.h"

#define ERASURES_PER_PAGE (PAGE_BYTES / sizeof(struct stored_erasure))
#define CHUNK_PAGES 256U

union head_page {
    alignas(PAGE_BYTES) char bytes[PAGE_BYTES];
    struct ring_head head;
};

/* Until O_DIRECT is set, and the ring's thread takes over. */
static int transfer_plainly(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset,
                            void *data, size_t bytes)
{
    ssize_t moved = kind == IO_SYNC   ? fdatasync(file->fd)
                    : kind == IO_READ ? pread(file->fd, data, bytes, (off_t)offset)
                                      : pwrite(file->fd, data, bytes, (off_t)offset);
    return moved == (ssize_t)bytes ? 0 : moved < 0 ? -errno : -EIO;
}

void ssd_ring_file_init(struct ssd_ring_file *file, const char *directory, const char *share)
{
    *file = (struct ssd_ring_file){.fd = -1,
                                   .is_new = true,
                                   .transfer = transfer_plainly,
                                   .head_lock = PTHREAD_MUTEX_INITIALIZER,
                                   .erasures_lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(file->path, sizeof file->path, "%s/" RING_FILE_PREFIX "%s%s" RING_FILE_SUFFIX,
             directory, share ? share : "", share ? "." : "");
}

void ssd_ring_file_close(struct ssd_ring_file *file)
{
    fd_close(&file->fd);
    erasure_list_free(&file->erasures);
}

static int fail(const struct ssd_ring_file *file, int code, const char *verb, struct error *error)
{
    return code ? FAIL(error, -code, "cannot %s %s: %s", verb, file->path, strerror(-code)) : 0;
}

/* ---- Reading ---- */

static int check_ours(const struct ssd_ring_file *file, const struct ring_head *head,
                      struct error *error)
{
    if (memcmp(head->magic, SSD_MAGIC, sizeof head->magic) != 0)
        return FAIL(error, EMEDIUMTYPE,
                    "%s is not a kvring ring, and was left as it is; move it or choose another "
                    "--ssd-dir",
                    file->path);
    if (head->version == 0 || head->version > SSD_VERSION)
        return FAIL(error, EMEDIUMTYPE,
                    "%s has format version %u, and this kvringd reads versions 1 to %d; it was "
                    "left as it is. Run the release that wrote it, or remove it",
                    file->path, head->version, SSD_VERSION);
    if (head->required_features && format_is_intact(head, sizeof *head, 0))
        return FAIL(error, EMEDIUMTYPE,
                    "%s needs features %#x, which this kvringd lacks; it was left as it is. Run "
                    "the release that wrote it, or remove it",
                    file->path, head->required_features);
    return 0;
}

static bool take_head(struct ssd_ring_file *file, const struct ring_head *found)
{
    struct ring_head *head = &file->head;
    size_t bytes = found->version == 1 ? V1_HEAD_BYTES : sizeof *head;
    memcpy(head, found, bytes);
    if (found->version == 1)
        head->layout = layout_of_new_ring(head->layout.extent_count);
    return format_is_intact(found, bytes, 0) && layout_is_sound(&head->layout) &&
           head->start / SSD_EXTENT_BYTES < MAX_EXTENTS &&
           (uint64_t)head->migrated_ms < INT64_MAX / 2 &&
           file->length >= head->layout.erasures_offset + erasures_bytes(head->erasure_count);
}

/* With no copy that is whole and up to date, every record of version 1 counts as dropped. */
static int load_v1_drops(struct ssd_ring_file *file)
{
    file->v1_drops.first_era = UINT32_MAX;
    uint32_t least_era = file->head.v1_era;
    for (unsigned copy = 0; copy < 2 && (file->head.version == 1 || file->head.migrated_ms);
         copy++) {
        union {
            char bytes[V1_DROPS_BYTES];
            struct v1_drops drops;
        } found;
        int code = file->transfer(file, IO_READ, V1_DROPS_OFFSET + copy * V1_DROPS_BYTES, &found,
                                  sizeof found);
        if (code != 0)
            return code;
        if (format_is_intact(&found, sizeof found.drops, file->head.seed) &&
            found.drops.tombstone_count <= V1_MAX_TOMBSTONES && found.drops.era >= least_era) {
            file->v1_drops = found.drops;
            least_era = found.drops.era;
        }
    }
    return 0;
}

/* A damaged one keeps its place as an erasure of no kind, and ends everything before it. */
static int load_erasures(struct ssd_ring_file *file)
{
    struct stored_erasure page[ERASURES_PER_PAGE];
    for (uint32_t i = 0; i < file->head.erasure_count; i++) {
        struct stored_erasure *stored = &page[i % ERASURES_PER_PAGE];
        uint64_t offset = file->head.layout.erasures_offset + i * sizeof *stored;
        int code = stored == page ? file->transfer(file, IO_READ, offset, page, sizeof page) : 0;
        if (code != 0)
            return code;
        if (!format_is_intact(stored, sizeof *stored, file->head.seed) || stored->number != i ||
            !erasure_is_sound(&stored->erasure)) {
            memset(stored, 0, sizeof *stored);
            file->first_era = i + 1;
        }
        if (!erasure_list_add(&file->erasures, &stored->erasure))
            return -ENOMEM;
    }
    file->stored_era = file->head.erasure_count;
    return 0;
}

int ssd_ring_file_load(struct ssd_ring_file *file, struct error *error)
{
    union head_page page = {0};
    if (file->length == 0)
        return 0;
    int code = file->transfer(file, IO_READ, 0, &page, MIN(sizeof page, file->length));
    if (code != 0)
        return fail(file, code, "read", error);
    if ((code = check_ours(file, &page.head, error)) != 0)
        return code;
    file->is_new = !take_head(file, &page.head);
    if (!file->is_new && (code = load_v1_drops(file)) == 0)
        code = load_erasures(file);
    return fail(file, code, "read", error);
}

int ssd_ring_file_inspect(struct ssd_ring_file *file, bool locks, struct error *error)
{
    struct stat status;
    file->fd = open(file->path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (file->fd < 0)
        return errno == ENOENT ? 0 : FAIL_ERRNO(error, "cannot open %s", file->path);
    int code = locks ? file_lock_after_predecessor(file->fd, file->path, error) : 0;
    if (code != 0)
        return code;
    if (fstat(file->fd, &status) != 0)
        return FAIL_ERRNO(error, "cannot read %s", file->path);
    file->length = (uint64_t)status.st_size;
    file->on_disk = (uint64_t)status.st_blocks * 512;
    return ssd_ring_file_load(file, error);
}

/* ---- Writing the head ---- */

/* What the head points to reaches the disk before it does. */
static int put_head(struct ssd_ring_file *file, struct ring_head head, uint32_t erasure_count)
{
    union head_page page = {0};
    page.head = head;
    page.head.erasure_count = erasure_count;
    format_seal(&page.head, sizeof page.head, 0);
    int code = ssd_ring_file_sync(file);
    if (code == 0)
        code = file->transfer(file, IO_WRITE, 0, &page, sizeof page);
    return code ? code : ssd_ring_file_sync(file);
}

int ssd_ring_file_store_head(struct ssd_ring_file *file, struct ring_head head)
{
    int code = put_head(file, head, file->stored_era);
    if (code == 0)
        file->head = head;
    return code;
}

/* A page that is written again has the same bytes for the erasures that it had. */
static int put_erasures(struct ssd_ring_file *file, uint64_t offset, uint32_t first, uint32_t end)
{
    int code = 0;
    for (uint64_t at = round_down(first, ERASURES_PER_PAGE); code == 0 && at < end;
         at += ERASURES_PER_PAGE) {
        struct stored_erasure page[ERASURES_PER_PAGE] = {0};
        pthread_mutex_lock(&file->erasures_lock);
        for (uint64_t i = 0; i < MIN(ERASURES_PER_PAGE, end - at); i++) {
            page[i].number = at + i;
            memcpy(&page[i].erasure, &file->erasures.all[at + i], sizeof page->erasure);
            format_seal(&page[i], sizeof *page, file->head.seed);
        }
        pthread_mutex_unlock(&file->erasures_lock);
        code = file->transfer(file, IO_WRITE, offset + at * sizeof *page, page, sizeof page);
    }
    return code;
}

static int store_erasures(struct ssd_ring_file *file, uint32_t era)
{
    int code = put_erasures(file, file->head.layout.erasures_offset, file->stored_era, era);
    if (code == 0 && (code = put_head(file, file->head, era)) == 0)
        file->stored_era = era;
    return code;
}

int ssd_ring_file_store_erasures(struct ssd_ring_file *file, uint32_t era)
{
    return era > file->stored_era ? store_erasures(file, era) : 0;
}

int ssd_ring_file_catch_up(struct ssd_ring_file *file, const struct erasure_list *erasures,
                           int64_t date_ms, struct error *error)
{
    struct ring_head *head = &file->head;
    bool migrates = head->version == 1;
    if (migrates) {
        head->version = SSD_VERSION;
        head->migrated_ms = MAX(date_ms, 1);
        head->v1_era = file->v1_drops.era;
    }
    for (uint32_t i = 0; i < erasures->count; i++) {
        const struct erasure *erasure = &erasures->all[i];
        if (erasure_list_has(&file->erasures, erasure))
            continue;
        if (!erasure_list_add(&file->erasures, erasure))
            return FAIL_MEMORY(error);
        if (erasure->flags & ERASURE_OVERWRITES && !file->is_new)
            head->flags |= RING_OWES_OVERWRITE;
    }
    file->opening_era = file->erasures.count;
    if (!migrates && file->opening_era == file->stored_era)
        return 0;
    return fail(file, store_erasures(file, file->opening_era), "write to", error);
}

/* ---- Laying out ---- */

void ssd_ring_file_format(struct ssd_ring_file *file, uint64_t extent_count, uint64_t seed)
{
    file->head = (struct ring_head){.magic = SSD_MAGIC,
                                    .version = SSD_VERSION,
                                    .seed = seed,
                                    .layout = layout_of_new_ring(extent_count)};
    file->v1_drops.first_era = UINT32_MAX;
}

static int cut(const struct ssd_ring_file *file, uint64_t bytes)
{
    return ftruncate(file->fd, (off_t)bytes) == 0 ? 0 : -errno;
}

static uint64_t length_of(const struct ssd_ring_file *file)
{
    return file->head.layout.erasures_offset + erasures_bytes(file->stored_era);
}

/* Where the file system cannot set space aside, a full disk shows later as failed writes. */
int ssd_ring_file_allocate(struct ssd_ring_file *file)
{
    int code = cut(file, length_of(file));
    if (code == 0 && fallocate(file->fd, 0, 0, (off_t)length_of(file)) != 0 && errno != EOPNOTSUPP)
        code = -errno;
    return code;
}

/* The head goes first, so that a kill leaves an empty file or one that is plainly ours. */
int ssd_ring_file_create(struct ssd_ring_file *file, bool is_sparse, struct error *error)
{
    int code = 0;
    if (file->fd < 0) {
        file->fd = open(file->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (file->fd < 0)
            return FAIL_ERRNO(error, "cannot create %s", file->path);
        if ((code = file_lock_after_predecessor(file->fd, file->path, error)) != 0)
            return code;
    }
    if ((code = cut(file, 0)) != 0 || (code = put_head(file, file->head, 0)) != 0)
        return fail(file, code, "write to", error);
    if ((code = is_sparse ? cut(file, length_of(file)) : ssd_ring_file_allocate(file)) == 0)
        return 0;
    if (cut(file, 0) != 0)
        log_warning("cannot give back the space of %s: %m", file->path);
    return FAIL(error, -code, "cannot set aside %s for %s: %s",
                units_format_size(length_of(file)).text, file->path, strerror(-code));
}

/* The summary of an extent that the old layout lacks is empty. */
static int copy_summaries(struct ssd_ring_file *file, const struct ring_layout *to)
{
    const struct ring_layout *from = &file->head.layout;
    uint64_t shift = layout_place(to, from->data_offset);
    char *chunk = malloc(CHUNK_PAGES * PAGE_BYTES);
    int code = chunk ? 0 : -ENOMEM;
    for (uint64_t place = 0; code == 0 && place < to->extent_count; place += CHUNK_PAGES) {
        uint64_t count = MIN(CHUNK_PAGES, to->extent_count - place);
        uint64_t first = MAX(place, shift), end = MIN(place + count, shift + from->extent_count);
        memset(chunk, 0, count * PAGE_BYTES);
        if (first < end)
            code =
                file->transfer(file, IO_READ, from->summaries_offset + (first - shift) * PAGE_BYTES,
                               chunk + (first - place) * PAGE_BYTES, (end - first) * PAGE_BYTES);
        if (code == 0)
            code = file->transfer(file, IO_WRITE, to->summaries_offset + place * PAGE_BYTES, chunk,
                                  count * PAGE_BYTES);
    }
    free(chunk);
    return code;
}

static int switch_to(struct ssd_ring_file *file, struct ring_layout layout)
{
    struct ring_head head = file->head;
    head.layout = layout;
    int code = copy_summaries(file, &layout);
    if (code == 0)
        code = put_erasures(file, layout.erasures_offset, 0, file->stored_era);
    return code ? code : ssd_ring_file_store_head(file, head);
}

/* Nothing that the present head points to is written over: if need be they go past it first. */
int ssd_ring_file_switch_layout(struct ssd_ring_file *file, struct ring_layout layout)
{
    const struct ring_layout *old = &file->head.layout;
    uint64_t old_first =
        old->summaries_offset > old->data_offset ? old->summaries_offset : old->erasures_offset;
    uint64_t new_end = layout.erasures_offset + erasures_bytes(file->stored_era);
    int code = 0;
    if (layout.summaries_offset < length_of(file) && new_end > old_first) {
        struct ring_layout detour = layout;
        detour.summaries_offset = MAX(length_of(file), new_end);
        detour.erasures_offset = detour.summaries_offset + layout.extent_count * PAGE_BYTES;
        code = switch_to(file, detour);
    }
    if (code == 0)
        code = switch_to(file, layout);
    return code ? code : cut(file, length_of(file));
}

/* ---- O_DIRECT ---- */

/* Some file systems take the flag and then refuse the I/O, so it is tried both ways. */
bool ssd_ring_file_try_direct(int fd)
{
    union head_page page = {0};
    return fcntl(fd, F_SETFL, O_DIRECT) == 0 &&
           pwrite(fd, &page, PAGE_BYTES, PROBE_OFFSET) == PAGE_BYTES &&
           pread(fd, &page, PAGE_BYTES, PROBE_OFFSET) == PAGE_BYTES;
}

void ssd_ring_file_use_direct(struct ssd_ring_file *file)
{
    file->direct = ssd_ring_file_try_direct(file->fd);
    if (file->direct)
        return;
    log_warning("%s goes through the page cache, because O_DIRECT does not work there: %m",
                file->path);
    fcntl(file->fd, F_SETFL, 0);
}
