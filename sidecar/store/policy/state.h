/* The policy's state, for the files of this folder. */
#pragma once

#include "sidecar/store/policy/history.h"
#include "sidecar/store/policy/policy.h"
#include "sidecar/store/policy/timeline.h"
#include "sidecar/store/policy/write_queue.h"

#define EXPECTED_SETS 512
#define EXPECTED_WAYS 4

/* What a share has learnt. docs/format-pool.md describes it. */
struct learnt {
    char share[TENANT_NAME_BYTES]; /* its tenant's name, or none for the common one */
    char eviction[16];
    uint32_t state_version;
    uint32_t returns; /* that it has learnt from, up to TRUSTED_RETURNS */
    uint64_t state[];
};

struct share_policy {
    const struct share *share;
    struct timeline line;
    struct history history;
    struct learnt *learnt;
    bool is_on_file;                    /* that is */
    uint64_t admitted_pages, missed_at; /* the last turn with a new block */
    uint64_t expected_pages; /* that searches have found missing, and that have yet to come */

    /* LRU would hold the waiting pages of the turns from this one on. */
    uint64_t lru_oldest, lru_pages;
    int64_t lead; /* over LRU, in hits; see turns.c */

    /* The turn that a save belongs to, by what the save will show. */
    struct expected_save {
        uint32_t mark, turn;
    } expected_saves[EXPECTED_SETS][EXPECTED_WAYS];
    uint64_t winner, loser; /* the turns of the last save and victim that were compared */
    /* The last value that was worked out for each age. */
    struct valuation {
        uint64_t until;
        struct worth worth;
        struct reuse_class reuse_class;
    } valuations[AGE_STEPS];
};

struct policy {
    struct blocks *blocks;
    const struct eviction *eviction;
    struct write_queue writes;
    struct share_policy *latest; /* that began a turn, and has yet to learn from that */
    int64_t learning_due_ns;
    /* Each namespace's last hit or new block, in its share's `admitted_pages`. */
    uint64_t active_at[MAX_NAMESPACES];
    struct share_policy shares[];
};

static inline struct share_policy *share_policy_of(struct policy *policy, const struct block *block)
{
    return &policy->shares[space_of(policy->blocks, block)->share->number];
}

/* The turns in which LRU would replace all that the share holds. */
static inline uint64_t turnover_of(const struct share_policy *share)
{
    return share->line.now - share->lru_oldest;
}

/* ---- policy.c ---- */

/* NULL unless the block is remembered as evicted. */
struct history_entry *recall_evicted(const struct policy *policy, const struct space *space,
                                     uint32_t group, struct key key);

/* The latest turn whose number has these low bits. */
static inline uint64_t turn_near(const struct share_policy *share, uint32_t low_bits)
{
    return share->line.now - (uint32_t)((uint32_t)share->line.now - low_bits);
}

/* ---- learnt.c ---- */

bool learnt_open(struct policy *policy, const struct policy_config *config);
void learnt_close(struct share_policy *share);

/* ---- turns.c ---- */

void turns_catch_up(struct policy *policy);
uint64_t turn_begin(struct policy *policy, struct share_policy *share,
                    struct reuse_class reuse_class);

/* For a block that is in no list. Its pages no longer wait in its earlier turn. */
void turn_take(struct share_policy *share, uint64_t number, uint32_t id);
void turn_note_new(struct share_policy *share, uint32_t pages);
void turn_give(struct share_policy *share, uint64_t number, uint32_t pages);

/* Pages that have not come back, and whose return would not be seen. */
void turn_withdraw(struct share_policy *share, uint64_t number, uint32_t pages);

enum whereabouts {
    FOUND_IN_RAM,
    FOUND_EVICTED,
    FOUND_GIVEN_UP, /* by a hint or as reclaimable, as it would be under LRU too */
};

void turn_note_return(struct share_policy *share, uint64_t number, uint32_t pages,
                      enum whereabouts where);

/* No younger turn is evicted while an older one is left. */
uint64_t spared_age(const struct share_policy *share);
bool is_behind_lru(const struct share_policy *share);
bool has_learnt(const struct policy *policy, const struct share_policy *share);

/* ---- conversation.c ---- */

/* How many leading keys were seen before, and the turn that used the last of them. */
struct known_prefix {
    uint32_t key_count;
    uint64_t turn;
};

struct known_prefix conversation_find(const struct policy *policy, struct prompt prompt);
uint32_t reuse_class_pack(const struct reuse_class *reuse_class);
struct reuse_class reuse_class_unpack(uint32_t packed, const struct policy *policy,
                                      const struct space *space, uint32_t key_count);

/* ---- victim.c ---- */

/* The list of the least valuable turn. NULL if there is none, or if the budget ran out first. */
struct block_order *least_valuable(struct policy *policy, struct share_policy *share, int *budget);

/* ---- write_queue.c and write_choice.c ---- */

void write_queue_add(struct policy *policy, uint32_t id);
void write_queue_remove(struct policy *policy, struct block *block);

/* Chooses the next victims, and queues them. True when enough are chosen. */
bool choose_leaving(struct policy *policy, struct share_policy *share, int *budget);

/* A block that keeps being used is looked for on the SSD once in each tick of its clock. */
static inline void write_queue_note_use(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    if (policy->writes.ids && !policy->writes.is_on_evict && block_is_published(block) &&
        block->write_checked != policy->writes.ssd_clock)
        write_queue_add(policy, id);
}
