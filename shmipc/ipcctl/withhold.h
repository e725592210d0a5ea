/*
 * Decides which text may go into a bug report. Numbers and truth values stay. Text stays only in
 * the fields that are listed, so a field that a later sidecar adds starts out hidden.
 */
#pragma once

#include <jansson.h>

/* Changes the report in place. */
void withhold_secrets(json_t *report);
