/*
 * An annex is a few bytes that a save gives with a block, for subscribers. It has a slot and whole
 * pages of its own, in its block's share, and a checksum that is tested at each read. It is always
 * copied, so it needs no pin. For the control thread.
 */
#pragma once

#include "sidecar/store/blocks/pages.h"
#include "sidecar/store/blocks/table.h"

struct blocks;

/* Borrowed bytes. With a length of 0 it is no annex. */
struct annex {
    const unsigned char *data;
    uint32_t bytes;
};

static inline uint32_t annex_pages(uint64_t bytes)
{
    return (uint32_t)divide_up(bytes, PAGE_BYTES);
}

/* For a block that is filling or published, and has none. False if its share has no room. */
bool annex_attach(struct blocks *blocks, uint32_t id, struct annex annex);

/* Does nothing if the block has none. */
void annex_free(struct blocks *blocks, uint32_t id);

/* For a block that has one. Returns its length, or 0 if it is damaged. */
uint32_t annex_read(const struct blocks *blocks, uint32_t id,
                    unsigned char data[static MAX_ANNEX_BYTES]);

/* For a block from a file: whether its annex's slot is its own, and can be walked. */
bool annex_is_sound(const struct blocks *blocks, uint32_t id);

/* Counts the pages of a sound annex from a file. */
void annex_note_restored(struct blocks *blocks, uint32_t id);
