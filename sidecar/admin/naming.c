#include "sidecar/admin/naming.h"

#include <errno.h>
#include <sodium.h>
#include <strings.h>

#include "base/json.h"

bool is_start_of_id(const char *name, size_t id_bytes)
{
    size_t digits = strlen(name);
    return digits >= MIN_ID_DIGITS && digits <= 2 * id_bytes &&
           strspn(name, "0123456789abcdefABCDEF") == digits;
}

int namespace_id_read(const char *name, const json_t *namespaces, struct namespace_id *id,
                      struct error *error)
{
    size_t digits = strlen(name);
    if (!is_start_of_id(name, sizeof *id))
        return FAIL(error, EINVAL,
                    "'%.80s' is not a namespace; give at least %d digits of an id from `ipcctl "
                    "namespaces`",
                    name, MIN_ID_DIGITS);
    /* A whole id need not be known: another host, or a disk that is away, may have it. */
    const char *whole = name;
    unsigned matches = digits == 2 * sizeof *id;
    for (size_t i = 0; digits < 2 * sizeof *id && i < json_array_size(namespaces); i++) {
        const char *known = json_text(json_array_get(namespaces, i), "namespace");
        if (strncasecmp(known, name, digits) == 0) {
            whole = known;
            matches++;
        }
    }
    if (matches != 1)
        return FAIL(error, EINVAL, "%u namespaces begin with %s; see `ipcctl namespaces --json`",
                    matches, name);
    return sodium_hex2bin(id->bytes, sizeof *id, whole, 2 * sizeof *id, NULL, NULL, NULL);
}
