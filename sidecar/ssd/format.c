#include "sidecar/ssd/format.h"

#include "base/xxh3.h"

static uint64_t checksum_of(const void *structure, size_t bytes, uint64_t seed)
{
    return XXH3_64bits_withSeed((const uint64_t *)structure + 1, bytes - sizeof(uint64_t), seed);
}

void format_seal(void *structure, size_t bytes, uint64_t seed)
{
    *(uint64_t *)structure = checksum_of(structure, bytes, seed);
}

bool format_is_intact(const void *structure, size_t bytes, uint64_t seed)
{
    return *(const uint64_t *)structure == checksum_of(structure, bytes, seed);
}

uint64_t format_payload_checksum(const struct iovec *pieces, uint32_t count, uint64_t seed)
{
    if (count == 1)
        return XXH3_64bits_withSeed(pieces->iov_base, pieces->iov_len, seed);
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset_withSeed(&state, seed);
    for (uint32_t i = 0; i < count; i++)
        XXH3_64bits_update(&state, pieces[i].iov_base, pieces[i].iov_len);
    return XXH3_64bits_digest(&state);
}

bool header_is_of(const struct record_header *header, const struct block_name *name, uint64_t begin,
                  uint64_t seed)
{
    return format_is_intact(header, sizeof *header, seed) && header->begin == begin &&
           header->group == name->group && key_equal(header->key, name->key) &&
           namespace_id_equal(&header->id, name->id);
}

bool header_has_segments(const struct record_header *header, const struct segment_list *segments)
{
    static const uint8_t unknown[offsetof(struct segment_list, runs)];
    return !segments || memcmp(header->segments, unknown, sizeof unknown) == 0 ||
           memcmp(header->segments, segments, sizeof header->segments) == 0;
}

struct key header_parent(const struct record_header *header)
{
    return header->version == SSD_VERSION ? header->parent : (struct key){0};
}

/* ---- Annexes ---- */

/* The key seeds its checksum, which so holds in whichever ring the record moves to. */
void header_write_annex(struct record_header *header, struct annex annex)
{
    uint32_t first = MIN(annex.bytes, HEADER_ANNEX_BYTES);
    if (annex.bytes == 0)
        return;
    header->annex_bytes = annex.bytes;
    header->annex_checksum = XXH3_64bits_withSeed(annex.data, annex.bytes, header->key.low);
    memcpy(header->annex, annex.data, first);
    memset(header + 1, 0, record_bytes(0, record_annex_pages(annex.bytes)) - sizeof *header);
    memcpy(header + 1, annex.data + first, annex.bytes - first);
}

bool header_read_annex(const struct record_header *header, uint8_t annex_pages, unsigned char *data)
{
    uint32_t bytes = header->annex_bytes, first = MIN(bytes, HEADER_ANNEX_BYTES);
    if (bytes - 1 >= MAX_ANNEX_BYTES || record_annex_pages(bytes) != annex_pages)
        return false;
    memcpy(mempcpy(data, header->annex, first), header + 1, bytes - first);
    return XXH3_64bits_withSeed(data, bytes, header->key.low) == header->annex_checksum;
}

/* ---- Layouts ---- */

#define SPARE_ERASURES 256

bool layout_is_sound(const struct ring_layout *layout)
{
    uint64_t offsets = layout->data_offset | layout->summaries_offset | layout->erasures_offset;
    if (layout->extent_count - 1 >= MAX_EXTENTS || offsets % PAGE_BYTES || offsets >> 62)
        return false;
    uint64_t summaries_end = layout->summaries_offset + layout->extent_count * PAGE_BYTES;
    return MIN(layout->data_offset, layout->summaries_offset) >= HEAD_BYTES &&
           (summaries_end <= layout->data_offset ||
            layout_data_end(layout) <= layout->summaries_offset) &&
           layout->erasures_offset >= MAX(summaries_end, layout_data_end(layout));
}

struct ring_layout layout_of_new_ring(uint64_t extent_count)
{
    return (struct ring_layout){extent_count, HEAD_BYTES + extent_count * PAGE_BYTES, HEAD_BYTES,
                                HEAD_BYTES + extent_count * BYTES_PER_EXTENT};
}

static uint64_t first_on_grid(const struct ring_layout *layout)
{
    return HEAD_BYTES + (layout->data_offset - HEAD_BYTES) % SSD_EXTENT_BYTES;
}

struct ring_layout layout_on_grid(const struct ring_layout *old, uint64_t data_end)
{
    uint64_t first = first_on_grid(old), count = divide_up(data_end - first, SSD_EXTENT_BYTES);
    return (struct ring_layout){count, first, first + count * SSD_EXTENT_BYTES,
                                first + count * BYTES_PER_EXTENT};
}

/* Erasures that came since never make a ring shrink, as that would cost other blocks. */
struct ring_layout layout_within(const struct ring_layout *old, uint64_t max_bytes,
                                 uint32_t erasure_count)
{
    uint64_t usable = format_usable_bytes(max_bytes), first = first_on_grid(old);
    uint64_t taken = first + erasures_bytes(erasure_count) + erasures_bytes(SPARE_ERASURES);
    uint64_t count = MAX((usable - MIN(taken, usable)) / BYTES_PER_EXTENT, 1);
    return old->erasures_offset <= usable && old->extent_count >= count
               ? *old
               : layout_on_grid(old, first + count * SSD_EXTENT_BYTES);
}
