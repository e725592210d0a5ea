/*
 * This host's part in a cluster, and the network cards that it uses. Other folders include this
 * header and no other of peer/.
 */
#pragma once

#include "sidecar/peer/cluster.h"
#include "sidecar/peer/handover.h"
#include "sidecar/peer/link.h"
