/* For a thread that may wait, which is neither the control thread nor that of a loop. */
#pragma once

#include "sidecar/peer/parts.h"

/* Has the control thread run a function, and waits for that. */
void cluster_call_store(struct cluster *cluster, void (*function)(void *argument), void *argument);
