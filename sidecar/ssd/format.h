/*
 * The ring file's format; docs/formats.md describes it. Every structure is little-endian, and opens
 * with a checksum of the rest of it, seeded by its ring. So neither bytes left by an earlier ring
 * nor a payload that imitates a header can pass for one. Any thread may call these.
 */
#pragma once

#include <sys/uio.h>

#include "base/error.h"
#include "sidecar/store/store.h"

#define SSD_MAGIC "kvring-ssd-ring"
#define SSD_VERSION 1

#define SUMMARY_ENTRIES 63
/* A record has at least two pages, so no more of them begin in an extent than its summary lists. */
#define RING_EXTENT_BYTES (2 * SUMMARY_ENTRIES * PAGE_BYTES)
#define MAX_TOMBSTONES 1000
#define STATE_BYTES (9 * PAGE_BYTES)

#define PROBE_OFFSET PAGE_BYTES
#define STATE_OFFSET (2 * PAGE_BYTES) /* two copies */
#define SUMMARIES_OFFSET (STATE_OFFSET + 2 * STATE_BYTES)

/* Written once. Its checksum has the seed 0, and its magic and version never move. */
struct superblock {
    uint64_t checksum;
    char magic[16];
    uint32_t version;
    uint32_t unused;
    uint64_t seed;
    uint64_t extent_count;
};

/* Each drop begins a new era, and ends the records that its namespace had in earlier ones. */
struct drop_state {
    uint64_t checksum;
    uint32_t era;
    uint32_t first_era; /* older records are dead whatever their namespace */
    uint32_t tombstone_count;
    struct tombstone {
        struct namespace_id id;
        uint32_t era;
    } tombstones[MAX_TOMBSTONES];
    uint32_t unused;
};

struct summary_entry {
    struct namespace_id id;
    struct key key;
    uint32_t page;  /* where the record begins in the extent */
    uint32_t pages; /* of payload; 0 if the record was not written */
    uint32_t group;
    uint32_t era;
};

/* The records that begin in one extent, in order. */
struct summary {
    uint64_t checksum;
    uint64_t extent; /* counts on through every lap, like a generation */
    uint32_t count;
    uint8_t unused[44];
    struct summary_entry entries[SUMMARY_ENTRIES];
};

/* The first page of a record. The block's pages follow. */
struct record_header {
    uint64_t checksum;
    uint64_t payload_checksum;
    uint64_t begin;
    struct namespace_id id;
    struct key key;
    uint32_t group;
    uint32_t pages;
    struct segment_list segments;
    uint8_t unused[160];
};

_Static_assert(sizeof(struct summary) == PAGE_BYTES && sizeof(struct record_header) == PAGE_BYTES &&
                   sizeof(struct drop_state) <= STATE_BYTES,
               "the sizes are part of the format");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structures are stored as they lie");

void format_seal(void *structure, size_t bytes, uint64_t seed);
bool format_is_intact(const void *structure, size_t bytes, uint64_t seed);
uint64_t format_payload_checksum(const struct iovec *pieces, uint32_t count, uint64_t seed);

void state_bury(struct drop_state *state, const struct namespace_id *id);
bool state_has_buried(const struct drop_state *state, const struct namespace_id *id, uint32_t era);

static inline uint64_t record_bytes(uint32_t pages)
{
    return (pages + UINT64_C(1)) * PAGE_BYTES;
}

static inline uint64_t format_data_offset(uint64_t extent_count)
{
    return SUMMARIES_OFFSET + extent_count * sizeof(struct summary);
}

static inline uint64_t format_file_bytes(uint64_t extent_count)
{
    return format_data_offset(extent_count) + extent_count * RING_EXTENT_BYTES;
}

/* The file system's own records of the file count as disk use too, so a little is left to them. */
static inline uint64_t format_extents_within(uint64_t max_bytes)
{
    uint64_t usable = max_bytes - max_bytes / 16384 - 4 * PAGE_BYTES - SUMMARIES_OFFSET;
    return usable / (RING_EXTENT_BYTES + sizeof(struct summary));
}
