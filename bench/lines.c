#include "bench/lines.h"

#include <archive.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/util.h"

#define CHUNK_BYTES (64 * KIB)
#define MAX_LINE_BYTES (64 * MIB)

struct lines {
    const char *name;
    line_visitor *visit;
    void *context;
    struct writer line; /* as far as it has been read */
    size_t number;      /* of those before it */
};

const char *lines_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "the standard input" : path;
}

static int add_to_line(struct lines *lines, const char *data, size_t bytes, bool ends,
                       struct error *error)
{
    struct writer *line = &lines->line;
    write_bytes(line, data, bytes);
    if (ends)
        write_bytes(line, "", 1);
    if (line->failed)
        return FAIL_MEMORY(error);
    int code = 0;
    if (line->bytes > MAX_LINE_BYTES)
        code = FAIL(error, E2BIG, "it is longer than 64 MiB; write one request a line");
    else if (ends)
        code = lines->visit(lines->context, line->data, line->bytes - 1, error);
    if (code != 0)
        return FAIL(error, EINVAL, "%s, line %zu: %s", lines->name, lines->number + 1, error->text);
    lines->number += ends;
    line->bytes = ends ? 0 : line->bytes;
    return 0;
}

static int fail_to_read(const struct lines *lines, struct archive *archive, struct error *error)
{
    const char *why = archive_error_string(archive);
    if (archive_errno(archive) == EISDIR)
        return FAIL(error, EISDIR, "%s is a folder; give a file", lines->name);
    return FAIL(error, EIO, "%s is cut short, damaged or unreadable: %s", lines->name,
                why ? why : "it cannot be decompressed");
}

static int read_all(struct lines *lines, struct archive *archive, struct error *error)
{
    char chunk[CHUNK_BYTES];
    la_ssize_t bytes;
    while ((bytes = archive_read_data(archive, chunk, sizeof chunk)) > 0) {
        for (const char *at = chunk, *next; at < chunk + bytes; at = next) {
            const char *end = memchr(at, '\n', (size_t)(chunk + bytes - at));
            next = end ? end + 1 : chunk + bytes;
            int code = add_to_line(lines, at, (size_t)(next - at), end != NULL, error);
            if (code != 0)
                return code;
        }
    }
    if (bytes < 0)
        return fail_to_read(lines, archive, error);
    return lines->line.bytes ? add_to_line(lines, "", 0, true, error) : 0;
}

/* Not every filter of libarchive, since some of them start other programs. */
static int decompress(struct lines *lines, int fd, struct error *error)
{
    struct archive *archive = archive_read_new();
    struct archive_entry *entry;
    if (!archive)
        return FAIL_MEMORY(error);
    archive_read_support_filter_gzip(archive);
    archive_read_support_filter_xz(archive);
    archive_read_support_filter_zstd(archive);
    archive_read_support_filter_bzip2(archive);
    archive_read_support_format_raw(archive);
    archive_read_support_format_empty(archive);
    int status = archive_read_open_fd(archive, fd, CHUNK_BYTES);
    if (status == ARCHIVE_OK)
        status = archive_read_next_header(archive, &entry);
    int code = status == ARCHIVE_OK    ? read_all(lines, archive, error)
               : status == ARCHIVE_EOF ? 0
                                       : fail_to_read(lines, archive, error);
    archive_read_free(archive);
    return code;
}

int lines_read(const char *path, line_visitor *visit, void *context, struct error *error)
{
    int fd = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(error, "cannot open the trace %s", lines_name(path));
    struct lines lines = {lines_name(path), visit, context};
    int code = decompress(&lines, fd, error);
    free(lines.line.data);
    close(fd);
    return code;
}
