/*
 * How long operations took: always as histograms, and one by one while `ipcctl trace` follows
 * them. For the control thread, but any thread may write a histogram out. Starts zeroed.
 */
#pragma once

#include <stdbool.h>

#include "base/metrics.h"
#include "shmipc/protocol.h"

#define JOURNAL_ENTRIES 8192

struct journal_entry {
    int64_t began_ns, copy_began_ns, ended_ns; /* the second is 0 if it moved no byte */
    uint64_t client, bytes;
    uint32_t tenant, opcode, keys;
    struct completion completion;
    char instance[40]; /* its beginning */
};

struct journal {
    struct histogram latencies[OP_COUNT];
    int64_t followed_until_ns;
    struct journal_entry *entries; /* circular; NULL until it is first followed */
    uint64_t written;
};

static inline bool journal_is_followed(const struct journal *journal, int64_t now_ns)
{
    return now_ns < journal->followed_until_ns;
}

/* Only while it is followed. */
void journal_add(struct journal *journal, const struct journal_entry *entry);

struct journal_reading {
    uint32_t viewer;
    int64_t after_ns; /* 0 begins to follow. On return, the value for the next reading. */
    uint32_t count;
    bool has_gap;
    struct journal_entry entries[JOURNAL_ENTRIES];
};

/* False if memory ran out. */
bool journal_read(struct journal *journal, struct journal_reading *reading);
void journal_free(struct journal *journal);
