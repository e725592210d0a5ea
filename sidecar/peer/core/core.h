/*
 * Fetching from a peer and serving one, as state machines with no socket, thread or clock. The
 * caller brings the frames and the time, sends what they queue on a wire, and moves the bytes. So
 * the simulator runs the same code as kvringd. Other folders include this header alone.
 */
#pragma once

#include "sidecar/peer/core/fetching.h"
#include "sidecar/peer/core/serving.h"
