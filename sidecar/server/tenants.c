#include "sidecar/server/tenants.h"

#include <errno.h>

#include "base/clock.h"
#include "base/text.h"
#include "base/units.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define DEFAULT_KEEP_DIVISOR 4 /* of a share */
#define MAX_KEEP_DIVISOR 2
#define BLANKS " \t\r\n"

static int read_quota(struct tenant_config *tenant, const char *text, struct error *error)
{
    uint64_t bytes;
    if (units_parse_size(text, &bytes, error) != 0)
        return FAIL(error, EINVAL, "its quota %s", error->text);
    if (bytes < PAGE_BYTES || bytes > MAX_POOL_BYTES)
        return FAIL(error, ERANGE, "a quota is from 4KiB to 4TiB; leave it out for none");
    tenant->quota_pages = (uint32_t)(bytes / PAGE_BYTES);
    return 0;
}

static int add(struct tenants *tenants, const char *text, struct error *error)
{
    if (tenants->count == MAX_TENANTS)
        return FAIL(error, E2BIG, "there can be %d tenants, with the default one", MAX_TENANTS);
    struct tenant_config *tenant = &tenants->all[tenants->count];
    size_t name_length = strspn(text, NAME_CHARACTERS);
    const char *path = text + name_length + strspn(text + name_length, BLANKS);
    if (name_length == 0 || name_length >= sizeof tenant->name || *path++ != '=')
        return FAIL(error, EINVAL,
                    "write it like team-a=/run/team-a/kvring.sock:8GiB, with a name of up to %zu "
                    "letters, digits, '.', '_' or '-'",
                    sizeof tenant->name - 1);
    text_copy(tenant->name, name_length + 1, text);
    for (uint32_t i = 0; i < tenants->count; i++) {
        if (strcmp(tenants->all[i].name, tenant->name) == 0)
            return FAIL(error, EEXIST, "there is a tenant %s already%s", tenant->name,
                        i == DEFAULT_TENANT ? ", that of --socket" : "");
    }
    path += strspn(path, BLANKS);
    const char *colon = strrchr(path, ':');
    bool has_quota = colon && !strchr(colon, '/');
    size_t length = has_quota ? (size_t)(colon - path) : strlen(path);
    while (length > 0 && strchr(BLANKS, path[length - 1]))
        length--;
    if (length == 0)
        return FAIL(error, EINVAL, "it needs the path of a socket after the '='");
    if (!(tenants->sockets[tenants->count++] = strndup(path, length))) /* lives until exit */
        return FAIL_MEMORY(error);
    return has_quota ? read_quota(tenant, colon + 1, error) : 0;
}

int tenants_read(struct tenants *tenants, const struct option_list *given, uint64_t pool_bytes,
                 struct error *error)
{
    uint64_t quota_bytes = 0;
    tenants->all[DEFAULT_TENANT] = (struct tenant_config){"default"};
    tenants->count = 1;
    for (unsigned i = 0; i < given->count; i++) {
        int code = add(tenants, given->items[i], error);
        if (code != 0)
            return FAIL(error, -code, "--tenant '%.200s': %s", given->items[i], error->text);
        quota_bytes += tenants->all[tenants->count - 1].quota_pages * PAGE_BYTES;
    }
    if (quota_bytes >= round_down(pool_bytes, PAGE_BYTES))
        return FAIL(error, ERANGE,
                    "the quotas of --tenant add up to %s, and must leave some of --pool-size %s "
                    "for the default tenant; lower them or raise it",
                    units_format_size(quota_bytes).text, units_format_size(pool_bytes).text);
    return 0;
}

bool tenant_name_is_valid(const char *name)
{
    size_t length = strlen(name);
    return length > 0 && length < TENANT_NAME_BYTES && strspn(name, NAME_CHARACTERS) == length;
}

/* Finds the tenant of NAME=VALUE, and parses the value. */
static int read_setting(struct tenants *tenants, const char *text,
                        int (*parse)(const char *, uint64_t *, struct error *),
                        struct tenant_config **tenant, uint64_t *value, struct error *error)
{
    size_t length = strspn(text, NAME_CHARACTERS);
    const char *rest = text + length + strspn(text + length, BLANKS);
    if (length == 0 || *rest != '=')
        return FAIL(error, EINVAL, "write a tenant's name, then '=', then the value");
    for (*tenant = tenants->all; *tenant < tenants->all + tenants->count; ++*tenant) {
        if (strlen((*tenant)->name) == length && memcmp((*tenant)->name, text, length) == 0)
            return parse(rest + 1, value, error);
    }
    return FAIL(error, ENOENT, "there is no such tenant; name `default` or one of --tenant");
}

int tenants_read_ttls(struct tenants *tenants, const struct option_list *given, int64_t ttl_ms,
                      struct error *error)
{
    for (uint32_t i = 0; i < tenants->count; i++)
        tenants->all[i].ttl_ms = ttl_ms;
    for (unsigned i = 0; i < given->count; i++) {
        struct tenant_config *tenant;
        uint64_t ns;
        int code =
            read_setting(tenants, given->items[i], units_parse_duration, &tenant, &ns, error);
        if (code == 0 && ns < MILLISECOND)
            code = FAIL(error, ERANGE, "it is at least 1ms; leave it out for none");
        if (code != 0)
            return FAIL(error, -code, "--tenant-ttl '%.200s': %s", given->items[i], error->text);
        int64_t own_ms = (int64_t)(ns / MILLISECOND);
        tenant->ttl_ms = tenant->ttl_ms ? MIN(tenant->ttl_ms, own_ms) : own_ms;
    }
    return 0;
}

int tenants_read_ssd_shares(struct tenants *tenants, const struct option_list *given,
                            uint64_t ssd_bytes, uint64_t least_bytes, struct error *error)
{
    uint64_t left = ssd_bytes;
    for (unsigned i = 0; i < given->count; i++) {
        struct tenant_config *tenant;
        uint64_t bytes;
        int code = read_setting(tenants, given->items[i], units_parse_size, &tenant, &bytes, error);
        if (code == 0 && tenant->ssd_bytes)
            code = FAIL(error, EEXIST, "that tenant is given twice");
        else if (code == 0 && !ssd_bytes)
            code = FAIL(error, EINVAL, "it needs --ssd-dir and --ssd-size");
        else if (code == 0 && (bytes < least_bytes || bytes > left - least_bytes))
            code = FAIL(error, ERANGE,
                        "each share needs at least %s of --ssd-size %s, and so does the rest",
                        units_format_size(least_bytes).text, units_format_size(ssd_bytes).text);
        if (code != 0)
            return FAIL(error, -code, "--tenant-ssd '%.200s': %s", given->items[i], error->text);
        left -= tenant->ssd_bytes = bytes;
    }
    return 0;
}

/*
 * What a tenant keeps in the common share is taken from the others there. So where there are
 * others, it has a budget only if it is given one.
 */
int tenants_read_keep_budgets(struct tenants *tenants, const struct option_list *given,
                              uint64_t pool_bytes, struct error *error)
{
    uint32_t common_pages = (uint32_t)(pool_bytes / PAGE_BYTES), sharers = 0;
    struct tenant_config *tenant, *end = tenants->all + tenants->count;
    for (tenant = tenants->all; tenant < end; tenant++) {
        common_pages -= tenant->quota_pages;
        sharers += !tenant->quota_pages;
        tenant->keep_pages = tenant->quota_pages / DEFAULT_KEEP_DIVISOR;
    }
    if (sharers == 1)
        tenants->all[DEFAULT_TENANT].keep_pages = common_pages / DEFAULT_KEEP_DIVISOR;
    uint32_t common_left = common_pages / MAX_KEEP_DIVISOR;
    bool is_given[MAX_TENANTS] = {0};
    for (unsigned i = 0; i < given->count; i++) {
        uint64_t bytes;
        int code = read_setting(tenants, given->items[i], units_parse_size, &tenant, &bytes, error);
        if (code != 0)
            return FAIL(error, -code, "--tenant-keep '%.200s': %s", given->items[i], error->text);
        if (is_given[tenant - tenants->all])
            return FAIL(error, EEXIST, "--tenant-keep '%.200s': that tenant is given twice",
                        given->items[i]);
        uint32_t most = tenant->quota_pages ? tenant->quota_pages / MAX_KEEP_DIVISOR : common_left;
        if (bytes / PAGE_BYTES > most)
            return FAIL(error, ERANGE,
                        "--tenant-keep '%.200s': keeps may hold half of %s, which leaves this "
                        "tenant at most %s",
                        given->items[i],
                        tenant->quota_pages ? "a quota" : "the RAM that is in no quota",
                        units_format_size(most * PAGE_BYTES).text);
        is_given[tenant - tenants->all] = true;
        tenant->keep_pages = (uint32_t)(bytes / PAGE_BYTES);
        common_left -= tenant->quota_pages ? 0 : tenant->keep_pages;
    }
    return 0;
}
