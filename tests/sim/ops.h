/* The operations of simulated engines, and the checks that are made around their steps. */
#pragma once

#include "tests/sim/sim.h"

#define WHOLE_BUDGET 4096

enum op_kind {
    PROBE,
    PREFETCH,
    LOOKUP,
    LOAD,
    SAVE,
    RELEASE,
};

/* Keys `first` to `end - 1` of a chain, for one model. */
struct question {
    enum op_kind kind;
    uint32_t model, chain, first, end, shard;
    uint64_t lease;
    int64_t looked_up_ns;   /* of a load: when its lookup began */
    struct hint_terms hint; /* a prefetch with these is a hint */
    bool names_parent, is_ram_only;
    bool has_deadline, is_cancelled; /* if so, then at these times */
    int64_t deadline_ns, cancel_ns;
    void (*ended)(struct host *host, const struct op *op); /* may be NULL */
    struct request *answer;                                /* gets a copy at the end; may be NULL */
};

/* A search's wait for one turn at one holder. */
struct queue_wait {
    const struct holder *holder; /* NULL if it does not wait */
    uint32_t position, group;
    int64_t remote_deadline_ns;
    uint32_t place;                /* in its tenant's queue, from 1, when the wait began */
    uint32_t batches[TENANTS + 1]; /* sent since then for each tenant, and for peers */
};

struct op {
    struct sim_event event;
    TAILQ_ENTRY(op) link;
    struct question asked;
    bool is_waiting;
    uint32_t steps, batches;
    int64_t first_batch_ns;
    /* As of its first step. */
    int64_t began_ns;
    uint32_t ram_hit;     /* search */
    uint32_t save_number; /* save */
    struct erased erased; /* load */

    struct queue_wait wait;
    struct key parent, keys[CHAIN_KEYS];
    uint32_t blocks[GROUPS * CHAIN_KEYS];
    struct request request;
    unsigned char *annexes;
    uint32_t annex_ends[CHAIN_KEYS];
};

static inline bool op_searches(const struct op *op)
{
    return op->asked.kind <= LOOKUP;
}

/* ---- ops.c ---- */

/* It is freed when it has ended. */
struct op *op_begin(struct host *host, struct question asked);

/* ---- copier.c ---- */

/* Moves the request's transfer some time later, sets its outcome, and has the op step again. */
void copier_submit(struct op *op);

/* ---- searches.c ---- */

/* One step of a probe, a prefetch or a lookup. */
enum step search_step(struct host *host, struct op *op, int budget);

/* The hit that a host could give from these tiers, worked out without the store's hit rule. */
uint32_t search_expected_hit(const struct host *host, const struct question *asked, uint8_t tiers);
