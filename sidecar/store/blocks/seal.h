/*
 * How a table in a file shows damage. A namespace's seal covers its id and its tenant. A block's
 * seal covers those, and its group, key, parent, stamp and extents; it is written before the block
 * is published, and revoked before it is dropped. The checksum comes later, and covers the pages in
 * place of the extents. In a table that is not sealed, these only keep the entries well-formed.
 * For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/table.h"

/* Far from zero and from each other, so that damage gives them no more often than any hash. */
#define SEAL_REVOKED UINT64_C(0x64656b6f76657221) /* "!revoked" */
#define NO_CHECKSUM UINT64_C(0x6465687361686e75)  /* "unhashed" */

/* After its record or its label was written. */
void seal_namespace(struct table *table, uint32_t position);

/* For a record from a file. A damaged one becomes unused, and a damaged label empty. */
void seal_check_namespace(struct table *table, uint32_t position);

/* Its entry is complete. It has no checksum yet. */
void seal_new_block(struct table *table, uint32_t id);
void seal_revoke(struct table *table, uint32_t id);

enum seal_verdict {
    SEAL_NO_BLOCK,
    SEAL_WHOLE, /* published, with extents that can be walked */
    SEAL_BROKEN,
};

/* For any slot from a file. */
enum seal_verdict seal_judge(const struct table *table, uint32_t id);

/* The checksum of the block, if its pages hash to this. */
uint64_t seal_checksum(const struct table *table, uint32_t id, uint64_t pages_hash);

/*
 * Seals a table of release 0.1, whose extras are zero, and stamps its blocks. It stays a table that
 * 0.1 can read, so this may be cut short and done again. False if it cannot be backed.
 */
bool seal_old_table(struct table_memory memory, uint32_t page_count, int64_t saved_ms);
