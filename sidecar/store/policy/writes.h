/* The part of the policy that decides what is written to the SSD. For the control thread. */
#pragma once

#include "sidecar/store/blocks/blocks.h"

#define SSD_CLOCK_TICKS 8 /* in the time that the SSD takes to replace all that it holds */
#define REWRITE_AGE_TICKS (SSD_CLOCK_TICKS * 3 / 4)

/* The values of --ssd-write. The first is for options only: whoever reads them settles it. */
#define WRITE_MODE_NAMES "auto|at-once|on-evict"

enum write_mode {
    WRITE_AUTO,
    WRITE_AT_ONCE,
    WRITE_ON_EVICT,
};

struct write_config {
    unsigned mode;
    uint64_t daily_bytes; /* 0 for no limit */
};

/* With the header of its record. */
static inline uint64_t ssd_bytes_of(uint32_t pages)
{
    return (pages + UINT64_C(1)) * PAGE_BYTES;
}

struct policy;

/* So many keys are about to be read or saved, so room for them is written out ahead. */
void policy_expect_keys(struct policy *policy, const struct space *space, uint32_t key_count);

/* Before each round of the calls below. False if the budget ran out first. */
bool policy_prepare_writes(struct policy *policy, uint32_t ssd_clock, int64_t now_ns, int *budget);

/* After a round that left no write under way. False if that has made more work. */
bool policy_note_writes_ended(struct policy *policy, uint32_t ssd_clock);

/*
 * The next block that may need writing, outside the lanes whose bit is set in `busy_lanes`. 0 if
 * there is none, or if the budget ran out first. Each tenant has a lane, and they take turns.
 */
uint32_t policy_next_write(struct policy *policy, uint64_t busy_lanes, int *budget);
uint32_t policy_write_lane(const struct policy *policy, uint32_t id);

/* Takes that block off the queue if it can wait for its eviction. */
bool policy_postpone_write(struct policy *policy, uint32_t id, bool has_unused_room);

struct write_offer {
    uint32_t age_ticks;   /* of a readable copy, or else UINT32_MAX */
    uint32_t clock;       /* of the rings that its tenant writes to */
    bool has_unused_room; /* so the write would push out nothing */
};

/* Takes that block off the queue. True if it is to be written. */
bool policy_decide_write(struct policy *policy, uint32_t id, struct write_offer offer);
void policy_note_write(struct policy *policy, uint32_t id);
void policy_note_failed_write(struct policy *policy, uint32_t id);

/*
 * Queues what only RAM holds, whatever it is worth and whatever the limit. So it does for new
 * blocks, until the SSD has caught up or that time has come.
 */
void policy_flush(struct policy *policy, int64_t until_ns);
