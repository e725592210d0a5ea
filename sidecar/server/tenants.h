/* The tenants that the options name. Read once at start, then constant. */
#pragma once

#include "base/options.h"
#include "sidecar/store/store.h"

#define DEFAULT_TENANT 0 /* that of --socket */
/* In place of a tenant's number: whoever came through the admin socket. */
#define ADMIN MAX_TENANTS

struct tenants {
    struct tenant_config all[MAX_TENANTS];
    const char *sockets[MAX_TENANTS]; /* the default tenant's may be NULL */
    uint32_t count;
};

/* Adds the default tenant, whose socket is set already, and one for each NAME=PATH[:QUOTA]. */
int tenants_read(struct tenants *tenants, const struct option_list *given, uint64_t pool_bytes,
                 struct error *error);

/* From NAME=TIME and NAME=SIZE. `ttl_ms` is the sidecar's, and `ssd_bytes` the whole SSD's. */
int tenants_read_ttls(struct tenants *tenants, const struct option_list *given, int64_t ttl_ms,
                      struct error *error);
int tenants_read_ssd_shares(struct tenants *tenants, const struct option_list *given,
                            uint64_t ssd_bytes, uint64_t least_bytes, struct error *error);

/* From NAME=SIZE, after the quotas. It gives the others their default. */
int tenants_read_keep_budgets(struct tenants *tenants, const struct option_list *given,
                              uint64_t pool_bytes, struct error *error);

bool tenant_name_is_valid(const char *name);

static inline bool tenant_may_see(uint32_t viewer, uint32_t tenant)
{
    return viewer == ADMIN || viewer == tenant;
}
