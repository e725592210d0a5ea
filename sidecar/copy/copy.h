/*
 * Copies between the pool and an engine's memory, on the host or on a GPU. README.md has the rules.
 * Other folders include this header and no other of copy/.
 */
#pragma once

#include "sidecar/copy/gpu.h"
#include "sidecar/copy/host.h"
#include "sidecar/copy/layout.h"
#include "sidecar/copy/queue.h"
