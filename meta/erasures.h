/*
 * The directory's list of erasures, and each host's report of how far it has followed that list.
 * The list only grows, until the directory loses it or its end. docs/directory.md has the rules.
 * The calls are like those of directory.h, and need no epoch. A kvring-meta of release 0.1 gives
 * -EOPNOTSUPP.
 */
#pragma once

#include "base/bytes.h"
#include "base/clock.h"
#include "meta/directory.h"

#define DIRECTORY_ERASURES 128 /* in one call, each way */
#define FORGET_HOST_MS (30 * 24 * 60 * MINUTE / MILLISECOND)

/* The directory reads only the id. */
struct directory_erasure {
    uint8_t id[16];
    uint8_t body[88];
};

/* The first `count` erasures of one particular list. Zeroed, it is the start of every list. */
struct list_place {
    uint64_t count;
    uint64_t mark; /* random; no list with other erasures up to there has it there */
};

#define HOST_IS_CAUGHT_UP 1U /* it holds no block from before its start that it has not checked */
#define HOST_IS_REFILLING 2U /* it may know erasures that the list lacks and this call omits */
#define HOST_HAS_STOPPED 4U
#define HOST_IS_GONE 8U /* for good, so the directory forgets it */
#define HOST_FLAGS 15U

struct host_report {
    struct address name;    /* the same after a restart */
    struct address address; /* empty if it does not listen */
    uint32_t flags;
    uint32_t lifetime_ms; /* it is down after so long a silence */
    uint32_t confirmed;   /* so many of the list's first erasures */
    uint32_t failed;      /* if that is more, `problem` says why those are not confirmed */
    char problem[240];
    uint64_t silent_ms; /* set by the directory */
};

struct check_in {
    struct list_place place; /* how far the host has read */
    struct host_report report;
    uint32_t count;
    struct directory_erasure erasures[DIRECTORY_ERASURES]; /* appended, unless they are listed */
};

struct list_state {
    bool is_lost;      /* the list has no such place; then nothing else was done or is set */
    uint64_t quiet_ms; /* since the directory last had reason to think that it lacks erasures */
};

struct list_news {
    struct list_state state;
    bool was_caught_up; /* a host of this name said so, within that quiet time */
    bool has_more;
    struct list_place place; /* after these */
    uint32_t count;
    struct directory_erasure erasures[DIRECTORY_ERASURES];
};

/* One atomic step: keeps the report, appends the erasures, and reads on from the place. */
int directory_check_in(struct directory *directory, const struct check_in *check_in,
                       struct list_news *news, int64_t deadline_ns, struct error *error);

/* Sorted by name. They count in the list that has `place`. The caller frees `reports`. */
int directory_list_reports(struct directory *directory, struct list_place place,
                           struct list_state *state, struct host_report **reports, uint32_t *count,
                           int64_t deadline_ns, struct error *error);

/* ---- For the back ends: a report's bytes, without `silent_ms` ---- */

void host_report_write(struct writer *writer, const struct host_report *report);

/* A report that is not sound fails the reader. */
void host_report_read(struct reader *reader, struct host_report *report);
