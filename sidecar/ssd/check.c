/* Finding the rings that the flags ask for, and refusing what cannot start. It writes nothing. */
#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <liburing.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"
#include "base/units.h"
#include "sidecar/ssd/ssd.h"

struct folder {
    const char *path;
    char nearest[PATH_MAX];  /* itself, or its parent if it is yet to be made */
    char name[NAME_MAX + 1]; /* within that parent */
    struct stat status;      /* of `nearest` */
    bool is_dead;
};

/* A mistake in the flags stops the start, where a failing disk would not. */
static bool is_mistake(int code)
{
    return code == ENOENT || code == ENOTDIR || code == EACCES || code == ENAMETOOLONG ||
           code == ELOOP || code == EISDIR;
}

/* ---- Folders ---- */

static int look_at(struct folder *folder, struct error *error)
{
    char copy[PATH_MAX];
    text_copy(folder->nearest, sizeof folder->nearest, folder->path);
    if (lstat(folder->path, &folder->status) != 0 && errno == ENOENT) {
        text_copy(copy, sizeof copy, folder->path);
        text_copy(folder->name, sizeof folder->name, basename(copy));
        text_copy(copy, sizeof copy, folder->path);
        text_copy(folder->nearest, sizeof folder->nearest, dirname(copy));
    }
    if (stat(folder->nearest, &folder->status) == 0 && !S_ISDIR(folder->status.st_mode))
        return FAIL(error, ENOTDIR, "--ssd-dir %s is not a folder", folder->path);
    folder->is_dead = access(folder->nearest, W_OK | X_OK) != 0;
    return folder->is_dead && is_mistake(errno)
               ? FAIL_ERRNO(error, "cannot use or create --ssd-dir %s", folder->path)
               : 0;
}

static bool share_a_disk(const struct folder *left, const struct folder *right)
{
    return !left->is_dead && !right->is_dead && left->status.st_dev == right->status.st_dev;
}

static int check_folders(const struct ssd_config *config, struct folder *folders,
                         struct error *error)
{
    for (unsigned i = 0; i < config->directories.count; i++) {
        struct folder *folder = &folders[i];
        folder->path = config->directories.items[i];
        int code = look_at(folder, error);
        if (code != 0)
            return code;
        for (const struct folder *other = folders; other < folder; other++) {
            if (share_a_disk(folder, other) && folder->status.st_ino == other->status.st_ino &&
                strcmp(folder->name, other->name) == 0)
                return FAIL(error, EINVAL, "--ssd-dir %s is given twice", folder->path);
        }
    }
    return 0;
}

/* ---- Rings ---- */

static int add_ring(struct ssd *ssd, const struct folder *folders, struct ring_plan plan,
                    bool locks, struct error *error)
{
    if (ssd->ring_count == MAX_SSD_RINGS)
        return FAIL(error, E2BIG,
                    "each --ssd-dir needs a ring for each --tenant-ssd and one more, and %d is the "
                    "most; give fewer of either",
                    MAX_SSD_RINGS);
    struct ssd_ring *ring = aligned_alloc(alignof(struct ssd_ring), sizeof *ring);
    if (!ring)
        return FAIL_MEMORY(error);
    ssd->rings[ssd->ring_count++] = memset(ring, 0, sizeof *ring);
    ring->events.event_fd = -1;
    ring->plan = plan;
    ssd_ring_file_init(&ring->file, folders[plan.disk].path, *plan.tenant ? plan.tenant : NULL);
    int code = ssd_ring_file_inspect(&ring->file, locks, error);
    if (code == -EADDRINUSE || code == -EMEDIUMTYPE || code == -ENOMEM || is_mistake(-code))
        return code;
    if (code != 0) {
        ring->unusable_because = *error;
        ring->file.is_new = false; /* it may hold anything */
    }
    return 0;
}

static int add_share(struct ssd *ssd, const struct folder *folders, const char *tenant,
                     uint64_t bytes, bool locks, struct error *error)
{
    struct ring_plan plan = {.share = ssd->share_count++, .max_bytes = bytes / ssd->disk_count};
    text_copy(plan.tenant, sizeof plan.tenant, tenant);
    if (plan.max_bytes < MIN_SSD_RING_BYTES)
        return FAIL(error, ERANGE, "--ssd-size must give each --ssd-dir at least %s",
                    units_format_size(MIN_SSD_RING_BYTES).text);
    int code = 0;
    for (; code == 0 && plan.disk < ssd->disk_count; plan.disk++)
        code = add_ring(ssd, folders, plan, locks, error);
    return code;
}

static bool has_share(const struct ssd_config *config, const char *tenant)
{
    for (uint32_t i = 0; i < config->tenant_count; i++) {
        if (config->tenants[i].ssd_bytes && strcmp(config->tenants[i].name, tenant) == 0)
            return true;
    }
    return false;
}

/* The rings of shares that the flags no longer give. Their records move, and then they go. */
static int add_former_shares(struct ssd *ssd, const struct ssd_config *config,
                             const struct folder *folders, uint32_t disk, bool locks,
                             struct error *error)
{
    DIR *listing = opendir(folders[disk].path);
    int code = 0;
    for (struct dirent *found; code == 0 && listing && (found = readdir(listing));) {
        size_t prefix = strlen(RING_FILE_PREFIX), around = prefix + strlen("." RING_FILE_SUFFIX);
        size_t length = strlen(found->d_name);
        struct ring_plan plan = {.disk = disk, .share = FORMER_SSD_SHARE};
        if (length <= around || length - around >= sizeof plan.tenant ||
            strncmp(found->d_name, RING_FILE_PREFIX, prefix) != 0 ||
            !text_ends_with(found->d_name, "." RING_FILE_SUFFIX))
            continue;
        memcpy(plan.tenant, found->d_name + prefix, length - around);
        if (!has_share(config, plan.tenant))
            code = add_ring(ssd, folders, plan, locks, error);
    }
    if (listing)
        closedir(listing);
    return code;
}

static int find_rings(struct ssd *ssd, const struct ssd_config *config,
                      const struct folder *folders, bool locks, struct error *error)
{
    uint64_t common_bytes = config->bytes;
    for (uint32_t i = 0; i < config->tenant_count; i++)
        common_bytes -= config->tenants[i].ssd_bytes;
    int code = add_share(ssd, folders, "", common_bytes, locks, error);
    for (const struct tenant_config *tenant = config->tenants;
         code == 0 && tenant < config->tenants + config->tenant_count; tenant++) {
        if (tenant->ssd_bytes)
            code = add_share(ssd, folders, tenant->name, tenant->ssd_bytes, locks, error);
    }
    for (uint32_t disk = 0; code == 0 && disk < ssd->disk_count; disk++)
        code = add_former_shares(ssd, config, folders, disk, locks, error);
    return code;
}

/* ---- Room ---- */

static uint64_t planned_bytes(const struct ssd_ring *ring)
{
    const struct ssd_ring_file *file = &ring->file;
    uint64_t max_bytes = ring->plan.max_bytes;
    if (max_bytes == 0)
        return 0;
    return file->is_new
               ? layout_of_new_ring(format_extents_within(max_bytes)).erasures_offset
               : layout_within(&file->head.layout, max_bytes, file->erasures.count).erasures_offset;
}

/* A ring whose summaries lie before its records copies them past its end before it can shrink. */
static uint64_t scratch_bytes(const struct ssd_ring *ring)
{
    const struct ring_layout *layout = &ring->file.head.layout;
    bool copies = !ring->file.is_new && ring->plan.max_bytes &&
                  planned_bytes(ring) < layout->erasures_offset &&
                  layout->data_offset >= HEAD_BYTES + SSD_EXTENT_BYTES;
    return copies ? 2 * layout->extent_count * PAGE_BYTES : 0;
}

static int check_room(const struct ssd *ssd, const struct ssd_config *config,
                      const struct folder *folders, const struct folder *folder,
                      struct error *error)
{
    struct statvfs disk;
    uint64_t wanted = 0, held = 0, scratch = 0;
    /* A file system that gives no size is taken at its word when it is written to. */
    if (folder->is_dead || statvfs(folder->nearest, &disk) != 0 || disk.f_blocks == 0)
        return 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        const struct ssd_ring *ring = ssd->rings[i];
        if (share_a_disk(folder, &folders[ring->plan.disk]) && !*ring->unusable_because.text) {
            wanted += planned_bytes(ring);
            held += ring->file.on_disk;
            scratch += scratch_bytes(ring);
        }
    }
    uint64_t room = held + (uint64_t)disk.f_bavail * disk.f_frsize;
    if (scratch)
        wanted = MAX(wanted, held + scratch);
    if (wanted <= room)
        return 0;
    return FAIL(error, ENOSPC,
                "--ssd-size %s needs %s on the disk of %s, which has room for %s; lower "
                "--ssd-size or free some space. Nothing was changed",
                units_format_size(config->bytes).text, units_format_size(wanted).text, folder->path,
                units_format_size(room).text);
}

static int check_io(const struct ssd_config *config, struct error *error)
{
    struct io_uring uring;
    if (config->io != SSD_IO_URING)
        return 0;
    int code = io_uring_queue_init(1, &uring, 0);
    if (code != 0)
        return FAIL(error, ENOTSUP,
                    "io_uring cannot be set up: %s; allow it in the seccomp profile, or use "
                    "--ssd-io auto",
                    strerror(-code));
    io_uring_queue_exit(&uring);
    return 0;
}

/* ---- The whole ---- */

static int survey(struct ssd *ssd, const struct ssd_config *config, bool locks, struct error *error)
{
    *ssd = (struct ssd){.disk_count = config->directories.count};
    if (ssd->disk_count == 0)
        return 0;
    struct folder *folders = calloc(ssd->disk_count, sizeof *folders);
    int code = folders ? check_folders(config, folders, error) : FAIL_MEMORY(error);
    if (code == 0)
        code = find_rings(ssd, config, folders, locks, error);
    for (uint32_t disk = 0; code == 0 && disk < ssd->disk_count; disk++)
        code = check_room(ssd, config, folders, &folders[disk], error);
    free(folders);
    return code ? code : check_io(config, error);
}

static int add_erasures(const struct ssd_ring *ring, struct erasure_list *erasures,
                        struct error *error)
{
    const struct erasure_list *own = &ring->file.erasures;
    for (uint32_t i = 0; i < own->count; i++) {
        if (erasure_is_sound(&own->all[i]) && !erasure_list_has(erasures, &own->all[i]) &&
            !erasure_list_add(erasures, &own->all[i]))
            return FAIL_MEMORY(error);
    }
    return 0;
}

int ssd_check(struct ssd *ssd, const struct ssd_config *config, struct erasure_list *erasures,
              struct error *error)
{
    int code = survey(ssd, config, true, error);
    for (uint32_t i = 0; code == 0 && i < ssd->ring_count; i++)
        code = add_erasures(ssd->rings[i], erasures, error);
    if (code != 0)
        ssd_close(ssd);
    return code;
}

int ssd_check_beside(const struct ssd_config *config, struct error *error)
{
    struct ssd *ssd = malloc(sizeof *ssd);
    if (!ssd)
        return FAIL_MEMORY(error);
    int code = survey(ssd, config, false, error);
    for (uint32_t i = 0; code == 0 && i < ssd->ring_count; i++) {
        if (*ssd->rings[i]->unusable_because.text)
            code = FAIL(error, EIO, "%s", ssd->rings[i]->unusable_because.text);
    }
    ssd_close(ssd);
    free(ssd);
    return code;
}
