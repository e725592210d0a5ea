/*
 * The policy: which block is evicted, which is written to the SSD and when, and which of a peer's
 * blocks is promoted. It is told what happens to blocks, and is asked for victims and for blocks to
 * write. It changes no block's state, pins or pages. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/blocks.h"

/* The values of --eviction. Each is a file that defines `NAME_eviction`; see eviction.h. */
#define EVICTIONS(X) X(lru) X(reuse)
#define DEFAULT_EVICTION "reuse"

#define EVICTION_CHOICE(name) "|" #name
#define EVICTION_NAMES (&EVICTIONS(EVICTION_CHOICE)[1])

enum eviction_number {
#define X(name) EVICTION_##name,
    EVICTIONS(X)
#undef X
};

#define SSD_CLOCK_TICKS 8 /* in the time that the SSD takes to replace all that it holds */
#define REWRITE_AGE_TICKS (SSD_CLOCK_TICKS * 3 / 4)

const char *eviction_name(unsigned eviction);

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

struct policy;

/* The tenants have been added. NULL if memory ran out. */
struct policy *policy_create(struct blocks *blocks, unsigned eviction, bool has_ssd);
void policy_destroy(struct policy *policy);

struct policy_stats {
    uint64_t queued_writes, dropped_writes, bytes;
};

struct policy_stats policy_stats(const struct policy *policy);

/* ---- What it is told ---- */

/* A request's way through its blocks. Each is less recent than the one before. */
struct policy_cursor {
    uint64_t began_at;
    uint32_t previous[2]; /* the block used last, and the reclaimable one. Pinned, or 0. */
};

/* A save or a lookup begins. They are the policy's clock. */
struct policy_cursor policy_begin_request(struct policy *policy);

struct admission {
    uint32_t before;    /* of a save: the block that it follows, or 0 */
    uint32_t keys_left; /* of a save: with this one's */
};

/* For a block that was just reserved. Its flags say whether it is read, and from where. */
void policy_admit(struct policy *policy, uint32_t id, struct admission admission);

/* Makes a pinned block recent, as a save or a read does. It is no hit. */
void policy_touch(struct policy *policy, struct policy_cursor *cursor, uint32_t id);

/*
 * A lookup hits `ids[0]`, and perhaps some of the `count` that follow it in its chain and have its
 * flags. Returns how many were taken.
 */
uint32_t policy_hit(struct policy *policy, struct policy_cursor *cursor, const uint32_t *ids,
                    uint32_t count);
void policy_hit_by_peer(struct policy *policy, struct policy_cursor *cursor, uint32_t id);

void policy_note_published(struct policy *policy, uint32_t id);
void policy_note_dropped(struct policy *policy, uint32_t id);

/* It lost its last pin or child, and is in no recency list. */
void policy_note_idle(struct policy *policy, uint32_t id);

/* A block from the pool file. They are first all noted, then all listed, the oldest first. */
void policy_note_restored(struct policy *policy, uint32_t id);
void policy_list_restored(struct policy *policy, uint32_t id);

/* The restore has ended, and the SSD may lack any of its blocks. */
void policy_note_all_restored(struct policy *policy);

/* A block from the pool file has passed its checksum, so it can now be written. */
void policy_note_verified(struct policy *policy, uint32_t id);

/* Other hosts hold the block too. False if that changes nothing. */
bool policy_hint_reclaimable(struct policy *policy, uint32_t id);

/* Whether no engine will enter the block's namespace again. */
void policy_hint_dead(struct policy *policy, uint32_t id, bool is_dead);

enum conversation_hint {
    HINT_SOON, /* its next request is about to come */
    HINT_OVER,
    HINT_TOOL_CALL, /* why its last answer ended */
    HINT_END_OF_TURN,
};

/* The conversation's keys so far, from its first. `done` starts as 0. */
struct hinted {
    const struct space *space;
    const struct key *keys;
    uint32_t key_count, done;
    enum conversation_hint hint;
};

/* False if the budget ran out first: call it again. It needs no pin. */
bool policy_hint_conversation(struct policy *policy, struct hinted *hinted, int *budget);

/* Another host is giving the block up, so from now on it is this host's own. */
void policy_keep(struct policy *policy, uint32_t id);

/* Queues a published block for the SSD like a new one, wherever it came from. */
void policy_request_write(struct policy *policy, uint32_t id);

/* ---- What it remembers of blocks that are not in RAM ---- */

enum loss {
    LOSS_EVICTED,
    LOSS_EXPIRED, /* a shard never came */
    LOSS_NO_ROOM, /* it was never stored */
    LOSS_DROPPED,
    LOSS_UNKNOWN,
};

void policy_note_loss(struct policy *policy, uint32_t id, enum loss loss);
void policy_note_no_room(struct policy *policy, const struct space *space, uint32_t group,
                         struct key key);
enum loss policy_recall(const struct policy *policy, const struct space *space, uint32_t group,
                        struct key key);

/* ---- What it is asked ---- */

/* What the eviction policy makes of a block now. Between equals the older is worth less. */
float policy_value(struct policy *policy, uint32_t id);

/* The next block to evict. 0 if every block is in use, or if the budget ran out first. */
uint32_t policy_victim(struct policy *policy, const struct share *share, int *budget);

/* Likewise, but a reclaimable one or else the one used longest ago, whatever the policy. */
uint32_t policy_oldest(struct policy *policy, const struct share *share, int *budget);

/*
 * The next block that may need writing, outside the lanes whose bit is set in `busy_lanes`. 0 if
 * there is none, or if the budget ran out first. Each tenant has a lane, and they take turns.
 */
uint32_t policy_next_write(struct policy *policy, uint32_t ssd_clock, uint64_t busy_lanes,
                           int *budget);
uint32_t policy_write_lane(const struct policy *policy, uint32_t id);

/* Takes that block off the queue. `age_ticks` is that of a readable copy, or else UINT32_MAX. */
bool policy_decide_write(struct policy *policy, uint32_t id, uint32_t age_ticks);
void policy_note_failed_write(struct policy *policy, uint32_t id);
