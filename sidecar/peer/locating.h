/*
 * The questions that locate one query's blocks, and what their plans make of it. It does no I/O:
 * whoever has the query puts each question to the directory, one at a time.
 */
#pragma once

#include "meta/plan.h"
#include "sidecar/store/store.h"

/* What the host knows of its peers. Any thread may call these. */
struct known_owners {
    /* The owner's number among the query's holders, or 0 if it cannot have one. */
    uint8_t (*add)(struct known_owners *owners, struct source_query *query,
                   const struct address *address);
    const struct address *(*address_of)(const struct holder *holder);
    /* Those that are silent or down. Returns how many. */
    uint32_t (*to_exclude)(struct known_owners *owners, struct address *excluded, uint32_t most);
};

struct locating;

/* `self` is empty for a host that is not in the directory. NULL without memory. */
struct locating *locating_begin(struct source_query *query, struct known_owners *owners,
                                const struct address *self, uint8_t peer_tiers);

/*
 * NULL when there is nothing more to ask, or the query's time is up. Until locating_take_plan(),
 * the question stays valid, and another call gives it again.
 */
const struct plan_question *locating_question(struct locating *locating, int64_t now_ns);
void locating_take_plan(struct locating *locating, const struct plan *plan);

/* At any point: the query keeps what was located until then. NULL is ignored. */
void locating_end(struct locating *locating);
