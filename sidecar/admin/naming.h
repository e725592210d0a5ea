/* The namespace that an operator means. Any thread. */
#pragma once

#include <jansson.h>

#include "base/block_name.h"
#include "base/error.h"

#define MIN_ID_DIGITS 6

/* From a whole id, or from the start of one in `namespaces`, as `ipcctl namespaces` lists them. */
int namespace_id_read(const char *name, const json_t *namespaces, struct namespace_id *id,
                      struct error *error);

/* True for enough hexadecimal digits, and no more than an id of that size has. */
bool is_start_of_id(const char *name, size_t id_bytes);
