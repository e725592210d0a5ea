/* The frames of a drain. Lists go to a real store, which reads them from a source in this file. */
#include "sidecar/peer/handover_protocol.h"
#include "tests/fuzz/fuzz.h"

#define FRAME_HEADER_BYTES 8
#define MAX_STEPS 10000

enum part {
    DRAIN,
    RECEIPTS_OF_TWO,
    LIST,
    LIST_WITH_ENGINE,
};

/* A key's low bits choose its block's lot. */
static void read_batch(struct source *source, struct read_batch *batch)
{
    (void)source;
    uint32_t count = 0;
    for (uint32_t i = 0; i < batch->count; i++) {
        batch->blocks[i].lacking = batch->blocks[i].key.low % 8 == 7;
        count += count == i && batch->blocks[i].key.low % 8 < 6;
    }
    source_deliver_leading(batch, count);
}

static bool take_in(struct store *store, struct intake *intake, struct block_list *list)
{
    intake_begin_list(intake, list, NEVER);
    for (unsigned steps = 0; intake_step(intake) != STEP_DONE; steps++) {
        MUST(steps < MAX_STEPS);
        store_tick(store, 0);
    }
    intake_end_list(intake);
    bool has_taken = false;
    for (uint32_t i = 0; i < list->count; i++) {
        MUST(list->receipts[i] < RECEIPTS);
        has_taken |= list->receipts[i] == RECEIPT_TAKEN;
    }
    return has_taken;
}

/* Whatever parents and sizes it gave, an engine then gets sound blocks, and all can be evicted. */
static bool take_list(struct reader *body, bool has_engine)
{
    static struct block_list list;
    if (protocol_read_list(body, &list, &(struct error){""}) != 0)
        return false;
    struct source source = {.is_remote = true,
                            .read = read_batch,
                            .cancel = source_mark_cancelled,
                            .estimate = source_measured_speed};
    struct holder holder = {.source = &source};
    struct store *store = fuzz_store_open(NULL);
    struct member *member = has_engine ? fuzz_join(store, fuzz_worker()) : NULL;
    if (member)
        fuzz_run_keys(store, fuzz_worker(), member, OP_SAVE, 2);
    struct intake *intake = intake_create(store, &source);
    MUST(intake && source_query_number(intake_query(intake), &holder) == 1);
    bool has_taken = take_in(store, intake, &list);
    take_in(store, intake, &list);
    intake_destroy(intake);
    member = member ? member : fuzz_join(store, fuzz_worker());
    fuzz_run_keys(store, fuzz_worker(), member, OP_LOOKUP, 4);
    store_leave(store, member);
    fuzz_store_close(store);
    return has_taken;
}

bool fuzz_try(struct reader input)
{
    enum part part = read_u8(&input) % (LIST_WITH_ENGINE + 1);
    struct error error;
    struct address address;
    uint8_t receipts[2];
    if (part == DRAIN)
        return protocol_read_drain(&input, &address, &error) == 0;
    if (part == RECEIPTS_OF_TWO)
        return protocol_read_receipts(&input, receipts, 2, &error) == 0;
    return take_list(&input, part == LIST_WITH_ENGINE);
}

static void write_list(struct wire *wire)
{
    static const struct listed_block blocks[] = {
        {{1}, .parent_group = NO_PARENT}, {{2}, {1}}, {{2}, {2}, 1}, {{3}, {2}, 0, 1}, {{7}, {3}}};
    struct store *store = fuzz_store_open(NULL);
    struct member *member = fuzz_join(store, fuzz_worker());
    struct instance_view view = store_view_member(member).instance;
    const struct group_geometry *groups = view.geometry->groups;
    struct space_description space = {
        *view.namespace_id, "default", "model=fuzz", {groups[0].pages, groups[1].pages}};
    protocol_write_list(wire, &space, true, blocks, COUNT_OF(blocks));
    store_leave(store, member);
    fuzz_store_close(store);
}

bool fuzz_example(unsigned number, struct writer *out)
{
    static const struct block_list answered = {.count = 2, .receipts = {RECEIPT_TAKEN}};
    struct wire wire = {.fd = -1};
    if (number > LIST_WITH_ENGINE)
        return false;
    if (number == DRAIN)
        protocol_write_drain(&wire, &(struct address){"host:7101"});
    else if (number == RECEIPTS_OF_TWO)
        protocol_write_receipts(&wire, &answered);
    else
        write_list(&wire);
    write_bytes(out, &number, 1);
    write_bytes(out, wire.out.data + FRAME_HEADER_BYTES, wire.out.bytes - FRAME_HEADER_BYTES);
    wire_close(&wire, NULL);
    return true;
}
