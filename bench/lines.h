/* The lines of a file or a pipe, which may be compressed with gzip, xz, zstd or bzip2. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* The line has its line end, if any, and is followed by a zero byte. */
typedef int line_visitor(void *context, const char *line, size_t bytes, struct error *error);

/* A `path` of "-" is the standard input. It ends at a visitor's error, and names that line. */
int lines_read(const char *path, line_visitor *visit, void *context, struct error *error);

/* What to call that input in a message. */
const char *lines_name(const char *path);
