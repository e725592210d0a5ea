#include "sidecar/admin/why.h"

#include "base/clock.h"
#include "base/json.h"
#include "sidecar/admin/difference.h"

#define MAX_NEIGHBOURS 3
/* A namespace that holds none of the missed keys is named if it differs in no more than this. */
#define NEAR_DIFFERENCES 2
/* Of the control thread's time, to compare instances with namespaces. Every tenant waits. */
#define COMPARING_NS (50 * MILLISECOND)

struct explaining {
    struct admin *admin;
    const struct question *question;
    json_t *instances;
    int64_t compare_until_ns; /* by the thread's own clock */
};

json_t *why_list_causes(const struct miss_counts *counts)
{
    static const char *const names[MISS_CAUSES] = {
        [MISS_NEVER_SAVED] = "never_saved", [MISS_EVICTED] = "evicted",
        [MISS_SHARD] = "shard_missing",     [MISS_DEADLINE] = "deadline",
        [MISS_BEING_SAVED] = "being_saved", [MISS_NO_ROOM] = "no_room",
        [MISS_READ_FAILED] = "read_failed", [MISS_DROPPED] = "dropped",
        [MISS_REFUSED] = "refused",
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

/* Null once the time for comparing is spent. */
static json_t *list_neighbours(const struct explaining *explaining,
                               const struct instance_view *instance)
{
    json_t *nearest = json_array();
    bool is_worth_it = misses_remembered(instance->misses) > 0;
    for (uint32_t position = 0; is_worth_it && position < MAX_NAMESPACES; position++) {
        struct namespace_view other;
        if (!store_view_namespace(explaining->admin->store, position, &other) ||
            !report_may_show(explaining->admin, explaining->question->viewer, &other) ||
            namespace_id_equal(other.id, instance->namespace_id))
            continue;
        if (clock_read_ns(CLOCK_THREAD_CPUTIME_ID) > explaining->compare_until_ns) {
            json_decref(nearest);
            return json_null();
        }
        json_t *neighbour = describe_neighbour(explaining->admin, instance, &other);
        size_t at = json_array_size(nearest);
        while (neighbour && at > 0 && is_nearer(neighbour, json_array_get(nearest, at - 1)))
            at--;
        json_array_insert_new(nearest, at, neighbour);
        json_array_remove(nearest, MAX_NEIGHBOURS);
    }
    return nearest;
}

static void explain(void *context, const struct instance_view *instance)
{
    const struct explaining *explaining = context;
    const char *wanted = explaining->question->argument;
    if (!tenant_may_see(explaining->question->viewer, instance->tenant) ||
        (*wanted && strcmp(wanted, instance->name) != 0))
        return;
    const struct namespace_id *id = instance->namespace_id;
    json_t *object = json_object();
    json_put_text(object, "instance", instance->name);
    json_put_text(object, "model", instance->model);
    json_put_text(object, "tenant", explaining->admin->server->tenants->all[instance->tenant].name);
    json_put_text(object, "namespace", id ? namespace_id_text(id).text : NULL);
    json_put_count(object, "lookups", instance->lookups);
    json_put_count(object, "asked_keys", instance->asked_keys);
    json_put_count(object, "hit_keys", instance->hit_keys);
    json_object_set_new(object, "missing_shards", report_shards(instance->missing_shards));
    json_object_set_new(object, "unsaved_shards", report_shards(instance->misses->absent_shards));
    json_object_set_new(object, "misses", why_list_causes(&instance->misses->counts));
    json_put_count(object, "missed_keys_compared", misses_remembered(instance->misses));
    json_object_set_new(object, "near_namespaces", list_neighbours(explaining, instance));
    json_array_insert_new(explaining->instances, 0, object);
}

json_t *why_report(struct admin *admin, void *question)
{
    struct explaining explaining = {admin, question, json_array(),
                                    clock_read_ns(CLOCK_THREAD_CPUTIME_ID) + COMPARING_NS};
    store_visit_instances(admin->store, explain, &explaining);
    return explaining.instances;
}
