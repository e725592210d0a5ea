/*
 * Whose each namespace on the SSD is, and its label. A namespace is kept while a ring has a record
 * of it. Calls that take the lock are not for the control thread.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "sidecar/store/store.h"

#define COMMON_SSD_SHARE 0

/* Constant, and never freed before the whole. */
struct ssd_tenant {
    char name[TENANT_NAME_BYTES];
    int64_t ttl_ms;
    uint32_t share;
    SLIST_ENTRY(ssd_tenant) link;
};

struct ssd_namespace {
    struct namespace_id id;
    const struct ssd_tenant *_Atomic tenant; /* set once; records of release 0.1 do not say */
    _Atomic bool has_label;                  /* which is constant from then on */
    char label[LABEL_BYTES];
    uint32_t references;
};

struct ssd_namespaces {
    struct ssd_tenant configured[MAX_TENANTS];
    uint32_t configured_count;
    int64_t ttl_ms;                 /* of any other tenant */
    _Atomic uint32_t named;         /* counts the namespaces whose tenant became known late */
    _Atomic uint32_t subscriptions; /* while there are any, expired records are hidden promptly */

    pthread_mutex_t lock;
    void *by_id; /* a tree */
    SLIST_HEAD(, ssd_tenant) gone;
};

/* The tenants with an SSD share get the numbers from 1. */
void namespaces_init(struct ssd_namespaces *namespaces, const struct tenant_config *tenants,
                     uint32_t tenant_count, int64_t ttl_ms);
void namespaces_free(struct ssd_namespaces *namespaces);

/* These take the lock. `tenant` may be empty. NULL if memory ran out. */
struct ssd_namespace *namespace_acquire(struct ssd_namespaces *namespaces,
                                        const struct namespace_id *id, const char *tenant);
void namespace_release(struct ssd_namespaces *namespaces, struct ssd_namespace *space);
void namespace_set_label(struct ssd_namespaces *namespaces, struct ssd_namespace *space,
                         const char *label);

/* These take none. NULL for a tenant that the flags do not name. */
const struct ssd_tenant *namespaces_find_tenant(const struct ssd_namespaces *namespaces,
                                                const char *name);
void namespace_set_tenant(struct ssd_namespaces *namespaces, struct ssd_namespace *space,
                          const struct ssd_tenant *tenant);

static inline int64_t namespaces_expiry_ms(const struct ssd_namespaces *namespaces,
                                           const struct ssd_tenant *tenant,
                                           const struct block_stamp *stamp)
{
    return stamp_expiry_ms(stamp, tenant ? tenant->ttl_ms : namespaces->ttl_ms);
}
