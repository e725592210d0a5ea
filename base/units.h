/*
 * Sizes, durations, counts and switches as people type them. Blanks and one pair of quotes around
 * a value are ignored. An error quotes the value and gives the nearest right form; the caller adds
 * whose value it was.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* GB is decimal; GiB, Gi, G and g are binary. A bare number counts bytes if it is 4096 or more. */
int units_parse_size(const char *text, uint64_t *bytes, struct error *error);

/* ns, us, ms, s, m, h or d. Only 0 may go without a unit. */
int units_parse_duration(const char *text, uint64_t *ns, struct error *error);

int units_parse_count(const char *text, uint64_t *count, struct error *error);
int units_parse_switch(const char *text, bool *on, struct error *error);

struct units_text {
    char text[64];
};

/* The value without the blanks and quotes around it. */
struct units_text units_trim(const char *text);

/* Both give a form that the parsers accept, rounded to four digits. */
struct units_text units_format_size(uint64_t bytes);
struct units_text units_format_duration(uint64_t ns);
