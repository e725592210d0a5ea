/*
 * The slots of the block table: taking and giving them, and their lists of extents.
 *
 * A block's state is stored last when it is published and first when it is not, so a kill at any
 * instruction leaves every published block whole. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/image.h"

#define TABLE_STEP_BYTES (2 * MIB)

/* The table is sized for a pool of one-page blocks, and takes memory only as it fills. */
struct table_memory {
    struct table_image *image;                                    /* table_bytes() long */
    bool (*back)(void *context, uint64_t offset, uint64_t bytes); /* NULL if a touch does that */
    void *context;
    bool is_sealed; /* it is a file, so its entries carry seals */
};

struct table {
    struct table_memory memory;
    union slot *slots;
    struct block_extra *extras; /* one for each slot; see table_extra() */
    uint32_t extra_bytes;
    uint32_t slot_limit;
    uint64_t slots_backed, extras_backed; /* in bytes */
    uint32_t free_slot;
};

/* Of the whole, and of the image that it begins with. */
uint64_t table_bytes(uint32_t page_count);
uint64_t table_slots_bytes(uint32_t page_count);

/* The memory that the table of such a pool takes, once it has made so many slots. */
uint64_t table_backed_bytes(uint32_t page_count, uint32_t slot_count);

/* Takes up the table that is there, which may be all zero. False if it cannot be backed. */
bool table_init(struct table *table, struct table_memory memory, uint32_t page_count);

/* A zeroed slot, or 0 if the table is full. */
uint32_t table_take(struct table *table);
void table_give(struct table *table, uint32_t id);

/* `*last` starts as the block and follows the end of its list. False if the table is full. */
bool table_add_extent(struct table *table, uint32_t *last, struct extent extent);

/* Frees the slots that list a block's extents, and leaves the block with none. */
void table_clear_extents(struct table *table, uint32_t id);

/* For a slot from a file: whether its extents can be walked. */
bool table_has_sound_list(const struct table *table, uint32_t id);

/* Zeroes whatever a slot still says of a block that is gone. */
void table_scrub(struct table *table, uint32_t id);

struct extent_walk {
    const struct table *table;
    const struct extent *at, *end;
    uint32_t more;
};

static inline struct block *table_block(const struct table *table, uint32_t id)
{
    return &table->slots[id].block;
}

/* In a table without seals it ends before the seal. */
static inline struct block_extra *table_extra(const struct table *table, uint32_t id)
{
    return (struct block_extra *)((char *)table->extras + (size_t)id * table->extra_bytes);
}

static inline enum block_state block_state(const struct block *block)
{
    return atomic_load_explicit(&block->state, memory_order_relaxed);
}

static inline void block_set_state(struct block *block, enum block_state state)
{
    /* The reader is the next process: keep the stores on both sides in program order. */
    atomic_store_explicit(&block->state, state, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
}

static inline struct extent_walk table_walk(const struct table *table, uint32_t id)
{
    const struct block *block = table_block(table, id);
    return (struct extent_walk){table, &block->first, &block->first + (block->first.count != 0),
                                block->more};
}

/* The next extent, or NULL. */
static inline const struct extent *table_walk_next(struct extent_walk *walk)
{
    if (walk->at == walk->end && walk->more) {
        const struct extent_slot *list = &walk->table->slots[walk->more].list;
        *walk = (struct extent_walk){walk->table, list->extents, list->extents + list->count,
                                     list->more};
    }
    return walk->at == walk->end ? NULL : walk->at++;
}
