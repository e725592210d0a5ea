/*
 * A recording turns traffic into the lines of a trace; docs/sizing.md has their format. One thread
 * opens, reads and closes it, and lends its queue to the tap meanwhile.
 */
#pragma once

#include "base/bytes.h"
#include "sidecar/sizing/traffic.h"

#define TRACE_VERSION 1
#define RECORDING_SECRET_BYTES 16

struct recording {
    struct traffic_queue queue;
    int64_t began_ns;
    uint64_t max_lookups;
    uint64_t lookups, saves, lost; /* in its lines so far */
    uint8_t secret[RECORDING_SECRET_BYTES];
    uint64_t ids[MAX_KEYS];
};

/* With a `max_lookups` of 0 it has no end. */
int recording_open(struct recording **recording, uint64_t max_lookups, struct error *error);
void recording_close(struct recording *recording);

/* Appends lines until there are about `bytes`. False if it ran out of events, or has ended. */
bool recording_read(struct recording *recording, struct writer *lines, size_t bytes);

static inline bool recording_has_ended(const struct recording *recording)
{
    return recording->max_lookups && recording->lookups == recording->max_lookups;
}
