/*
 * What other hosts ask of the store, and what it tells them. It reads from them through a source.
 * All of it is for the control thread, so the hooks may not block.
 */
#pragma once

#include "sidecar/store/reads/reads.h"

struct store;

/* A peer's pin on the leading blocks of a batch. The caller zeroes it and fills in the first four.
 */
struct remote_read {
    struct read_batch batch; /* the answer: `delivered`, their `transfer`, and what is lacking */
    uint8_t tiers;           /* that may be used */
    bool keeps_stamps;       /* if not, it gets no block that has a tag or an expiry */
    struct segment_list *segments[MAX_GROUPS]; /* what the batch's shapes point to */

    struct store *store;
    TAILQ_ENTRY(remote_read) link;
    struct read_stream stream;
    bool is_reading, is_answered, is_ended;
    uint32_t found, started, checked;
    uint32_t era; /* in which its blocks were found */
    uint64_t buffer_bytes;
    uint32_t slots[READ_BATCH_BLOCKS];
};

struct cluster_hooks {
    /* The tiers that hold this block may have changed. */
    void (*changed)(struct cluster_hooks *hooks, const struct block_name *name);

    /* A remote read has its answer; and after its end, its memory may be freed. */
    void (*answered)(struct cluster_hooks *hooks, struct remote_read *read);
    void (*released)(struct cluster_hooks *hooks, struct remote_read *read);
};

/* It is answered at its batch's deadline at the latest. End it only after that. */
void store_begin_remote_read(struct store *store, struct remote_read *read);
void store_end_remote_read(struct store *store, struct remote_read *read);

/* The most that all remote reads together take as buffers for the SSD. Any thread may ask. */
uint64_t store_remote_buffer_bytes(const struct store *store);

uint8_t store_tiers_of(const struct store *store, const struct block_name *name);
void store_hint_reclaimable(struct store *store, const struct block_name *name);

/* Reports a step's worth of the blocks of every tier as changed. True until all have been. */
bool store_announce(struct store *store, bool from_start);

/* Whether a peer is reading from this host. */
bool store_has_remote_reads(const struct store *store);
