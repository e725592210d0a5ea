#include "sidecar/server/tenants.h"

#include <errno.h>

#include "base/text.h"
#include "base/units.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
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
