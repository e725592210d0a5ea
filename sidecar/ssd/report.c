#include "sidecar/ssd/report.h"

#include "base/json.h"
#include "sidecar/ssd/ssd.h"

static void put_mode(json_t *object, const struct ssd_ring *ring)
{
    json_put_text(object, "io", ring->engine->name);
    json_object_set_new(object, "direct", json_boolean(ring->file.direct));
    json_put_count(object, "registered_bytes", ring->engine->registered_bytes);
    json_put_count(object, "size_bytes", ring_file_data_bytes(&ring->file));
    json_put_count(object, "head", ring->head);
    json_put_count(object, "tail", ring_tail(ring));
}

static const char *problem_of(const struct ssd_ring *ring)
{
    if (ring->health == HEALTH_UNUSABLE)
        return ring->unusable_because.text;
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
    enum ring_health health = ring->health;
    json_t *object = json_object();
    json_put_count(object, "ring", ring->setup.number);
    json_put_text(object, "path", ring->file.path);
    json_put_text(object, "state", names[health]);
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
    for (uint32_t i = 0; i < ssd->ring_count; i++)
        json_array_append_new(rings, describe_ring(ssd->rings[i]));
    return rings;
}

static json_t *find_or_add(json_t *namespaces, const char *id)
{
    size_t i;
    json_t *object;
    json_array_foreach (namespaces, i, object) {
        if (strcmp(json_text(object, "namespace"), id) == 0)
            return object;
    }
    object = json_pack("{sssisisi}", "namespace", id, "instances", 0, "blocks", 0, "used_bytes", 0);
    json_array_append_new(namespaces, object);
    return object;
}

static void add_to(json_t *object, const char *name, uint64_t count)
{
    json_put_count(object, name, json_count(object, name) + count);
}

static void add_kind(void *namespaces, const struct record_kind *kind)
{
    uint64_t records = kind->visible;
    if (records == 0)
        return;
    json_t *object = find_or_add(namespaces, namespace_id_text(&kind->id).text);
    add_to(object, "ssd_blocks", records);
    add_to(object, "ssd_bytes", records * record_bytes(kind->pages));
}

void ssd_report_namespaces(struct ssd *ssd, json_t *namespaces, bool with_unlisted)
{
    size_t listed = json_array_size(namespaces);
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (ssd->rings[i]->health != HEALTH_UNUSABLE)
            log_entries_visit_kinds(&ssd->rings[i]->log_entries, add_kind, namespaces);
    }
    while (!with_unlisted && json_array_remove(namespaces, listed) == 0)
        continue;
    size_t i;
    json_t *object;
    json_array_foreach (namespaces, i, object) {
        add_to(object, "ssd_blocks", 0);
        add_to(object, "ssd_bytes", 0);
    }
}
