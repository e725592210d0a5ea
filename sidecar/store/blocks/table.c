#include "sidecar/store/blocks/table.h"

#define SLOTS_OFFSET offsetof(struct table_image, slots)
/* Of the slots that were made, at most a few are all zero. */
#define BLANK_SLOTS_AT_END 64

static uint64_t steps_for_slots(uint64_t count)
{
    return round_up(SLOTS_OFFSET + count * sizeof(union slot), TABLE_STEP_BYTES);
}

static uint64_t steps_for_extras(uint64_t count)
{
    return round_up(count * sizeof(struct block_extra), TABLE_STEP_BYTES);
}

static uint32_t slots_within(uint64_t bytes)
{
    return (uint32_t)((bytes - SLOTS_OFFSET) / sizeof(union slot));
}

/* A block never needs more slots than it has pages. */
uint64_t table_slots_bytes(uint32_t page_count)
{
    return steps_for_slots(page_count + UINT64_C(1));
}

uint64_t table_bytes(uint32_t page_count)
{
    uint64_t slots_bytes = table_slots_bytes(page_count);
    return slots_bytes + steps_for_extras(slots_within(slots_bytes));
}

uint64_t table_backed_bytes(uint32_t page_count, uint32_t slot_count)
{
    slot_count = MIN(MAX(slot_count, 1), slots_within(table_slots_bytes(page_count)));
    return steps_for_slots(slot_count) + steps_for_extras(slot_count);
}

static bool back_part(struct table *table, const void *part, uint64_t *backed, uint64_t bytes)
{
    uint64_t start = (uint64_t)((const char *)part - (const char *)table->memory.image);
    for (; *backed < bytes; *backed += TABLE_STEP_BYTES) {
        if (table->memory.back &&
            !table->memory.back(table->memory.context, start + *backed, TABLE_STEP_BYTES))
            return false;
    }
    return true;
}

static bool back_slots(struct table *table, uint32_t count)
{
    return count <= table->slot_limit &&
           back_part(table, table->memory.image, &table->slots_backed, steps_for_slots(count)) &&
           back_part(table, table->extras, &table->extras_backed, steps_for_extras(count));
}

static uint32_t seal_of_count(uint32_t count)
{
    return (uint32_t)mix64(count + UINT64_C(1));
}

static void set_slots_made(struct table *table, uint32_t count)
{
    struct table_image *image = table->memory.image;
    atomic_store_explicit(&image->slots_made, count, memory_order_release);
    atomic_store_explicit(&image->slots_made_seal, seal_of_count(count), memory_order_release);
}

static bool is_blank(const union slot *slot)
{
    const uint8_t *bytes = (const uint8_t *)slot;
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, sizeof *slot - 1) == 0;
}

/* Without a count to trust, the slots end in the first step that ends with blank ones. */
static uint32_t count_slots(struct table *table)
{
    for (;;) {
        uint32_t end = slots_within(table->slots_backed), count = end;
        while (count > 1 && is_blank(&table->slots[count - 1]))
            count--;
        if (end - count >= BLANK_SLOTS_AT_END || end == table->slot_limit ||
            !back_part(table, table->memory.image, &table->slots_backed, table->slots_backed + 1))
            return count;
    }
}

bool table_init(struct table *table, struct table_memory memory, uint32_t page_count)
{
    *table = (struct table){
        .memory = memory,
        .slots = memory.image->slots,
        .extras = (struct block_extra *)((char *)memory.image + table_slots_bytes(page_count)),
        .extra_bytes =
            memory.is_sealed ? sizeof(struct block_extra) : offsetof(struct block_extra, seal),
        .slot_limit = slots_within(table_slots_bytes(page_count)),
    };
    if (!back_slots(table, 1))
        return false;
    uint32_t count = memory.image->slots_made;
    if (memory.image->slots_made_seal != seal_of_count(count) || count - 1 >= table->slot_limit)
        count = count_slots(table);
    set_slots_made(table, count);
    memset(&table->slots[0], 0, sizeof table->slots[0]);
    return back_slots(table, count);
}

static uint32_t clear_slot(struct table *table, uint32_t id)
{
    memset(&table->slots[id], 0, sizeof table->slots[id]);
    memset(table_extra(table, id), 0, table->extra_bytes);
    return id;
}

static uint32_t make_slot(struct table *table)
{
    uint32_t id = atomic_load_explicit(&table->memory.image->slots_made, memory_order_relaxed);
    if (!back_slots(table, id + 1))
        return 0;
    clear_slot(table, id);
    set_slots_made(table, id + 1);
    return id;
}

uint32_t table_take(struct table *table)
{
    uint32_t id = table->free_slot;
    if (!id)
        return make_slot(table);
    table->free_slot = table_block(table, id)->more;
    return clear_slot(table, id);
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

bool table_has_sound_list(const struct table *table, uint32_t id)
{
    const union slot *slots = table->slots;
    uint32_t count = table->memory.image->slots_made, steps = 0;
    for (uint32_t at = slots[id].block.more; at; at = slots[at].list.more) {
        if (at >= count || ++steps > count || block_state(&slots[at].block) != BLOCK_EXTENTS ||
            slots[at].list.count - 1U >= EXTENTS_PER_SLOT)
            return false;
    }
    return slots[id].block.first.count > 0;
}

void table_scrub(struct table *table, uint32_t id)
{
    struct block *block = table_block(table, id);
    if (block_state(block) == BLOCK_FREE) {
        uint32_t next_free = block->more;
        clear_slot(table, id);
        block->more = next_free;
    } else if (block_state(block) == BLOCK_DROPPED && !block->pins) {
        block->key = (struct key){0};
        memset(table_extra(table, id), 0, table->extra_bytes);
    }
}
