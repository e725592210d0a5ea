#include "sidecar/pool/reshape.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"

static int lack_room(const struct pool_file *file, struct error *error)
{
    return FAIL(error, ENOSPC,
                "there is no memory for a new table in --pool-file %s, which keeps its blocks; "
                "enlarge its file system, or remove the file to start empty",
                file->path);
}

/* ---- Migrating ---- */

/* Nobody knows when the blocks were saved, so every erasure must count as later. */
static int64_t date_of_old_blocks(const struct store_config *store)
{
    int64_t saved_ms = store->date_ms;
    for (uint32_t i = 0; store->erasures && i < store->erasures->count; i++)
        saved_ms = MIN(saved_ms, store->erasures->all[i].applied_ms);
    return saved_ms;
}

/* The slots stay where they are, and their extras are added after them. */
int pool_migrate(struct pool *pool, struct pool_file *file, struct error *error)
{
    struct pool_layout layout = file->contents.layout;
    struct table_backing backing;
    int code = pool_map(pool, file, layout_end(layout), error);
    if (code == 0)
        code = pool_punch(pool, file, layout_slots_end(layout), layout_end(layout), error);
    if (code != 0)
        return code;
    if (!seal_old_table(pool_table_at(&backing, pool, layout.table_offset), layout.page_count,
                        date_of_old_blocks(pool->config.store)))
        return lack_room(file, error);
    front_write(pool_front(pool), layout);
    front_write(pool_front(pool), layout); /* with the version switched, to say that it has been */
    log_info("%s was migrated to format version %d, which release 0.1 cannot read", file->path,
             POOL_VERSION);
    return 0;
}

/* ---- Resizing ---- */

static void move_pages(void *pages, uint32_t to, struct extent from)
{
    memcpy((char *)pages + to * PAGE_BYTES, (char *)pages + from.page * PAGE_BYTES,
           from.count * PAGE_BYTES);
}

/* A store over the present table evicts what the next layout has no room for, and writes the rest.
 */
static int rewrite(struct pool *pool, struct pool_file *file, struct pool_layout next,
                   struct store_stats *stats, struct error *error)
{
    struct pool_layout present = file->contents.layout;
    struct table_backing from, to;
    int code = pool_map(pool, file, MAX(layout_end(present), layout_end(next)), error);
    if (code == 0)
        code = pool_punch(pool, file, next.table_offset, layout_end(next), error);
    if (code != 0)
        return code;
    struct store_config config = *pool->config.store;
    config.table = pool_table_at(&from, pool, present.table_offset);
    config.page_count = present.page_count;
    config.usable_pages = next.page_count;
    config.zone_count = 1;
    struct store *store = store_open(&config);
    if (!store)
        return lack_room(file, error);
    *stats = store_stats(store);
    bool is_written = store_rewrite_table(store, pool_table_at(&to, pool, next.table_offset),
                                          next.page_count, move_pages, pool->pages);
    store_destroy(store);
    if (!is_written)
        return lack_room(file, error);
    front_write(pool_front(pool), next);
    file->contents.layout = next;
    return 0;
}

/* Frees whatever the header does not name, including optional sections that we do not keep up. */
static int trim(struct pool *pool, const struct pool_file *file, struct error *error)
{
    struct pool_layout layout = file->contents.layout;
    int code = pool_map(pool, file, layout_end(layout), error);
    return code ? code
                : pool_punch(pool, file, layout_pages_end(layout), layout.table_offset, error);
}

int pool_resize(struct pool *pool, struct pool_file *file, struct error *error)
{
    struct pool_layout *layout = &file->contents.layout, wanted = layout_for(pool->page_count);
    uint32_t old_pages = layout->page_count;
    uint64_t evicted = 0;
    struct store_stats stats = {0};
    int64_t began_ns = clock_now_ns();
    int code =
        pool_map(pool, file, MAX((uint64_t)file->status.st_size, layout_end(*layout)), error);
    if (code != 0)
        return code;
    front_write(pool_front(pool), *layout);
    while ((code = trim(pool, file, error)) == 0 && !layout_equal(*layout, wanted)) {
        if ((code = rewrite(pool, file, layout_next(*layout, wanted), &stats, error)) != 0)
            return code;
        evicted += stats.evicted_blocks;
        pool->damaged_blocks += stats.damaged_blocks;
    }
    if (code == 0 && old_pages != pool->page_count)
        log_info("%s was resized from %s to %s in %.2f s: %" PRIu64
                 " blocks were kept, and %" PRIu64 " did not fit",
                 file->path, units_format_size(old_pages * PAGE_BYTES).text,
                 units_format_size(pool_bytes(pool)).text, clock_seconds(clock_now_ns() - began_ns),
                 stats.blocks, evicted);
    return code;
}
