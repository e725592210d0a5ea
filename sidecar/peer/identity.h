/*
 * What tells this sidecar from another that advertises the same address, and is the same after a
 * restart. Any thread.
 */
#pragma once

#include "meta/claim.h"

/*
 * One id stands for the port and one for the erasure log, each on this running kernel. Two live
 * sidecars share neither, even on cloned machines. A restart keeps at least one: the log in a new
 * container, the port under a new --socket.
 */
struct claim identity_make_claim(const struct address_parts *bound, const char *erasure_log);
