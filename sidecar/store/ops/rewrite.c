/* Writing the blocks of a store into another table, which may be for a pool of another size. */
#include <stdlib.h>

#include "sidecar/store/ops/state.h"

struct rewriting {
    struct blocks *from;
    struct table to;
    uint32_t page_count;
    uint32_t next_free; /* no page before it is free */
    page_mover *move;
    void *context;
    uint32_t *new_ids;
};

static struct extent take_low_pages(struct rewriting *rewriting, uint32_t count)
{
    for (;;) {
        uint32_t page = rewriting->next_free;
        struct extent extent = page < rewriting->page_count
                                   ? pages_take_from(rewriting->from->pages, page, count)
                                   : (struct extent){rewriting->page_count, count};
        if (extent.count > 0 && extent.page < rewriting->page_count) {
            extent.count = MIN(extent.count, rewriting->page_count - extent.page);
            rewriting->next_free = extent.page + extent.count;
            return extent;
        }
        INVARIANT(extent.count == 0, "the blocks that were kept do not fit the smaller pool");
        rewriting->next_free = (uint32_t)round_down(page, SLAB_PAGES) + SLAB_PAGES;
    }
}

static bool copy_extent(struct rewriting *rewriting, uint32_t *last, struct extent extent)
{
    uint32_t end = extent.page + extent.count;
    uint32_t page = MIN(end, MAX(extent.page, rewriting->page_count));
    if (page > extent.page &&
        !table_add_extent(&rewriting->to, last, (struct extent){extent.page, page - extent.page}))
        return false;
    for (struct extent place; page < end; page += place.count) {
        place = take_low_pages(rewriting, end - page);
        rewriting->move(rewriting->context, place.page, (struct extent){page, place.count});
        if (!table_add_extent(&rewriting->to, last, place))
            return false;
    }
    return true;
}

/* A new slot with the pages of an old one, or 0. */
static uint32_t copy_slot(struct rewriting *rewriting, uint32_t id)
{
    uint32_t new_id = table_take(&rewriting->to), last = new_id;
    struct extent_walk walk = table_walk(&rewriting->from->table, id);
    for (const struct extent *extent; new_id && (extent = table_walk_next(&walk));) {
        if (!copy_extent(rewriting, &last, *extent))
            return 0;
    }
    return new_id;
}

static bool copy_annex(struct rewriting *rewriting, uint32_t slot, uint32_t new_block)
{
    uint32_t new_slot = copy_slot(rewriting, slot);
    if (!new_slot)
        return false;
    struct block *holder = table_block(&rewriting->to, new_slot);
    holder->annex = block_at(rewriting->from, slot)->annex;
    holder->parent = new_block;
    block_set_state(holder, BLOCK_ANNEX);
    table_extra(&rewriting->to, new_block)->annex = new_slot;
    return true;
}

/* The checksum does not depend on where the pages lie, so damage stays visible. */
static bool copy_block(struct rewriting *rewriting, uint32_t id)
{
    const struct table *from = &rewriting->from->table;
    const struct block *old = table_block(from, id);
    uint32_t new_id = rewriting->new_ids[id] = copy_slot(rewriting, id);
    uint32_t annex = annex_slot(rewriting->from, id);
    if (!new_id || (annex && !copy_annex(rewriting, annex, new_id)))
        return false;
    struct block *block = table_block(&rewriting->to, new_id);
    block->flags = old->flags & BLOCK_FROM_PEER;
    block->kind = old->kind;
    block->key = old->key;
    block->used_at = old->used_at;
    block->reuse_class = old->reuse_class;
    table_extra(&rewriting->to, new_id)->parent = table_extra(from, id)->parent;
    table_extra(&rewriting->to, new_id)->stamp = table_extra(from, id)->stamp;
    seal_new_block(&rewriting->to, new_id);
    table_extra(&rewriting->to, new_id)->checksum = table_extra(from, id)->checksum;
    block_set_state(block, BLOCK_PUBLISHED);
    return true;
}

static void copy_namespaces(struct rewriting *rewriting)
{
    for (uint32_t position = 0; position < MAX_NAMESPACES; position++) {
        const struct space *space = rewriting->from->spaces[position];
        if (!space)
            continue;
        memcpy(&rewriting->to.memory.image->namespaces[position], space->record,
               sizeof *space->record);
        seal_namespace(&rewriting->to, position);
    }
}

bool store_rewrite_table(struct store *store, struct table_memory to, uint32_t page_count,
                         page_mover *move, void *context)
{
    struct blocks *from = &store->blocks;
    uint32_t slot_count = blocks_slot_count(from);
    struct rewriting rewriting = {from, .page_count = page_count, .move = move, .context = context,
                                  .new_ids = calloc(slot_count, sizeof(uint32_t))};
    bool is_done = rewriting.new_ids && table_init(&rewriting.to, to, page_count);
    if (is_done)
        copy_namespaces(&rewriting);
    for (uint32_t id = 1; is_done && id < slot_count; id++)
        is_done = !block_is_published(block_at(from, id)) || copy_block(&rewriting, id);
    for (uint32_t id = 1; is_done && id < slot_count; id++) {
        if (rewriting.new_ids[id])
            table_block(&rewriting.to, rewriting.new_ids[id])->parent =
                rewriting.new_ids[block_at(from, id)->parent];
    }
    free(rewriting.new_ids);
    return is_done;
}
