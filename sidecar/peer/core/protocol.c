#include "sidecar/peer/core/protocol.h"

#include <errno.h>
#include <stdlib.h>

/* As a grant describes each block. */
struct granted_block {
    struct key key;
    uint32_t group, tier;
    uint32_t pages, segment_count;
    uint64_t segment_digest;
};

/*
 * Times count from the ask, which left the requester before it reached the owner. So the requester
 * can only take a block for older and shorter-lived than it is, whatever the two clocks say.
 */
struct granted_stamp {
    uint64_t tag;
    uint64_t age_ms;  /* rounded up; 0 if it is unknown */
    uint64_t left_ms; /* rounded down; NO_EXPIRY for none */
};

_Static_assert(64 + MAX_GROUPS * (8 + sizeof(struct segment_list)) +
                           READ_BATCH_BLOCKS * sizeof(struct granted_block) <=
                       MAX_PEER_FRAME_BYTES &&
                   64 + READ_BATCH_BLOCKS *
                               (sizeof(struct granted_block) + sizeof(struct granted_stamp)) <=
                       MAX_PEER_FRAME_BYTES,
               "the largest ask and grant fit a frame");

static size_t listed_bytes(const struct segment_list *list)
{
    return offsetof(struct segment_list, runs) + list->run_count * sizeof *list->runs;
}

void protocol_write_ask(struct wire *wire, uint64_t ask, const struct read_batch *batch,
                        uint8_t tiers, int64_t timeout_ns)
{
    struct writer *body = wire_begin(wire, FRAME_ASK);
    uint64_t groups = 0;
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        groups |= (uint64_t)(batch->shapes[g].segments != NULL) << g;
    write_u64(body, ask);
    write_u64(body, (uint64_t)timeout_ns);
    write_u32(body, tiers);
    write_u32(body, batch->count);
    write_bytes(body, &batch->id, sizeof batch->id);
    write_u64(body, groups);
    for (const struct block_shape *at = batch->shapes; at < batch->shapes + MAX_GROUPS; at++) {
        if (at->segments) {
            write_u32(body, at->pages);
            write_bytes(body, at->segments, listed_bytes(at->segments));
        }
    }
    for (uint32_t i = 0; i < batch->count; i++) {
        write_bytes(body, &batch->blocks[i].key, sizeof(struct key));
        write_u32(body, batch->blocks[i].group);
    }
    wire_end(wire);
}

static int read_shape(struct reader *body, struct remote_read *read, uint32_t g,
                      struct error *error)
{
    struct segment_list *list = read->segments[g] = calloc(1, sizeof *list);
    if (!list)
        return FAIL_MEMORY(error);
    read->batch.shapes[g] = (struct block_shape){read_u32(body), list};
    read_bytes(body, list, offsetof(struct segment_list, runs));
    if (list->run_count > LISTED_SEGMENT_RUNS)
        return FAIL(error, EPROTO, "it listed %u runs of segments", list->run_count);
    read_bytes(body, list->runs, list->run_count * sizeof *list->runs);
    return 0;
}

int protocol_read_ask(struct reader *body, uint64_t *ask, struct remote_read *read,
                      int64_t *timeout_ns, struct error *error)
{
    struct read_batch *batch = &read->batch;
    *ask = read_u64(body);
    *timeout_ns = (int64_t)(read_u64(body) & INT64_MAX);
    read->tiers = read_u32(body) & ANY_TIER;
    batch->count = read_u32(body);
    if (batch->count > READ_BATCH_BLOCKS)
        return FAIL(error, EPROTO, "it asked for %u blocks at once", batch->count);
    read_bytes(body, &batch->id, sizeof batch->id);
    uint64_t groups = read_u64(body);
    for (uint32_t g = 0; g < MAX_GROUPS; g++) {
        int code = groups >> g & 1 ? read_shape(body, read, g, error) : 0;
        if (code != 0)
            return code;
    }
    for (struct batch_block *at = batch->blocks; at < batch->blocks + batch->count; at++) {
        read_bytes(body, &at->key, sizeof at->key);
        at->group = read_u32(body);
        if (at->group >= MAX_GROUPS || !read->segments[at->group])
            return FAIL(error, EPROTO, "it asked for group %u without its sizes", at->group);
        batch->pages += batch->shapes[at->group].pages;
    }
    return wire_check_end(body, "an ask", error);
}

static struct granted_block describe(const struct read_batch *batch, uint32_t i)
{
    const struct batch_block *block = &batch->blocks[i];
    const struct block_shape *shape = &batch->shapes[block->group];
    return (struct granted_block){block->key,
                                  block->group,
                                  block->tier,
                                  shape->pages,
                                  shape->segments->segment_count,
                                  shape->segments->digest};
}

static struct granted_stamp stamp_to_grant(const struct block_stamp *stamp, int64_t asked_ms)
{
    int64_t saved_ms = MIN(MAX(stamp->saved_ms, 0), asked_ms);
    int64_t expires_ms = MAX(stamp->expires_ms, asked_ms + 1);
    return (struct granted_stamp){
        .tag = stamp->tag,
        .age_ms = stamp->saved_ms ? (uint64_t)(asked_ms - saved_ms + 1) : 0,
        .left_ms = (uint64_t)(stamp->expires_ms ? expires_ms - asked_ms - 1 : NO_EXPIRY),
    };
}

static struct block_stamp stamp_from_grant(const struct granted_stamp *granted, int64_t asked_ms)
{
    int64_t age_ms = (int64_t)MIN(granted->age_ms, (uint64_t)asked_ms - 1);
    bool expires = granted->left_ms < (uint64_t)(NO_EXPIRY - asked_ms);
    return (struct block_stamp){
        .tag = granted->tag,
        .saved_ms = granted->age_ms ? asked_ms - age_ms : 0,
        .expires_ms = expires ? asked_ms + (int64_t)granted->left_ms : 0,
    };
}

void protocol_write_grant(struct wire *wire, struct pin pin, const struct read_batch *batch,
                          int64_t asked_ms)
{
    struct writer *body = wire_begin(wire, FRAME_GRANT);
    write_bytes(body, &pin, sizeof pin);
    write_bytes(body, &batch->id, sizeof batch->id);
    write_u32(body, batch->delivered);
    for (uint32_t i = 0; i < batch->delivered; i++) {
        struct granted_block granted = describe(batch, i);
        write_bytes(body, &granted, sizeof granted);
    }
    for (uint32_t i = batch->delivered; i < batch->count; i++)
        write_bytes(body, &(uint8_t){batch->blocks[i].lacking}, 1);
    for (uint32_t i = 0; wire->agreement.features & CLUSTER_STAMPS && i < batch->delivered; i++) {
        struct granted_stamp stamp = stamp_to_grant(&batch->blocks[i].stamp, asked_ms);
        write_bytes(body, &stamp, sizeof stamp);
    }
    wire_end(wire);
}

static int check_block(const struct granted_block *granted, const struct granted_block *expected,
                       struct error *error)
{
    if (!key_equal(granted->key, expected->key) || granted->group != expected->group ||
        (granted->tier != IN_RAM && granted->tier != ON_SSD))
        return FAIL(error, EPROTO, "it granted a block that was not asked for");
    bool knows_segments = expected->segment_count > 0;
    if (granted->pages != expected->pages ||
        (knows_segments && (granted->segment_count != expected->segment_count ||
                            granted->segment_digest != expected->segment_digest)))
        return FAIL(
            error, EPROTO,
            "its block's segment sizes differ from the namespace's: %u segments in %u pages "
            "there, %u in %u here",
            granted->segment_count, granted->pages, expected->segment_count, expected->pages);
    return 0;
}

int protocol_read_grant(struct reader *body, uint32_t features, struct read_batch *batch,
                        int64_t asked_ms, struct error *error)
{
    struct namespace_id id;
    read_bytes(body, &id, sizeof id);
    uint32_t count = read_u32(body);
    if (!namespace_id_equal(&id, &batch->id))
        return FAIL(error, EPROTO, "it granted blocks of another namespace");
    if (count > batch->count)
        return FAIL(error, EPROTO, "it granted %u blocks where %u were asked for", count,
                    batch->count);
    for (uint32_t i = 0; i < count; i++) {
        struct granted_block granted;
        struct granted_block expected = describe(batch, i);
        read_bytes(body, &granted, sizeof granted);
        int code = check_block(&granted, &expected, error);
        if (code != 0)
            return code;
        batch->blocks[i].tier = granted.tier;
    }
    for (uint32_t i = count; i < batch->count; i++) {
        uint8_t lacking;
        read_bytes(body, &lacking, 1);
        batch->blocks[i].lacking = lacking;
    }
    for (uint32_t i = 0; i < count; i++) {
        struct granted_stamp stamp = {.left_ms = NO_EXPIRY};
        if (features & CLUSTER_STAMPS)
            read_bytes(body, &stamp, sizeof stamp);
        batch->blocks[i].stamp = stamp_from_grant(&stamp, asked_ms);
    }
    int code = wire_check_end(body, "a grant", error);
    return code ? code : (int)count;
}

int protocol_read_session(struct frame *frame, struct session *session, struct error *error)
{
    if (frame->type != FRAME_SESSION)
        return FAIL(error, EPROTO, "it sent a frame of type %u in place of a session", frame->type);
    read_bytes(&frame->body, session, sizeof *session);
    int code = wire_check_end(&frame->body, "a session", error);
    if (code == 0 && (session->chunk_pages == 0 || session->chunk_pages > MAX_CHUNK_PAGES ||
                      session->max_streams == 0))
        return FAIL(error, EPROTO, "it offered %u streams with chunks of %u pages",
                    session->max_streams, session->chunk_pages);
    return code;
}

int protocol_read_chunk(struct frame *frame, struct chunk_header *header, struct error *error)
{
    if (frame->type != FRAME_CHUNK)
        return FAIL(error, EPROTO, "it sent a frame of type %u on a stream", frame->type);
    read_bytes(&frame->body, header, sizeof *header);
    return wire_check_end(&frame->body, "a chunk's header", error);
}
