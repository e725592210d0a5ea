/* A whole source in one file. It knows the store by its public header alone. */
#include "tests/unit/memory_source.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct kept_block {
    struct kept_name {
        struct key key;
        uint64_t group;
        struct namespace_id id;
    } name;
    uint32_t pages;
    uint8_t bytes[];
};

static int compare_names(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct kept_name));
}

static const struct kept_block *find(const struct memory_source *memory, struct kept_name name)
{
    const struct kept_block *const *found = tfind(&name, &memory->blocks, compare_names);
    return found ? *found : NULL;
}

uint8_t *memory_source_add(struct memory_source *memory, struct block_name name, uint32_t pages)
{
    struct kept_block *block = malloc(sizeof *block + pages * PAGE_BYTES);
    *block = (struct kept_block){{name.key, name.group, *name.id}, pages};
    tsearch(block, &memory->blocks, compare_names);
    return block->bytes;
}

static void locate(struct source *source, struct source_query *query)
{
    struct memory_source *memory = CONTAINER_OF(source, struct memory_source, source);
    for (uint32_t g = 0; g < query->group_count; g++) {
        const struct query_group *group = &query->groups[g];
        for (uint32_t at = query->first_key / group->span; at < query->end_key / group->span;
             at++) {
            struct key key = query->keys[(at + 1) * group->span - 1];
            if (!group->held[at] && find(memory, (struct kept_name){key, g, query->id}))
                group->holders[at] = source_query_number(query, &memory->holder);
        }
    }
    source_located(query);
}

static void queue_batch(struct source *source, struct read_batch *batch)
{
    struct memory_source *memory = CONTAINER_OF(source, struct memory_source, source);
    if (memory->queue_tail - memory->queue_head == MAX_QUEUED_BATCHES)
        source_deliver_leading(batch, 0);
    else
        memory->queue[memory->queue_tail++ % MAX_QUEUED_BATCHES] = batch;
}

static bool copy_into_pool(struct memory_source *memory, const struct read_batch *batch, uint32_t i)
{
    const struct batch_block *wanted = &batch->blocks[i];
    const struct kept_block *block =
        find(memory, (struct kept_name){wanted->key, wanted->group, batch->id});
    if (!block || block->pages != batch->shapes[wanted->group].pages)
        return false;
    const struct transfer_block *pages = &batch->transfer.blocks[i];
    const uint8_t *from = block->bytes;
    for (uint32_t e = 0; e < pages->extent_count; e++) {
        struct extent extent = batch->transfer.extents[pages->first_extent + e];
        memcpy(memory->pool + extent.page * PAGE_BYTES, from, extent.count * PAGE_BYTES);
        from += extent.count * PAGE_BYTES;
    }
    return true;
}

bool memory_source_read_one(struct memory_source *memory, struct key *key)
{
    while (memory->queue_head != memory->queue_tail) {
        struct read_batch *batch = memory->queue[memory->queue_head % MAX_QUEUED_BATCHES];
        uint32_t i = batch->delivered++;
        memory->queue_head += batch->delivered == batch->count;
        *key = batch->blocks[i].key;
        bool has_read = !batch->is_cancelled && copy_into_pool(memory, batch, i);
        source_deliver(batch, i, has_read);
        if (has_read)
            return true;
    }
    return false;
}

void memory_source_init(struct memory_source *memory, uint8_t *pool)
{
    *memory = (struct memory_source){
        .source = {.locate = locate,
                   .read = queue_batch,
                   .cancel = source_mark_cancelled,
                   .estimate = source_measured_speed},
        .holder = {.source = &memory->source},
    };
    memory->pool = pool;
}

void memory_source_free(struct memory_source *memory)
{
    tdestroy(memory->blocks, free);
}
