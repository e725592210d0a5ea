/* One block: its slot, its pages and its changes of state. */
#include "sidecar/store/blocks/blocks.h"

/* Up to this part of a share may stay free so that large blocks get long runs. */
#define SLACK_DIVISOR 32

uint32_t block_count_pages(const struct blocks *blocks, uint32_t id)
{
    uint32_t pages = 0;
    struct extent_walk walk = table_walk(&blocks->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        pages += extent->count;
    return pages;
}

void block_free_pages(struct blocks *blocks, struct share *share, uint32_t id)
{
    INVARIANT(!block_at(blocks, id)->pins && !block_is_published(block_at(blocks, id)),
              "the pages of a block that is in use were freed");
    struct extent_walk walk = table_walk(&blocks->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));) {
        INVARIANT(extent->count <= share->pages, "a share freed more pages than it had");
        pages_give(blocks->pages, *extent);
        share->pages -= extent->count;
    }
    table_clear_extents(&blocks->table, id);
}

void block_free(struct blocks *blocks, struct share *share, uint32_t id)
{
    block_free_pages(blocks, share, id);
    table_give(&blocks->table, id);
}

static bool take_pages(struct blocks *blocks, struct share *share, uint32_t id, uint32_t count,
                       uint32_t zone)
{
    for (uint32_t last = id; count > 0;) {
        struct extent extent = pages_take(blocks->pages, count, zone);
        INVARIANT(extent.count > 0, "a share has room, and the pool has no free page");
        if (!table_add_extent(&blocks->table, &last, extent)) {
            pages_give(blocks->pages, extent);
            return false;
        }
        share->pages += extent.count;
        count -= extent.count;
    }
    return true;
}

bool blocks_have_good_room(const struct blocks *blocks, const struct share *share, uint32_t pages)
{
    uint32_t free_pages = share->page_limit - share->pages;
    return free_pages >= pages &&
           (pages < LONG_RUN_PAGES || pages_free_in_long_runs(blocks->pages) >= pages ||
            free_pages - pages >= share->page_limit / SLACK_DIVISOR);
}

uint32_t block_allocate(struct blocks *blocks, struct share *share, uint32_t pages, uint32_t zone)
{
    uint32_t id = share->page_limit - share->pages >= pages ? table_take(&blocks->table) : 0;
    if (!id || take_pages(blocks, share, id, pages, zone))
        return id;
    block_free(blocks, share, id);
    return 0;
}

void block_mark_filling(struct blocks *blocks, uint32_t id, struct space *space, uint32_t group,
                        struct key key)
{
    struct block *block = block_at(blocks, id);
    INVARIANT(block_state(block) == BLOCK_FREE, "a slot that is in use was given to a new block");
    block->kind = space_kind(space, group);
    block->key = key;
    block_set_state(block, BLOCK_FILLING);
    space->slots++;
    blocks->filling++;
    block_pin(blocks, id);
}

void block_mark_published(struct blocks *blocks, uint32_t id)
{
    struct block *block = block_at(blocks, id);
    struct space *space = space_of(blocks, block);
    uint32_t pages = block_pages(blocks, id);
    INVARIANT(block_state(block) == BLOCK_FILLING && block->pins > 0,
              "a block was published that nobody was filling");
    INVARIANT(!space->geometry || pages == space->geometry->groups[block_group(block)].pages,
              "a block was published with another size than its namespace's");
    seal_new_block(&blocks->table, id);
    block_set_state(block, BLOCK_PUBLISHED);
    blocks->in_check[block->check]++;
    space->blocks++;
    space->pages += pages;
    blocks->filling--;
    blocks->published++;
}

void block_mark_dropped(struct blocks *blocks, uint32_t id)
{
    struct block *block = block_at(blocks, id);
    bool was_indexed = index_remove(&blocks->index, id);
    if (block_is_published(block)) {
        struct space *space = space_of(blocks, block);
        INVARIANT(was_indexed, "a published block was not in the index");
        space->blocks--;
        space->pages -= block_pages(blocks, id);
        blocks->published--;
        blocks->in_check[block->check]--;
        block->check = CHECK_DONE;
        seal_revoke(&blocks->table, id);
    } else {
        INVARIANT(block_state(block) == BLOCK_FILLING, "a block was dropped twice");
        blocks->filling--;
    }
    block_set_state(block, BLOCK_DROPPED);
    annex_free(blocks, id);
}

uint32_t block_find_published(const struct blocks *blocks, const struct space *space,
                              uint32_t group, struct key key)
{
    if (!space || space->is_dropping)
        return 0;
    uint32_t id = index_find(&blocks->index, space_kind(space, group), key);
    return id && block_is_published(block_at(blocks, id)) ? id : 0;
}
