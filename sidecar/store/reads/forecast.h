/*
 * When a holder should have delivered a read, by what it has lately delivered and by what it has
 * been given. It changes nothing. For the control thread.
 */
#pragma once

#include "sidecar/store/reads/source.h"

struct reads;

enum read_priority {
    READ_AWAITED, /* by a lookup or a peer */
    READ_AHEAD,   /* a prefetch */
};

/* What somebody would read from one holder. */
struct demand {
    uint64_t pages[READ_PATHS];
    enum read_path path; /* of the block that is waited for */
    enum read_priority priority;
    uint64_t queued_pages; /* if it is among those that wait there already: its pages_left */
};

static inline enum read_path forecast_path(const struct holder *holder, uint32_t tier)
{
    return holder->source->is_remote && tier == ON_SSD ? PATH_BEHIND : PATH_DIRECT;
}

struct read_speed forecast_speed(const struct reads *reads, const struct holder *holder,
                                 enum read_path path);

/* For so many pages, if the holder had nothing else to do. */
int64_t forecast_idle_ns(const struct reads *reads, const struct holder *holder,
                         enum read_path path, uint64_t pages);

/* For what is in flight there. */
int64_t forecast_in_flight_ns(const struct reads *reads, const struct holder *holder,
                              enum read_path path);

/* Behind what is in flight, and in turn with the streams that wait. */
int64_t forecast_ns(const struct reads *reads, const struct holder *holder,
                    const struct demand *demand);
