/* Copies a block at a time, by the real planner's pieces, and may stall or fail at each. */
#include <stdlib.h>

#include "sidecar/copy/plan.h"
#include "tests/sim/ops.h"
#include "tests/sim/origins.h"

#define MAX_ENGINE_BYTES (512 * KIB)

struct copy {
    struct sim_event event;
    struct op *op;
    uint32_t next_block;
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

static void check_loaded(const struct op *load, const void *bytes, const struct segment_name *name)
{
    PROMISE(1, segment_is_sound(bytes, name, segment_save(bytes)), "a load gave wrong bytes");
    RULE("erasure", !segment_is_erased(bytes, load->event.host, &load->erased),
         "a load gave a block that had been erased");
    RULE("expiry", !segment_had_expired(bytes, load->asked.looked_up_ns),
         "a lookup gave a block that had expired");
    counts.loads_after_an_erasure +=
        load->erased.last[load->asked.model][chain_class(load->asked.chain)].era > 0;
}

/* The engine computes a block before its save, wipes it before its load, and checks it after. */
static void visit_block(const struct copy *copy, bool has_moved)
{
    const struct op *op = copy->op;
    const struct transfer_block *block = &copy->request->transfer.blocks[copy->next_block];
    const struct group_spec *group = &copy->layout.spec->groups[block->group];
    struct segment_name name = {&models[op->asked.model], block->group,
                                op->keys[(block->engine_block + 1) * group->span - 1],
                                op->asked.shard};
    for (; name.segment < group->run_count; name.segment++) {
        const struct run_spec *run = &group->runs[name.segment];
        void *bytes = (void *)(copy->region.address + run->offset +
                               block->engine_block * (uint64_t)run->block_stride);
        if (has_moved)
            check_loaded(op, bytes, &name);
        else if (copy->is_load)
            memset(bytes, 0, run->length);
        else
            segment_fill(bytes, &name, op->save_number);
    }
}

static void finish(struct copy *copy, enum outcome outcome)
{
    const struct transfer *transfer = &copy->request->transfer;
    PROMISE(2, outcome != OUTCOME_DONE || copy->moved_bytes == copy->plan.bytes,
            "a copy moved other bytes than were planned");
    copy->request->outcome = outcome;
    promises_hold_pages(copy->event.host, transfer->extents, transfer->extent_count, -1);
    event_schedule(&copy->op->event, soon());
    event_remove(&copy->event);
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

void copier_submit(struct op *op)
{
    /* All copies share it, since a block is in it for only one event. */
    static uint64_t engine_words[MAX_ENGINE_BYTES / sizeof(uint64_t)];
    struct host *host = op->event.host;
    struct request *request = &op->request;
    struct engine_memory memory = model_memory(&models[op->asked.model], op->asked.shard);
    if (memory.bytes > sizeof engine_words)
        abort();
    struct copy *copy = must_calloc(sizeof *copy);
    struct error error;
    *copy = (struct copy){
        .op = op,
        .is_load = op->asked.kind == LOAD,
        .request = request,
        .region = {(uint64_t)engine_words, memory.bytes},
        .layout = {memory.spec, &copy->region, attach_layer_count(memory.spec)},
    };
    int code = copy_plan_make(&copy->plan, &copy->layout, &request->transfer,
                              host->page_count * PAGE_BYTES, &error);
    PROMISE(2, code == 0, "the store's own transfer was refused: %s", error.text);
    promises_hold_pages(host, request->transfer.extents, request->transfer.extent_count, 1);
    event_add(&copy->event, (struct sim_event){copy_block, host, true}, soon_unless_stalled());
}
