#include "sidecar/store/blocks/table.h"

#include <sys/mman.h>

#include "base/mapping.h"

#define SLOTS_OFFSET offsetof(struct table_image, slots)

/* A block never needs more slots than it has pages. */
uint64_t table_bytes(uint32_t page_count)
{
    return round_up(SLOTS_OFFSET + (page_count + UINT64_C(1)) * sizeof(union slot),
                    TABLE_STEP_BYTES);
}

static uint64_t backed_bytes(uint32_t slot_count)
{
    return round_up(SLOTS_OFFSET + slot_count * sizeof(union slot), TABLE_STEP_BYTES);
}

static uint32_t slots_within(uint64_t bytes)
{
    return (uint32_t)((bytes - SLOTS_OFFSET) / sizeof(union slot));
}

bool table_init(struct table *table, struct table_memory memory, uint32_t page_count)
{
    uint32_t limit = slots_within(table_bytes(page_count));
    memory.image->slots_made = MIN(MAX(memory.image->slots_made, 1), limit);
    *table = (struct table){
        .memory = memory,
        .slots = memory.image->slots,
        .extras = mapping_reserve(limit * sizeof *table->extras),
        .slot_limit = limit,
        .slots_backed = slots_within(backed_bytes(memory.image->slots_made)),
    };
    memset(&table->slots[0], 0, sizeof table->slots[0]);
    return table->extras != NULL;
}

void table_free(struct table *table)
{
    if (table->extras)
        munmap(table->extras, table->slot_limit * sizeof *table->extras);
}

static uint32_t make_slot(struct table *table)
{
    uint32_t id = atomic_load_explicit(&table->memory.image->slots_made, memory_order_relaxed);
    if (id == table->slots_backed) {
        if (id == table->slot_limit ||
            !table->memory.back(table->memory.context, backed_bytes(id), TABLE_STEP_BYTES))
            return 0;
        table->slots_backed = slots_within(backed_bytes(id + 1));
    }
    memset(&table->slots[id], 0, sizeof table->slots[id]);
    atomic_store_explicit(&table->memory.image->slots_made, id + 1, memory_order_release);
    return id;
}

uint32_t table_take(struct table *table)
{
    uint32_t id = table->free_slot;
    if (!id)
        return make_slot(table);
    table->free_slot = table_block(table, id)->more;
    memset(&table->slots[id], 0, sizeof table->slots[id]);
    return id;
}

void table_give(struct table *table, uint32_t id)
{
    struct block *block = table_block(table, id);
    block_set_state(block, BLOCK_FREE);
    block->more = table->free_slot;
    table->free_slot = id;
}

bool table_add_extent(struct table *table, uint32_t *last, struct extent extent)
{
    union slot *slot = &table->slots[*last];
    bool is_list = block_state(&slot->block) == BLOCK_EXTENTS;
    if (!is_list && slot->block.first.count == 0) {
        slot->block.first = extent;
        return true;
    }
    if (!is_list || slot->list.count == EXTENTS_PER_SLOT) {
        uint32_t id = table_take(table);
        if (!id)
            return false;
        *last = slot->block.more = id;
        slot = &table->slots[id];
        block_set_state(&slot->block, BLOCK_EXTENTS);
    }
    slot->list.extents[slot->list.count++] = extent;
    return true;
}

void table_clear_extents(struct table *table, uint32_t id)
{
    struct block *block = table_block(table, id);
    while (block->more) {
        uint32_t list = block->more;
        block->more = table->slots[list].list.more;
        table_give(table, list);
    }
    block->first = (struct extent){0};
}
