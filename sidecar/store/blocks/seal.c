#include "sidecar/store/blocks/seal.h"

#include "base/xxh3.h"

/* ---- Namespaces ---- */

static uint32_t seal_of_record(const struct namespace_record *record, uint32_t position)
{
    uint64_t hash =
        XXH3_64bits_withSeed(&record->id, sizeof record->id + sizeof record->tenant, position);
    return MAX((uint32_t)hash, 1);
}

static uint16_t seal_of_label(const struct namespace_record *record)
{
    return (uint16_t)XXH3_64bits(record->label, strnlen(record->label, sizeof record->label));
}

void seal_namespace(struct table *table, uint32_t position)
{
    struct table_image *image = table->memory.image;
    image->label_seals[position] = seal_of_label(&image->namespaces[position]);
    image->namespaces[position].seal = seal_of_record(&image->namespaces[position], position);
}

void seal_check_namespace(struct table *table, uint32_t position)
{
    struct table_image *image = table->memory.image;
    struct namespace_record *record = &image->namespaces[position];
    if (!record->seal)
        return;
    record->label[sizeof record->label - 1] = record->tenant[sizeof record->tenant - 1] = '\0';
    if (table->memory.is_sealed && record->seal != seal_of_record(record, position))
        record->seal = 0;
    if (table->memory.is_sealed && image->label_seals[position] != seal_of_label(record))
        record->label[0] = '\0';
}

/* ---- Blocks ---- */

static uint64_t hash_of_name(const struct table *table, uint32_t id)
{
    const struct block *block = table_block(table, id);
    const struct namespace_record *record =
        &table->memory.image->namespaces[block->kind >> GROUP_BITS];
    struct {
        struct namespace_id id;
        struct key key, parent;
        struct block_stamp stamp;
        uint32_t namespace_seal, kind;
    } name = {
        record->id,   block->key, table_extra(table, id)->parent, table_extra(table, id)->stamp,
        record->seal, block->kind};
    _Static_assert(sizeof name == 96, "it has no gaps");
    return XXH3_64bits(&name, sizeof name);
}

static uint64_t seal_of_block(const struct table *table, uint32_t id)
{
    uint64_t seal = hash_of_name(table, id);
    struct extent_walk walk = table_walk(table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk));)
        seal = mix64(seal ^ ((uint64_t)extent->count << 32 | extent->page));
    return seal;
}

void seal_new_block(struct table *table, uint32_t id)
{
    struct block_extra *extra = table_extra(table, id);
    if (!table->memory.is_sealed)
        return;
    atomic_store_explicit(&extra->checksum, NO_CHECKSUM, memory_order_relaxed);
    atomic_store_explicit(&extra->seal, seal_of_block(table, id), memory_order_release);
}

void seal_revoke(struct table *table, uint32_t id)
{
    if (!table->memory.is_sealed)
        return;
    atomic_store_explicit(&table_extra(table, id)->seal, SEAL_REVOKED, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
}

/* A kill leaves a good seal only on a block that is published, or was just about to be. */
enum seal_verdict seal_judge(const struct table *table, uint32_t id)
{
    enum block_state state = block_state(table_block(table, id));
    bool is_sealed = table->memory.is_sealed;
    uint64_t seal = is_sealed ? table_extra(table, id)->seal : 0;
    if (id == 0 || state == BLOCK_FILLING || seal == SEAL_REVOKED ||
        (state != BLOCK_PUBLISHED && seal == 0))
        return SEAL_NO_BLOCK;
    bool is_whole = state == BLOCK_PUBLISHED && table_has_sound_list(table, id) &&
                    (!is_sealed || seal == seal_of_block(table, id));
    return is_whole ? SEAL_WHOLE : SEAL_BROKEN;
}

uint64_t seal_checksum(const struct table *table, uint32_t id, uint64_t pages_hash)
{
    return mix64(hash_of_name(table, id) ^ pages_hash);
}

/* Release 0.1 has only a link, in one chain of all groups. */
static struct key old_parent_key(const struct table *table, const struct block *block)
{
    uint32_t at = block->parent, slot_count = table->memory.image->slots_made;
    for (unsigned steps = 0; at && at < slot_count && steps < MAX_GROUPS; steps++) {
        const struct block *above = table_block(table, at);
        if (block_state(above) != BLOCK_PUBLISHED)
            break;
        if (above->kind == block->kind)
            return above->key;
        at = above->parent;
    }
    return (struct key){0};
}

bool seal_old_table(struct table_memory memory, uint32_t page_count, int64_t saved_ms)
{
    struct table table;
    if (!table_init(&table, memory, page_count))
        return false;
    for (uint32_t position = 0; position < MAX_NAMESPACES; position++) {
        struct namespace_record *record = &memory.image->namespaces[position];
        record->tenant[sizeof record->tenant - 1] = '\0';
        if (record->seal)
            seal_namespace(&table, position);
    }
    for (uint32_t id = 1; id < memory.image->slots_made; id++) {
        if (block_state(table_block(&table, id)) != BLOCK_PUBLISHED ||
            !table_has_sound_list(&table, id))
            continue;
        table_extra(&table, id)->stamp = (struct block_stamp){.saved_ms = saved_ms};
        table_extra(&table, id)->parent = old_parent_key(&table, table_block(&table, id));
        seal_new_block(&table, id);
    }
    return true;
}
