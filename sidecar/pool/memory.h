/* The mapping of a pool file: its size, the backing of its table, and faults in it. */
#pragma once

#include "sidecar/pool/inspect.h"

/* Makes the file so long, in whole pages, and maps all of it anew. Sets `pool->pages`. */
int pool_map(struct pool *pool, const struct pool_file *file, uint64_t bytes, struct error *error);
void pool_unmap(struct pool *pool);

/* Zeroes a range of the file, and gives back the memory of its whole pages. */
int pool_punch(struct pool *pool, const struct pool_file *file, uint64_t start, uint64_t end,
               struct error *error);

/* `backing` must last as long as the table is used. */
struct table_memory pool_table_at(struct table_backing *backing, struct pool *pool,
                                  uint64_t offset);

static inline struct pool_front *pool_front(const struct pool *pool)
{
    return (struct pool_front *)pool->mapping;
}
