#include "sidecar/ssd/namespaces.h"

#include <search.h>
#include <stdlib.h>

#include "base/text.h"

void namespaces_init(struct ssd_namespaces *namespaces, const struct tenant_config *tenants,
                     uint32_t tenant_count, int64_t ttl_ms)
{
    *namespaces = (struct ssd_namespaces){
        .configured_count = tenant_count, .ttl_ms = ttl_ms, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (uint32_t i = 0, shares = 0; i < tenant_count; i++) {
        struct ssd_tenant *tenant = &namespaces->configured[i];
        text_copy(tenant->name, sizeof tenant->name, tenants[i].name);
        tenant->ttl_ms = tenants[i].ttl_ms;
        tenant->share = tenants[i].ssd_bytes ? ++shares : COMMON_SSD_SHARE;
    }
}

void namespaces_free(struct ssd_namespaces *namespaces)
{
    for (struct ssd_tenant *tenant; (tenant = SLIST_FIRST(&namespaces->gone)); free(tenant))
        SLIST_REMOVE_HEAD(&namespaces->gone, link);
}

/* ---- Tenants ---- */

const struct ssd_tenant *namespaces_find_tenant(const struct ssd_namespaces *namespaces,
                                                const char *name)
{
    for (uint32_t i = 0; i < namespaces->configured_count; i++) {
        if (strcmp(namespaces->configured[i].name, name) == 0)
            return &namespaces->configured[i];
    }
    return NULL;
}

static const struct ssd_tenant *find_or_add_tenant(struct ssd_namespaces *namespaces,
                                                   const char *name)
{
    const struct ssd_tenant *configured = namespaces_find_tenant(namespaces, name);
    if (configured)
        return configured;
    struct ssd_tenant *tenant;
    SLIST_FOREACH(tenant, &namespaces->gone, link)
    {
        if (strcmp(tenant->name, name) == 0)
            return tenant;
    }
    if (!(tenant = calloc(1, sizeof *tenant)))
        return NULL;
    text_copy(tenant->name, sizeof tenant->name, name);
    text_make_printable(tenant->name);
    tenant->ttl_ms = namespaces->ttl_ms;
    SLIST_INSERT_HEAD(&namespaces->gone, tenant, link);
    return tenant;
}

void namespace_set_tenant(struct ssd_namespaces *namespaces, struct ssd_namespace *space,
                          const struct ssd_tenant *tenant)
{
    const struct ssd_tenant *none = NULL;
    if (tenant && atomic_compare_exchange_strong(&space->tenant, &none, tenant))
        namespaces->named++;
}

/* ---- Namespaces ---- */

static int compare_ids(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct namespace_id));
}

static struct ssd_namespace *find_or_add(struct ssd_namespaces *namespaces,
                                         const struct namespace_id *id,
                                         const struct ssd_tenant *tenant)
{
    struct ssd_namespace **found = tfind(id, &namespaces->by_id, compare_ids);
    if (found) {
        namespace_set_tenant(namespaces, *found, tenant);
        return *found;
    }
    struct ssd_namespace *space = malloc(sizeof *space);
    if (space)
        *space = (struct ssd_namespace){*id, tenant};
    if (space && tsearch(space, &namespaces->by_id, compare_ids))
        return space;
    free(space);
    return NULL;
}

struct ssd_namespace *namespace_acquire(struct ssd_namespaces *namespaces,
                                        const struct namespace_id *id, const char *tenant)
{
    pthread_mutex_lock(&namespaces->lock);
    const struct ssd_tenant *owner = *tenant ? find_or_add_tenant(namespaces, tenant) : NULL;
    struct ssd_namespace *space = owner || !*tenant ? find_or_add(namespaces, id, owner) : NULL;
    if (space)
        space->references++;
    pthread_mutex_unlock(&namespaces->lock);
    return space;
}

void namespace_release(struct ssd_namespaces *namespaces, struct ssd_namespace *space)
{
    pthread_mutex_lock(&namespaces->lock);
    if (--space->references == 0) {
        tdelete(space, &namespaces->by_id, compare_ids);
        free(space);
    }
    pthread_mutex_unlock(&namespaces->lock);
}

void namespace_set_label(struct ssd_namespaces *namespaces, struct ssd_namespace *space,
                         const char *label)
{
    if (space->has_label || !*label)
        return;
    pthread_mutex_lock(&namespaces->lock);
    if (!space->has_label) {
        text_copy(space->label, sizeof space->label, label);
        text_make_printable(space->label);
        space->has_label = true;
    }
    pthread_mutex_unlock(&namespaces->lock);
}
