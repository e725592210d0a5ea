#include "sidecar/store/ops/inventory.h"

#include <stdlib.h>

#include "base/text.h"
#include "sidecar/store/ops/annexes.h"
#include "sidecar/store/ops/stale.h"

#define SLOTS_PER_STEP 1024
#define EMITTING (NO_PARENT - 1)

/* ---- Namespaces ---- */

uint32_t inventory_find_space(struct inventory *inventory, const struct namespace_id *id,
                              const char *tenant, const char *label)
{
    for (uint32_t i = 0; i < inventory->space_count; i++) {
        if (namespace_id_equal(&inventory->spaces[i]->id, id))
            return i;
    }
    struct space_description **grown = reallocarray(inventory->spaces, inventory->space_count + 1,
                                                    sizeof(struct space_description *));
    struct space_description *space = grown ? calloc(1, sizeof *space) : NULL;
    inventory->spaces = grown ? grown : inventory->spaces;
    if (!space) {
        inventory->has_failed = true;
        return 0;
    }
    space->id = *id;
    text_copy(space->tenant, sizeof space->tenant, tenant);
    text_copy(space->label, sizeof space->label, label);
    grown[inventory->space_count] = space;
    return inventory->space_count++;
}

/* ---- Listing RAM. Until it is ranked, an item's place is its slot. ---- */

uint32_t store_slot_count(const struct store *store)
{
    return blocks_slot_count(&store->blocks);
}

void inventory_reserve(struct inventory *inventory, uint32_t count)
{
    struct item *grown = reallocarray(inventory->items, count, sizeof *grown);
    if (!grown) {
        inventory->has_failed = true;
        return;
    }
    inventory->items = grown;
    inventory->capacity = count;
}

static uint32_t place_of(struct inventory *inventory, const struct space *space)
{
    const struct namespace_record *record = space->record;
    uint32_t *place = &inventory->places[space_position(space)];
    if (*place >= inventory->space_count ||
        !namespace_id_equal(&inventory->spaces[*place]->id, &record->id))
        *place = inventory_find_space(inventory, &record->id, record->tenant, record->label);
    return *place;
}

static struct item list_slot(struct store *store, struct inventory *inventory, uint32_t id)
{
    const struct block *block = block_at(&store->blocks, id);
    const struct space *space = block_is_published(block) ? space_of(&store->blocks, block) : NULL;
    if (!space || space->is_dropping || block_is_stale(store, space, id))
        return (struct item){0};
    struct item item = {
        .key = block->key,
        .parent_key_low = block_parent_key(store, id).low,
        .used_at = block->used_at,
        .value = block->flags & BLOCK_RECLAIMABLE ? -1 : policy_value(store->policy, id),
        .slot = id,
        .parent = block->parent,
        .pages = block_pages(&store->blocks, id),
        .space = place_of(inventory, space),
        .group = (uint8_t)block_group(block),
    };
    return item;
}

bool store_list_blocks(struct store *store, struct inventory *inventory)
{
    uint32_t end = MIN(inventory->count + SLOTS_PER_STEP, inventory->capacity);
    for (; inventory->count < end && !inventory->has_failed; inventory->count++)
        inventory->items[inventory->count] = list_slot(store, inventory, inventory->count);
    return inventory->count < inventory->capacity && !inventory->has_failed;
}

/* ---- Ranking ---- */

#define COMPARE(left, right) (((left) > (right)) - ((left) < (right)))

static int compare_worth(const void *a, const void *b)
{
    const struct item *left = a, *right = b;
    if (left->value != right->value)
        return COMPARE(right->value, left->value);
    return left->used_at != right->used_at ? COMPARE(right->used_at, left->used_at)
                                           : COMPARE(left->slot, right->slot);
}

static int compare_names(const void *a, const void *b)
{
    const struct item *left = a, *right = b;
    if (left->space != right->space || left->group != right->group)
        return COMPARE((uint64_t)left->space << GROUP_BITS | left->group,
                       (uint64_t)right->space << GROUP_BITS | right->group);
    return memcmp(&left->key, &right->key, sizeof left->key);
}

struct ranking {
    const struct item *by_slot;
    uint32_t slot_count;
    uint32_t *places; /* of each slot in `ranked`, or NO_PARENT */
    uint32_t *path;
    struct item *ranked;
    uint32_t count;
};

/* Slots were reused between the steps of listing, so a parent may be anything, and even a cycle. */
static uint32_t parent_slot(const struct ranking *ranking, uint32_t slot)
{
    const struct item *item = &ranking->by_slot[slot];
    if (item->parent >= ranking->slot_count || ranking->by_slot[item->parent].space != item->space)
        return 0;
    /* A link may pass over blocks. A peer announces it as the parent, so the key must agree. */
    const struct item *parent = &ranking->by_slot[item->parent];
    bool is_another = parent->group == item->group && parent->key.low != item->parent_key_low;
    return is_another ? 0 : parent->slot;
}

static void rank_with_ancestors(struct ranking *ranking, uint32_t slot)
{
    uint32_t depth = 0;
    for (; slot && ranking->places[slot] == NO_PARENT; slot = parent_slot(ranking, slot)) {
        ranking->places[slot] = EMITTING;
        ranking->path[depth++] = slot;
    }
    uint32_t parent = ranking->places[slot] == EMITTING ? NO_PARENT : ranking->places[slot];
    while (depth > 0) {
        slot = ranking->path[--depth];
        ranking->ranked[ranking->count] = ranking->by_slot[slot];
        ranking->ranked[ranking->count].parent = parent;
        parent = ranking->places[slot] = ranking->count++;
    }
}

void inventory_rank(struct inventory *inventory)
{
    size_t count = MAX(inventory->count, 1);
    struct item *sorted = inventory->by_name = calloc(count, sizeof *sorted);
    struct ranking ranking = {inventory->items, inventory->count, calloc(count, sizeof(uint32_t)),
                              calloc(count, sizeof(uint32_t)), calloc(count, sizeof(struct item))};
    inventory->has_failed |= !sorted || !ranking.places || !ranking.path || !ranking.ranked;
    if (!inventory->has_failed) {
        for (uint32_t slot = 0; slot < ranking.slot_count; slot++) {
            ranking.places[slot] = NO_PARENT;
            if (inventory->items[slot].slot)
                sorted[inventory->ram_count++] = inventory->items[slot];
        }
        qsort(sorted, inventory->ram_count, sizeof *sorted, compare_worth);
        for (uint32_t i = 0; i < inventory->ram_count; i++)
            rank_with_ancestors(&ranking, sorted[i].slot);
        qsort(sorted, inventory->ram_count, sizeof *sorted, compare_names);
    }
    free(ranking.places);
    free(ranking.path);
    free(inventory->items);
    inventory->items = ranking.ranked;
    inventory->capacity = inventory->count = ranking.count;
}

/* ---- The rest ---- */

void inventory_append(struct inventory *inventory, struct item item)
{
    if (inventory->has_failed ||
        bsearch(&item, inventory->by_name, inventory->ram_count, sizeof item, compare_names))
        return;
    if (inventory->count == inventory->capacity)
        inventory_reserve(inventory, MIN(inventory->count + inventory->count / 2 + 64, INT32_MAX));
    inventory->has_failed |= inventory->count == inventory->capacity;
    item.parent = inventory->count; /* keeps the ring's order through the sort */
    if (!inventory->has_failed)
        inventory->items[inventory->count++] = item;
}

/* The SSD knows no parents. Within a second, saves keep their order, and so heads stay first. */
static int compare_records(const void *a, const void *b)
{
    const struct item *left = a, *right = b;
    if (left->written_s != right->written_s)
        return COMPARE(right->written_s, left->written_s);
    return left->used_at != right->used_at ? COMPARE(left->used_at, right->used_at)
                                           : COMPARE(left->parent, right->parent);
}

void inventory_close(struct inventory *inventory, uint64_t max_pages)
{
    uint64_t *pages = &inventory->pages[ITEM_PENDING];
    uint32_t kept = 0;
    qsort(inventory->items + inventory->ram_count, inventory->count - inventory->ram_count,
          sizeof *inventory->items, compare_records);
    for (; kept < inventory->count && *pages + inventory->items[kept].pages <= max_pages; kept++) {
        struct item *item = &inventory->items[kept];
        if (kept >= inventory->ram_count)
            item->parent = NO_PARENT;
        *pages += inventory->spaces[item->space]->pages[item->group] = item->pages;
    }
    inventory->blocks[ITEM_PENDING] = inventory->count = kept;
    free(inventory->by_name);
    inventory->by_name = NULL;
}

void inventory_set_state(struct inventory *inventory, uint32_t at, enum item_state state)
{
    struct item *item = &inventory->items[at];
    inventory->blocks[item->state]--;
    inventory->pages[item->state] -= item->pages;
    item->state = (uint8_t)state;
    inventory->blocks[state]++;
    inventory->pages[state] += item->pages;
}

void inventory_free(struct inventory *inventory)
{
    for (uint32_t i = 0; i < inventory->space_count; i++)
        free(inventory->spaces[i]);
    free(inventory->spaces);
    free(inventory->items);
    free(inventory->by_name);
}
