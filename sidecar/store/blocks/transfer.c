#include <stdlib.h>

#include "sidecar/store/blocks/blocks.h"

/* Returns the array with room for one more, or NULL. */
static void *grow_if_full(void *array, size_t item_bytes, uint32_t count, uint32_t *capacity)
{
    if (count < *capacity)
        return array;
    uint32_t doubled = MAX(2 * *capacity, 16);
    void *grown = reallocarray(array, doubled, item_bytes);
    if (grown)
        *capacity = doubled;
    return grown;
}

bool transfer_add_extent(struct transfer *transfer, struct extent extent)
{
    struct extent *extents = grow_if_full(transfer->extents, sizeof *extents,
                                          transfer->extent_count, &transfer->extent_capacity);
    if (!extents)
        return false;
    transfer->extents = extents;
    extents[transfer->extent_count++] = extent;
    return true;
}

bool block_add_to_transfer(const struct blocks *blocks, uint32_t id, struct transfer_block block,
                           struct transfer *transfer)
{
    block.first_extent = transfer->extent_count;
    struct extent_walk walk = table_walk(&blocks->table, id);
    for (const struct extent *extent; (extent = table_walk_next(&walk)); block.extent_count++) {
        if (!transfer_add_extent(transfer, *extent))
            return false;
    }
    struct transfer_block *list = grow_if_full(transfer->blocks, sizeof *list,
                                               transfer->block_count, &transfer->block_capacity);
    if (!list)
        return false;
    transfer->blocks = list;
    list[transfer->block_count++] = block;
    return true;
}

void transfer_free(struct transfer *transfer)
{
    free(transfer->blocks);
    free(transfer->extents);
    *transfer = (struct transfer){0};
}
