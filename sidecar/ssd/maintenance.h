/*
 * Slow work on a running ring, written as plain blocking code. It is for the eraser's thread and
 * the upkeep thread, of which one at a time pauses rings. Errors are negative errno values.
 */
#pragma once

#include "sidecar/ssd/ring.h"

/* A running ring's `file.transfer`. Its thread does the I/O, so a hung disk is only a timeout. */
int ssd_ring_transfer(struct ssd_ring_file *file, enum io_kind kind, uint64_t offset, void *data,
                      size_t bytes);

/*
 * Once it is paused, the ring only reads, and its log is the caller's, who is registered with the
 * table. It fails if the ring is stuck in a write or in recovery, or when `*stopping` is set.
 */
int ssd_ring_pause(struct ssd_ring *ring, const _Atomic bool *stopping);
void ssd_ring_unpause(struct ssd_ring *ring);

/* ---- scrub.c, for a paused ring ---- */

/* A bit for each page of the file before its erasures. Starts zeroed. */
struct page_map {
    uint64_t *words;
};

/* Marks the pages of the visible records, of the head and of the summaries. */
int page_map_build(struct page_map *map, const struct ssd_ring *ring);
void page_map_mark(struct page_map *map, uint64_t offset, uint64_t bytes, bool is_used);

/* The first offset from `from` on whose page is so, or else `end`. */
uint64_t page_map_next(const struct page_map *map, uint64_t from, uint64_t end, bool is_used);

/* The first offset from `from` on with so many free bytes before `end`, or else 0. */
uint64_t page_map_find_hole(const struct page_map *map, uint64_t from, uint64_t end,
                            uint64_t bytes);
void page_map_free(struct page_map *map);

/* Reads a whole record. 1 if it is sound, and 0 if it is not, and so has been hidden. */
int scrub_read_record(struct ssd_ring *ring, const struct generation_entry *entry,
                      struct record_header *record);

/* Leaves the visible records in a summary, and seals it. One that lists none becomes zeros. */
void scrub_summary(const struct ssd_ring *ring, struct summary *summary);

/* All of them, on the disk. Afterwards a kill brings back no record that is not visible now. */
int scrub_summaries(struct ssd_ring *ring, const _Atomic bool *stopping);

/* Pauses the ring, and writes zeros over every byte that belongs to no sound record. */
int ssd_ring_overwrite(struct ssd_ring *ring, const _Atomic bool *stopping);
