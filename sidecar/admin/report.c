#include "sidecar/admin/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/version.h"
#include "sidecar/admin/why.h"
#include "sidecar/server/server.h"
#include "sidecar/store/store.h"

static void put_client_counters(json_t *object, const struct client_counters *counters)
{
#define X(name) json_put_count(object, #name, counters->name);
    CLIENT_COUNTERS(X)
#undef X
}

static json_t *describe_pool(const struct admin *admin)
{
    const struct pool *pool = admin->pool;
    json_t *object = json_object();
    json_put_text(object, "file", pool->config.file);
    json_put_count(object, "ready_bytes", pool->ready_bytes);
    json_put_count(object, "huge_page_bytes", pool->huge_bytes);
    json_put_count(object, "locked_bytes", pool->locked_bytes);
    json_put_count(object, "numa_nodes", pool->zone_count);
    json_put_text(object, "eviction", eviction_name(admin->config.eviction));
    json_put_count(object, "copy_threads", admin->server->host_copier->thread_count);
    json_put_text(object, "copy_method", admin->server->host_copier->method.name);
    return object;
}

/* A report in the making. */
struct gathering {
    uint32_t viewer;
    uint32_t next;                                      /* tenant or namespace */
    uint64_t queued[MAX_TENANTS], running[MAX_TENANTS]; /* operations */
    json_t *result;
};

static void count_operations(struct admin *admin, const struct client *client, void *argument)
{
    (void)admin;
    struct gathering *gathering = argument;
    uint64_t queued = client->channel->submissions.tail - client->submissions.position;
    gathering->queued[client->tenant] += queued <= IPC_RING_SLOTS ? queued : 0;
    gathering->running[client->tenant] += client->ops_in_flight;
}

/* Of all the tenants that a viewer may see. */
struct activity {
    uint64_t clients, queued, running;
    struct client_counters counters;
};

static struct activity add_up(const struct control *control, const struct gathering *gathering,
                              uint32_t viewer)
{
    struct activity sum = {0};
    for (uint32_t tenant = 0; tenant < MAX_TENANTS; tenant++) {
        if (!tenant_may_see(viewer, tenant))
            continue;
        sum.clients += control->tenants[tenant].clients;
        sum.queued += gathering->queued[tenant];
        sum.running += gathering->running[tenant];
#define X(name) sum.counters.name += control->tenants[tenant].counters.name;
        CLIENT_COUNTERS(X)
#undef X
    }
    return sum;
}

static void put_activity(json_t *object, json_t *counters, struct activity activity)
{
    json_put_count(object, "clients", activity.clients);
    json_put_count(object, "queued_operations", activity.queued);
    json_put_count(object, "running_operations", activity.running);
    put_client_counters(counters, &activity.counters);
}

static void put_tenant(json_t *object, json_t *counters, const struct admin *admin,
                       const struct gathering *gathering, uint32_t tenant)
{
    const struct tenant_config *config = &admin->server->tenants->all[tenant];
    struct tenant_view view = store_view_tenant(admin->store, tenant);
    json_put_text(object, "tenant", config->name);
    json_put_text(object, "socket", admin->server->listeners.all[tenant].path);
    json_object_set_new(object, "has_quota", json_boolean(config->quota_pages));
    json_put_count(object, "pool_bytes", view.room_bytes);
    json_put_count(object, "used_bytes", view.used_bytes);
    json_put_count(object, "kept_bytes", view.kept_bytes);
    json_put_count(object, "keep_budget_bytes", view.keep_budget_bytes);
    json_put_count(object, "blocks", view.blocks);
    json_put_count(object, "namespaces", view.namespaces);
    json_put_count(counters, "evicted_blocks", view.evicted_blocks);
    put_activity(object, counters, add_up(&admin->server->control, gathering, tenant));
}

static bool add_next_tenant(struct admin *admin, void *argument)
{
    struct gathering *gathering = argument;
    uint32_t tenant = gathering->next++;
    if (tenant_may_see(gathering->viewer, tenant)) {
        json_t *object = json_object();
        put_tenant(object, object, admin, gathering, tenant);
        json_object_set_new(object, "misses",
                            why_list_causes(store_view_tenant(admin->store, tenant).misses));
        json_array_append_new(gathering->result, object);
    }
    return gathering->next < admin->server->tenants->count;
}

int report_tenants(struct admin *admin, const struct question *question, json_t **result,
                   struct error *error)
{
    struct gathering gathering = {question->viewer, .result = *result = json_array()};
    int code =
        admin_task_visit_clients(admin, question->viewer, count_operations, &gathering, error);
    return code ? code : admin_task_repeat(admin, add_next_tenant, &gathering, error);
}

static void put_everything(json_t *status, json_t *counters, const struct admin *admin,
                           const struct gathering *gathering)
{
    const struct listeners *listeners = &admin->server->listeners;
    struct store_stats stats = store_stats(admin->store);
    json_put_text(status, "socket", listeners->all[DEFAULT_TENANT].path);
    json_put_text(status, "admin_socket", listeners->all[listeners->count - 1].path);
#define X(name) json_put_count(counters, #name, stats.name);
    STORE_COUNTERS(X)
#undef X
    put_activity(status, counters, add_up(&admin->server->control, gathering, ADMIN));
    json_put_count(counters, "protocol_violations", admin->server->control.violations);
#define X(name) json_put_count(status, #name, stats.name);
    STORE_GAUGES(X)
#undef X
    json_object_set_new(status, "pool", describe_pool(admin));
}

static void describe_status(struct admin *admin, void *argument)
{
    const struct gathering *gathering = argument;
    char boot_id[17];
    snprintf(boot_id, sizeof boot_id, "%016" PRIx64, admin->server->boot_id);
    json_t *status = gathering->result, *counters = json_object();
    json_put_text(status, "version", KVRING_VERSION);
    json_put_text(status, "boot_id", boot_id);
    json_put_seconds(status, "uptime_seconds", clock_now_ns() - admin->started_ns);
    if (gathering->viewer == ADMIN)
        put_everything(status, counters, admin, gathering);
    else
        put_tenant(status, counters, admin, gathering, gathering->viewer);
    json_object_set_new(status, "counters", counters);
}

int report_status(struct admin *admin, const struct question *question, json_t **result,
                  struct error *error)
{
    struct gathering gathering = {question->viewer, .result = *result = json_object()};
    int code =
        admin_task_visit_clients(admin, question->viewer, count_operations, &gathering, error);
    if (code == 0)
        code = admin_task_run(admin, describe_status, &gathering, error);
    if (code == 0)
        json_object_set_new(*result, "warnings", advice_list(admin->server, question->viewer));
    return code;
}

static const char *memory_route(const struct attach_spec *spec)
{
    if (spec->group_count == 0)
        return "none";
    if (attach_is_on_gpu(spec))
        return spec->regions[0].kind == REGION_CUDA_IPC ? "cuda-ipc" : "cuda-vmm";
    return *spec->note ? "staged" : "shared";
}

json_t *report_shards(uint64_t shards)
{
    json_t *numbers = json_array();
    for (uint32_t shard = 0; shard < MAX_SHARDS; shard++) {
        if (shards >> shard & 1)
            json_array_append_new(numbers, json_integer(shard));
    }
    return numbers;
}

static void add_client(struct admin *admin, const struct client *client, void *list)
{
    const struct attach_spec *spec = &client->spec;
    struct member_view member = store_view_member(client->member);
    const struct namespace_id *id = member.instance.namespace_id;
    json_t *object = json_object();
    json_put_count(object, "client", client->id);
    json_put_count(object, "pid", (uint64_t)client->peer.pid);
    json_put_count(object, "uid", client->peer.uid);
    json_put_text(object, "tenant", admin->server->tenants->all[client->tenant].name);
    json_put_text(object, "instance", spec->instance);
    json_put_text(object, "model", member.instance.model);
    json_put_text(object, "role", spec->group_count ? "worker" : "scheduler");
    json_object_set_new(object, "shard",
                        spec->group_count ? json_integer(spec->shard) : json_null());
    json_put_text(object, "namespace", id ? namespace_id_text(id).text : NULL);
    json_object_set_new(object, "missing_shards", report_shards(member.instance.missing_shards));
    json_put_text(object, "memory", memory_route(spec));
    json_put_text(object, "staged_because", *spec->note ? spec->note : NULL);
    json_put_count(object, "mapped_bytes", layout_mapped_bytes(&client->layout));
    json_put_count(object, "kv_bytes", client->advice.kv_bytes);
    json_put_count(object, "gpu_piece_bytes", client->advice.gpu_piece_bytes);
    json_put_seconds(object, "attached_seconds", clock_now_ns() - client->since_ns);
    json_put_count(object, "in_flight", client->ops_in_flight);
    json_put_count(object, "leases", member.leases);
    put_client_counters(object, &client->counters);
    json_array_append_new(list, object);
}

int report_clients(struct admin *admin, const struct question *question, json_t **result,
                   struct error *error)
{
    *result = json_array();
    return admin_task_visit_clients(admin, question->viewer, add_client, *result, error);
}

static void put_geometry(json_t *object, const struct geometry *geometry)
{
    json_t *factors = json_object();
    for (uint32_t i = 0; i < geometry->factor_count; i++)
        json_put_text(factors, geometry->factors[i].name, geometry->factors[i].value);
    json_t *groups = json_array();
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        json_t *group = json_object();
        json_put_count(group, "span", geometry->groups[g].span);
        json_put_count(group, "window", geometry->groups[g].window);
        json_put_count(group, "block_bytes", geometry->groups[g].block_bytes);
        json_put_count(group, "segments", geometry->groups[g].shapes[0].segment_count);
        json_put_text(group, "format", geometry->groups[g].formats[0]);
        json_array_append_new(groups, group);
    }
    json_put_count(object, "shards", geometry->shard_count);
    json_object_set_new(object, "factors", factors);
    json_object_set_new(object, "groups", groups);
}

void report_put_model(json_t *object, const char *label)
{
    char model[LABEL_VALUE_BYTES + 1];
    json_put_text(object, "model", label_find_model(label, model) ? model : NULL);
}

bool report_may_show(const struct admin *admin, uint32_t viewer, const struct namespace_view *view)
{
    return viewer == ADMIN || strcmp(view->tenant, admin->server->tenants->all[viewer].name) == 0;
}

static json_t *describe_namespace(const struct namespace_view *view)
{
    json_t *object = json_object();
    json_put_text(object, "namespace", namespace_id_text(view->id).text);
    json_put_text(object, "tenant", view->tenant);
    report_put_model(object, view->label);
    json_put_text(object, "label", view->label);
    json_put_count(object, "instances", view->instances);
    json_put_count(object, "blocks", view->blocks);
    json_put_count(object, "used_bytes", view->bytes);
    if (view->geometry)
        put_geometry(object, view->geometry);
    return object;
}

static bool add_next_namespace(struct admin *admin, void *argument)
{
    struct gathering *gathering = argument;
    struct namespace_view view;
    if (store_view_namespace(admin->store, gathering->next++, &view) &&
        report_may_show(admin, gathering->viewer, &view))
        json_array_append_new(gathering->result, describe_namespace(&view));
    return gathering->next < MAX_NAMESPACES;
}

int report_namespaces(struct admin *admin, const struct question *question, json_t **result,
                      struct error *error)
{
    struct gathering gathering = {question->viewer, .result = *result = json_array()};
    return admin_task_repeat(admin, add_next_namespace, &gathering, error);
}
