#include "sidecar/ssd/report.h"

#include "base/json.h"
#include "sidecar/ssd/ssd.h"

static void put_mode(json_t *object, const struct ssd_ring *ring)
{
    json_put_text(object, "io", ring->engine->name);
    json_object_set_new(object, "direct", json_boolean(ring->file.direct));
    json_put_count(object, "registered_bytes", ring->engine->registered_bytes);
    json_put_count(object, "size_bytes", ring->lap_bytes);
    json_put_count(object, "head", ring->head);
    json_put_count(object, "tail", ssd_ring_tail(ring));
}

static const char *problem_of(const struct ssd_ring *ring)
{
    if (ring->health == HEALTH_UNUSABLE)
        return ring->unusable_because.text;
    if (ring->is_out_of_order)
        return "it writes nothing since its resize broke off; restart kvringd";
    return ring->health == HEALTH_DOWN ? strerror(ring->down_because) : NULL;
}

void ssd_report_problems(const struct ssd *ssd, json_t *problems)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        const char *problem = problem_of(ssd->rings[i]);
        if (problem)
            json_array_append_new(problems, json_sprintf("SSD ring %u is down: %s", i, problem));
    }
}

static json_t *describe_ring(const struct ssd_ring *ring)
{
    static const char *const names[] = {
        [HEALTH_UNUSABLE] = "down",
        [HEALTH_RECOVERING] = "recovering",
        [HEALTH_UP] = "up",
        [HEALTH_DOWN] = "down",
    };
    enum ssd_ring_health health = ring->health;
    json_t *object = json_object();
    json_put_count(object, "ring", ring->setup.number);
    json_put_text(object, "path", ring->file.path);
    json_put_text(object, "state",
                  health == HEALTH_UP && ring->is_resizing ? "resizing" : names[health]);
    json_put_text(object, "share", *ring->plan.tenant ? ring->plan.tenant : NULL);
    json_put_text(object, "problem", problem_of(ring));
    if (health != HEALTH_UNUSABLE)
        put_mode(object, ring);
    uint64_t retirements = ring->counters.retirements;
    uint64_t commits = ring->counters.commits;
    json_put_count(object, "generations", commits - MIN(retirements, commits));
#define X(name) json_put_count(object, #name, ring->counters.name);
    SSD_COUNTERS(X)
#undef X
    return object;
}

json_t *ssd_report_rings(const struct ssd *ssd)
{
    json_t *rings = json_array();
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (!ssd->rings[i]->is_removed)
            json_array_append_new(rings, describe_ring(ssd->rings[i]));
    }
    return rings;
}

struct listed_namespaces {
    json_t *list, *by_id;
    const char *tenant;
};

static json_t *describe_namespace(const struct ssd_namespace *space,
                                  const struct ssd_tenant *tenant)
{
    char model[LABEL_VALUE_BYTES + 1];
    const char *label = space->has_label ? space->label : NULL;
    json_t *object = json_object();
    json_put_text(object, "namespace", namespace_id_text(&space->id).text);
    json_put_text(object, "tenant", tenant ? tenant->name : NULL);
    json_put_text(object, "model", label && label_find_model(label, model) ? model : NULL);
    json_put_text(object, "label", label);
    json_put_count(object, "instances", 0);
    json_put_count(object, "blocks", 0);
    json_put_count(object, "used_bytes", 0);
    return object;
}

/* NULL if it is not the viewer's. */
static json_t *find_or_add(struct listed_namespaces *listed, const struct ssd_namespace *space)
{
    const struct ssd_tenant *tenant = space->tenant;
    json_t *object = json_object_get(listed->by_id, namespace_id_text(&space->id).text);
    if (object || (listed->tenant && (!tenant || strcmp(tenant->name, listed->tenant) != 0)))
        return object;
    object = describe_namespace(space, tenant);
    json_array_append(listed->list, object);
    json_object_set_new(listed->by_id, namespace_id_text(&space->id).text, object);
    return object;
}

static void add_to(json_t *object, const char *name, uint64_t count)
{
    json_put_count(object, name, json_count(object, name) + count);
}

static void add_kind(void *listed, const struct record_kind *kind)
{
    uint64_t records = kind->visible;
    json_t *object = records ? find_or_add(listed, kind->space) : NULL;
    if (!object)
        return;
    add_to(object, "ssd_blocks", records);
    add_to(object, "ssd_bytes", records * kind_record_bytes(kind));
}

void ssd_report_namespaces(struct ssd *ssd, json_t *namespaces, const char *tenant)
{
    struct listed_namespaces listed = {namespaces, json_object(), tenant};
    size_t i;
    json_t *object;
    json_array_foreach (namespaces, i, object)
        json_object_set(listed.by_id, json_text(object, "namespace"), object);
    for (uint32_t ring = 0; ring < ssd->ring_count; ring++) {
        if (ssd->rings[ring]->health != HEALTH_UNUSABLE)
            log_entries_visit_kinds(&ssd->rings[ring]->log_entries, add_kind, &listed);
    }
    json_decref(listed.by_id);
    json_array_foreach (namespaces, i, object) {
        add_to(object, "ssd_blocks", 0);
        add_to(object, "ssd_bytes", 0);
    }
}
