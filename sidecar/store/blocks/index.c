#include "sidecar/store/blocks/index.h"

#include <sys/mman.h>

#include "base/mapping.h"

#define FIRST_BITS 12
#define MAX_BITS 31
#define REMOVED UINT32_MAX /* in the old array, where entries cannot shift back */
#define MOVES_PER_INSERT 16
#define MOVES_PER_TIDY 8192
#define UNMAPPED_PER_TIDY (2 * MIB)
#define ENTRY_LOOKAHEAD 24
#define BLOCK_LOOKAHEAD 12
#define MAX_SLOT_STEP 16
#define SLOT_LOOKAHEAD 32

static size_t array_bytes(const struct index_array *array)
{
    return array->entries ? (array->mask + (size_t)1) * sizeof(struct index_entry) : 0;
}

static bool array_create(struct index_array *array, uint32_t bits)
{
    array->entries = bits <= MAX_BITS ? mapping_reserve(sizeof(struct index_entry) << bits) : NULL;
    if (!array->entries)
        return false;
    array->mask = (1U << bits) - 1;
    array->shift = 32 - bits;
    madvise(array->entries, array_bytes(array), MADV_HUGEPAGE);
    return true;
}

static void array_free(struct index_array *array)
{
    if (array->entries)
        munmap(array->entries, array_bytes(array));
    array->entries = NULL;
}

static void array_put(struct index_array *array, struct index_entry entry)
{
    uint32_t at = entry.hash >> array->shift;
    while (array->entries[at].block)
        at = (at + 1) & array->mask;
    array->entries[at] = entry;
}

static uint32_t hash_of(const struct index *index, uint16_t kind, struct key key)
{
    return (uint32_t)(key_hash(key, kind, index->seed) >> 32);
}

static struct index_entry *array_find(const struct index *index, const struct index_array *array,
                                      uint64_t first_valid, uint16_t kind, struct key key)
{
    uint32_t hash = hash_of(index, kind, key);
    for (uint32_t at = hash >> array->shift;; at = (at + 1) & array->mask) {
        struct index_entry *entry = &array->entries[at];
        if (!entry->block)
            return NULL;
        if (entry->hash != hash || at < first_valid || entry->block == REMOVED)
            continue;
        const struct block *block = table_block(index->table, entry->block);
        if (key_equal(block->key, key) && block->kind == kind)
            return entry;
    }
}

bool index_init(struct index *index, const struct table *table, struct key seed,
                uint32_t expected_count)
{
    uint32_t bits = FIRST_BITS;
    while (UINT64_C(1) << (bits - 1) < expected_count)
        bits++;
    *index = (struct index){.table = table, .seed = seed};
    return array_create(&index->current, bits);
}

uint32_t index_find(const struct index *index, uint16_t kind, struct key key)
{
    const struct index_entry *entry = array_find(index, &index->current, 0, kind, key);
    if (!entry && index->old.entries)
        entry = array_find(index, &index->old, index->moved, kind, key);
    return entry ? entry->block : 0;
}

uint32_t index_find_in_sequence(const struct index *index, uint16_t kind, const struct key *key,
                                size_t stride, const struct key *end)
{
    const struct index_array *array = &index->current;
    if ((size_t)(end - key) > ENTRY_LOOKAHEAD * stride) {
        uint32_t hash = hash_of(index, kind, key[ENTRY_LOOKAHEAD * stride]);
        __builtin_prefetch(&array->entries[hash >> array->shift]);
    }
    if ((size_t)(end - key) > BLOCK_LOOKAHEAD * stride) {
        /* A guess without a branch: the entry is at home, or one place on. */
        uint32_t hash = hash_of(index, kind, key[BLOCK_LOOKAHEAD * stride]);
        uint32_t at = hash >> array->shift;
        at = (at + (array->entries[at].hash != hash)) & array->mask;
        __builtin_prefetch(table_block(index->table, array->entries[at].block), 1);
    }
    return index_find(index, kind, *key);
}

/* In three passes, so that the cache misses of all the keys overlap. */
static void find_batch(const struct index *index, const struct index_walk *walk, uint32_t *ids,
                       uint32_t count)
{
    const struct index_array array = index->current;
    const union slot *slots = index->table->slots;
    uint32_t hashes[INDEX_WALK_KEYS];
    for (uint32_t i = 0; i < count; i++) {
        hashes[i] = hash_of(index, walk->kind, walk->key[i * walk->key_step]);
        __builtin_prefetch(&array.entries[hashes[i] >> array.shift]);
    }
    for (uint32_t i = 0; i < count; i++) {
        uint32_t at = hashes[i] >> array.shift;
        while (array.entries[at].hash != hashes[i] && array.entries[at].block)
            at = (at + 1) & array.mask;
        ids[i] = array.entries[at].block;
        __builtin_prefetch(&slots[ids[i]], 1);
    }
    for (uint32_t i = 0; i < count; i++) {
        const struct block *block = &slots[ids[i]].block;
        struct key key = walk->key[i * walk->key_step];
        bool is_sure =
            ids[i] ? key_equal(block->key, key) && block->kind == walk->kind : !index->old.entries;
        if (!is_sure)
            ids[i] = index_find(index, walk->kind, key);
    }
}

/*
 * Blocks that were saved together mostly lie at even steps in the table. A published block is the
 * one that the index has for its key, so a right guess needs no index. Returns how many were right.
 */
static uint32_t guess_slots(const struct index *index, const struct index_walk *walk, uint32_t *ids,
                            uint32_t count)
{
    const union slot *slots = index->table->slots;
    const uint32_t slot_count = index->table->memory.image->slots_made;
    const uint32_t step = walk->last - walk->before_last; /* wraps if they go down */
    if (!walk->last || step + MAX_SLOT_STEP > 2 * MAX_SLOT_STEP)
        return 0;
    uint32_t i = 0;
    for (uint32_t id = walk->last + step; i < count && id < slot_count; id += step) {
        const struct block *block = &slots[id].block;
        __builtin_prefetch(&slots[MIN(id + SLOT_LOOKAHEAD * step, slot_count - 1)], 1);
        if (block_state(block) != BLOCK_PUBLISHED || block->kind != walk->kind ||
            !key_equal(block->key, walk->key[i * walk->key_step]))
            break;
        ids[i++] = id;
    }
    return i;
}

uint32_t index_find_next(const struct index *index, struct index_walk *walk,
                         uint32_t ids[static INDEX_WALK_KEYS], uint32_t most)
{
    uint32_t count = MIN(most, INDEX_WALK_KEYS);
    uint32_t guessed = guess_slots(index, walk, ids, count);
    if (guessed > 0)
        count = guessed;
    else
        find_batch(index, walk, ids, count);
    walk->key += count * walk->key_step;
    walk->before_last = count > 1 ? ids[count - 2] : walk->last;
    walk->last = ids[count - 1];
    return count;
}

static bool unmap_some(struct index *index, size_t most_bytes)
{
    size_t bytes = MIN(index->spent_bytes, most_bytes);
    index->spent_bytes -= bytes;
    if (bytes > 0)
        munmap(index->spent + index->spent_bytes, bytes);
    return index->spent_bytes > 0;
}

void index_free(struct index *index)
{
    array_free(&index->current);
    array_free(&index->old);
    unmap_some(index, SIZE_MAX);
}

static bool move_some(struct index *index, uint32_t count)
{
    if (!index->old.entries)
        return false;
    for (; count > 0 && index->moved <= index->old.mask; count--) {
        struct index_entry entry = index->old.entries[index->moved++];
        if (entry.block && entry.block != REMOVED)
            array_put(&index->current, entry);
    }
    if (index->moved > index->old.mask) {
        unmap_some(index, SIZE_MAX);
        index->spent = (char *)index->old.entries;
        index->spent_bytes = array_bytes(&index->old);
        index->old.entries = NULL;
    }
    return index->old.entries != NULL;
}

bool index_tidy(struct index *index)
{
    return move_some(index, MOVES_PER_TIDY) || unmap_some(index, UNMAPPED_PER_TIDY);
}

bool index_insert(struct index *index, uint32_t id)
{
    /* At this pace a doubling ends long before the next one is due. */
    move_some(index, MOVES_PER_INSERT);
    if (index->count > index->current.mask / 2) {
        struct index_array doubled;
        if (!array_create(&doubled, 33 - index->current.shift))
            return false;
        index->old = index->current;
        index->current = doubled;
        index->moved = 0;
    }
    const struct block *block = table_block(index->table, id);
    array_put(&index->current, (struct index_entry){hash_of(index, block->kind, block->key), id});
    index->count++;
    return true;
}

/* Pulls later entries of the cluster back over the hole, so that no search ends early. */
static void close_hole(struct index_array *array, uint32_t hole)
{
    for (uint32_t at = (hole + 1) & array->mask; array->entries[at].block;
         at = (at + 1) & array->mask) {
        uint32_t home = array->entries[at].hash >> array->shift;
        if (((at - home) & array->mask) >= ((at - hole) & array->mask)) {
            array->entries[hole] = array->entries[at];
            hole = at;
        }
    }
    array->entries[hole] = (struct index_entry){0};
}

bool index_remove(struct index *index, uint32_t id)
{
    const struct block *block = table_block(index->table, id);
    struct index_entry *entry = array_find(index, &index->current, 0, block->kind, block->key);
    bool is_old = !entry && index->old.entries;
    if (is_old)
        entry = array_find(index, &index->old, index->moved, block->kind, block->key);
    if (!entry || entry->block != id)
        return false;
    if (is_old)
        entry->block = REMOVED;
    else
        close_hole(&index->current, (uint32_t)(entry - index->current.entries));
    index->count--;
    return true;
}

uint64_t index_bytes(const struct index *index)
{
    return array_bytes(&index->current) + array_bytes(&index->old);
}
