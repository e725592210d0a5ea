/*
 * How two programs of different releases find a common language. Each states the versions and the
 * features that it supports, and both compute the same agreement from the two statements.
 *
 * A feature adds something that a side may go without, such as an operation. A version changes what
 * was there before. Any thread may call this.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"

struct protocol_support {
    uint32_t min_version, max_version;
    uint32_t features; /* bits, which each protocol names */
};

struct protocol_agreement {
    uint32_t version;  /* the newest that both speak */
    uint32_t features; /* those that both have */
};

/* What a side supports if it names one version and nothing else, as release 0.1 does. */
static inline struct protocol_support support_of_version(uint32_t version)
{
    return (struct protocol_support){version, version, 0};
}

/* -EPROTONOSUPPORT without a common version. `protocol` is its name, for that message. */
int negotiate(const char *protocol, struct protocol_support ours, struct protocol_support theirs,
              struct protocol_agreement *agreement, struct error *error);
