/* Sizes of an engine's layout, for advice to people. No copy depends on them. Any thread. */
#pragma once

#include "shmipc/attach.h"

/* The memory that holds the engine's blocks. What several groups share is counted once. */
uint64_t footprint_kv_bytes(const struct attach_spec *spec);

/* The mean size of the contiguous pieces of a block. 0 if there are none. */
uint64_t footprint_piece_bytes(const struct attach_spec *spec);
