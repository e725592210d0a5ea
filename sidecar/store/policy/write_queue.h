/* The state of the policy's write side, for the files of this folder. */
#pragma once

#include "sidecar/store/policy/write_limit.h"
#include "sidecar/store/policy/writes.h"

enum write_verdict {
    WRITE_WANTED,
    WRITE_NEEDLESS, /* the SSD has it */
    WRITE_UNLIKELY,
    WRITE_LIMITED,
};

/* A tenant's view of the rings that it writes to. */
struct ssd_outlook {
    uint32_t clock;
    uint64_t ticked_at, turns_per_tick;
    float price; /* the chance of a hit that a write pushes out */
    /* The last choice. It holds for the blocks like it. */
    uint64_t turn, decided_at;
    uint32_t age_ticks;
    enum write_verdict verdict;
    float gain, loss;
};

struct write_queue {
    uint32_t *ids; /* NULL without an SSD */
    struct write_lane {
        uint32_t first, length;
        struct ssd_outlook outlook;
    } lanes[MAX_TENANTS];
    uint32_t length;        /* of them all */
    uint32_t lane, written; /* whose turn it is, and the blocks that it has had */
    uint32_t ssd_clock;
    uint32_t sweep_from; /* the slots from here down have yet to be looked at */
    struct flush {
        unsigned sweeps;             /* 0 unless one is under way */
        uint32_t began_at, swept_at; /* by the SSD's clock */
        int64_t until_ns;
    } flush;
    uint32_t last_share; /* that chose its next victims */
    bool is_on_evict;
    bool may_choose; /* the next victims, since a share has changed */
    struct write_limit limit;
    uint64_t queued, dropped, skipped, limited;
};

bool write_queue_init(struct write_queue *queue, struct write_config config);
void write_queue_free(struct write_queue *queue);
