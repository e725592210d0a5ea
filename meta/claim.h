/*
 * Which host an address belongs to, when two advertise it. The one whose epoch is alive keeps it,
 * except from itself after a restart. The calls are like those of directory.h.
 */
#pragma once

#include "meta/directory.h"

#define CLAIM_IDS 2

/* Sent and stored as it lies. */
struct claim {
    /* Each stands for something that only one running sidecar can have. Never 0. */
    uint64_t ids[CLAIM_IDS];
    /* Those of a host that had the address first, and may have it back. Or 0. */
    uint64_t yields_to[CLAIM_IDS];
    char host[96]; /* for a person to find it by */
};

_Static_assert(sizeof(struct claim) == 128, "no padding");

/* An epoch that began without a claim has a zeroed one, and gives way to anyone. */
static inline bool claim_gives_way(const struct claim *holder, const struct claim *newcomer)
{
    bool gives_way = holder->ids[0] == 0;
    for (unsigned i = 0; i < CLAIM_IDS; i++)
        gives_way |= newcomer->ids[i] == holder->ids[i] || newcomer->ids[i] == holder->yields_to[i];
    return gives_way;
}

/*
 * As directory_begin_epoch(), unless a live epoch of that address does not give way. Then it sets
 * `holder`, and fails with -EADDRINUSE. A kvring-meta of release 0.1 refuses nobody.
 */
int directory_claim_epoch(struct directory *directory, const struct address *owner,
                          int64_t lifetime_ns, const struct claim *claim, struct claim *holder,
                          int64_t deadline_ns, struct error *error);
