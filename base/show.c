#include "base/show.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"
#include "base/units.h"
#include "base/util.h"

#define MAX_COLUMNS 24
#define NAMESPACE_DIGITS 12
#define MAX_NESTED_ROWS 2
#define RATE_SUFFIX "_bytes_a_second"

void show_json(const json_t *value)
{
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    putchar('\n');
}

void show_json_line(const json_t *value)
{
    json_dumpf(value, stdout, JSON_COMPACT | JSON_REAL_PRECISION(16));
    putchar('\n');
}

static struct cell title_of(const char *name)
{
    struct cell title;
    text_copy(title.text, sizeof title.text, name);
    if (text_ends_with(title.text, "_seconds"))
        *strrchr(title.text, '_') = '\0';
    if (text_ends_with(title.text, RATE_SUFFIX))
        text_copy(title.text + strlen(title.text) - strlen(RATE_SUFFIX), sizeof RATE_SUFFIX,
                  "_rate");
    for (char *at = title.text; (at = strchr(at, '_'));)
        *at = ' ';
    return title;
}

static double real_at(const json_t *array, size_t position)
{
    return json_real_value(json_array_get(array, position));
}

static struct cell cell_of(const char *name, const json_t *value)
{
    struct cell cell = {"-"};
    double number = json_number_value(value);
    const char *text = json_string_value(value);
    if (json_is_boolean(value))
        text_copy(cell.text, sizeof cell.text, json_is_true(value) ? "yes" : "no");
    else if (text)
        text_copy(cell.text, strcmp(name, "namespace") ? sizeof cell.text : NAMESPACE_DIGITS + 1,
                  text);
    else if (json_is_number(value) && text_ends_with(name, "_bytes"))
        text_copy(cell.text, sizeof cell.text, units_format_size((uint64_t)number).text);
    else if (json_is_number(value) && text_ends_with(name, RATE_SUFFIX))
        snprintf(cell.text, sizeof cell.text, "%s/s", units_format_size((uint64_t)number).text);
    else if (json_is_number(value) && text_ends_with(name, "_seconds"))
        text_copy(cell.text, sizeof cell.text,
                  units_format_duration((uint64_t)(MAX(number, 0) * SECOND)).text);
    else if (json_is_real(value))
        snprintf(cell.text, sizeof cell.text, "%.4g", number);
    else if (json_is_real(json_array_get(value, 2)))
        snprintf(cell.text, sizeof cell.text, "%.4g  (%.4g to %.4g)", real_at(value, 1),
                 real_at(value, 0), real_at(value, 2));
    else if (json_is_integer(value) || json_array_size(value) > 0)
        cell.text[MIN(
            json_dumpb(value, cell.text, sizeof cell.text - 1, JSON_COMPACT | JSON_ENCODE_ANY),
            sizeof cell.text - 1)] = '\0';
    text_make_printable(cell.text);
    return cell;
}

struct cell show_field(const json_t *object, const char *name)
{
    return cell_of(name, json_object_get(object, name));
}

/* Many rows that are alike read better as a table of all their fields. */
static void show_rows(const char *name, json_t *rows)
{
    struct cell columns = {""};
    size_t length = 0;
    const char *column;
    json_t *value;
    json_object_foreach (json_array_get(rows, 0), column, value) {
        if (length < sizeof columns.text)
            length += (size_t)snprintf(columns.text + length, sizeof columns.text - length, "%s%s",
                                       length ? " " : "", column);
    }
    printf("%s\n", title_of(name).text);
    show_table(rows, columns.text);
}

/* A list of texts takes a line for each. */
static void show_lines(const char *name, const json_t *value, int indent)
{
    bool is_list = json_is_string(json_array_get(value, 0));
    for (size_t i = 0; i < (is_list ? json_array_size(value) : 1); i++)
        printf("%*s%-*s %s\n", indent, "", 28 - indent, i ? "" : title_of(name).text,
               cell_of(name, is_list ? json_array_get(value, i) : value).text);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as our own reports, which is three
static void show_indented(json_t *object, int indent)
{
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value) {
        bool is_list = json_is_object(json_array_get(value, 0));
        if (is_list && json_array_size(value) > MAX_NESTED_ROWS) {
            show_rows(name, value);
            continue;
        }
        if (!json_is_object(value) && !is_list) {
            show_lines(name, value, indent);
            continue;
        }
        for (size_t i = 0; i < (is_list ? json_array_size(value) : 1); i++) {
            printf("%*s%s\n", indent, "", title_of(name).text);
            show_indented(is_list ? json_array_get(value, i) : value, indent + 2);
        }
    }
}

void show_fields(json_t *object)
{
    show_indented(object, 0);
}

/* Row 0 is the heading. */
static struct cell table_cell(const json_t *rows, size_t row, const char *name)
{
    if (row > 0)
        return show_field(json_array_get(rows, row - 1), name);
    struct cell title = title_of(name);
    for (char *at = title.text; *at; at++)
        *at = (char)(*at == ' ' ? '-' : toupper((unsigned char)*at));
    return title;
}

void show_table(const json_t *rows, const char *columns)
{
    struct cell list;
    const char *names[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS] = {0};
    size_t count = 0;
    text_copy(list.text, sizeof list.text, columns);
    for (char *rest = list.text; rest && count < MAX_COLUMNS; count++) {
        names[count] = strsep(&rest, " ");
        for (size_t row = 0; rest && row <= json_array_size(rows); row++) {
            size_t width = strlen(table_cell(rows, row, names[count]).text) + 2;
            widths[count] = MAX(widths[count], width);
        }
    }
    for (size_t row = 0; row <= json_array_size(rows); row++) {
        for (size_t i = 0; i < count; i++)
            printf("%-*s", (int)widths[i], table_cell(rows, row, names[i]).text);
        putchar('\n');
    }
}
