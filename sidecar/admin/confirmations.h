/* Waits for an erasure to be confirmed, here and on the other hosts. For a connection's thread. */
#pragma once

#include <jansson.h>

#include "sidecar/admin/parts.h"

/* As eraser_wait(), but it also ends when the sidecar stops. */
int confirmations_await_own(struct admin *admin, uint32_t era, int64_t deadline_ns,
                            struct error *error);

/*
 * Waits until no host is pending. Then adds to `result` whether all have "confirmed", the "problem"
 * if not, and unless the erasure is local its "hosts". `era` covers the erasure.
 */
void confirmations_await_all(struct admin *admin, const struct erasure *erasure, uint32_t era,
                             int64_t deadline_ns, json_t *result);
