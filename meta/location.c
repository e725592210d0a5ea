/* The URL of --meta. No error repeats a part of it that could be a password. */
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"
#include "meta/back_end.h"
#include "meta/topology.h"

#define URL_BYTES (8 * SECRET_FILE_BYTES)
#define EXAMPLES "write it like kvring://10.0.0.5:7100 or redis://:PASSWORD@10.0.0.5:6379"
#define SENTINEL_EXAMPLE "redis+sentinel://HOST:26379,HOST:26379/MASTER_NAME"
#define DIGITS "0123456789"
#define SENTINEL_PORT 26379

static const struct scheme {
    const char *name;
    const struct directory_back_end *back_end;
    unsigned port;
    bool uses_tls;
} schemes[] = {
    {"kvring", &kvring_back_end, 7100},        {"redis", &valkey_back_end, 6379},
    {"valkey", &valkey_back_end, 6379},        {"rediss", &valkey_back_end, 6379, true},
    {"valkeys", &valkey_back_end, 6379, true},
};

/* Leaves `url` at what follows the scheme. */
static const struct scheme *take_scheme(char **url, bool *has_sentinels, struct error *error)
{
    char *name = *url;
    char *end = name + strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+-");
    if (strncmp(end, "://", 3) != 0) {
        error_set(error, "--meta is not a URL; " EXAMPLES);
        return NULL;
    }
    *end = '\0';
    *url = end + 3;
    size_t length = strcspn(name, "+-");
    *has_sentinels = name[length] && strcasecmp(name + length + 1, "sentinel") == 0;
    for (const struct scheme *at = schemes; at < schemes + COUNT_OF(schemes); at++) {
        if (strlen(at->name) == length && strncasecmp(name, at->name, length) == 0 &&
            (!name[length] || (*has_sentinels && at->back_end == &valkey_back_end)))
            return at;
    }
    error_set(error, "--meta has the unknown scheme %.32s://; " EXAMPLES ", or " SENTINEL_EXAMPLE,
              name);
    return NULL;
}

static int percent_decode(char *to, size_t capacity, const char *from, const char *what,
                          struct error *error)
{
    size_t length = 0;
    for (; *from && length + 1 < capacity; from++) {
        char letter = *from;
        if (letter == '%') {
            if (!isxdigit((unsigned char)from[1]) || !isxdigit((unsigned char)from[2]) ||
                !(letter = (char)strtoul((char[]){from[1], from[2], '\0'}, NULL, 16)))
                return FAIL(error, EINVAL, "--meta has a bad %% escape in its %s; write %% as %%25",
                            what);
            from += 2;
        }
        to[length++] = letter;
    }
    to[length] = '\0';
    return *from ? FAIL(error, EINVAL, "--meta has a %s of more than %zu bytes", what, length) : 0;
}

/* `login` is what stands before the @, or NULL. */
static int read_login(struct directory_location *location, char *login, const char *password_file,
                      struct error *error)
{
    if (location->back_end == &kvring_back_end && (login || password_file))
        return FAIL(error, EINVAL,
                    "--meta kvring:// takes no password and no --meta-password-file; give "
                    "--secret-file");
    struct directory_login *to = &location->login;
    const char *user = strsep(&login, ":");
    int code = percent_decode(to->user, sizeof to->user, user ? user : "", "user", error);
    if (code == 0 && login)
        code = percent_decode(to->password, sizeof to->password, login, "password", error);
    if (code != 0)
        return code;
    if (password_file && *to->password)
        return FAIL(error, EINVAL,
                    "--meta and --meta-password-file both give a password; keep one");
    if (password_file && (code = secret_read_text(password_file, to->password, error)) < 0)
        return FAIL(error, -code, "--meta-password-file: %s", error->text);
    if (*to->user && !login && !password_file)
        return FAIL(error, EINVAL,
                    "--meta has no colon before its @; write :PASSWORD@ or USER:PASSWORD@, or give "
                    "--meta-password-file");
    return 0;
}

static int read_seeds(struct directory_location *location, char *hosts, unsigned default_port,
                      struct error *error)
{
    uint32_t most = location->back_end == &kvring_back_end ? 1 : DIRECTORY_SEEDS;
    for (const char *host; (host = strsep(&hosts, ","));) {
        if (location->seed_count == most)
            return FAIL(error, EINVAL, "--meta names too many hosts; this kind of URL takes %u",
                        most);
        char text[2 * ADDRESS_BYTES];
        const char *colon = strrchr(host, ':');
        snprintf(text, sizeof text, colon && !strchr(colon, ']') ? "%.500s" : "%.500s:%u", host,
                 default_port);
        struct address_parts parts;
        if (address_split(text, &parts, error) != 0 || !*parts.host || parts.port == 0)
            return FAIL(error, EINVAL,
                        "host %u of --meta is not HOST or HOST:PORT, with a port from 1 to 65535 "
                        "and an IPv6 address in brackets; " EXAMPLES,
                        location->seed_count + 1);
        location->seeds[location->seed_count++] = address_join(&parts);
    }
    return 0;
}

static int read_database(struct directory_location *location, const char *path, struct error *error)
{
    if (!path || !*path)
        return 0;
    if (location->back_end == &kvring_back_end)
        return FAIL(error, EINVAL, "--meta kvring:// takes nothing after its port");
    if (path[strspn(path, DIGITS)] != '\0' || strlen(path) > 9)
        return FAIL(error, EINVAL, "--meta takes only a database number after its hosts, like /2");
    location->database = (uint32_t)strtoul(path, NULL, 10);
    return 0;
}

/* ---- What follows the hosts of Sentinels ---- */

static int read_master_name(struct directory_location *location, const char *name,
                            struct error *error)
{
    if (*location->master_name)
        return FAIL(error, EINVAL, "--meta names its master twice; write # in a password as %%23");
    return percent_decode(location->master_name, sizeof location->master_name, name, "master name",
                          error);
}

/* Other clients write sentinelPassword, sentinel_password or sentinelpassword. */
static bool is_option(const char *given, const char *name)
{
    for (;; given++, name++) {
        given += strspn(given, "_-");
        if (tolower((unsigned char)*given) != *name || !*name)
            return !*given && !*name;
    }
}

static int read_option(struct directory_location *location, char *value, struct error *error)
{
    struct directory_login *login = &location->sentinel_login;
    const char *name = strsep(&value, "=");
    if (value && (is_option(name, "mastername") || is_option(name, "sentinelmasterid")))
        return read_master_name(location, value, error);
    if (value && is_option(name, "sentinelusername"))
        return percent_decode(login->user, sizeof login->user, value, "sentinel_username", error);
    bool is_file = is_option(name, "sentinelpasswordfile");
    if (!value || !(is_file || is_option(name, "sentinelpassword")))
        return FAIL(error, EINVAL,
                    "--meta has an unknown option; it takes master_name=, sentinel_username=, "
                    "sentinel_password= and sentinel_password_file=, with & in a value as %%26");
    if (*login->password)
        return FAIL(error, EINVAL, "--meta gives Sentinel's password twice; keep one");
    if (!is_file)
        return percent_decode(login->password, sizeof login->password, value, "sentinel_password",
                              error);
    char path[PATH_MAX];
    int code = percent_decode(path, sizeof path, value, "sentinel_password_file", error);
    if (code == 0 && (code = secret_read_text(path, login->password, error)) < 0)
        return FAIL(error, -code, "sentinel_password_file of --meta: %s", error->text);
    return MIN(code, 0);
}

/* HOSTS/NAME[/DB], HOSTS[/DB]#NAME or HOSTS[/DB]?master_name=NAME, each perhaps with options. */
static int read_sentinels(struct directory_location *location, const struct scheme *scheme,
                          char *rest, struct error *error)
{
    char *fragment = rest, *options = strsep(&fragment, "#");
    char *path = strsep(&options, "?"), *hosts = strsep(&path, "/");
    int code = read_seeds(location, hosts, SENTINEL_PORT, error);
    if (code == 0 && fragment) {
        code = read_master_name(location, strsep(&fragment, "?"), error);
        options = options ? options : fragment;
    }
    for (char *option; code == 0 && (option = strsep(&options, "&"));)
        code = *option ? read_option(location, option, error) : 0;
    if (code == 0 && path && path[strspn(path, DIGITS)])
        code = read_master_name(location, strsep(&path, "/"), error);
    if (code == 0 && !*location->master_name)
        return FAIL(error, EINVAL, "--meta names no master; write it like " SENTINEL_EXAMPLE);
    if (code == 0 && *location->sentinel_login.user && !*location->sentinel_login.password)
        return FAIL(error, EINVAL, "--meta has sentinel_username without sentinel_password");
    if (code != 0 || (code = read_database(location, path, error)) != 0)
        return code;
    char shown_hosts[320] = "";
    for (size_t i = 0, at = 0; i < location->seed_count && at < sizeof shown_hosts; i++)
        at += (size_t)snprintf(shown_hosts + at, sizeof shown_hosts - at, "%s%s", i ? "," : "",
                               location->seeds[i].text);
    snprintf(location->shown, sizeof location->shown, "%s+sentinel://%s/%s/%u", scheme->name,
             shown_hosts, location->master_name, location->database);
    return 0;
}

/* ---- The whole ---- */

static int read_servers(struct directory_location *location, const struct scheme *scheme,
                        char *rest, struct error *error)
{
    if (scheme->back_end == &valkey_back_end && strpbrk(rest, "?#"))
        return FAIL(error, EINVAL,
                    "--meta %s:// takes only a database number after its hosts; for Sentinel, "
                    "write " SENTINEL_EXAMPLE,
                    scheme->name);
    snprintf(location->shown, sizeof location->shown, "%s://%.480s", scheme->name, rest);
    int code = read_seeds(location, strsep(&rest, "/"), scheme->port, error);
    return code ? code : read_database(location, rest, error);
}

static int read_url(struct directory_location *location, char *url, const char *password_file,
                    struct error *error)
{
    bool has_sentinels;
    const struct scheme *scheme = take_scheme(&url, &has_sentinels, error);
    if (!scheme)
        return -EINVAL;
    location->back_end = scheme->back_end;
    location->uses_tls = scheme->uses_tls;
    /* The last @, so that a password may hold one, or a slash, without an escape. */
    char *at = strrchr(url, '@');
    char *rest = at ? at + 1 : url;
    if (at)
        *at = '\0';
    /* Or the end of Sentinel's password would be taken for a host, and shown. */
    if (at && has_sentinels && (strcasestr(url, "?sentinel") || strcasestr(url, "&sentinel")))
        return FAIL(error, EINVAL, "--meta has an @ in an option; write it as %%40");
    int code = (has_sentinels ? read_sentinels : read_servers)(location, scheme, rest, error);
    return code ? code : read_login(location, at ? url : NULL, password_file, error);
}

int directory_locate(struct directory_location *location, const char *url,
                     const char *password_file, const struct credentials *credentials,
                     struct error *error)
{
    *location = (struct directory_location){.credentials = *credentials};
    char copy[URL_BYTES];
    url += strspn(url, BLANKS_AND_QUOTES);
    size_t length = strlen(url);
    while (length > 0 && strchr(BLANKS_AND_QUOTES, url[length - 1]))
        length--;
    if (length >= sizeof copy)
        return FAIL(error, EINVAL, "--meta has more than %zu bytes", sizeof copy - 1);
    text_copy(copy, length + 1, url);
    return read_url(location, copy, password_file, error);
}

int directory_location_open(struct directory_location *location, const struct tls_files *files,
                            struct error *error)
{
    const char *flag = files->authority ? "ca" : files->certificate ? "cert" : "key";
    bool is_valkey = location->back_end == &valkey_back_end;
    if (!location->uses_tls && (files->authority || files->certificate || files->key))
        return FAIL(error, EINVAL, "--meta-tls-%s would be unused with --meta %s; %s", flag,
                    location->shown,
                    is_valkey ? "for TLS, write rediss or valkeys"
                              : "kvring-meta is reached with --secret-file or --tls-cert");
    if (!is_valkey)
        return 0;
    if (!location->uses_tls && location->credentials.refuses_rdma)
        return FAIL(error, EINVAL,
                    "--encryption required refuses --meta %s; for TLS, write rediss or valkeys",
                    location->shown);
    if (!(location->topology = topology_create()))
        return FAIL_MEMORY(error);
    return location->uses_tls ? tls_open(&location->tls, TLS_FOR_DIRECTORY, files, error) : 0;
}

void directory_location_close(struct directory_location *location)
{
    tls_close(location->tls);
    topology_free(location->topology);
    location->tls = NULL;
    location->topology = NULL;
}
