/*
 * JSON for a terminal, on standard output. A field's name gives its unit: `_bytes`, `_seconds`
 * and `_bytes_a_second` are shown as sizes, durations and rates. Three reals are a median between
 * its 10th and 90th percentile.
 */
#pragma once

#include <jansson.h>

struct cell {
    char text[512];
};

/* One field as it is shown; "-" if there is none. */
struct cell show_field(const json_t *object, const char *name);

void show_json(const json_t *value);
void show_json_line(const json_t *value);

/* One line a field. Nested objects and arrays of objects are indented under their names. */
void show_fields(json_t *object);

/* One line an object. `columns` names fields, separated by blanks. */
void show_table(const json_t *rows, const char *columns);
