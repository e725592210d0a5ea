/*
 * Request traces: one JSON object a line. docs/sizing.md has both kinds of line.
 *
 * One in Mooncake's format has `input_length` in tokens and `hash_ids`, one id per block of tokens.
 * Engines store only full blocks, so a last id is dropped if its block is not full. One that
 * `ipcctl record` wrote is a lookup, a save, or a count of those that were lost.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "bench/bench.h"
#include "sidecar/sizing/recording.h"

struct trace_request {
    size_t first_id;
    uint32_t id_count;
};

/* A lookup or a save, as the sidecar saw it. */
struct trace_event {
    struct trace_request ids;
    enum traffic_kind kind;
    bool has_parent;      /* a save: it is the id before the first */
    uint32_t saved;       /* a lookup: so many of its ids are saved at once if they miss */
    uint64_t space;       /* its namespace */
    uint64_t block_bytes; /* 0 unless it was recorded */
};

struct trace {
    struct trace_request *requests; /* the lookups, one for each request */
    struct trace_event *events;
    uint64_t *ids;
    size_t request_count, event_count, id_count;
    uint32_t longest; /* of the requests */
    uint64_t lost;
};

/* Reads as lines.h does. Takes a byte-order mark, CRLF and blank lines. An error names the line. */
int trace_read(struct trace *trace, const char *path, uint64_t tokens_per_block,
               struct error *error);

/* The one that the options name. */
void must_read_trace(struct trace *trace, const struct bench_options *options);
void trace_free(struct trace *trace);
