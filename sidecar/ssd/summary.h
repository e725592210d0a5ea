/* Reading and filling summaries, of either version. Any thread. */
#pragma once

#include "sidecar/ssd/file.h"

/* What a summary says of one record. */
struct listing {
    struct summary_space space;
    struct summary_entry entry;
    bool is_dropped; /* by release 0.1 */
};

bool summary_is_sound(const struct summary *summary, uint64_t seed);

/* Of a sound summary. False if that entry lists no record. */
bool summary_read(const struct summary *summary, uint32_t i, const struct ssd_ring_file *file,
                  struct listing *listing);

void summary_init(struct summary *summary, uint64_t extent);
bool summary_has_room(const struct summary *summary, const struct summary_space *space);

/* It has room. Returns the new entry, which is the last. */
struct summary_entry *summary_add(struct summary *summary, const struct listing *listing);

/*
 * Leaves no trace of the entries whose bit is not set. One of version 1 becomes version 2 if it
 * can. The summary must be sealed again.
 */
void summary_keep(struct summary *summary, uint64_t kept, const struct ssd_ring_file *file);

static inline uint64_t listing_begin(const struct summary *summary, const struct listing *listing)
{
    return summary->extent * SSD_EXTENT_BYTES + listing->entry.page * PAGE_BYTES;
}

static inline uint64_t listing_bytes(const struct listing *listing)
{
    return record_bytes(listing->entry.pages, listing->entry.annex_pages);
}

static inline struct block_name listing_name(const struct listing *listing)
{
    return (struct block_name){&listing->space.id, listing->entry.group, listing->entry.key};
}
