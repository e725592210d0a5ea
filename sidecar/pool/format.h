/*
 * The front of a pool file, which says where its pages and its table lie. docs/format-pool.md
 * describes it. These functions touch no file.
 */
#pragma once

#include "base/mapping.h"
#include "sidecar/store/store.h"

#define POOL_MAGIC UINT64_C(0x6c6f6f7072766b00) /* a zero byte, then "kvrpool" */
#define POOL_VERSION 2
#define POOL_PAGES_OFFSET HUGE_PAGE_BYTES
#define POOL_LEARNT_OFFSET (16 * KIB)
#define POOL_LEARNT_BYTES (LEARNT_SLOTS * LEARNT_SLOT_BYTES)
#define MAX_POOL_SECTIONS 169
#define SECTION_IS_OPTIONAL 1U

enum section_kind {
    SECTION_PAGES = 1,
    SECTION_SLOTS,
    SECTION_EXTRAS,
    SECTION_LEARNT, /* optional, and always at the same place */
};

struct pool_section {
    uint32_t kind, flags;
    uint64_t offset, bytes;
};

struct pool_header {
    uint64_t checksum; /* of the rest */
    uint64_t magic;
    uint32_t version;
    uint32_t page_count;
    uint64_t sequence;
    uint64_t section_count;
    struct pool_section sections[MAX_POOL_SECTIONS];
};

struct pool_front {
    /* This much is all the header that release 0.1 has. */
    _Atomic uint64_t magic;
    _Atomic uint32_t version;
    _Atomic uint32_t page_count; /* 0 until the file is laid out */
    _Atomic uint32_t devices_in_use;
    uint8_t unused[PAGE_BYTES - 20];
    struct pool_header headers[2];
};

_Static_assert(sizeof(struct pool_front) == 3 * PAGE_BYTES &&
                   POOL_LEARNT_OFFSET + POOL_LEARNT_BYTES <= POOL_PAGES_OFFSET,
               "part of the pool file's format");

struct pool_layout {
    uint32_t page_count;
    uint64_t table_offset;
};

enum pool_state {
    POOL_BLANK,      /* it was never laid out */
    POOL_UNREADABLE, /* it is ours, and nothing says where its table is */
    POOL_OF_0_1,
    POOL_PRESENT,
};

struct pool_contents {
    enum pool_state state;
    struct pool_layout layout;
    bool is_damaged; /* a copy of the header is */
};

/* Where a pool has its table, unless it is in the middle of a change of size. */
static inline struct pool_layout layout_for(uint32_t page_count)
{
    return (struct pool_layout){page_count, POOL_PAGES_OFFSET +
                                                round_up(page_count * PAGE_BYTES, HUGE_PAGE_BYTES)};
}

static inline uint64_t layout_pages_end(struct pool_layout layout)
{
    return POOL_PAGES_OFFSET + layout.page_count * PAGE_BYTES;
}

/* A file of release 0.1 ends here. */
static inline uint64_t layout_slots_end(struct pool_layout layout)
{
    return layout.table_offset + table_slots_bytes(layout.page_count);
}

static inline uint64_t layout_end(struct pool_layout layout)
{
    return layout.table_offset + table_bytes(layout.page_count);
}

static inline bool layout_equal(struct pool_layout a, struct pool_layout b)
{
    return a.page_count == b.page_count && a.table_offset == b.table_offset;
}

/* The wanted one, or else one whose table is out of the way of both. */
struct pool_layout layout_next(struct pool_layout present, struct pool_layout wanted);

/*
 * For a file of so many bytes, whose file system sizes it in whole `unit`s. Fails if it is not
 * ours, or if it needs a newer release.
 */
int front_read(const struct pool_front *front, uint64_t file_bytes, uint64_t unit, const char *path,
               struct pool_contents *contents, struct error *error);

/* A kill at any point leaves the layout that was there, or this one. */
void front_write(struct pool_front *front, struct pool_layout layout);

/* Likewise, or a file that is ours and blank. */
void front_clear(struct pool_front *front);
