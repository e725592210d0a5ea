#include "sidecar/erase/log.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "base/xxh3.h"

#define LOG_MAGIC "kvring-erasures"
#define LOG_VERSION 1
#define KIND_OVERWRITTEN 0 /* no erasure: all overwriting before this entry is done */

struct log_head {
    char magic[16];
    uint64_t version;
};

struct log_entry {
    uint64_t checksum;
    struct erasure erasure;
};

static uint64_t checksum_of(const struct erasure *erasure)
{
    return XXH3_64bits(erasure, sizeof *erasure);
}

static int read_head(const struct erasure_log *log, FILE *file, struct error *error)
{
    struct log_head head = {0};
    if (fread(&head, 1, sizeof head, file) == 0)
        return ferror(file) ? FAIL_ERRNO(error, "cannot read %s", log->path) : 0;
    if (memcmp(head.magic, LOG_MAGIC, sizeof head.magic) != 0)
        return FAIL(error, EINVAL,
                    "--erasure-log %s is not a log of erasures, and was left as it is; choose "
                    "another path",
                    log->path);
    if (head.version != LOG_VERSION)
        return FAIL(error, EINVAL,
                    "--erasure-log %s has format version %llu, and this kvringd reads version %d; "
                    "run the release that wrote it",
                    log->path, (unsigned long long)head.version, LOG_VERSION);
    return 0;
}

static int read_entries(struct erasure_log *log, FILE *file, struct erasure_list *list,
                        struct error *error)
{
    uint32_t damaged = 0;
    uint64_t bytes = sizeof(struct log_head);
    for (struct log_entry entry; fread(&entry, sizeof entry, 1, file) == 1; bytes += sizeof entry) {
        bool is_whole = entry.checksum == checksum_of(&entry.erasure);
        if (is_whole && entry.erasure.kind == KIND_OVERWRITTEN)
            log->overwritten = list->count;
        else if (!is_whole || !erasure_is_sound(&entry.erasure))
            damaged++;
        else if (!erasure_list_has(list, &entry.erasure) && !erasure_list_add(list, &entry.erasure))
            return FAIL_MEMORY(error);
    }
    if (ferror(file))
        return FAIL_ERRNO(error, "cannot read %s", log->path);
    if (damaged)
        log_warning("%s has %u damaged entries. Unless an SSD ring or another host knows those "
                    "erasures, repeat them",
                    log->path, damaged);
    log->count = list->count;
    log->bytes = damaged ? 0 : bytes;
    return 0;
}

int erasure_log_read(struct erasure_log *log, const char *path, struct erasure_list *list,
                     struct error *error)
{
    *log = (struct erasure_log){0};
    text_copy(log->path, sizeof log->path, path);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? 0 : FAIL_ERRNO(error, "cannot read --erasure-log %s", path);
    int code = read_head(log, file, error);
    if (code == 0)
        code = read_entries(log, file, list, error);
    fclose(file);
    return code;
}

static void put_entry(FILE *file, const struct erasure *erasure)
{
    fwrite(&(struct log_entry){checksum_of(erasure), *erasure}, sizeof(struct log_entry), 1, file);
}

/* Closes `fd`, whose file has `first` erasures. Gives its new size, or 0 with errno. */
static uint64_t append(int fd, const struct erasure *all, uint32_t first, uint32_t count,
                       uint32_t overwritten)
{
    FILE *file = fd < 0 ? NULL : fdopen(fd, "a");
    if (!file)
        return 0;
    if (lseek(fd, 0, SEEK_END) == 0)
        fwrite(&(struct log_head){LOG_MAGIC, LOG_VERSION}, sizeof(struct log_head), 1, file);
    for (uint32_t i = first; i <= count; i++) {
        if (overwritten && i == overwritten)
            put_entry(file, &(struct erasure){.kind = KIND_OVERWRITTEN});
        if (i < count)
            put_entry(file, &all[i]);
    }
    off_t bytes =
        fflush(file) == 0 && !ferror(file) && fdatasync(fd) == 0 ? lseek(fd, 0, SEEK_END) : 0;
    int reason = errno;
    fclose(file);
    errno = reason;
    return (uint64_t)MAX(bytes, 0);
}

static bool sync_folder(const char *path)
{
    char copy[PATH_MAX];
    text_copy(copy, sizeof copy, path);
    int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_synced = fd >= 0 && fsync(fd) == 0;
    if (fd >= 0)
        close(fd);
    return is_synced;
}

static uint64_t replace(const struct erasure_log *log, const struct erasure *all, uint32_t count,
                        uint32_t overwritten)
{
    char draft[PATH_MAX + sizeof ".new"];
    snprintf(draft, sizeof draft, "%s.new", log->path);
    int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600);
    uint64_t bytes = append(fd, all, 0, count, overwritten);
    return bytes && rename(draft, log->path) == 0 && sync_folder(log->path) ? bytes : 0;
}

int erasure_log_write(struct erasure_log *log, const struct erasure *all, uint32_t count,
                      uint32_t overwritten, struct error *error)
{
    struct stat status;
    bool is_intact =
        log->bytes && stat(log->path, &status) == 0 && (uint64_t)status.st_size == log->bytes;
    bool has_news = overwritten > log->overwritten;
    if (count == 0 || (is_intact && count == log->count && !has_news))
        return 0;
    log->bytes = is_intact && (!has_news || overwritten >= log->count)
                     ? append(open(log->path, O_WRONLY | O_CLOEXEC), all, log->count, count,
                              has_news ? overwritten : 0)
                     : replace(log, all, count, overwritten);
    if (!log->bytes)
        return FAIL_ERRNO(error, "cannot write --erasure-log %s", log->path);
    log->count = count;
    log->overwritten = overwritten;
    return 0;
}
