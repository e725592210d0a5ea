/* The policy's state, for the files of this folder. */
#pragma once

#include "sidecar/store/policy/history.h"
#include "sidecar/store/policy/policy.h"
#include "sidecar/store/policy/recency.h"

struct share_policy {
    struct recency recency;
    struct history history;
    void *eviction_state;
    unsigned list_count;
    uint64_t admitted_pages;
    uint64_t turnover, measured_at, pages_since; /* see struct candidate */
    uint64_t chosen_at, chosen_used_at;          /* the last victim: when, and its last use */
    unsigned chosen_list;
};

struct write_queue {
    uint32_t *ids; /* NULL without an SSD */
    struct write_lane {
        uint32_t first, length;
    } lanes[MAX_TENANTS];
    uint32_t length;        /* of them all */
    uint32_t lane, written; /* whose turn it is, and the blocks that it has had */
    uint32_t ssd_clock;
    uint32_t sweep_from; /* the slots from here down have yet to be looked at */
    uint64_t queued, dropped;
};

struct policy {
    struct blocks *blocks;
    const struct eviction *eviction;
    uint64_t now; /* the count of requests */
    struct write_queue writes;
    /* Each namespace's last hit or new block, in its share's `admitted_pages`. */
    uint64_t active_at[MAX_NAMESPACES];
    struct share_policy shares[];
};

static inline struct share_policy *share_policy_of(struct policy *policy, const struct block *block)
{
    return &policy->shares[space_of(policy->blocks, block)->share->number];
}

/* ---- write_queue.c ---- */

bool write_queue_init(struct write_queue *queue);
void write_queue_free(struct write_queue *queue);
void write_queue_add(struct policy *policy, uint32_t id);
void write_queue_remove(struct policy *policy, struct block *block);

/* A block that keeps being used is looked for on the SSD once in each tick of its clock. */
static inline void write_queue_note_use(struct policy *policy, uint32_t id)
{
    const struct block *block = block_at(policy->blocks, id);
    if (policy->writes.ids && block_is_published(block) &&
        block->write_checked != policy->writes.ssd_clock)
        write_queue_add(policy, id);
}
