/* What the two sides of a drain share with each other and with the peer server. */
#pragma once

#include "sidecar/peer/parts.h"

/* Serves a connection whose next frame is FRAME_DRAIN, on its thread. */
int takeover_serve(struct cluster *cluster, struct wire *wire, struct error *error);

/* Has the control thread run a function, and waits for that. */
void cluster_call_store(struct cluster *cluster, void (*function)(void *argument), void *argument);

struct address cluster_own_address(struct cluster *cluster);
