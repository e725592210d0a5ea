/* What a sidecar spends on each connected peer. */
#pragma once

#include "bench/bench.h"

benchmark bench_many_peers;
