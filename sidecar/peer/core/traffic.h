/* What fetching and serving share with whoever moves their bytes, and what they count. */
#pragma once

#include "sidecar/peer/core/protocol.h"

/* One reading of both clocks. */
struct moment {
    int64_t now_ns, date_ms;
};

/* Pages to fill, in the order of the bytes. The caller keeps it in place until it has arrived. */
struct pull {
    const struct extent *extents;
    uint32_t extent_count;
    bool arrived;        /* set by the link, once the last byte is in the pool */
    uint32_t reads_left; /* the link's own */
};

/* Pages on their way. They stay pinned, and the extents in place, until the chunk is ended. */
struct chunk {
    struct chunk_header header;
    const struct extent *extents; /* of the whole batch, from which `first_page` counts */
    uint32_t extent_count;
    union {
        struct fetch *fetch;
        struct served_read *served;
    };
};

#define TRAFFIC_COUNTERS(X)                                                                        \
    X(ram_blocks)                                                                                  \
    X(ssd_blocks)                                                                                  \
    X(moved_bytes)                                                                                 \
    X(missing_blocks) /* the owner no longer had them, or had not read them in time */             \
    X(late_blocks)    /* never asked for, as nobody waited for them any more */                    \
    X(lost_pins)                                                                                   \
    X(failures)

/* Any thread may read them. */
struct traffic {
#define X(name) _Atomic uint64_t name;
    TRAFFIC_COUNTERS(X)
#undef X
};

static inline uint32_t batch_block_pages(const struct read_batch *batch, uint32_t i)
{
    return batch->shapes[batch->blocks[i].group].pages;
}

/* The pages and the extents of so many leading blocks. */
static inline uint64_t batch_leading_pages(const struct read_batch *batch, uint32_t count)
{
    uint64_t pages = 0;
    for (uint32_t i = 0; i < count; i++)
        pages += batch_block_pages(batch, i);
    return pages;
}

static inline uint32_t batch_leading_extents(const struct read_batch *batch, uint32_t count)
{
    const struct transfer_block *last = &batch->transfer.blocks[count - 1];
    return last->first_extent + last->extent_count;
}

/* Counts those blocks of a batch as moved. */
static inline void traffic_count(struct traffic *traffic, const struct read_batch *batch,
                                 uint32_t first, uint32_t end)
{
    uint64_t on_ssd = 0;
    uint64_t pages = 0;
    for (uint32_t i = first; i < end; i++) {
        on_ssd += batch->blocks[i].tier == ON_SSD;
        pages += batch_block_pages(batch, i);
    }
    traffic->ram_blocks += end - first - on_ssd;
    traffic->ssd_blocks += on_ssd;
    traffic->moved_bytes += pages * PAGE_BYTES;
}
