#include "sidecar/admin/why.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/json.h"
#include "sidecar/admin/difference.h"

#define MAX_NEIGHBOURS 3
/* A namespace that holds none of the missed keys is named if it differs in no more than this. */
#define NEAR_DIFFERENCES 2
/* To compare instances with namespaces. Later instances are reported without that. */
#define COMPARING_NS SECOND

/* Each instance is reached through one of its clients. */
struct explaining {
    const struct question *question;
    int64_t compare_until_ns;
    struct client_list clients;
    uint32_t next_client;
    json_t *seen; /* a set of tenants' numbers with instances' names */
    json_t *instances;
    /* While the last of `instances` is being compared. */
    json_t *nearest;
    uint32_t next_namespace;
};

json_t *why_list_causes(const struct miss_counts *counts)
{
    static const char *const names[MISS_CAUSES] = {
        [MISS_NEVER_SAVED] = "never_saved", [MISS_EVICTED] = "evicted",
        [MISS_SHARD] = "shard_missing",     [MISS_DEADLINE] = "deadline",
        [MISS_BEING_SAVED] = "being_saved", [MISS_NO_ROOM] = "no_room",
        [MISS_READ_FAILED] = "read_failed", [MISS_DROPPED] = "dropped",
        [MISS_REFUSED] = "refused",         [MISS_DIRECTORY] = "directory",
    };
    json_t *causes = json_array();
    for (unsigned cause = 0; cause < MISS_CAUSES; cause++) {
        json_t *object = json_object();
        json_put_text(object, "cause", names[cause]);
        json_put_count(object, "lookups", counts->lookups[cause]);
        json_put_count(object, "keys", counts->keys[cause]);
        json_array_append_new(causes, object);
    }
    return causes;
}

static bool is_nearer(const json_t *left, const json_t *right)
{
    uint64_t left_held = json_count(left, "missed_keys_held");
    uint64_t right_held = json_count(right, "missed_keys_held");
    return left_held != right_held ? left_held > right_held
                                   : json_array_size(json_object_get(left, "differences")) <
                                         json_array_size(json_object_get(right, "differences"));
}

/* NULL if it is not near. */
static json_t *describe_neighbour(const struct admin *admin, const struct instance_view *instance,
                                  const struct namespace_view *other)
{
    uint32_t held = store_count_misses_held(admin->store, instance->misses, other->id);
    json_t *differences = difference_list(admin->server->tenants->all[instance->tenant].name,
                                          instance->geometry, other);
    if (held == 0 && json_array_size(differences) > NEAR_DIFFERENCES) {
        json_decref(differences);
        return NULL;
    }
    json_t *object = json_object();
    json_put_text(object, "namespace", namespace_id_text(other->id).text);
    report_put_model(object, other->label);
    json_put_count(object, "blocks", other->blocks);
    json_put_count(object, "missed_keys_held", held);
    json_object_set_new(object, "differences", differences);
    return object;
}

static void compare(const struct admin *admin, struct explaining *explaining,
                    const struct instance_view *instance)
{
    struct namespace_view other;
    if (!store_view_namespace(admin->store, explaining->next_namespace++, &other) ||
        !report_may_show(admin, explaining->question->viewer, &other) ||
        namespace_id_equal(other.id, instance->namespace_id))
        return;
    json_t *neighbour = describe_neighbour(admin, instance, &other);
    size_t at = json_array_size(explaining->nearest);
    while (neighbour && at > 0 && is_nearer(neighbour, json_array_get(explaining->nearest, at - 1)))
        at--;
    json_array_insert_new(explaining->nearest, at, neighbour);
    json_array_remove(explaining->nearest, MAX_NEIGHBOURS);
}

static json_t *describe_instance(const struct admin *admin, const struct instance_view *instance)
{
    const struct namespace_id *id = instance->namespace_id;
    json_t *object = json_object();
    json_put_text(object, "instance", instance->name);
    json_put_text(object, "model", instance->model);
    json_put_text(object, "tenant", admin->server->tenants->all[instance->tenant].name);
    json_put_text(object, "namespace", id ? namespace_id_text(id).text : NULL);
    json_put_count(object, "lookups", instance->lookups);
    json_put_count(object, "asked_keys", instance->asked_keys);
    json_put_count(object, "hit_keys", instance->hit_keys);
    json_object_set_new(object, "missing_shards", report_shards(instance->missing_shards));
    json_object_set_new(object, "unsaved_shards", report_shards(instance->misses->absent_shards));
    json_object_set_new(object, "misses", why_list_causes(&instance->misses->counts));
    json_put_count(object, "missed_keys_compared", misses_remembered(instance->misses));
    json_object_set_new(object, "near_namespaces", json_array());
    return object;
}

/* Lists the instance if it is wanted and new. True if it has misses to compare. */
static bool begin_instance(const struct admin *admin, struct explaining *explaining,
                           const struct instance_view *instance)
{
    const char *wanted = explaining->question->argument;
    char name[MAX_NAME_BYTES + 16];
    snprintf(name, sizeof name, "%u %s", instance->tenant, instance->name);
    if ((*wanted && strcmp(wanted, instance->name) != 0) || json_object_get(explaining->seen, name))
        return false;
    json_object_set_new_nocheck(explaining->seen, name, json_true());
    if (json_array_append_new(explaining->instances, describe_instance(admin, instance)) != 0 ||
        misses_remembered(instance->misses) == 0)
        return false;
    explaining->nearest = json_array();
    explaining->next_namespace = 0;
    return explaining->nearest != NULL;
}

/* A comparison that was cut short is reported as null. */
static void end_comparing(struct explaining *explaining)
{
    json_t *last =
        json_array_get(explaining->instances, json_array_size(explaining->instances) - 1);
    bool is_whole = explaining->next_namespace == MAX_NAMESPACES;
    json_object_set(last, "near_namespaces", is_whole ? explaining->nearest : json_null());
    json_decref(explaining->nearest);
    explaining->nearest = NULL;
}

/* Lists one instance, or compares it with one namespace. */
static bool take_step(struct admin *admin, void *argument)
{
    struct explaining *explaining = argument;
    if (explaining->next_client == explaining->clients.count)
        return false;
    const struct client *client = control_find_client(
        &admin->server->control, explaining->clients.refs[explaining->next_client]);
    if (client) {
        struct instance_view instance = store_view_member(client->member).instance;
        if ((explaining->nearest || begin_instance(admin, explaining, &instance)) &&
            explaining->next_namespace < MAX_NAMESPACES &&
            clock_now_ns() < explaining->compare_until_ns) {
            compare(admin, explaining, &instance);
            return true;
        }
    }
    if (explaining->nearest)
        end_comparing(explaining);
    explaining->next_client++;
    return true;
}

int why_report(struct admin *admin, const struct question *question, json_t **result,
               struct error *error)
{
    struct explaining explaining = {question, clock_now_ns() + COMPARING_NS, .seen = json_object(),
                                    .instances = *result = json_array()};
    int code = connections_list_clients(&admin->server->connections, question->viewer,
                                        &explaining.clients, error);
    if (code == 0)
        code = admin_task_repeat(admin, take_step, &explaining, error);
    free(explaining.clients.refs);
    json_decref(explaining.seen);
    json_decref(explaining.nearest);
    return code;
}
