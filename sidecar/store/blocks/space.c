/* Namespaces. The struct is `space` because tools that also parse C++ trip over the full word. */
#include <stdlib.h>

#include "base/text.h"
#include "sidecar/store/ops/state.h"

struct space *space_find(const struct store *store, const struct namespace_id *id)
{
    for (uint32_t i = 0; i < store->spaces_end; i++) {
        if (store->spaces[i] && namespace_id_equal(&store->spaces[i]->record->id, id))
            return store->spaces[i];
    }
    return NULL;
}

static void drop_blocks(struct store *store, uint32_t position, enum fate fate)
{
    store->spaces[position]->drops++;
    uint32_t slot_count = store->table.memory.image->slots_made;
    for (uint32_t id = 1; id < slot_count; id++) {
        const struct block *block = block_at(store, id);
        bool indexed = block_state(block) == BLOCK_FILLING || block_state(block) == BLOCK_PUBLISHED;
        if (indexed && block->kind >> GROUP_BITS == position)
            block_dismiss(store, id, fate);
    }
}

uint64_t store_drop(struct store *store, const struct namespace_id *id)
{
    const struct space *space = space_find(store, id);
    uint64_t blocks = space ? space->blocks : 0;
    if (space)
        drop_blocks(store, space->first_kind >> GROUP_BITS, FATE_DROPPED);
    return blocks;
}

uint32_t spaces_per_tenant(const struct store *store)
{
    return MAX_NAMESPACES / store->config.tenant_count;
}

/* A tenant at its limit gives up one of its own. Others can be beyond theirs after a restart. */
static bool may_displace(const struct store *store, const struct tenant *tenant,
                         const struct space *space)
{
    if (tenant->spaces >= spaces_per_tenant(store))
        return space->tenant == tenant;
    return !space->tenant || space->tenant->spaces > spaces_per_tenant(store);
}

/* Without a free position, the namespace that has been without an instance longest goes. */
static uint32_t free_position(struct store *store, const struct tenant *tenant)
{
    uint32_t idlest = MAX_NAMESPACES;
    for (uint32_t i = 0; i < MAX_NAMESPACES; i++) {
        const struct space *space = store->spaces[i];
        if (!space && tenant->spaces < spaces_per_tenant(store))
            return i;
        if (space && !space->instances && may_displace(store, tenant, space) &&
            (idlest == MAX_NAMESPACES || space->left_at < store->spaces[idlest]->left_at))
            idlest = i;
    }
    if (idlest == MAX_NAMESPACES)
        return idlest;
    drop_blocks(store, idlest, FATE_EVICTED);
    return store->spaces[idlest] ? MAX_NAMESPACES : idlest;
}

static struct space *create(struct store *store, uint32_t position, struct tenant *tenant)
{
    struct space *space = calloc(1, sizeof *space);
    if (!space)
        return NULL;
    space->record = &store->table.memory.image->namespaces[position];
    space->tenant = tenant;
    space->share = tenant ? tenant->share : &store->shares[COMMON_SHARE];
    space->first_kind = (uint16_t)(position << GROUP_BITS);
    store->spaces[position] = space;
    store->spaces_end = MAX(store->spaces_end, position + 1);
    store->stats.namespaces++;
    if (tenant)
        tenant->spaces++;
    return space;
}

bool spaces_restore(struct store *store)
{
    for (uint32_t position = 0; position < MAX_NAMESPACES; position++) {
        struct namespace_record *record = &store->table.memory.image->namespaces[position];
        record->label[sizeof record->label - 1] = record->tenant[sizeof record->tenant - 1] = '\0';
        if (record->used && !create(store, position, tenant_find(store, record->tenant)))
            return false;
    }
    return true;
}

struct space *space_enter(struct store *store, struct tenant *tenant, const struct namespace_id *id,
                          struct geometry *geometry)
{
    struct space *space = space_find(store, id);
    if (!space) {
        uint32_t position = free_position(store, tenant);
        if (position == MAX_NAMESPACES || !(space = create(store, position, tenant)))
            return NULL;
        space->record->id = *id;
        text_copy(space->record->tenant, sizeof space->record->tenant, tenant->name);
        label_write(space->record->label, "", geometry);
        space->record->used = 1;
    }
    if (space->geometry) {
        geometry_destroy(geometry);
    } else {
        space->geometry = geometry;
        if (space->blocks)
            store->spill.sweep_from = store->table.memory.image->slots_made - 1;
    }
    space->instances++;
    return space;
}

/* The first name stays, so that copies of one model do not make its metrics change labels. */
void space_name(struct space *space, const char *model_name)
{
    char known[LABEL_VALUE_BYTES + 1];
    if (*model_name && !label_find(space->record->label, NAME_FACTOR, known))
        label_write(space->record->label, model_name, space->geometry);
}

void space_leave(struct store *store, struct space *space)
{
    space->instances--;
    space->left_at = store->requests;
    space_free_if_unused(store, space);
}

void space_free_if_unused(struct store *store, struct space *space)
{
    if (space->instances || space->slots)
        return;
    space->record->used = 0;
    space_free(store, space);
}

void space_free(struct store *store, struct space *space)
{
    store->spaces[space->first_kind >> GROUP_BITS] = NULL;
    store->stats.namespaces--;
    if (space->tenant)
        space->tenant->spaces--;
    geometry_destroy(space->geometry);
    free(space);
}

bool store_view_namespace(const struct store *store, uint32_t position, struct namespace_view *view)
{
    const struct space *space = store->spaces[position];
    if (!space)
        return false;
    *view = (struct namespace_view){
        .id = &space->record->id,
        .tenant = space->record->tenant,
        .label = space->record->label,
        .geometry = space->geometry,
        .blocks = space->blocks,
        .bytes = space->pages * PAGE_BYTES,
        .instances = space->instances,
    };
    return true;
}
