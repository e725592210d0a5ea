/*
 * The baseline of a fetch: the same bytes from another process, over one blocking loopback
 * connection, with no frames and no checksum. For one thread; a failure ends the program.
 */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#define BARE_TLS_SUITE "TLS_AES_128_GCM_SHA256" /* as between hosts */

enum stream_kind {
    STREAM_PLAIN,
    STREAM_TLS,
    STREAM_KINDS,
};

struct bare_stream {
    int fd;
    struct ssl_st *tls; /* NULL for a plain one */
    pid_t sender;
    uint64_t bytes;
};

/* `source` is shared memory, which a child of this process sends. */
struct bare_stream bare_stream_open(enum stream_kind kind, const char *source, uint64_t bytes);
void bare_stream_copy(const struct bare_stream *stream, char *target);
void bare_stream_close(struct bare_stream *stream);
