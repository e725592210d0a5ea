#include "sidecar/store/blocks/annex.h"

#include "base/xxh3.h"
#include "sidecar/store/blocks/blocks.h"

/* Seeded by the block's name, so that no other block's annex passes. */
static uint64_t checksum_of(const struct block *block, const unsigned char *data, uint32_t bytes)
{
    return XXH3_64bits_withSeed(data, bytes, block->key.low ^ mix64(block->key.high + block->kind));
}

static void count_pages(struct blocks *blocks, uint32_t id, int64_t pages)
{
    space_of(blocks, block_at(blocks, id))->annex_pages += (uint64_t)pages;
    blocks->annex_pages += (uint64_t)pages;
}

bool annex_attach(struct blocks *blocks, uint32_t id, struct annex annex)
{
    const struct block *block = block_at(blocks, id);
    uint32_t pages = annex_pages(annex.bytes), done = 0;
    uint32_t slot = block_allocate(blocks, space_of(blocks, block)->share, pages, 0);
    if (!slot)
        return false;
    struct extent_walk walk = table_walk(&blocks->table, slot);
    for (const struct extent *extent; (extent = table_walk_next(&walk));) {
        uint32_t room = extent->count * (uint32_t)PAGE_BYTES, bytes = MIN(room, annex.bytes - done);
        char *end = mempcpy(blocks->bytes + extent->page * PAGE_BYTES, annex.data + done, bytes);
        memset(end, 0, room - bytes); /* or an earlier block's bytes would outlast an overwrite */
        done += bytes;
    }
    struct block *holder = block_at(blocks, slot);
    holder->annex.checksum = checksum_of(block, annex.data, annex.bytes);
    holder->annex.bytes = annex.bytes;
    holder->parent = id;
    block_set_state(holder, BLOCK_ANNEX);
    atomic_store_explicit(&table_extra(&blocks->table, id)->annex, slot, memory_order_release);
    count_pages(blocks, id, pages);
    return true;
}

void annex_free(struct blocks *blocks, uint32_t id)
{
    uint32_t slot = blocks->annex_pages ? annex_slot(blocks, id) : 0;
    if (!slot)
        return;
    atomic_store_explicit(&table_extra(&blocks->table, id)->annex, 0, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* a kill leaves no block with a freed annex */
    count_pages(blocks, id, -(int64_t)block_pages(blocks, slot));
    block_free(blocks, space_of(blocks, block_at(blocks, id))->share, slot);
}

uint32_t annex_read(const struct blocks *blocks, uint32_t id,
                    unsigned char data[static MAX_ANNEX_BYTES])
{
    const struct block *holder = block_at(blocks, annex_slot(blocks, id));
    uint32_t length = (uint32_t)holder->annex.bytes, done = 0;
    struct extent_walk walk = table_walk(&blocks->table, annex_slot(blocks, id));
    for (const struct extent *extent; (extent = table_walk_next(&walk));) {
        uint32_t bytes = MIN(extent->count * (uint32_t)PAGE_BYTES, length - done);
        memcpy(data + done, blocks->bytes + extent->page * PAGE_BYTES, bytes);
        done += bytes;
    }
    return checksum_of(block_at(blocks, id), data, length) == holder->annex.checksum ? length : 0;
}

bool annex_is_sound(const struct blocks *blocks, uint32_t id)
{
    uint32_t slot = annex_slot(blocks, id);
    if (slot >= blocks_slot_count(blocks))
        return false;
    const struct block *holder = block_at(blocks, slot);
    return block_state(holder) == BLOCK_ANNEX && holder->parent == id && !holder->pins &&
           holder->annex.bytes - 1 < MAX_ANNEX_BYTES &&
           table_has_sound_list(&blocks->table, slot) &&
           block_pages(blocks, slot) == annex_pages(holder->annex.bytes);
}

void annex_note_restored(struct blocks *blocks, uint32_t id)
{
    uint32_t pages = block_pages(blocks, annex_slot(blocks, id));
    space_of(blocks, block_at(blocks, id))->share->pages += pages;
    count_pages(blocks, id, pages);
}
