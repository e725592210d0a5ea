#include "sidecar/store/blocks/erasure.h"

#include <search.h>
#include <stdlib.h>

#include "base/text.h"

#define TARGET_BYTES (sizeof(struct erasure) - offsetof(struct erasure, kind))

/* The erasures of one namespace, tenant or tag. */
struct target {
    struct erasure first;
    struct erasure_match latest;
};

static int compare_ids(const void *a, const void *b)
{
    return memcmp(a, b, sizeof((struct erasure *)0)->id);
}

static int compare_targets(const void *a, const void *b)
{
    return memcmp((const char *)a + offsetof(struct erasure, kind),
                  (const char *)b + offsetof(struct erasure, kind), TARGET_BYTES);
}

bool erasure_is_sound(const struct erasure *erasure)
{
    size_t used = erasure->kind == ERASE_NAMESPACE ? sizeof erasure->namespace_id
                  : erasure->kind == ERASE_TAG
                      ? sizeof erasure->tag
                      : strnlen(erasure->tenant, sizeof erasure->tenant - 1);
    for (size_t i = used; i < sizeof erasure->tenant; i++) {
        if (erasure->tenant[i])
            return false;
    }
    return erasure->kind >= ERASE_NAMESPACE && erasure->kind <= ERASE_TAG &&
           erasure->made_ms >= 0 && erasure->applied_ms >= 0 && erasure->applied_ms < INT64_MAX / 2;
}

static void take_latest(struct erasure_match *match, struct erasure_match other)
{
    match->era = MAX(match->era, other.era);
    match->made_ms = MAX(match->made_ms, other.made_ms);
    match->applied_ms = MAX(match->applied_ms, other.applied_ms);
}

static struct target *find_or_add_target(struct erasure_list *list, const struct erasure *erasure)
{
    struct target **found = tfind(erasure, &list->by_target, compare_targets);
    if (found)
        return *found;
    struct target *target = malloc(sizeof *target);
    if (target)
        *target = (struct target){*erasure};
    if (target && tsearch(target, &list->by_target, compare_targets))
        return target;
    free(target);
    return NULL;
}

bool erasure_list_add(struct erasure_list *list, const struct erasure *erasure)
{
    if (list->count == list->capacity) {
        uint32_t capacity = MAX(2 * list->capacity, 16);
        struct erasure *grown = reallocarray(list->all, capacity, sizeof *grown);
        if (!grown)
            return false;
        list->all = grown;
        list->capacity = capacity;
    }
    struct target *target = find_or_add_target(list, erasure);
    void *id = target ? malloc(sizeof erasure->id) : NULL;
    void **added =
        id ? tsearch(memcpy(id, erasure->id, sizeof erasure->id), &list->by_id, compare_ids) : NULL;
    if (!added || *added != id)
        free(id);
    if (!added)
        return false;
    list->all[list->count++] = *erasure;
    take_latest(&target->latest,
                (struct erasure_match){list->count, erasure->made_ms, erasure->applied_ms});
    return true;
}

bool erasure_list_has(const struct erasure_list *list, const struct erasure *erasure)
{
    return tfind(erasure->id, &list->by_id, compare_ids) != NULL;
}

struct erasure_match erasure_list_match(const struct erasure_list *list,
                                        const struct namespace_id *id, const char *tenant,
                                        uint64_t tag)
{
    struct erasure_match match = {0};
    for (uint32_t kind = ERASE_NAMESPACE; list->count > 0 && kind <= ERASE_TAG; kind++) {
        struct erasure wanted;
        memset(&wanted, 0, sizeof wanted);
        wanted.kind = kind;
        if (kind == ERASE_NAMESPACE && id)
            wanted.namespace_id = *id;
        else if (kind == ERASE_TENANT && tenant)
            text_copy(wanted.tenant, sizeof wanted.tenant, tenant);
        else if (kind == ERASE_TAG && tag)
            wanted.tag = tag;
        else
            continue;
        struct target *const *found = tfind(&wanted, &list->by_target, compare_targets);
        if (found)
            take_latest(&match, (*found)->latest);
    }
    return match;
}

void erasure_list_free(struct erasure_list *list)
{
    tdestroy(list->by_id, free);
    tdestroy(list->by_target, free);
    free(list->all);
    *list = (struct erasure_list){0};
}
