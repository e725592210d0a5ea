/* Instances gather their members' descriptions, and enter a namespace with their last shard. */
#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "sidecar/store/ops/lease.h"
#include "sidecar/store/ops/stale.h"

static struct instance *find(const struct store *store, uint32_t tenant, const char *name)
{
    struct instance *instance;
    LIST_FOREACH (instance, &store->instances, link) {
        if (strcmp(instance->name, name) == 0 && instance->tenant_number == tenant)
            break;
    }
    return instance;
}

const struct namespace_id *store_instance_namespace(const struct store *store, uint32_t tenant,
                                                    const char *instance)
{
    const struct instance *found = find(store, tenant, instance);
    return found && found->space ? &found->space->record->id : NULL;
}

static struct instance *find_or_create(struct store *store, uint32_t tenant, const char *name)
{
    struct instance *instance = find(store, tenant, name);
    if (instance)
        return instance;
    instance = calloc(1, sizeof *instance);
    if (!instance || !(instance->draft = calloc(1, sizeof *instance->draft))) {
        free(instance);
        return NULL;
    }
    instance->tenant = &store->blocks.tenants[tenant];
    instance->tenant_number = tenant;
    text_copy(instance->name, sizeof instance->name, name);
    LIST_INSERT_HEAD(&store->instances, instance, link);
    store->stats.instances++;
    return instance;
}

static void free_if_empty(struct store *store, struct instance *instance)
{
    if (instance->members)
        return;
    if (instance->space && instance->retires && instance->space->instances == 1) {
        instance->space->is_retired = true;
        sweep_request(store, instance->space);
    }
    if (instance->space)
        space_leave(&store->blocks, instance->space);
    geometry_destroy(instance->draft);
    LIST_REMOVE(instance, link);
    store->stats.instances--;
    free(instance);
}

static struct geometry *geometry_of(const struct instance *instance)
{
    return instance->space ? instance->space->geometry : instance->draft;
}

/* Without a free position, an idle namespace goes. */
static int make_room_for_space(struct store *store, const struct tenant *tenant,
                               struct error *error)
{
    if (space_can_be_added(&store->blocks, tenant))
        return 0;
    struct space *idle = space_to_displace(&store->blocks, tenant);
    if (!idle)
        return FAIL(error, EUSERS, "all %u namespaces are in use; stop an engine first",
                    spaces_per_tenant(&store->blocks));
    if (!idle->is_dropping) {
        store->stats.displaced_namespaces++;
        store_notify(store, (struct store_notice){NOTICE_DISPLACED, idle->record, idle->blocks,
                                                  spaces_per_tenant(&store->blocks)});
        drop_begin(store, idle, true);
    }
    sweep_some(store); /* one slice is all of a small table */
    if (!space_can_be_added(&store->blocks, tenant))
        return FAIL(error, EAGAIN, "an idle namespace has yet to make room for this one");
    return 0;
}

static int seal_if_complete(struct store *store, struct instance *instance, struct error *error)
{
    if (instance->space || !geometry_is_complete(instance->draft))
        return 0;
    struct namespace_id id;
    geometry_seal(instance->draft, instance->tenant->name, &id);
    struct space *known = space_find(&store->blocks, &id);
    int code = known ? 0 : make_room_for_space(store, instance->tenant, error);
    if (code != 0)
        return code;
    bool is_restored = known && !known->geometry;
    if (known && known->is_retired && !known->instances)
        sweep_request(store, known);
    instance->space = space_enter(&store->blocks, instance->tenant, &id, instance->draft);
    if (!instance->space)
        return FAIL_MEMORY(error);
    if (is_restored)
        space_check_shapes(store, instance->space);
    instance->space->is_retired = false;
    instance->draft = NULL;
    return 0;
}

static void learn_model_name(struct store *store, struct instance *instance,
                             const struct attach_spec *spec)
{
    for (uint32_t i = 0; i < spec->factor_count && !*instance->model_name; i++) {
        if (strcmp(spec->factors[i].name, NAME_FACTOR) == 0)
            label_shorten_name(instance->model_name, spec->factors[i].value);
    }
    if (instance->space)
        space_name(&store->blocks, instance->space, instance->model_name);
}

int store_join(struct store *store, uint32_t tenant, const struct attach_spec *spec,
               struct member **member, struct error *error)
{
    struct instance *instance = find_or_create(store, tenant, spec->instance);
    if (!instance)
        return FAIL_MEMORY(error);
    int code = geometry_merge(geometry_of(instance), spec, error);
    if (code == 0)
        code = seal_if_complete(store, instance, error);
    if (code == 0 && !(*member = calloc(1, sizeof **member)))
        code = FAIL_MEMORY(error);
    if (code != 0) {
        free_if_empty(store, instance);
        return code;
    }
    learn_model_name(store, instance, spec);
    (*member)->instance = instance;
    (*member)->shard = spec->shard;
    instance->members++;
    return 0;
}

void store_retire(struct store *store, struct member *member)
{
    (void)store;
    member->instance->retires = true;
}

void store_leave(struct store *store, struct member *member)
{
    int budget = 2 * TICK_BUDGET;
    while (!LIST_EMPTY(&member->leases))
        lease_release(store, LIST_FIRST(&member->leases), &budget);
    member->instance->members--;
    free_if_empty(store, member->instance);
    free(member);
}

static const char *model_of(const struct instance *instance)
{
    const struct geometry *geometry = geometry_of(instance);
    if (*instance->model_name)
        return instance->model_name;
    for (uint32_t i = 0; i < geometry->factor_count; i++) {
        if (strcmp(geometry->factors[i].name, "model") == 0)
            return geometry->factors[i].value;
    }
    return NULL;
}

static struct instance_view view_of(const struct instance *instance)
{
    const struct geometry *geometry = geometry_of(instance);
    return (struct instance_view){
        .name = instance->name,
        .model = model_of(instance),
        .tenant = instance->tenant_number,
        .namespace_id = instance->space ? &instance->space->record->id : NULL,
        .geometry = geometry,
        .missing_shards = geometry_all_shards(geometry) & ~geometry->known_shards,
        .lookups = instance->lookups,
        .asked_keys = instance->asked_keys,
        .hit_keys = instance->hit_keys,
        .misses = &instance->misses,
    };
}

struct member_view store_view_member(const struct member *member)
{
    return (struct member_view){view_of(member->instance), member->lease_count};
}
