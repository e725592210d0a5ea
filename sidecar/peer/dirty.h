/*
 * The blocks whose directory entries may be out of date. Any thread marks, without a lock or a
 * wait, and one thread takes. It is bounded: a mark that finds no room leaves a gap, which the
 * taker sees.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/util.h"
#include "meta/directory.h"

#define DIRTY_MARKS (1U << 18)

struct dirty {
    alignas(CACHE_LINE_BYTES) _Atomic uint64_t marked;
    alignas(CACHE_LINE_BYTES) _Atomic uint64_t taken;
    _Atomic bool has_gap;
    struct dirty_mark *marks;
};

bool dirty_init(struct dirty *dirty);
void dirty_free(struct dirty *dirty);

/* The marks go all round the ring in time, and those who mark should not take its page faults. */
void dirty_prefault(struct dirty *dirty);

void dirty_mark(struct dirty *dirty, const struct block_name *name);

/* Oldest first, with their names filled in. */
uint32_t dirty_take(struct dirty *dirty, struct directory_update *updates, uint32_t most);

static inline uint64_t dirty_count(const struct dirty *dirty)
{
    uint64_t taken = dirty->taken;
    return dirty->marked - taken;
}
