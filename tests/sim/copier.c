/* Copies a block at a time, by the real planner's pieces, and may stall or fail at each. */
#include <stdlib.h>

#include "sidecar/copy/plan.h"
#include "tests/sim/sim.h"

struct copy {
    struct sim_event event;
    const struct sim_event *then;
    const struct model *model;
    uint32_t shard, next_block;
    bool is_load;
    struct request *request;
    struct region region;
    struct layout layout;
    struct copy_plan plan;
    uint64_t moved_bytes;
};

static bool is_within_block(const struct copy *copy, uint64_t offset, uint64_t bytes)
{
    const struct transfer *transfer = &copy->request->transfer;
    const struct transfer_block *block = &transfer->blocks[copy->next_block];
    for (uint32_t i = 0; i < block->extent_count; i++) {
        struct extent extent = transfer->extents[block->first_extent + i];
        uint64_t end = (extent.page + extent.count) * PAGE_BYTES;
        if (offset >= extent.page * PAGE_BYTES && offset < end) {
            bytes -= MIN(bytes, end - offset);
            offset = end;
        }
    }
    return bytes == 0;
}

static void move_pieces(void *context, const struct piece *pieces, uint32_t count)
{
    struct copy *copy = context;
    for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
        for (uint32_t row = 0; row < piece->rows; row++) {
            uint64_t offset = piece->pool_offset + row * piece->bytes;
            uint64_t address = piece->engine_address + (uint64_t)(row * piece->engine_pitch);
            PROMISE(2, is_within_block(copy, offset, piece->bytes),
                    "a copy leaves its block's pages");
            PROMISE(2,
                    address >= copy->region.address &&
                        address + piece->bytes <= copy->region.address + copy->region.bytes,
                    "a copy leaves the engine's memory");
            char *stored = copy->event.host->pool + offset;
            memcpy(copy->is_load ? (char *)address : stored,
                   copy->is_load ? stored : (char *)address, piece->bytes);
            copy->moved_bytes += piece->bytes;
        }
    }
}

/* The engine computes a block before its save, wipes it before its load, and checks it after. */
static void visit_block(const struct copy *copy, bool has_moved)
{
    const struct transfer_block *block = &copy->request->transfer.blocks[copy->next_block];
    const struct group_spec *group = &copy->layout.spec->groups[block->group];
    struct key key = copy->request->keys[(block->engine_block + 1) * group->span - 1];
    for (uint32_t i = 0; i < group->run_count; i++) {
        const struct run_spec *run = &group->runs[i];
        uint64_t *words = (uint64_t *)(copy->region.address + run->offset +
                                       block->engine_block * (uint64_t)run->block_stride);
        uint64_t first = first_word(copy->model, block->group, key, copy->shard, i);
        if (has_moved)
            PROMISE(1, words_count_from((char *)words, run->length, first),
                    "a load gave wrong bytes");
        else if (copy->is_load)
            memset(words, 0, run->length);
        for (uint64_t at = 0, end = copy->is_load ? 0 : run->length / sizeof *words; at < end; at++)
            words[at] = first + at;
    }
}

static void finish(struct copy *copy, enum outcome outcome)
{
    const struct transfer *transfer = &copy->request->transfer;
    PROMISE(2, outcome != OUTCOME_DONE || copy->moved_bytes == copy->plan.bytes,
            "a copy moved other bytes than were planned");
    copy->request->outcome = outcome;
    promises_hold_pages(copy->event.host, transfer->extents, transfer->extent_count, -1);
    event_schedule(copy->then, soon());
    event_remove(&copy->event);
    free((void *)copy->region.address);
    free(copy);
}

static void copy_block(struct sim_event *event)
{
    struct copy *copy = CONTAINER_OF(event, struct copy, event);
    if (event->host->is_dying || copy->request->is_cancelled || strikes(world.odds.copy_error)) {
        counts.failed_copies++;
        finish(copy, copy->next_block ? OUTCOME_DEVICE_ERROR : OUTCOME_CANCELLED);
        return;
    }
    visit_block(copy, false);
    struct copy_plan_part part = {copy->next_block, copy->next_block + 1, 0,
                                  copy->layout.layer_count};
    copy_plan_pieces(&copy->plan, part, move_pieces, copy);
    if (copy->is_load)
        visit_block(copy, true);
    counts.checked_loads += copy->is_load;
    if (++copy->next_block == copy->request->transfer.block_count)
        finish(copy, OUTCOME_DONE);
    else
        event_schedule(event, soon_unless_stalled());
}

void copier_submit(struct host *host, const struct model *model, uint32_t shard,
                   struct request *request, bool is_load, const struct sim_event *then)
{
    struct engine_memory memory = model_memory(model, shard);
    struct copy *copy = must_calloc(sizeof *copy);
    struct error error;
    *copy = (struct copy){
        .then = then,
        .model = model,
        .shard = shard,
        .is_load = is_load,
        .request = request,
        .region = {(uint64_t)malloc(memory.bytes), memory.bytes},
        .layout = {memory.spec, &copy->region, attach_layer_count(memory.spec)},
    };
    int code = copy_plan_make(&copy->plan, &copy->layout, &request->transfer,
                              world.page_count * PAGE_BYTES, &error);
    PROMISE(2, code == 0, "the store's own transfer was refused: %s", error.text);
    promises_hold_pages(host, request->transfer.extents, request->transfer.extent_count, 1);
    event_add(&copy->event, (struct sim_event){copy_block, host, true}, soon_unless_stalled());
}
