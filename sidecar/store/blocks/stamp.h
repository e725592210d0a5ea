/*
 * What a block keeps of the save that made it, in every tier and on every host: whose it is, and
 * how long it may live. Dates are Unix time in milliseconds. Any thread.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/util.h"

#define NO_EXPIRY INT64_MAX

struct block_stamp {
    uint64_t tag;       /* from stamp_hash_tag(), or 0 */
    int64_t saved_ms;   /* 0 if its source does not know */
    int64_t expires_ms; /* 0 for never */
};

/* Never 0. Equal tags of two tenants differ. */
uint64_t stamp_hash_tag(const char *tenant, const void *tag, size_t bytes);

/* With a tenant's present time to live, which holds for its older blocks too. 0 is none. */
static inline int64_t stamp_expiry_ms(const struct block_stamp *stamp, int64_t ttl_ms)
{
    int64_t own_ms = stamp->expires_ms ? stamp->expires_ms : NO_EXPIRY;
    return ttl_ms && stamp->saved_ms < NO_EXPIRY - ttl_ms ? MIN(own_ms, stamp->saved_ms + ttl_ms)
                                                          : own_ms;
}
