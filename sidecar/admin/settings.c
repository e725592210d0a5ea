#include "sidecar/admin/settings.h"

#include "base/json.h"
#include "base/util.h"

/*
 * Free text is shown only if it is listed here, so that a new option starts out hidden. --meta may
 * hold a password, and a secret is sometimes given in place of the path of its file.
 */
static bool may_show(const struct option_spec *option)
{
    static const char *const harmless[] = {
        "socket",        "socket-mode",       "admin-socket",
        "tenant",        "tenant-ssd",        "tenant-ttl",
        "tenant-keep",   "erasure-log",       "http",
        "pool-file",     "ssd-dir",           "listen",
        "advertise",     "tls-name",          "nics",
        "nic-gid-index", "nic-partition-key",
    };
    for (size_t i = 0; i < COUNT_OF(harmless); i++) {
        if (strcmp(option->name, harmless[i]) == 0)
            return true;
    }
    return option->type != OPTION_TEXT && option->type != OPTION_LIST;
}

json_t *settings_describe(const struct option_spec *options)
{
    json_t *settings = json_object();
    for (const struct option_spec *option = options; option->name; option++) {
        struct option_text value = options_show(option);
        const char *shown = may_show(option) ? value.text : OPTION_WITHHELD;
        json_put_text(settings, option->name, *value.text ? shown : NULL);
    }
    return settings;
}
