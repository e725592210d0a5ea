/*
 * Destroying what erased blocks left in the pool. A page is clean once it was zeroed, or was seen
 * to belong to a live block, which has written every byte of it. Free pages are taken a few at a
 * time and zeroed, in laps over the pool, until all pages are clean.
 */
#pragma once

#include "sidecar/store/ops/state.h"

/* False if memory ran out. */
bool overwrite_init(struct store *store);
void overwrite_free(struct store *store);

/* For a published block. */
void overwrite_note_live(struct store *store, uint32_t id);

/* A step of housekeeping. Returns when to be called again. */
int64_t overwrite_some(struct store *store);
