/* What the store has to tell an operator. It has no log, so its caller finds the words. */
#pragma once

#include "sidecar/store/blocks/blocks.h"

enum notice_kind {
    NOTICE_OVERSIZED, /* a block of `amount` pages, in a share of `limit`; once for a namespace */
    NOTICE_DISPLACED, /* with `amount` blocks, since a tenant may have only `limit` namespaces */
    NOTICE_DAMAGED,   /* a block failed its checksum; once for a start */
    NOTICE_VERIFIED,  /* all restored blocks are; `amount` passed, and `limit` did not */
};

struct store_notice {
    enum notice_kind kind;
    const struct namespace_record *record; /* only for the call; NULL for NOTICE_VERIFIED */
    uint64_t amount, limit;
    bool has_quota;
};
