/*
 * Whole conversations with the real fetching and serving, over streams or a link. The input is a
 * session's frame, and then steps: frames of the other side, ends of chunks, and passing time.
 */
#include <stdlib.h>

#include "sidecar/peer/core/core.h"
#include "tests/fuzz/fuzz.h"

#define STREAMS 3
#define BLOCKS 3
#define DATE_MS INT64_C(1800000000000)

enum step_kind {
    CONTROL_FRAME,
    BEGIN_CHUNK,
    END_CHUNK,
    PASS_TIME,
    STEP_KINDS,
};

enum part {
    REQUESTER,
    OWNER,
    PARTS,
};

static struct run {
    struct store *store;
    struct event_queue events;
    struct traffic traffic;
    struct wire wire;
    struct moment moment;
    struct chunk chunks[STREAMS];
    bool has_chunk[STREAMS];
    struct error error;
} run;

static struct fetching fetching;
static struct serving serving;
static struct writer example_ask, example_grant;

static struct frame read_frame(struct reader *input)
{
    struct frame frame = {read_u32(input)};
    size_t bytes = read_u32(input);
    frame.body = (struct reader){input->at, MIN(bytes, input->left)};
    input->at += frame.body.left;
    input->left -= frame.body.left;
    return frame;
}

static void run_store(void)
{
    do
        store_tick(run.store, run.moment.now_ns);
    while (event_queue_deliver(&run.events));
}

static void check_chunk(const struct chunk *chunk)
{
    uint64_t pages = 0;
    for (uint32_t i = 0; i < chunk->extent_count; i++)
        pages += chunk->extents[i].count;
    MUST(chunk->header.first_page < pages && chunk->header.pages > 0 &&
         chunk->header.pages <= pages - chunk->header.first_page);
}

static struct namespace_id save_blocks(uint32_t count)
{
    struct member *member = fuzz_join(run.store, fuzz_worker());
    if (count > 0)
        fuzz_run_keys(run.store, fuzz_worker(), member, OP_SAVE, count);
    struct namespace_id id = *store_view_member(member).instance.namespace_id;
    store_leave(run.store, member);
    return id;
}

/* ---- A requester, whose batches are those of a drain ---- */

static void keep_examples(struct read_batch *batch)
{
    struct wire ask = {.fd = -1}, grant = {.fd = -1, .agreement.features = CLUSTER_FEATURES};
    protocol_write_ask(&ask, 1, batch, ANY_TIER, SECOND);
    batch->delivered = batch->count;
    for (uint32_t i = 0; i < batch->count; i++)
        batch->blocks[i].tier = IN_RAM;
    protocol_write_grant(&grant, (struct pin){1}, batch, DATE_MS);
    example_ask = ask.out;
    example_grant = grant.out;
}

static void read_batch(struct source *source, struct read_batch *batch)
{
    (void)source;
    if (!example_ask.data)
        keep_examples(batch);
    fetching_add(&fetching, fetch_create(batch), run.moment.now_ns);
}

static int step_requester(enum step_kind kind, uint32_t stream, struct reader *input)
{
    struct frame frame = kind <= BEGIN_CHUNK ? read_frame(input) : (struct frame){0};
    struct chunk *chunk = &run.chunks[stream];
    struct pull *pull = NULL;
    int code = 0;
    if (kind == CONTROL_FRAME) {
        code = fetching_take_frame(&fetching, &frame, run.moment.now_ns, &pull, &run.error);
    } else if (kind == BEGIN_CHUNK && !run.has_chunk[stream]) {
        code = fetching_begin_chunk(&fetching, &frame, chunk, &run.error);
        run.has_chunk[stream] = code == 0;
    } else if (kind == END_CHUNK && run.has_chunk[stream]) {
        check_chunk(chunk);
        fetching_end_chunk(&fetching, chunk, true, run.moment.now_ns);
        run.has_chunk[stream] = false;
    }
    if (pull)
        pull->arrived = true;
    return code ? code : fetching_advance(&fetching, run.moment, &run.error);
}

static void take_steps(int (*step)(enum step_kind, uint32_t, struct reader *), struct reader *input)
{
    for (int code = 0; code == 0 && input->left > 0; run_store()) {
        uint8_t choice = read_u8(input);
        if (choice % STEP_KINDS == PASS_TIME)
            run.moment.now_ns += 10 * MILLISECOND * choice;
        code = step(choice % STEP_KINDS, choice / STEP_KINDS % STREAMS, input);
    }
}

static void request(uint32_t chunk_pages, struct reader *input)
{
    static struct block_list list;
    struct source source = {.is_remote = true,
                            .read = read_batch,
                            .cancel = source_mark_cancelled,
                            .estimate = source_measured_speed};
    struct holder holder = {.source = &source};
    list = (struct block_list){{save_blocks(0), "default", "model=fuzz", {1}}, true, BLOCKS};
    for (uint32_t i = 0; i < BLOCKS; i++)
        list.blocks[i] = (struct listed_block){{i + 1}, .parent_group = NO_PARENT};
    fetching_init(&fetching, &(struct fetching_config){&run.events, &run.traffic, SECOND}, 0);
    fetching_connect(&fetching, &run.wire, chunk_pages);
    struct intake *intake = intake_create(run.store, &source);
    MUST(intake && source_query_number(intake_query(intake), &holder) == 1);
    intake_begin_list(intake, &list, NEVER);
    while (intake_step(intake) == STEP_AGAIN)
        continue;
    MUST(fetching_advance(&fetching, run.moment, &run.error) == 0);
    take_steps(step_requester, input);

    intake_end_list(intake);
    fetching_disconnect(&fetching, 0, run.moment.now_ns);
    run_store();
    for (uint32_t i = 0; i < STREAMS; i++) {
        if (!run.has_chunk[i])
            continue;
        check_chunk(&run.chunks[i]);
        fetching_end_chunk(&fetching, &run.chunks[i], false, run.moment.now_ns);
    }
    run_store();
    MUST(holder.pages_out == 0);
    intake_destroy(intake);
}

/* ---- An owner ---- */

static void note_changed(struct cluster_hooks *hooks, const struct block_name *name)
{
    (void)hooks, (void)name;
}

static void note_answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    serving_take_answer(CONTAINER_OF(read, struct served_read, read));
}

static int step_owner(enum step_kind kind, uint32_t stream, struct reader *input)
{
    struct chunk *chunk = &run.chunks[stream];
    if (kind == CONTROL_FRAME) {
        struct frame frame = read_frame(input);
        return serving_take_frame(&serving, &frame, run.moment, &run.error);
    }
    int code = serving_advance(&serving, run.moment.now_ns, &run.error);
    if (kind == BEGIN_CHUNK && run.has_chunk[stream]) {
        serving_note_full(&serving, stream);
    } else if (kind == BEGIN_CHUNK) {
        run.has_chunk[stream] = serving.stream_count
                                    ? serving_begin_chunk(&serving, stream, chunk)
                                    : serving_grant_next(&serving, run.moment.now_ns, chunk);
    } else if (kind == END_CHUNK && run.has_chunk[stream]) {
        check_chunk(chunk);
        serving_end_chunk(&serving, chunk, true, run.moment.now_ns);
        run.has_chunk[stream] = false;
    }
    return code;
}

static void own(uint32_t chunk_pages, struct reader *input)
{
    _Atomic uint64_t last_pin = 0;
    save_blocks(BLOCKS + 1);
    serving_init(&serving, &(struct serving_config){run.store, &run.events, &run.traffic, &run.wire,
                                                    chunk_pages, 0, SECOND, &last_pin});
    for (int i = 0; chunk_pages && i < STREAMS; i++)
        MUST(serving_add_stream(&serving, &run.error) == i);
    take_steps(step_owner, input);
    serving_close(&serving);
    for (uint32_t i = 0; i < STREAMS; i++) {
        if (run.has_chunk[i])
            serving_end_chunk(&serving, &run.chunks[i], false, run.moment.now_ns);
    }
    run.moment.now_ns += MINUTE;
    run_store();
    MUST(serving_is_done(&serving));
}

bool fuzz_try(struct reader input)
{
    static struct cluster_hooks hooks = {note_changed, note_answered, serving_free_read};
    run = (struct run){.store = fuzz_store_open(&hooks),
                       .wire = {.fd = -1, .agreement.features = CLUSTER_FEATURES},
                       .moment.date_ms = DATE_MS};
    enum part part = read_u8(&input) % PARTS;
    struct frame frame = read_frame(&input);
    struct session session;
    if (protocol_read_session(&frame, &session, &run.error) != 0)
        session.chunk_pages = 0;
    (part == OWNER ? own : request)(session.chunk_pages, &input);
    wire_close(&run.wire, NULL);
    fuzz_store_close(run.store);
    return run.traffic.moved_bytes > 0;
}

/* ---- Examples: each part with streams, and then with a link ---- */

static void write_step(struct writer *out, enum step_kind kind, uint32_t stream)
{
    write_bytes(out, &(uint8_t){(uint8_t)(kind + stream * STEP_KINDS)}, 1);
}

static void write_frame(struct writer *out, uint32_t type, const void *body, uint32_t bytes)
{
    write_u32(out, type);
    write_u32(out, bytes);
    write_bytes(out, body, bytes);
}

bool fuzz_example(unsigned number, struct writer *out)
{
    enum part part = number % PARTS;
    bool has_streams = number < PARTS;
    if (!example_ask.data)
        fuzz_try((struct reader){"", 1});
    write_bytes(out, &part, 1);
    write_frame(out, FRAME_SESSION, &(struct session){.chunk_pages = has_streams, .max_streams = 4},
                sizeof(struct session));
    const struct writer *first = part == OWNER ? &example_ask : &example_grant;
    write_step(out, CONTROL_FRAME, 0);
    write_bytes(out, first->data, first->bytes);
    for (uint32_t i = 0; i < BLOCKS && (has_streams || part == OWNER); i++) {
        write_step(out, BEGIN_CHUNK, i);
        if (part == REQUESTER)
            write_frame(out, FRAME_CHUNK, &(struct chunk_header){1, BLOCKS - 1 - i, 1},
                        sizeof(struct chunk_header));
    }
    for (uint32_t i = 0; i < BLOCKS; i++)
        write_step(out, END_CHUNK, i);
    write_step(out, CONTROL_FRAME, 0);
    const uint64_t pin_and_verdict[] = {1, 0, part == OWNER, 1};
    write_frame(out, part == OWNER ? FRAME_RELEASE : FRAME_CONFIRM, pin_and_verdict,
                (uint32_t)(sizeof(struct pin) + (part == OWNER ? 0 : sizeof(uint32_t))));
    return true;
}
