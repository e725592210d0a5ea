/* The URL of --meta. No error repeats a part of it that could be a password. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"
#include "meta/back_end.h"

#define URL_BYTES (4 * SECRET_FILE_BYTES)
#define EXAMPLES "write it like kvring://10.0.0.5:7100 or redis://:PASSWORD@10.0.0.5:6379"

static const struct scheme {
    const char *name;
    const struct directory_back_end *back_end;
    unsigned port;
} schemes[] = {
    {"kvring", &kvring_back_end, 7100},
    {"redis", &valkey_back_end, 6379},
    {"valkey", &valkey_back_end, 6379},
};

/* Leaves `url` at what follows the scheme. */
static const struct scheme *take_scheme(char **url, struct error *error)
{
    char *name = *url;
    char *end = name + strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+-");
    if (strncmp(end, "://", 3) != 0) {
        error_set(error, "--meta is not a URL; " EXAMPLES);
        return NULL;
    }
    *end = '\0';
    *url = end + 3;
    for (size_t i = 0; i < COUNT_OF(schemes); i++) {
        if (strcasecmp(name, schemes[i].name) == 0)
            return &schemes[i];
    }
    if (strcasecmp(name, "rediss") == 0 || strcasecmp(name, "valkeys") == 0)
        error_set(error,
                  "--meta %s:// needs TLS, which kvring does not speak; use redis:// on a trusted "
                  "network, or through a TLS tunnel",
                  name);
    else
        error_set(error, "--meta has the unknown scheme %.32s://; " EXAMPLES, name);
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
    const char *user = strsep(&login, ":");
    int code =
        percent_decode(location->user, sizeof location->user, user ? user : "", "user", error);
    if (code == 0 && login)
        code =
            percent_decode(location->password, sizeof location->password, login, "password", error);
    if (code != 0)
        return code;
    if (password_file && *location->password)
        return FAIL(error, EINVAL,
                    "--meta and --meta-password-file both give a password; keep one");
    if (password_file && (code = secret_read_text(password_file, location->password, error)) < 0)
        return FAIL(error, -code, "--meta-password-file: %s", error->text);
    if (*location->user && !login && !password_file)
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
    if (path[strspn(path, "0123456789")] != '\0' || strlen(path) > 9)
        return FAIL(error, EINVAL, "--meta takes only a database number after its hosts, like /2");
    location->database = (uint32_t)strtoul(path, NULL, 10);
    return 0;
}

static int read_url(struct directory_location *location, char *url, const char *password_file,
                    struct error *error)
{
    const struct scheme *scheme = take_scheme(&url, error);
    if (!scheme)
        return -EINVAL;
    location->back_end = scheme->back_end;
    /* The last @, so that a password may hold one, or a slash, without an escape. */
    char *at = strrchr(url, '@');
    char *rest = at ? at + 1 : url;
    if (at)
        *at = '\0';
    snprintf(location->shown, sizeof location->shown, "%s://%.480s", scheme->name, rest);
    int code = read_seeds(location, strsep(&rest, "/"), scheme->port, error);
    if (code == 0)
        code = read_database(location, rest, error);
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
