/* What people type: sizes, durations, counts, switches, addresses, URLs and tenants. */
#include <stdlib.h>

#include "base/text.h"
#include "base/units.h"
#include "meta/directory.h"
#include "sidecar/server/tenants.h"
#include "tests/fuzz/fuzz.h"

/* What is shown is rounded to four digits, and must be read back as nearly the same. */
static bool try_number(const char *text, int (*parse)(const char *, uint64_t *, struct error *),
                       struct units_text (*format)(uint64_t))
{
    uint64_t value, again;
    struct error error;
    if (parse(text, &value, &error) != 0)
        return false;
    if (value < UINT64_C(1) << 62) {
        MUST(parse(format(value).text, &again, &error) == 0);
        MUST(MAX(value, again) - MIN(value, again) <= value / 1000);
    }
    return true;
}

static bool try_address(const char *text)
{
    struct address_parts parts, again;
    struct error error;
    if (address_split(text, &parts, &error) != 0)
        return false;
    MUST(address_split(address_join(&parts).text, &again, &error) == 0);
    MUST(strcmp(parts.host, again.host) == 0 && parts.port == again.port);
    return true;
}

static bool try_tenant(const char *text)
{
    struct tenants tenants = {0};
    int code = tenants_read(&tenants, &(struct option_list){{text}, 1}, MAX_POOL_BYTES,
                            &(struct error){""});
    free((char *)tenants.sockets[1]);
    return code == 0;
}

/* The same text is each of a tenant's settings. */
static bool try_tenant_settings(const char *text)
{
    struct tenants tenants = {{{"default"}, {"a", .quota_pages = 1024}}, .count = 2};
    const struct option_list given = {{text}, 1};
    struct error error;
    unsigned taken = tenants_read_ttls(&tenants, &given, 0, &error) == 0;
    taken += tenants_read_ssd_shares(&tenants, &given, GIB, MIB, &error) == 0;
    taken += tenants_read_keep_budgets(&tenants, &given, GIB, &error) == 0;
    for (const struct tenant_config *at = tenants.all; at < tenants.all + tenants.count; at++)
        MUST(at->ttl_ms >= 0 && at->ssd_bytes <= GIB - MIB &&
             at->keep_pages <= (at->quota_pages ? at->quota_pages : GIB / PAGE_BYTES) / 2);
    return taken > 0;
}

static bool try_url(const char *text)
{
    static struct directory_location location;
    /* sentinel_password_file, the one option with an f, would read a path of the input's choice. */
    const char *options = strchr(text, '?');
    if (options && strpbrk(options, "fF"))
        return false;
    return directory_locate(&location, text, NULL, &(struct credentials){0}, &(struct error){""}) ==
           0;
}

bool fuzz_try(struct reader input)
{
    char *text = calloc(1, input.left + 1);
    struct error error;
    MUST(text);
    read_bytes(&input, text, input.left);
    unsigned taken = try_number(text, units_parse_size, units_format_size);
    taken += try_number(text, units_parse_duration, units_format_duration);
    taken += units_parse_count(text, &(uint64_t){0}, &error) == 0;
    taken += units_parse_switch(text, &(bool){0}, &error) == 0;
    taken += try_address(text);
    taken += try_tenant(text);
    taken += try_tenant_settings(text);
    taken += try_url(text);
    text_make_printable(text);
    MUST(text_is_printable(text));
    free(text);
    return taken > 0;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    static const char *const texts[] = {
        "\"1.5 GiB\"", "default = 250ms", "a=/run/a/socket:8Gi",
        "rediss+sentinel://me:pass%40word@[::1]:6379,other/name/2?sentinel_password=c"};
    if (number < COUNT_OF(texts))
        write_bytes(out, texts[number], strlen(texts[number]));
    return number < COUNT_OF(texts);
}
