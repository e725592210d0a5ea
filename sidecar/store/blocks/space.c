#include <stdlib.h>

#include "base/text.h"
#include "sidecar/store/blocks/blocks.h"

struct space *space_find(const struct blocks *blocks, const struct namespace_id *id)
{
    for (uint32_t i = 0; i < blocks->spaces_end; i++) {
        if (blocks->spaces[i] && namespace_id_equal(&blocks->spaces[i]->record->id, id))
            return blocks->spaces[i];
    }
    return NULL;
}

uint32_t spaces_per_tenant(const struct blocks *blocks)
{
    return MAX_NAMESPACES / blocks->tenant_count;
}

bool space_can_be_added(const struct blocks *blocks, const struct tenant *tenant)
{
    return tenant->spaces < spaces_per_tenant(blocks) && blocks->space_count < MAX_NAMESPACES;
}

/* A tenant at its limit gives up one of its own. Others can be beyond theirs after a restart. */
static bool may_displace(const struct blocks *blocks, const struct tenant *tenant,
                         const struct space *space)
{
    if (tenant->spaces >= spaces_per_tenant(blocks))
        return space->tenant == tenant;
    return !space->tenant || space->tenant->spaces > spaces_per_tenant(blocks);
}

/* One that is going anyway, then a retired one, then the one that has been idle longest. */
static bool goes_before(const struct space *space, const struct space *other)
{
    if (space->is_dropping != other->is_dropping)
        return space->is_dropping;
    return space->is_retired != other->is_retired ? space->is_retired
                                                  : space->left_at < other->left_at;
}

struct space *space_to_displace(const struct blocks *blocks, const struct tenant *tenant)
{
    struct space *first = NULL;
    for (uint32_t i = 0; i < blocks->spaces_end; i++) {
        struct space *space = blocks->spaces[i];
        if (space && !space->instances && may_displace(blocks, tenant, space) &&
            (!first || goes_before(space, first)))
            first = space;
    }
    return first;
}

static struct space *create(struct blocks *blocks, uint32_t position, struct tenant *tenant)
{
    struct space *space = calloc(1, sizeof *space);
    if (!space)
        return NULL;
    space->record = &blocks->table.memory.image->namespaces[position];
    space->tenant = tenant;
    space->share = tenant ? tenant->share : &blocks->shares[COMMON_SHARE];
    space->ttl_ms = tenant ? tenant->ttl_ms : blocks->ttl_ms;
    space->first_expiry_ms = space->next_expiry_ms = NO_EXPIRY;
    space->first_kind = (uint16_t)(position << GROUP_BITS);
    blocks->spaces[position] = space;
    blocks->spaces_end = MAX(blocks->spaces_end, position + 1);
    blocks->space_count++;
    if (tenant)
        tenant->spaces++;
    return space;
}

struct tenant *blocks_find_tenant(struct blocks *blocks, const char *name)
{
    for (uint32_t i = 0; i < blocks->tenant_count; i++) {
        if (strcmp(blocks->tenants[i].name, name) == 0)
            return &blocks->tenants[i];
    }
    return NULL;
}

bool spaces_restore(struct blocks *blocks)
{
    for (uint32_t position = 0; position < MAX_NAMESPACES; position++) {
        struct namespace_record *record = &blocks->table.memory.image->namespaces[position];
        seal_check_namespace(&blocks->table, position);
        if (record->seal && space_find(blocks, &record->id))
            record->seal = 0;
        if (record->seal && !create(blocks, position, blocks_find_tenant(blocks, record->tenant)))
            return false;
    }
    return true;
}

struct space *space_add(struct blocks *blocks, struct tenant *tenant, const struct namespace_id *id,
                        const char *label)
{
    if (!space_can_be_added(blocks, tenant))
        return NULL;
    uint32_t position = 0;
    while (blocks->spaces[position])
        position++;
    struct space *space = create(blocks, position, tenant);
    if (!space)
        return NULL;
    memset(space->record, 0, sizeof *space->record);
    space->record->id = *id;
    text_copy(space->record->tenant, sizeof space->record->tenant, tenant->name);
    text_copy(space->record->label, sizeof space->record->label, label);
    seal_namespace(&blocks->table, position);
    return space;
}

struct space *space_enter(struct blocks *blocks, struct tenant *tenant,
                          const struct namespace_id *id, struct geometry *geometry)
{
    struct space *space = space_find(blocks, id);
    if (!space) {
        char label[LABEL_BYTES];
        label_write(label, "", geometry);
        if (!(space = space_add(blocks, tenant, id, label)))
            return NULL;
    }
    if (space->geometry)
        geometry_destroy(geometry);
    else
        space->geometry = geometry;
    space->instances++;
    return space;
}

/* The first name stays, so that copies of one model do not make its metrics change labels. */
void space_name(struct blocks *blocks, struct space *space, const char *model_name)
{
    char known[LABEL_VALUE_BYTES + 1];
    if (*space->record->label &&
        (!*model_name || label_find(space->record->label, NAME_FACTOR, known)))
        return;
    label_write(space->record->label, model_name, space->geometry);
    seal_namespace(&blocks->table, space_position(space));
}

void space_leave(struct blocks *blocks, struct space *space)
{
    space->instances--;
    space->left_at = ++blocks->departures;
    space_free_if_unused(blocks, space);
}

void space_free_if_unused(struct blocks *blocks, struct space *space)
{
    if (space->instances || space->slots)
        return;
    space->record->seal = 0;
    space_free(blocks, space);
}

void space_free(struct blocks *blocks, struct space *space)
{
    blocks->spaces[space_position(space)] = NULL;
    blocks->space_count--;
    if (space->tenant)
        space->tenant->spaces--;
    geometry_destroy(space->geometry);
    free(space);
}
