#include "sidecar/admin/erase.h"

#include <sodium.h>
#include <strings.h>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "shmipc/command.h"
#include "sidecar/admin/confirmations.h"
#include "sidecar/admin/naming.h"
#include "sidecar/admin/task.h"

#define LISTED_ERASURES 1000

/* ---- What is to be erased ---- */

static int name_namespace(const char *name, const json_t *namespaces, struct erasure *erasure,
                          struct error *error)
{
    erasure->kind = ERASE_NAMESPACE;
    return namespace_id_read(name, namespaces, &erasure->namespace_id, error);
}

/* A mistyped name would erase nothing and be confirmed. */
static int check_tenant(const struct admin *admin, const char *name, const json_t *namespaces,
                        bool may_be_unknown, struct error *error)
{
    const struct tenants *tenants = admin->server->tenants;
    bool is_known = may_be_unknown;
    if (!tenant_name_is_valid(name))
        return FAIL(error, EINVAL, "'%.80s' cannot be a tenant's name; see `ipcctl tenants`", name);
    for (uint32_t i = 0; i < tenants->count; i++)
        is_known |= strcmp(tenants->all[i].name, name) == 0;
    for (size_t i = 0; i < json_array_size(namespaces); i++)
        is_known |= strcmp(json_text(json_array_get(namespaces, i), "tenant"), name) == 0;
    return is_known ? 0
                    : FAIL(error, ENOENT,
                           "this host knows no tenant '%s'; see `ipcctl tenants`, or give --force "
                           "if only another host or a disk that is away has it",
                           name);
}

static int name_target(const struct admin *admin, const json_t *order, const json_t *namespaces,
                       struct erasure *erasure, struct error *error)
{
    const struct tenants *tenants = admin->server->tenants;
    const json_t *tag = json_object_get(order, "tag");
    const char *tenant = json_text(order, "tenant");
    if (json_object_get(order, "namespace"))
        return name_namespace(json_text(order, "namespace"), namespaces, erasure, error);
    if (tag && json_string_length(tag) - 1 >= MAX_TAG_BYTES)
        return FAIL(error, EINVAL, "a tag has 1 to %d bytes", MAX_TAG_BYTES);
    if (tag && !*tenant && tenants->count > 1)
        return FAIL(error, EINVAL,
                    "each tenant has tags of its own; write it as: ipcctl erase tag TAG TENANT");
    if (tag && !*tenant)
        tenant = tenants->all[DEFAULT_TENANT].name;
    int code = check_tenant(admin, tenant, namespaces,
                            json_is_true(json_object_get(order, "force")), error);
    erasure->kind = tag ? ERASE_TAG : ERASE_TENANT;
    if (tag)
        erasure->tag = stamp_hash_tag(tenant, json_string_value(tag), json_string_length(tag));
    else
        text_copy(erasure->tenant, sizeof erasure->tenant, tenant);
    return code;
}

/* ---- Describing one. A tag is shown as its hash, since it may name a person. ---- */

static json_t *describe(const struct erasure *erasure)
{
    char id[2 * sizeof erasure->id + 1], date[32];
    struct tm parts;
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){erasure->made_ms / 1000}, &parts));
    json_t *object = json_object();
    json_put_text(object, "erasure",
                  sodium_bin2hex(id, sizeof id, erasure->id, sizeof erasure->id));
    json_put_text(object, "made", date);
    if (erasure->kind == ERASE_NAMESPACE)
        json_put_text(object, "namespace", namespace_id_text(&erasure->namespace_id).text);
    else if (erasure->kind == ERASE_TENANT)
        json_put_text(object, "tenant", erasure->tenant);
    else
        json_object_set_new(object, "tag_hash",
                            json_sprintf("%016llx", (unsigned long long)erasure->tag));
    json_put_text(object, "scope", erasure->flags & ERASURE_IS_LOCAL ? "host" : "cluster");
    json_object_set_new(object, "overwrite", json_boolean(erasure->flags & ERASURE_OVERWRITES));
    return object;
}

json_t *erase_report(struct admin *admin)
{
    struct erase_progress progress = eraser_progress(admin->eraser);
    json_t *rows = json_array();
    struct erasure erasure;
    for (uint32_t i = progress.applied - MIN(progress.applied, LISTED_ERASURES);
         i < progress.applied && eraser_list(admin->eraser, i, &erasure, 1); i++) {
        json_t *row = describe(&erasure);
        json_object_set_new(row, "confirmed", json_boolean(i < progress.confirmed));
        json_array_append_new(rows, row);
    }
    return rows;
}

void erase_report_problems(struct admin *admin, json_t *problems)
{
    struct erase_progress progress = eraser_progress(admin->eraser);
    if (progress.tried > progress.confirmed)
        json_array_append_new(
            problems, json_sprintf("an erasure is not confirmed: %s", progress.problem.text));
}

/* ---- Carrying it out ---- */

struct erased_counts {
    uint64_t ram, ssd;
};

static void count_erased(struct admin *admin, void *counts)
{
    *(struct erased_counts *)counts =
        (struct erased_counts){store_stats(admin->store).erased_blocks, admin->ssd->erased_records};
}

/* The result is there after a failure too. Unless `*era` is 0, the erasure has begun. */
static int erase_here(struct admin *admin, struct erasure *erasure, int64_t deadline_ns,
                      uint32_t *era, json_t **result, struct error *error)
{
    struct erased_counts before, after;
    randombytes_buf(erasure->id, sizeof erasure->id);
    erasure->made_ms = clock_date_ms();
    *result = describe(erasure);
    int code = admin_task_run(admin, count_erased, &before, error);
    if (code != 0 || (code = eraser_add(admin->eraser, erasure, era, error)) != 0) {
        *era = 0;
        return FAIL(error, -code, "nothing was erased: %s", error->text);
    }
    log_info("erasure %s began", json_text(*result, "erasure"));
    if (!(erasure->flags & ERASURE_IS_LOCAL))
        cluster_spread_erasures(admin->cluster);
    if ((code = confirmations_await_own(admin, *era, deadline_ns, error)) != 0)
        return FAIL(error, -code,
                    "its blocks are misses now, but it is not confirmed until `ipcctl erasures` "
                    "says so: %s",
                    error->text);
    if ((code = admin_task_run(admin, count_erased, &after, error)) != 0)
        return code;
    json_put_count(*result, "ram_blocks", after.ram - before.ram);
    json_put_count(*result, "ssd_blocks", after.ssd - before.ssd);
    return 0;
}

static int64_t deadline_of(const json_t *order)
{
    json_int_t timeout_ns = json_integer_value(json_object_get(order, "timeout_ns"));
    return clock_after(clock_now_ns(), timeout_ns > 0 ? timeout_ns : COMMAND_WORK_NS);
}

int erase_command(struct admin *admin, const char *order_text, const json_t *namespaces,
                  json_t **result, struct error *error)
{
    json_t *order = json_loads(order_text, 0, NULL);
    struct erasure erasure;
    memset(&erasure, 0, sizeof erasure);
    erasure.flags =
        (json_is_true(json_object_get(order, "local")) || !admin->cluster ? ERASURE_IS_LOCAL : 0) |
        (json_is_true(json_object_get(order, "overwrite")) ? ERASURE_OVERWRITES : 0);
    int64_t deadline_ns = deadline_of(order);
    uint32_t era = 0;
    int code = name_target(admin, order, namespaces, &erasure, error);
    json_decref(order);
    if (code == 0)
        code = erase_here(admin, &erasure, deadline_ns, &era, result, error);
    if (era == 0)
        return code;
    confirmations_await_all(admin, &erasure, era, deadline_ns, *result);
    return 0;
}

static int find_erasure(struct admin *admin, const char *name, struct erasure *found, uint32_t *era,
                        struct error *error)
{
    size_t digits = strlen(name);
    if (!is_start_of_id(name, sizeof found->id))
        return FAIL(error, EINVAL,
                    "'%.80s' is not an erasure; give at least %d digits of an id from `ipcctl "
                    "erasures`",
                    name, MIN_ID_DIGITS);
    unsigned matches = 0;
    struct erasure erasure;
    for (uint32_t i = 0; eraser_list(admin->eraser, i, &erasure, 1); i++) {
        char id[2 * sizeof erasure.id + 1];
        sodium_bin2hex(id, sizeof id, erasure.id, sizeof erasure.id);
        if (strncasecmp(id, name, digits) != 0)
            continue;
        *found = erasure;
        *era = i + 1;
        matches++;
    }
    if (matches == 0)
        return FAIL(error, ENOENT, "this host knows no erasure %s; ask the host that made it",
                    name);
    return matches == 1
               ? 0
               : FAIL(error, EINVAL, "%u erasures begin with %s; give more digits", matches, name);
}

int erase_ask_again(struct admin *admin, const char *order_text, json_t **result,
                    struct error *error)
{
    json_t *order = json_loads(order_text, 0, NULL);
    int64_t deadline_ns = deadline_of(order);
    struct erasure erasure;
    uint32_t era = 0;
    int code = find_erasure(admin, json_text(order, "erasure"), &erasure, &era, error);
    json_decref(order);
    if (code != 0)
        return code;
    *result = describe(&erasure);
    confirmations_await_all(admin, &erasure, era, deadline_ns, *result);
    return 0;
}

int erase_drop(struct admin *admin, const char *name, const json_t *namespaces, json_t **result,
               struct error *error)
{
    struct erasure erasure;
    memset(&erasure, 0, sizeof erasure);
    erasure.flags = ERASURE_IS_LOCAL;
    int code = name_namespace(name, namespaces, &erasure, error);
    if (code == 0)
        code = erase_here(admin, &erasure, clock_now_ns() + COMMAND_WORK_NS, &(uint32_t){0}, result,
                          error);
    for (const char *const *field =
             (const char *const[]){"erasure", "made", "scope", "overwrite", NULL};
         *field; field++)
        json_object_del(*result, *field);
    return code;
}
