#include "base/units.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/text.h"
#include "base/util.h"

struct unit {
    const char *name;
    uint64_t scale;
};

/* What a kind of value looks like. Units come in rising order; the first of a scale is printed. */
struct quantity {
    const char *what;
    const char *usual_unit;
    uint64_t smallest_bare; /* a nonzero number below this surely lost its unit */
    const struct unit *units;
};

// clang-format off
#define BINARY_UNIT(letter, scale) {letter "iB", scale}, {letter "i", scale}, {letter, scale}
// clang-format on

static const struct unit size_units[] = {
    {"B", 1},
    {"kB", UINT64_C(1000)},
    BINARY_UNIT("K", KIB),
    {"MB", UINT64_C(1000000)},
    BINARY_UNIT("M", MIB),
    {"GB", UINT64_C(1000000000)},
    BINARY_UNIT("G", GIB),
    {"TB", UINT64_C(1000000000000)},
    BINARY_UNIT("T", GIB << 10),
    {"PB", UINT64_C(1000000000000000)},
    BINARY_UNIT("P", GIB << 20),
    {NULL, 0},
};

static const struct unit time_units[] = {
    {"ns", 1},       {"us", MICROSECOND}, {"ms", MILLISECOND},
    {"s", SECOND},   {"sec", SECOND},     {"m", MINUTE},
    {"min", MINUTE}, {"h", 60 * MINUTE},  {"d", 24 * 60 * MINUTE},
    {NULL, 0},
};

static const struct unit no_units[] = {{NULL, 0}};

static const struct quantity sizes = {"a size", "GiB", 4096, size_units};
static const struct quantity durations = {"a duration", "s", UINT64_MAX, time_units};
static const struct quantity counts = {"a whole number", "", 0, no_units};

struct units_text units_trim(const char *text)
{
    struct units_text trimmed;
    text += strspn(text, " \t\r\n");
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    if (length >= 2 && strchr("\"'", text[0]) && text[length - 1] == text[0]) {
        text++;
        length -= 2;
    }
    text_copy(trimmed.text, MIN(length + 1, sizeof trimmed.text), text);
    return trimmed;
}

/* Reads digits[.digits] as the exact fraction digits / divisor. Returns where it stopped. */
static const char *read_decimal(const char *text, unsigned __int128 *digits, uint64_t *divisor)
{
    bool fraction = false;
    for (*digits = 0, *divisor = 1;; text++) {
        if (*text == '.' && !fraction) {
            fraction = true;
        } else if (!isdigit((unsigned char)*text)) {
            return text;
        } else if (*digits <= UINT64_MAX && *divisor < UINT64_C(1000000000000)) {
            *digits = *digits * 10 + (unsigned)(*text - '0');
            *divisor *= fraction ? 10 : 1;
        }
    }
}

static const struct unit *nearest_unit(const struct quantity *quantity, const char *name)
{
    const struct unit *nearest = NULL;
    for (const struct unit *unit = quantity->units; unit->name; unit++) {
        if (!nearest || text_distance(name, unit->name) < text_distance(name, nearest->name))
            nearest = unit;
    }
    return nearest;
}

static int parse(const struct quantity *quantity, const char *typed, uint64_t *value,
                 struct error *error)
{
    struct units_text trimmed = units_trim(typed);
    const char *text = trimmed.text;
    if (text[0] == '-')
        return FAIL(error, EINVAL, "'%s' is negative; write %s such as 5%s", text, quantity->what,
                    quantity->usual_unit);
    unsigned __int128 digits;
    uint64_t divisor;
    const char *end = read_decimal(text + (text[0] == '+'), &digits, &divisor);
    const char *name = end + strspn(end, " ");
    const struct unit *unit = nearest_unit(quantity, name);
    int number_bytes = (int)(end - text);
    bool has_digit = strcspn(text, "0123456789") < (size_t)number_bytes;
    if (!has_digit || (*name && (!unit || !isalpha((unsigned char)*name))) ||
        (!unit && digits % divisor))
        return FAIL(error, EINVAL, "'%s' is not %s; write it like 30%s", text, quantity->what,
                    quantity->usual_unit);
    if (*name && strcasecmp(name, unit->name) != 0)
        return FAIL(error, EINVAL, "'%s' has an unknown unit; did you mean %.*s%s?", text,
                    number_bytes, text, unit->name);
    unsigned __int128 scaled = digits * (*name ? unit->scale : 1) / divisor;
    if (digits > UINT64_MAX || scaled > INT64_MAX)
        return FAIL(error, ERANGE, "'%s' is too large; write %s such as 30%s", text, quantity->what,
                    quantity->usual_unit);
    if (!*name && digits != 0 && scaled < quantity->smallest_bare)
        return FAIL(error, EINVAL, "'%s' has no unit; did you mean %s%s?", text, text,
                    quantity->usual_unit);
    *value = (uint64_t)scaled;
    return 0;
}

int units_parse_size(const char *text, uint64_t *bytes, struct error *error)
{
    return parse(&sizes, text, bytes, error);
}

int units_parse_duration(const char *text, uint64_t *ns, struct error *error)
{
    return parse(&durations, text, ns, error);
}

int units_parse_count(const char *text, uint64_t *count, struct error *error)
{
    return parse(&counts, text, count, error);
}

int units_parse_switch(const char *text, bool *on, struct error *error)
{
    static const char *const words[] = {"false", "true", "0", "1", "off", "on", "no", "yes"};
    struct units_text trimmed = units_trim(text);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(trimmed.text, words[i]) == 0) {
            *on = i % 2;
            return 0;
        }
    }
    return FAIL(error, EINVAL, "'%s' is not a switch; write on or off", trimmed.text);
}

static struct units_text format(uint64_t value, const struct unit *unit)
{
    struct units_text result;
    double number = (double)value / (double)unit->scale;
    /* Never with an exponent, which parse() would refuse. */
    snprintf(result.text, sizeof result.text, number < 9999 ? "%.4g%s" : "%.0f%s", number,
             unit->name);
    return result;
}

struct units_text units_format_size(uint64_t bytes)
{
    const struct unit *best = size_units;
    for (const struct unit *unit = size_units; unit->name; unit++) {
        if (unit->scale <= bytes && strstr(unit->name, "iB"))
            best = unit;
    }
    return format(bytes, best);
}

struct units_text units_format_duration(uint64_t ns)
{
    const struct unit *best = time_units;
    for (const struct unit *unit = time_units; unit->name; unit++) {
        if (unit->scale <= ns && unit->scale > best->scale)
            best = unit;
    }
    return format(ns, best);
}
