#include "sidecar/admin/estimate.h"

#include <errno.h>
#include <stdio.h>

#include "base/json.h"
#include "shmipc/command.h"

/* With less, chance alone moves a ratio by points. The dashboard has the second too. */
#define MIN_LOOKUPS 100
#define MIN_SAMPLED_KEYS 2000
#define MAX_LOST_SHARE 0.02

static const char *state_of(const struct estimate_counts *counts)
{
    if (counts->lost > MAX_LOST_SHARE * (counts->played + counts->lost))
        return "overloaded";
    if (counts->lookups < MIN_LOOKUPS || counts->sampled_keys < MIN_SAMPLED_KEYS)
        return "too_little_traffic";
    return "ready";
}

static void put_rounded(json_t *object, const char *name, double count)
{
    json_put_count(object, name, (uint64_t)(count + 0.5));
}

static void put_counts(json_t *object, const struct estimate_counts *counts)
{
    put_rounded(object, "lookups", counts->lookups);
    put_rounded(object, "lookup_keys", counts->keys);
    put_rounded(object, "sampled_keys", counts->sampled_keys);
    put_rounded(object, "lost_requests", counts->lost);
}

static json_t *percent_of(double part, double whole)
{
    return whole > 0 ? json_real(100 * MAX(part, 0) / whole) : json_null();
}

/* Its quota and its own SSD, or what the tenants without one have in common. */
static struct original room_of(const struct original *whole, uint32_t tenant)
{
    struct original common = *whole;
    const struct tenant_config *own = &whole->tenants[tenant];
    for (uint32_t i = 0; i < whole->tenant_count; i++) {
        common.pool_bytes -= (uint64_t)whole->tenants[i].quota_pages * PAGE_BYTES;
        common.ssd_bytes -= whole->tenants[i].ssd_bytes;
    }
    return (struct original){own->quota_pages ? (uint64_t)own->quota_pages * PAGE_BYTES
                                              : common.pool_bytes,
                             own->ssd_bytes ? own->ssd_bytes : common.ssd_bytes};
}

static json_t *describe_tenant(struct estimator *estimator, uint32_t tenant)
{
    const struct original *original = estimator_original(estimator);
    struct original room = room_of(original, tenant);
    struct estimate estimate = estimator_read(estimator, tenant);
    const struct estimate_counts *counts = &estimate.recent;
    bool is_ready = strcmp(state_of(counts), "ready") == 0;
    json_t *object = json_object(), *sizes = json_array();
    json_put_text(object, "tenant", original->tenants[tenant].name);
    json_put_text(object, "state", state_of(counts));
    put_counts(object, counts);
    json_object_set_new(object, "measured_hit_percent", percent_of(counts->hit_keys, counts->keys));
    for (unsigned i = 0; i < miniature_count(original); i++) {
        struct miniature_size size = miniature_size(original, i);
        json_t *row = json_pack("{sfsf}", "ram_times", size.ram, "ssd_times", size.ssd);
        put_rounded(row, "ram_bytes", size.ram * (double)room.pool_bytes);
        put_rounded(row, "ssd_bytes", size.ssd * (double)room.ssd_bytes);
        json_object_set_new(row, "hit_percent",
                            is_ready
                                ? percent_of(counts->keys - counts->missed_keys[i], counts->keys)
                                : json_null());
        json_object_set_new(row, "has_filled", json_boolean(estimate.has_filled[i]));
        json_array_append_new(sizes, row);
    }
    json_object_set_new(object, "sizes", sizes);
    return object;
}

static void do_nothing(struct admin *admin, void *unused)
{
    (void)admin, (void)unused;
}

int estimate_report(struct admin *admin, const struct question *question, json_t **result,
                    struct error *error)
{
    if (!admin->estimator)
        return FAIL(error, ENOTSUP, "this sidecar keeps no estimate; start it with --estimate=on");
    /* An operation is answered before it is fed, but within the same step. */
    int code = admin_task_run(admin, do_nothing, NULL, error);
    if (code != 0)
        return code;
    bool is_current = estimator_catch_up(admin->estimator, clock_now_ns() + COMMAND_WORK_NS,
                                         &admin->server->connections.stopping);
    json_t *tenants = json_array();
    for (uint32_t tenant = 0; tenant < admin->server->tenants->count; tenant++) {
        if (tenant_may_see(question->viewer, tenant))
            json_array_append_new(tenants, describe_tenant(admin->estimator, tenant));
    }
    *result = json_pack("{sosb}", "tenants", tenants, "is_behind", !is_current);
    if (question->viewer == ADMIN)
        json_put_count(*result, "memory_bytes", estimator_memory_bytes(admin->estimator));
    return 0;
}

static void put_factor(json_t *object, const char *name, double factor)
{
    char text[16];
    snprintf(text, sizeof text, "%g", factor);
    json_put_text(object, name, text);
}

json_t *estimate_totals(const struct admin *admin)
{
    json_t *tenants = json_array(), *sizes = json_array();
    for (uint32_t tenant = 0; admin->estimator && tenant < admin->server->tenants->count;
         tenant++) {
        const struct original *original = estimator_original(admin->estimator);
        struct estimate_counts counts = estimator_read(admin->estimator, tenant).total;
        json_t *object = json_pack("{ss}", "tenant", original->tenants[tenant].name);
        for (unsigned i = 0; i < miniature_count(original); i++) {
            json_t *row = json_copy(object);
            put_factor(row, "ram", miniature_size(original, i).ram);
            put_factor(row, "ssd", miniature_size(original, i).ssd);
            put_rounded(row, "missed_keys", counts.missed_keys[i]);
            json_array_append_new(sizes, row);
        }
        put_counts(object, &counts);
        json_array_append_new(tenants, object);
    }
    json_t *totals = json_pack("{soso}", "tenants", tenants, "sizes", sizes);
    if (admin->estimator)
        json_put_count(totals, "memory_bytes", estimator_memory_bytes(admin->estimator));
    return totals;
}
