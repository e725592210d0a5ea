/*
 * One end of a lock-free single-producer, single-consumer ring. One thread at a time uses an end.
 *
 * A cell carries its own index, so the consumer watches the next cell and reads no shared tail.
 * The producer reads no shared head either: an operation holds its slot until its completion is
 * read, so neither ring can fill. A peer that breaks this rule overwrites only its own entries.
 */
#pragma once

#include <string.h>

#include "shmipc/protocol.h"

struct ipc_ring_end {
    struct ipc_ring *ring;
    uint64_t position;
};

enum ipc_ring_state {
    IPC_RING_EMPTY,
    IPC_RING_ENTRY,
    IPC_RING_BROKEN, /* the cell holds an index that no correct producer writes */
};

static inline struct ipc_ring_cell *ipc_ring_next_cell(const struct ipc_ring_end *end)
{
    return &end->ring->cells[end->position % IPC_RING_SLOTS];
}

static inline void ipc_ring_push(struct ipc_ring_end *end, const void *entry, size_t bytes)
{
    struct ipc_ring_cell *cell = ipc_ring_next_cell(end);
    memcpy(&cell->submission, entry, bytes);
    end->position++;
    /* Pairs with the acquire in ipc_ring_peek(); also publishes the arena and the slot's words. */
    atomic_store_explicit(&cell->index, end->position, memory_order_release);
    atomic_store_explicit(&end->ring->tail, end->position, memory_order_relaxed);
}

static inline enum ipc_ring_state ipc_ring_peek(const struct ipc_ring_end *end)
{
    uint64_t index = atomic_load_explicit(&ipc_ring_next_cell(end)->index, memory_order_acquire);
    uint64_t last_lap = end->position < IPC_RING_SLOTS ? 0 : end->position + 1 - IPC_RING_SLOTS;
    if (index == last_lap)
        return IPC_RING_EMPTY;
    return index == end->position + 1 ? IPC_RING_ENTRY : IPC_RING_BROKEN;
}

/* Copies the entry out. Validate the copy: the producer can still change the original. */
static inline enum ipc_ring_state ipc_ring_pop(struct ipc_ring_end *end, void *entry, size_t bytes)
{
    enum ipc_ring_state state = ipc_ring_peek(end);
    if (state == IPC_RING_ENTRY) {
        memcpy(entry, &ipc_ring_next_cell(end)->submission, bytes);
        /* Keeps the compiler from reading the shared cell again in place of the copy. */
        atomic_signal_fence(memory_order_seq_cst);
        end->position++;
        atomic_store_explicit(&end->ring->head, end->position, memory_order_relaxed);
    }
    return state;
}
