/*
 * The claim word decides one race: either the client cancels a copy or the sidecar starts it.
 * It holds the operation's id, so a late attempt cannot claim the slot's next operation.
 * Any thread may call these.
 */
#pragma once

#include <stdbool.h>

#include "shmipc/protocol.h"

enum claim_state {
    CLAIM_NONE, /* the word is about another operation */
    CLAIM_OPEN,
    CLAIM_STARTED,
    CLAIM_CANCELLED,
};

static inline struct slot_words *claim_slot(struct channel *channel, uint64_t id)
{
    return &channel->slots[id % IPC_RING_SLOTS];
}

static inline uint64_t claim_word(uint64_t id, enum claim_state state)
{
    return id << 2 | state;
}

/* Before the submission is pushed, which publishes these stores. */
static inline void claim_open(struct channel *channel, uint64_t id)
{
    struct slot_words *slot = claim_slot(channel, id);
    atomic_store_explicit(&slot->layers_done, 0, memory_order_relaxed);
    atomic_store_explicit(&slot->claim, claim_word(id, CLAIM_OPEN), memory_order_relaxed);
}

static inline enum claim_state claim_read(struct channel *channel, uint64_t id)
{
    uint64_t word = atomic_load(&claim_slot(channel, id)->claim);
    return word >> 2 == id ? (enum claim_state)(word & 3) : CLAIM_NONE;
}

/* True if the operation is now in `state`, by this call or an earlier one. */
static inline bool claim_take(struct channel *channel, uint64_t id, enum claim_state state)
{
    uint64_t seen = claim_word(id, CLAIM_OPEN);
    uint64_t wanted = claim_word(id, state);
    return atomic_compare_exchange_strong(&claim_slot(channel, id)->claim, &seen, wanted) ||
           seen == wanted;
}
