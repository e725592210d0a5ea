/*
 * What is stored: the table of blocks, their index, their pages and their namespaces. It keeps
 * these consistent with each other, and decides nothing. For the control thread.
 */
#pragma once

#include "base/invariant.h"
#include "sidecar/store/blocks/annex.h"
#include "sidecar/store/blocks/bits.h"
#include "sidecar/store/blocks/index.h"
#include "sidecar/store/blocks/pages.h"
#include "sidecar/store/blocks/seal.h"
#include "sidecar/store/blocks/space.h"

struct blocks {
    struct table table;
    struct index index;
    struct pages *pages;
    uint32_t page_count;
    char *bytes; /* of the pages; NULL if no annex is to be written or read */

    struct tenant tenants[MAX_TENANTS];
    struct share shares[1 + MAX_TENANTS];
    uint32_t tenant_count, share_count;
    int64_t ttl_ms; /* of the blocks of tenants that are gone */

    struct space *spaces[MAX_NAMESPACES];
    uint32_t spaces_end; /* no position from here on was ever taken */
    uint32_t space_count;
    uint64_t departures;

    uint64_t published, filling, pins, annex_pages;
    uint64_t in_check[CHECK_STATES]; /* the published ones, by enum block_check */
};

/* With no block and no free page. After a failure too, call blocks_destroy(). */
bool blocks_init(struct blocks *blocks, struct table_memory table, uint32_t page_count,
                 uint32_t zone_count, struct key seed);
void blocks_add_tenants(struct blocks *blocks, const struct tenant_config *tenants, uint32_t count);
void blocks_destroy(struct blocks *blocks);

/* ---- Slots and pages ---- */

/* False also if the pages are free, but so scattered that an eviction is the better choice. */
bool blocks_have_good_room(const struct blocks *blocks, const struct share *share, uint32_t pages);

/* A slot with so many pages and nothing else, or 0. block_free() undoes it. */
uint32_t block_allocate(struct blocks *blocks, struct share *share, uint32_t pages, uint32_t zone);
void block_free_pages(struct blocks *blocks, struct share *share, uint32_t id);
void block_free(struct blocks *blocks, struct share *share, uint32_t id);
uint32_t block_count_pages(const struct blocks *blocks, uint32_t id);

/* Appends the block's pages. False if memory ran out. */
bool block_add_to_transfer(const struct blocks *blocks, uint32_t id, struct transfer_block block,
                           struct transfer *transfer);

/* ---- States ---- */

/* For a slot that was just allocated. It is in no index yet, and has one pin. */
void block_mark_filling(struct blocks *blocks, uint32_t id, struct space *space, uint32_t group,
                        struct key key);

/* The block is filling, pinned and in the index. */
void block_mark_published(struct blocks *blocks, uint32_t id);

/* The block is filling or published. It leaves the index, and keeps its pages. */
void block_mark_dropped(struct blocks *blocks, uint32_t id);

/* `space` may be NULL. 0 if there is none. */
uint32_t block_find_published(const struct blocks *blocks, const struct space *space,
                              uint32_t group, struct key key);

static inline struct block *block_at(const struct blocks *blocks, uint32_t id)
{
    return table_block(&blocks->table, id);
}

static inline uint32_t blocks_slot_count(const struct blocks *blocks)
{
    return blocks->table.memory.image->slots_made;
}

static inline struct space *space_of(const struct blocks *blocks, const struct block *block)
{
    return blocks->spaces[block->kind >> GROUP_BITS];
}

/* 0 also if its tenant is gone. */
static inline uint8_t space_tenant_number(const struct blocks *blocks, const struct space *space)
{
    return space->tenant ? (uint8_t)(space->tenant - blocks->tenants) : 0;
}

static inline uint32_t block_group(const struct block *block)
{
    return block->kind % MAX_GROUPS;
}

static inline struct block_name block_name_of(const struct blocks *blocks,
                                              const struct block *block)
{
    return (struct block_name){&space_of(blocks, block)->record->id, block_group(block),
                               block->key};
}

static inline uint32_t block_pages(const struct blocks *blocks, uint32_t id)
{
    const struct block *block = block_at(blocks, id);
    return block->more ? block_count_pages(blocks, id) : block->first.count;
}

static inline bool block_is_published(const struct block *block)
{
    return block_state(block) == BLOCK_PUBLISHED;
}

static inline bool block_is_being_read(const struct block *block)
{
    return block_state(block) == BLOCK_FILLING && block->flags & BLOCK_FROM_SOURCE;
}

/* Whoever would read the pages of a published block must ask first. */
static inline bool block_is_unverified(const struct block *block)
{
    return block->check >= CHECK_DUE;
}

static inline void block_set_check(struct blocks *blocks, struct block *block,
                                   enum block_check check)
{
    blocks->in_check[block->check]--;
    blocks->in_check[check]++;
    block->check = check % CHECK_STATES;
}

static inline uint64_t blocks_unverified(const struct blocks *blocks)
{
    return blocks->in_check[CHECK_DUE] + blocks->in_check[CHECK_AWAITED];
}

/* ---- Pins ---- */

static inline void block_pin(struct blocks *blocks, uint32_t id)
{
    struct block *block = block_at(blocks, id);
    blocks->pins++;
    if (block->pins++ == 0)
        space_of(blocks, block)->share->pinned_pages += block_pages(blocks, id);
}

/* True if that was its last. */
static inline bool block_remove_pin(struct blocks *blocks, uint32_t id)
{
    struct block *block = block_at(blocks, id);
    INVARIANT(block->pins > 0, "a block lost a pin that it did not have");
    blocks->pins--;
    if (--block->pins > 0)
        return false;
    space_of(blocks, block)->share->pinned_pages -= block_pages(blocks, id);
    return true;
}

/* 0 if the block has no annex. */
static inline uint32_t annex_slot(const struct blocks *blocks, uint32_t id)
{
    return atomic_load_explicit(&table_extra(&blocks->table, id)->annex, memory_order_relaxed);
}
