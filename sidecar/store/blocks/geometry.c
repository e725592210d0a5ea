#include "sidecar/store/blocks/geometry.h"

#include <endian.h>
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

/* The factors that decide the namespace: all but the model's name. */
struct factor_list {
    uint32_t count;
    struct factor all[MAX_FACTORS];
};

static void list_factors(struct factor_list *list, const struct attach_spec *spec)
{
    list->count = 0;
    for (uint32_t i = 0; i < spec->factor_count; i++) {
        if (strcmp(spec->factors[i].name, NAME_FACTOR) != 0)
            list->all[list->count++] = spec->factors[i];
    }
}

static int compare_factors(const struct geometry *geometry, const struct factor_list *factors,
                           struct error *error)
{
    for (uint32_t i = 0; i < MAX(geometry->factor_count, factors->count); i++) {
        const struct factor *known = &geometry->factors[i];
        const struct factor *given = &factors->all[i];
        int order = i == geometry->factor_count ? -1
                    : i == factors->count       ? 1
                                                : strcmp(given->name, known->name);
        if (order != 0)
            return FAIL(error, EINVAL, "factor '%s' is %s here, unlike earlier",
                        order < 0 ? given->name : known->name, order < 0 ? "given" : "missing");
        if (strcmp(given->value, known->value) != 0)
            return FAIL(error, EINVAL, "factor '%.80s' is '%.80s' here but was '%.80s' earlier",
                        given->name, given->value, known->value);
    }
    return 0;
}

static bool same_segments(const struct stored_shape *shape, const struct group_spec *given)
{
    bool same = shape->segment_count == given->run_count;
    for (uint32_t i = 0; same && i < given->run_count; i++)
        same = shape->segment_bytes[i] == run_bytes(&given->runs[i]);
    return same;
}

static int compare_groups(const struct geometry *geometry, const struct attach_spec *spec,
                          struct error *error)
{
    if (spec->shard_count != geometry->shard_count || spec->group_count != geometry->group_count)
        return FAIL(error, EINVAL, "it has %u shards and %u groups here but had %u and %u earlier",
                    spec->shard_count, spec->group_count, geometry->shard_count,
                    geometry->group_count);
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct group_geometry *known = &geometry->groups[g];
        const struct group_spec *given = &spec->groups[g];
        if (given->span != known->span || given->window != known->window)
            return FAIL(error, EINVAL,
                        "group %u has span %u and window %u here but had %u and %u earlier", g,
                        given->span, given->window, known->span, known->window);
        if (geometry->known_shards >> spec->shard & 1 &&
            (strcmp(given->format, known->formats[spec->shard]) != 0 ||
             !same_segments(&known->shapes[spec->shard], given)))
            return FAIL(error, EINVAL,
                        "the geometry of shard %u, group %u, differs from an earlier worker's "
                        "('%.80s' here, '%.80s' there)",
                        spec->shard, g, given->format, known->formats[spec->shard]);
    }
    return 0;
}

static void forget_factors(struct geometry *geometry)
{
    for (uint32_t i = 0; i < geometry->factor_count; i++) {
        free((char *)geometry->factors[i].name);
        free((char *)geometry->factors[i].value);
    }
    geometry->factor_count = 0;
}

static bool learn_factors(struct geometry *geometry, const struct factor_list *factors)
{
    geometry->has_factors = true;
    geometry->factor_count = factors->count;
    for (uint32_t i = 0; i < factors->count; i++) {
        struct factor *factor = &geometry->factors[i];
        *factor = (struct factor){strdup(factors->all[i].name), strdup(factors->all[i].value)};
        geometry->has_factors &= factor->name && factor->value;
    }
    if (!geometry->has_factors)
        forget_factors(geometry);
    return geometry->has_factors;
}

static bool learn_groups(struct geometry *geometry, const struct attach_spec *spec)
{
    geometry->groups = calloc(spec->group_count, sizeof *geometry->groups);
    if (!geometry->groups)
        return false;
    geometry->shard_count = spec->shard_count;
    geometry->group_count = spec->group_count;
    geometry->key_step = (uint32_t)attach_key_step(spec);
    for (uint32_t g = 0; g < spec->group_count; g++) {
        geometry->groups[g].span = spec->groups[g].span;
        geometry->groups[g].window = spec->groups[g].window;
    }
    return true;
}

static void forget_shard(struct geometry *geometry, uint32_t shard)
{
    for (uint32_t g = 0; g < geometry->group_count; g++) {
        struct group_geometry *group = &geometry->groups[g];
        free(group->formats[shard]);
        free(group->shapes[shard].segment_bytes);
        group->formats[shard] = NULL;
        group->shapes[shard] = (struct stored_shape){0};
    }
}

static bool learn_shard(struct geometry *geometry, const struct attach_spec *spec)
{
    for (uint32_t g = 0; g < spec->group_count; g++) {
        const struct group_spec *given = &spec->groups[g];
        struct stored_shape *shape = &geometry->groups[g].shapes[spec->shard];
        geometry->groups[g].formats[spec->shard] = strdup(given->format);
        shape->segment_count = given->run_count;
        shape->segment_bytes = calloc(given->run_count + 1, sizeof *shape->segment_bytes);
        if (!shape->segment_bytes || !geometry->groups[g].formats[spec->shard]) {
            forget_shard(geometry, spec->shard);
            return false;
        }
        for (uint32_t i = 0; i < given->run_count; i++)
            shape->segment_bytes[i] = run_bytes(&given->runs[i]);
    }
    geometry->known_shards |= UINT64_C(1) << spec->shard;
    return true;
}

int geometry_merge(struct geometry *geometry, const struct attach_spec *spec, struct error *error)
{
    bool is_worker = spec->group_count > 0;
    struct factor_list factors;
    list_factors(&factors, spec);
    bool states_factors = is_worker || factors.count > 0; /* a scheduler may leave them out */
    if ((geometry->has_factors && states_factors && compare_factors(geometry, &factors, error)) ||
        (geometry->groups && is_worker && compare_groups(geometry, spec, error)))
        return FAIL(error, EINVAL, "the clients of instance '%.80s' disagree: %s", spec->instance,
                    error->text);
    bool new_shard = is_worker && !(geometry->known_shards >> spec->shard & 1);
    if ((!geometry->has_factors && states_factors && !learn_factors(geometry, &factors)) ||
        (!geometry->groups && is_worker && !learn_groups(geometry, spec)) ||
        (new_shard && !learn_shard(geometry, spec)))
        return FAIL_MEMORY(error);
    return 0;
}

static void hash_number(crypto_generichash_state *state, uint64_t number)
{
    uint64_t little = htole64(number);
    crypto_generichash_update(state, (const unsigned char *)&little, sizeof little);
}

static void hash_text(crypto_generichash_state *state, const char *text)
{
    hash_number(state, strlen(text));
    crypto_generichash_update(state, (const unsigned char *)text, strlen(text));
}

static void list_segment(struct segment_list *list, uint64_t bytes)
{
    list->digest = mix64(list->digest + bytes);
    list->segment_count++;
    if (list->run_count == 0 || list->runs[list->run_count - 1].bytes != bytes) {
        if (list->run_count == LISTED_SEGMENT_RUNS)
            return;
        list->runs[list->run_count++].bytes = bytes;
    }
    list->runs[list->run_count - 1].count++;
}

static void seal_group(struct group_geometry *group, uint32_t shard_count,
                       crypto_generichash_state *state)
{
    hash_number(state, group->span);
    hash_number(state, group->window);
    uint64_t bytes = 0;
    group->segments = (struct segment_list){0};
    for (uint32_t shard = 0; shard < shard_count; shard++) {
        struct stored_shape *shape = &group->shapes[shard];
        group->has_gaps |= bytes % CACHE_LINE_BYTES != 0;
        /* Two shards' copies never share a cache line. */
        bytes = shape->offset = round_up(bytes, CACHE_LINE_BYTES);
        hash_text(state, group->formats[shard]);
        hash_number(state, shape->segment_count);
        for (uint32_t i = 0; i < shape->segment_count; i++) {
            hash_number(state, shape->segment_bytes[i]);
            list_segment(&group->segments, shape->segment_bytes[i]);
            bytes += shape->segment_bytes[i];
        }
    }
    group->block_bytes = bytes;
    group->pages = (uint32_t)MAX(divide_up(bytes, PAGE_BYTES), 1);
}

/* Every list and text is preceded by its length, so no two descriptions hash the same bytes. */
void geometry_seal(struct geometry *geometry, const char *tenant, struct namespace_id *id)
{
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof id->bytes);
    hash_text(&state, "kvring namespace 1");
    hash_text(&state, tenant);
    hash_number(&state, geometry->factor_count);
    for (uint32_t i = 0; i < geometry->factor_count; i++) {
        hash_text(&state, geometry->factors[i].name);
        hash_text(&state, geometry->factors[i].value);
    }
    hash_number(&state, geometry->shard_count);
    hash_number(&state, geometry->group_count);
    for (uint32_t g = 0; g < geometry->group_count; g++)
        seal_group(&geometry->groups[g], geometry->shard_count, &state);
    crypto_generichash_final(&state, id->bytes, sizeof id->bytes);
}

void geometry_destroy(struct geometry *geometry)
{
    if (!geometry)
        return;
    forget_factors(geometry);
    for (uint32_t shard = 0; shard < geometry->shard_count; shard++)
        forget_shard(geometry, shard);
    free(geometry->groups);
    free(geometry);
}
