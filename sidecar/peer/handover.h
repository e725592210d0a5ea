/*
 * Handing this host's blocks to peers, for a drain. It only sends lists: each receiver fetches what
 * it lacks. One thread makes all the calls, which is never the control thread.
 */
#pragma once

#include "sidecar/peer/cluster.h"

#define MAX_RECEIVERS 64

struct handover;

/*
 * To the hosts at these addresses, or with none to those of the directory. Until it is closed, this
 * host takes no other's blocks.
 */
int handover_open(struct handover **handover, struct cluster *cluster, const char *const *addresses,
                  uint32_t count, struct error *error);

/*
 * Takes the closed inventory a step further, and waits until `wake_ns` at most, or for one peer to
 * be dialled. False once no item is pending or under way, and the directory names the new owners.
 */
bool handover_advance(struct handover *handover, struct inventory *inventory, int64_t wake_ns);

/* An array with an object for each peer: what it has got, and any `problem`. */
json_t *handover_report(const struct handover *handover);

/* At any time. NULL is ignored. */
void handover_close(struct handover *handover);
