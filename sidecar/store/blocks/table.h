/*
 * The block table, which lives in the pool's shared memory and is part of its format.
 *
 * It holds indices and no pointers. A block's state is stored last when it is published and first
 * when it is not, so a kill at any instruction leaves every published block whole.
 * For the control thread.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "sidecar/store/blocks/key.h"
#include "sidecar/store/blocks/label.h"
#include "sidecar/store/blocks/stamp.h"
#include "sidecar/store/blocks/transfer.h"

#define MAX_NAMESPACES 1024
#define TENANT_NAME_BYTES 64 /* with the terminator */
#define GROUP_BITS 6
#define EXTENTS_PER_SLOT 7
#define USED_AT_MASK ((UINT64_C(1) << 56) - 1)
#define TABLE_STEP_BYTES (2 * MIB)

enum block_state {
    BLOCK_FREE,
    BLOCK_FILLING,   /* being saved or read, and so a miss */
    BLOCK_PUBLISHED, /* immutable */
    BLOCK_DROPPED,   /* out of the index; its pages go with its pins, its slot with its children */
    BLOCK_EXTENTS,   /* the slot is a struct extent_slot */
    BLOCK_BUFFER,    /* pages into which the SSD is read for a peer; in no index and no list */
};

enum block_flag {
    BLOCK_LISTED = 1,      /* in a recency list */
    BLOCK_QUEUED = 2,      /* to be written to the SSD, unless it is there */
    BLOCK_ONLY_IN_RAM = 4, /* saved, and not yet given to the SSD */
    BLOCK_FROM_SOURCE = 8, /* being read, or read and not yet counted as a hit */
    BLOCK_RECLAIMABLE = 16,
    BLOCK_FROM_PEER = 32, /* so it is never written to the SSD */
    BLOCK_FROM_PEER_SSD = 64,
    BLOCK_PROMOTED = 128, /* it was reclaimable, and is used too often to be so again */
};

enum buffer_state {
    BUFFER_READING,
    BUFFER_FILLED,
    BUFFER_FAILED,
};

/* Slot numbers name blocks. Slot 0 is no block. */
struct block {
    _Atomic uint8_t state;
    uint8_t flags;
    uint16_t kind; /* namespace << GROUP_BITS | group */
    uint32_t more; /* the slot that lists further extents; in a free slot, the next free one */
    struct key key;
    struct extent first;
    uint64_t used_at : 56;    /* the policy's count of requests at the last use */
    uint64_t reuse_class : 6; /* no wider: it is read from the file, so any value must be sound */
    uint64_t unused : 2;
    uint32_t parent; /* the block before it in its prefix */
    /* The rest has meaning only to the process that wrote it. */
    uint32_t children;
    uint32_t pins;
    uint32_t colder, hotter;
    union {
        uint32_t fill;          /* while it is filling */
        uint32_t write_checked; /* then: the SSD's clock when its copy there was last seen to */
        enum buffer_state buffer;
    };
};

struct extent_slot {
    _Atomic uint8_t state;
    uint8_t count;
    uint16_t unused;
    uint32_t more;
    struct extent extents[EXTENTS_PER_SLOT];
};

union slot {
    struct block block;
    struct extent_slot list;
};

/* What a lookup seldom needs of a block. It lies apart, so that a slot stays one cache line. */
struct block_extra {
    struct block_stamp stamp;
};

struct namespace_record {
    _Atomic uint32_t used;
    struct namespace_id id;
    char tenant[TENANT_NAME_BYTES];
    char label[LABEL_BYTES];
};

struct table_image {
    _Atomic uint32_t slots_made; /* slots from here on were never written, and may not be backed */
    uint8_t unused[PAGE_BYTES - sizeof(uint32_t)];
    struct namespace_record namespaces[MAX_NAMESPACES];
    union slot slots[];
};

_Static_assert(sizeof(union slot) == CACHE_LINE_BYTES, "a block is one cache line");
_Static_assert(sizeof(struct namespace_record) == 1024, "part of the pool file's format");

/* The table is sized for a pool of one-page blocks, and takes memory only as it fills. */
struct table_memory {
    struct table_image *image; /* table_bytes() long, with the first step backed */
    bool (*back)(void *context, uint64_t offset, uint64_t bytes);
    void *context;
};

struct table {
    struct table_memory memory;
    union slot *slots;
    struct block_extra *extras; /* one for each slot */
    uint32_t slot_limit;
    uint32_t slots_backed;
    uint32_t free_slot;
};

uint64_t table_bytes(uint32_t page_count);

/* False if memory ran out. */
bool table_init(struct table *table, struct table_memory memory, uint32_t page_count);
void table_free(struct table *table);

/* A zeroed slot, or 0 if the table is full. */
uint32_t table_take(struct table *table);
void table_give(struct table *table, uint32_t id);

/* `*last` starts as the block and follows the end of its list. False if the table is full. */
bool table_add_extent(struct table *table, uint32_t *last, struct extent extent);

/* Frees the slots that list a block's extents, and leaves the block with none. */
void table_clear_extents(struct table *table, uint32_t id);

struct extent_walk {
    const struct table *table;
    const struct extent *at, *end;
    uint32_t more;
};

static inline struct block *table_block(const struct table *table, uint32_t id)
{
    return &table->slots[id].block;
}

static inline struct block_extra *table_extra(const struct table *table, uint32_t id)
{
    return &table->extras[id];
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
