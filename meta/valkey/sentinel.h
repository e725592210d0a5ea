/* Asking a Sentinel. The thread that owns the node calls it, and closes the node after a failure.
 */
#pragma once

#include "meta/valkey/node.h"

/* Where the location's master is now. Opens the node, unless it is open. */
int sentinel_ask_for_master(struct node *sentinel, const struct directory_location *location,
                            struct address *master, int64_t deadline_ns, struct error *error);
