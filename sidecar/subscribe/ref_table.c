#include "sidecar/subscribe/ref_table.h"

#include <stdlib.h>

#define FIRST_CAPACITY 1024

static struct ref_entry *entry_at(const struct ref_table *table, uint64_t place)
{
    return (struct ref_entry *)(table->entries +
                                (place & (table->capacity - 1)) * table->entry_bytes);
}

static uint64_t home_of(const struct ref_table *table, struct key key, uint32_t group)
{
    return mix64(key_hash(key, group, table->seed));
}

/* The entry, or the free one where it belongs. */
static struct ref_entry *probe(const struct ref_table *table, struct key key, uint32_t group)
{
    for (uint64_t place = home_of(table, key, group);; place++) {
        struct ref_entry *entry = entry_at(table, place);
        if (!entry->is_used || (key_equal(entry->key, key) && entry->group == group))
            return entry;
    }
}

void *ref_table_find(const struct ref_table *table, struct block_ref ref)
{
    struct ref_entry *entry = table->count ? probe(table, ref.key, ref.group) : NULL;
    return entry && entry->is_used ? entry : NULL;
}

static bool grow(struct ref_table *table)
{
    struct ref_table grown = *table;
    grown.capacity = MAX(2 * table->capacity, FIRST_CAPACITY);
    if (!(grown.entries = calloc(grown.capacity, grown.entry_bytes)))
        return false;
    for (uint64_t place = 0; place < table->capacity; place++) {
        const struct ref_entry *entry = entry_at(table, place);
        if (entry->is_used)
            memcpy(probe(&grown, entry->key, entry->group), entry, table->entry_bytes);
    }
    free(table->entries);
    *table = grown;
    return true;
}

void *ref_table_find_or_add(struct ref_table *table, struct block_ref ref)
{
    if (table->count >= table->capacity / 4 * 3 && !grow(table))
        return NULL;
    struct ref_entry *entry = probe(table, ref.key, ref.group);
    if (!entry->is_used) {
        *entry = (struct ref_entry){ref.key, (uint8_t)ref.group, true};
        table->count++;
    }
    return entry;
}

/* Pulls later entries back over the hole, so that no search ends early. */
void ref_table_remove(struct ref_table *table, struct ref_entry *entry)
{
    uint64_t mask = table->capacity - 1;
    uint64_t hole = (uint64_t)((char *)entry - table->entries) / table->entry_bytes;
    for (uint64_t place = hole + 1; (entry = entry_at(table, place))->is_used; place++) {
        if (((place - home_of(table, entry->key, entry->group)) & mask) >= place - hole) {
            memcpy(entry_at(table, hole), entry, table->entry_bytes);
            hole = place;
        }
    }
    memset(entry_at(table, hole), 0, table->entry_bytes);
    table->count--;
}

void ref_table_clear(struct ref_table *table)
{
    free(table->entries);
    *table = (struct ref_table){table->entry_bytes, table->seed};
}
