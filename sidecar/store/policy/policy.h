/*
 * The policy: which block is evicted, which is written to the SSD and when, and which of a peer's
 * blocks is promoted. It is told what happens to blocks, and is asked for victims and for blocks to
 * write. It changes no block's state, pins or pages. For the control thread.
 */
#pragma once

#include "sidecar/store/policy/writes.h"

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

const char *eviction_name(unsigned eviction);

/* Memory that outlives the process, with a slot for what each share has learnt. */
#define LEARNT_SLOTS (1 + MAX_TENANTS)
#define LEARNT_SLOT_BYTES (60 * KIB)

struct learnt_memory {
    void *start; /* NULL if there is none. It is zero at first. */
    bool (*back)(void *context, uint64_t offset, uint64_t bytes);
    void *context;
};

struct policy_config {
    unsigned eviction;
    bool has_ssd;
    struct write_config writes;
    struct learnt_memory learnt;
};

/* The tenants have been added. NULL if memory ran out. */
struct policy *policy_create(struct blocks *blocks, const struct policy_config *config);
void policy_destroy(struct policy *policy);

struct policy_stats {
    uint64_t queued_writes, dropped_writes, skipped_writes, limited_writes;
    uint64_t daily_write_bytes, bytes;
    bool is_flushing; /* so more writes may follow those under way */
};

struct policy_stats policy_stats(const struct policy *policy);

/* ---- What it is told ---- */

struct prompt {
    const struct space *space; /* with its geometry */
    const struct key *keys;
    uint32_t key_count; /* at least 1 */
};

/* Each returns the number of a turn of the namespace's share. They are the policy's clock. */
uint64_t policy_begin_lookup(struct policy *policy, struct prompt prompt);
uint64_t policy_begin_prefetch(struct policy *policy, struct prompt prompt);
uint64_t policy_begin_for_peer(struct policy *policy, const struct space *space);

/* This one may be the turn of the lookup or the chunk before. `parent` may be NULL. */
uint64_t policy_begin_save(struct policy *policy, struct prompt chunk, const struct key *parent);

/* A save that begins with this key continues that turn. */
void policy_expect_save(struct policy *policy, const struct space *space, uint64_t turn,
                        struct key first);

/* Does, when nobody waits, what the next turn would have to begin with. Returns when it is due. */
int64_t policy_learn(struct policy *policy, int64_t now_ns, bool is_copying);

/* A request's way through its blocks. Each is evicted sooner than the one before. */
struct policy_cursor {
    uint64_t turn;
    uint32_t reclaimable; /* the last such block that it used. Pinned, or 0. */
};

/* For a block that was just reserved. Its flags say whether it is read, and from where. */
void policy_admit(struct policy *policy, uint64_t turn, uint32_t id);

/* Makes a pinned block recent, as a save or a read does. It is no hit. */
void policy_touch(struct policy *policy, struct policy_cursor *cursor, uint32_t id);

/*
 * A lookup hits `ids[0]`, and perhaps some of the `count` that follow it in its chain and have its
 * flags. Returns how many were taken.
 */
uint32_t policy_hit(struct policy *policy, struct policy_cursor *cursor, const uint32_t *ids,
                    uint32_t count);

/* The cursor may start zeroed. */
void policy_hit_by_peer(struct policy *policy, struct policy_cursor *cursor, uint32_t id);

void policy_note_published(struct policy *policy, uint32_t id);
void policy_note_dropped(struct policy *policy, uint32_t id);

/* It lost its last pin or child, and is in no list. */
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

/* The conversation's keys so far, from its first. `done` and `turn` start as 0. */
struct hinted {
    const struct space *space;
    const struct key *keys;
    uint32_t key_count, done;
    enum conversation_hint hint;
    uint64_t turn;
};

/* False if the budget ran out first: call it again. It needs no pin. */
bool policy_hint_conversation(struct policy *policy, struct hinted *hinted, int *budget);

/* Another host is giving the block up, so from now on it is this host's own. */
void policy_keep(struct policy *policy, uint32_t id);

/* Queues a published block for the SSD, wherever it came from and whatever it is worth. */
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

/* It counts as saved and evicted at once. */
void policy_note_declined(struct policy *policy, const struct space *space, uint64_t turn,
                          uint32_t group, struct key key);
enum loss policy_recall(const struct policy *policy, const struct space *space, uint32_t group,
                        struct key key);

/* ---- What it is asked ---- */

/* What the eviction policy makes of a block now. Between equals the older is worth less. */
float policy_value(struct policy *policy, uint32_t id);

/* Whether a save's next block is worth less than what it would evict. Then so is the rest. */
bool policy_declines(struct policy *policy, const struct space *space, uint64_t turn,
                     uint32_t pages, int *budget);

/* The next block to evict. 0 if every block is in use, or if the budget ran out first. */
uint32_t policy_victim(struct policy *policy, const struct share *share, int *budget);

/* Likewise, but a reclaimable one or else the one used longest ago, whatever the policy. */
uint32_t policy_oldest(struct policy *policy, const struct share *share, int *budget);
