/* The commands that erase, and the one that lists erasures. For a connection's thread. */
#pragma once

#include <jansson.h>

#include "sidecar/admin/parts.h"

/*
 * `order` is JSON: one of "namespace", "tenant" and "tag", a tag with its "tenant"; and "local",
 * "overwrite" and "timeout_ns". A namespace is its id, or as much of it as tells it from the
 * others in `namespaces`. Once the erasure has begun there is no error: the result says whether it
 * is "confirmed".
 */
int erase_command(struct admin *admin, const char *order, const json_t *namespaces, json_t **result,
                  struct error *error);

/* The same answer for an earlier one. `order` has "erasure", the start of its id, and "timeout_ns".
 */
int erase_ask_again(struct admin *admin, const char *order, json_t **result, struct error *error);

/* Erases a namespace on this host alone. */
int erase_drop(struct admin *admin, const char *name, const json_t *namespaces, json_t **result,
               struct error *error);

json_t *erase_report(struct admin *admin);

/* Appends a sentence to `problems` while an erasure cannot be confirmed. */
void erase_report_problems(struct admin *admin, json_t *problems);
