/*
 * The ring file's format; docs/format-ring.md describes it. Every structure is little-endian, and
 * opens with a checksum of the rest of it, seeded by its ring. So neither bytes left by an earlier
 * ring nor a payload that imitates a header can pass for one. Any thread may call these.
 */
#pragma once

#include <sys/uio.h>

#include "base/error.h"
#include "sidecar/store/store.h"

#define SSD_MAGIC "kvring-ssd-ring"
#define SSD_VERSION 2

#define SUMMARY_ENTRIES 63
/* A record has at least two pages, so no more of them begin in an extent than its summary lists. */
#define SSD_EXTENT_BYTES (2 * SUMMARY_ENTRIES * PAGE_BYTES)
#define BYTES_PER_EXTENT (SSD_EXTENT_BYTES + PAGE_BYTES) /* with its summary */
#define MAX_EXTENTS (UINT64_C(1) << 40) /* in a file or a log, so that no position overflows */
#define HEADER_SEGMENT_RUNS 64
#define HEADER_ANNEX_BYTES 1800U

#define PROBE_OFFSET PAGE_BYTES
#define HEAD_BYTES (20 * PAGE_BYTES) /* before anything that a layout places */

/* The summaries lie before the extents or after them. The erasures come last, and grow. */
struct ring_layout {
    uint64_t extent_count;
    uint64_t data_offset, summaries_offset, erasures_offset;
};

#define RING_IS_RESIZING 1U    /* the summaries list no record that was written over */
#define RING_OWES_OVERWRITE 2U /* it was away when an erasure asked for that */

/* One sector, which a disk writes whole. Its seed is 0, and its magic and version never move. */
struct ring_head {
    uint64_t checksum;
    char magic[16];
    uint32_t version;
    uint32_t required_features; /* none so far; a reader refuses a bit that it does not know */
    uint64_t seed;
    struct ring_layout layout;
    uint64_t start;      /* the position at which writing went on after the last resize */
    int64_t migrated_ms; /* from version 1, or 0 */
    uint32_t v1_era;     /* of its tombstones then */
    uint32_t erasure_count;
    uint32_t flags;
    uint32_t section_bytes;
    uint8_t sections[408]; /* optional ones, which are carried along as they lie */
};

struct stored_erasure {
    uint64_t checksum;
    uint64_t number; /* its place in the ring's list */
    struct erasure erasure;
    uint64_t unused;
};

struct summary_entry {
    struct key key;
    struct block_stamp stamp;
    uint32_t written_after_ms; /* since it was saved */
    uint32_t era;              /* how many of the ring's erasures it outlives */
    uint32_t pages;            /* of payload; 0 if the record was not written */
    uint8_t page;              /* where the record begins in the extent */
    uint8_t space;
    uint8_t group;
    uint8_t annex_pages; /* that hold its annex, with the header; 0 if it has none */
};

struct summary_space {
    struct namespace_id id;
    char tenant[TENANT_NAME_BYTES]; /* empty if it is not known */
};

/* The records that begin in one extent. Their namespaces fill the page from its end. */
struct summary {
    uint64_t checksum;
    uint64_t extent; /* counts on through every lap, like a generation */
    uint32_t count;
    uint32_t version; /* 0 in one of version 1 */
    uint32_t space_count;
    uint32_t unused;
    struct summary_entry entries[SUMMARY_ENTRIES];
    uint8_t rest[536];
};

/* The first page of a record. The rest of a long annex follows, then the block's pages. */
struct record_header {
    uint64_t checksum;
    uint64_t payload_checksum;
    uint64_t begin;
    struct namespace_id id;
    struct key key;
    uint32_t group;
    uint32_t pages;
    /* The start of a struct segment_list, or zeros if the sizes were not known. */
    uint8_t segments[offsetof(struct segment_list, runs[HEADER_SEGMENT_RUNS])];
    /* In version 1 the list goes on instead. */
    char label[LABEL_BYTES];
    uint32_t section_bytes;
    uint8_t sections[216]; /* optional ones, which move with the record */
    struct key parent;     /* zeros for none */
    uint64_t annex_checksum;
    uint32_t annex_bytes;
    uint8_t annex[HEADER_ANNEX_BYTES];
    uint32_t version; /* 0 in one of version 1 */
};

_Static_assert(sizeof(struct ring_head) == 512 && sizeof(struct stored_erasure) == 128 &&
                   sizeof(struct summary) == PAGE_BYTES &&
                   sizeof(struct record_header) == PAGE_BYTES,
               "the sizes are part of the format");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structures are stored as they lie");

void format_seal(void *structure, size_t bytes, uint64_t seed);
bool format_is_intact(const void *structure, size_t bytes, uint64_t seed);
uint64_t format_payload_checksum(const struct iovec *pieces, uint32_t count, uint64_t seed);

/* Whether it is intact, and is that block's at that position. */
bool header_is_of(const struct record_header *header, const struct block_name *name, uint64_t begin,
                  uint64_t seed);

/* True too if either side does not know its sizes. */
bool header_has_segments(const struct record_header *header, const struct segment_list *segments);
/* None in version 1, which has segment sizes in that place. */
struct key header_parent(const struct record_header *header);

/* The header has its key, and is followed by room for the rest. Reading is false if the annex is
 * damaged. */
void header_write_annex(struct record_header *header, struct annex annex);
bool header_read_annex(const struct record_header *header, uint8_t annex_pages,
                       unsigned char *data);

static inline uint8_t record_annex_pages(uint32_t bytes)
{
    return bytes ? (uint8_t)annex_pages(bytes + PAGE_BYTES - HEADER_ANNEX_BYTES) : 0;
}

/* With 0 pages, of all that comes before the payload. */
static inline uint64_t record_bytes(uint32_t pages, uint8_t annex_pages)
{
    return ((uint64_t)pages + MAX(annex_pages, 1U)) * PAGE_BYTES;
}

static inline uint64_t erasures_bytes(uint32_t count)
{
    return round_up(count * sizeof(struct stored_erasure), PAGE_BYTES);
}

/* ---- Layouts ---- */

static inline uint64_t layout_lap_bytes(const struct ring_layout *layout)
{
    return layout->extent_count * SSD_EXTENT_BYTES;
}

static inline uint64_t layout_data_end(const struct ring_layout *layout)
{
    return layout->data_offset + layout_lap_bytes(layout);
}

/* Where the byte at a position of the endless log is written. */
static inline uint64_t layout_offset(const struct ring_layout *layout, uint64_t position)
{
    return layout->data_offset + position % layout_lap_bytes(layout);
}

/* Which extent of the file, and so which summary, an offset belongs to. */
static inline uint64_t layout_place(const struct ring_layout *layout, uint64_t offset)
{
    return (offset - layout->data_offset) / SSD_EXTENT_BYTES;
}

bool layout_is_sound(const struct ring_layout *layout);

/* Of a new ring. The summaries come first. */
struct ring_layout layout_of_new_ring(uint64_t extent_count);

/* The file system's own records of the file count as disk use too, so a little is left to them. */
static inline uint64_t format_usable_bytes(uint64_t max_bytes)
{
    return max_bytes - max_bytes / 16384 - 4 * PAGE_BYTES;
}

static inline uint64_t format_extents_within(uint64_t max_bytes)
{
    return (format_usable_bytes(max_bytes) - HEAD_BYTES) / BYTES_PER_EXTENT;
}

/* Extents on the grid of `old`, from as early in the file as can be, and then the summaries. */
struct ring_layout layout_on_grid(const struct ring_layout *old, uint64_t data_end);

/* What a ring should become at this size. It is `old` if that fits and is as large. */
struct ring_layout layout_within(const struct ring_layout *old, uint64_t max_bytes,
                                 uint32_t erasure_count);
