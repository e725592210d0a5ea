/*
 * The staged route. The sidecar sees only a shared buffer, and this thread carries blocks between
 * that buffer and the engine's memory. The buffer has two halves, and a request goes through them
 * in chunks: while the sidecar copies one half, this thread copies the other. The sidecar has one
 * chunk at a time, so a prefix is stored and loaded in order.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "client/client.h"
#include "client/request.h"

#define COPY_NS SECOND /* for a chunk, once it has started */

static void carry_on_host(const struct run_spec *run, uint64_t address, char *staged,
                          enum opcode opcode)
{
    for (uint32_t row = 0; row < run->repeat; row++) {
        if (opcode == OP_SAVE)
            memcpy(staged, (const void *)address, run->length);
        else
            memcpy((void *)address, staged, run->length);
        staged += run->length;
        address += (uint64_t)run->repeat_stride;
    }
}

static void carry_block(struct device *device, const struct group_spec *group, uint32_t block,
                        char *staged, enum opcode opcode)
{
    for (const struct run_spec *run = group->runs; run < group->runs + group->run_count; run++) {
        if (device)
            device_carry(device, run, block, staged);
        else
            carry_on_host(run, run->offset + (uint64_t)run->block_stride * block, staged, opcode);
        staged += run_bytes(run);
    }
}

/* Keys `first` up to `first + count` of a request. The one after the last has a count of 0. */
struct chunk {
    const struct kvr_request *whole;
    enum opcode opcode;
    uint32_t first, count;
    uint32_t half;
};

static struct chunk chunk_after(const struct attach_request *attach, struct chunk chunk)
{
    chunk.half = chunk.count ? (chunk.half + 1) % STAGING_HALVES : 0;
    chunk.first += chunk.count;
    chunk.count = MIN(chunk.whole->key_count - chunk.first, attach->staging_keys);
    return chunk;
}

/* The buffer's block for the chunk's first block of a group. */
static uint32_t first_staged_block(const struct attach_request *attach, struct chunk chunk,
                                   const struct group_spec *group)
{
    return chunk.half * attach->staging_keys / group->span;
}

static void list_staged_blocks(const struct attach_request *attach, struct chunk chunk,
                               uint32_t *list)
{
    const uint32_t *engine_blocks = chunk.whole->blocks;
    for (uint32_t g = 0; g < attach->engine.group_count; g++) {
        const struct group_spec *group = &attach->engine.groups[g];
        for (uint32_t i = 0; i < chunk.count / group->span; i++)
            *list++ = engine_blocks[chunk.first / group->span + i] == NO_BLOCK
                          ? NO_BLOCK
                          : first_staged_block(attach, chunk, group) + i;
        engine_blocks += chunk.whole->key_count / group->span;
    }
}

/* Moves the chunk's bytes between the engine and its half. False if the driver refuses. */
static bool carry(const struct attach_request *attach, struct chunk chunk)
{
    if (chunk.count == 0)
        return true;
    if (attach->device && !device_carry_begin(attach->device, chunk.opcode == OP_LOAD))
        return false;
    const uint32_t *engine_blocks = chunk.whole->blocks;
    char *area = attach->staging->start;
    for (uint32_t g = 0; g < attach->engine.group_count; g++) {
        const struct group_spec *group = &attach->engine.groups[g];
        uint64_t stride = group_bytes(group);
        char *half = area + first_staged_block(attach, chunk, group) * stride;
        for (uint32_t i = 0; i < chunk.count / group->span; i++) {
            uint32_t block = engine_blocks[chunk.first / group->span + i];
            if (block != NO_BLOCK)
                carry_block(attach->device, group, block, half + i * stride, chunk.opcode);
        }
        engine_blocks += chunk.whole->key_count / group->span;
        area += STAGING_HALVES * attach->staging_keys / group->span * stride;
    }
    return !attach->device || device_carry_end(attach->device);
}

/* A chunk that the sidecar has been given. */
struct sent {
    kvr_op id; /* 0 if the rings stayed full */
    int64_t deadline_ns;
};

static struct sent send_part(kvr_client *client, enum opcode opcode, const struct kvr_request *part)
{
    int64_t deadline_ns = clock_after(clock_now_ns(), part->timeout_ns);
    const struct op *op;
    pthread_mutex_lock(&client->lock);
    while (!(op = request_submit(client, opcode, part, OWNER_STAGING)) &&
           clock_now_ns() < deadline_ns) {
        pthread_mutex_unlock(&client->lock);
        clock_sleep(MILLISECOND);
        pthread_mutex_lock(&client->lock);
    }
    struct sent sent = {op ? op->entry.id : 0, deadline_ns};
    pthread_mutex_unlock(&client->lock);
    return sent;
}

/*
 * A copy that a frozen sidecar has started touches only the buffer. So the caller is let go at the
 * deadline, and only the buffer waits. No copy of the engine's memory may be under way.
 */
static struct kvr_result await_part(kvr_client *client, struct op *staged, uint32_t keys_done,
                                    struct sent sent)
{
    struct kvr_result result = {.status = -ETIMEDOUT, .reason = "the rings stayed full"};
    pthread_mutex_lock(&client->lock);
    if (sent.id &&
        !wait_for_op(client, sent.id, UNTIL_ENDED, clock_after(sent.deadline_ns, COPY_NS))->ended)
        op_end_early(client, staged, -ETIMEDOUT, keys_done, "the sidecar did not answer in time");
    if (sent.id)
        result = op_collect(client, wait_for_op(client, sent.id, UNTIL_ENDED, NEVER));
    if (staged->ended)
        result = (struct kvr_result){.status = -ETIMEDOUT};
    pthread_mutex_unlock(&client->lock);
    return result;
}

/* Moves `part` on to the keys that follow it. */
static void step_past(struct kvr_request *part, enum opcode opcode)
{
    if (opcode == OP_LOAD) {
        part->first_key += part->key_count;
        return;
    }
    const char *keys = part->keys;
    part->parent = keys + request_key_bytes(part, part->key_count - 1);
    part->keys = keys + request_key_bytes(part, part->key_count);
    part->parent_bytes = (uint32_t)((const char *)part->keys - (const char *)part->parent);
    part->key_sizes += part->key_bytes ? 0 : part->key_count;
    if (part->annex_sizes) {
        part->annexes = (const char *)part->annexes + request_annex_bytes(part, part->key_count);
        part->annex_sizes += part->key_count;
    }
}

/* One request on its way through the buffer. */
struct passage {
    kvr_client *client;
    struct op *op;
    struct kvr_request part; /* the next chunk, as the sidecar gets it */
    uint32_t *list;
};

static struct sent send_chunk(struct passage *passage, struct chunk chunk)
{
    list_staged_blocks(&passage->client->attach, chunk, passage->list);
    passage->part.key_count = chunk.count;
    passage->part.blocks = passage->list;
    struct sent sent = send_part(passage->client, chunk.opcode, &passage->part);
    step_past(&passage->part, chunk.opcode);
    return sent;
}

static struct kvr_result refused_after(uint32_t keys_done)
{
    return (struct kvr_result){
        .status = -EIO, .count = keys_done, .reason = "the GPU driver refused the copy"};
}

/* The next chunk leaves the engine while the sidecar stores this one. */
static struct kvr_result stage_save(struct passage *passage, struct chunk chunk)
{
    const struct attach_request *attach = &passage->client->attach;
    struct kvr_result result = {.reason = ""};
    for (bool carried = carry(attach, chunk); chunk.count > 0; chunk = chunk_after(attach, chunk)) {
        if (!carried)
            return refused_after(chunk.first);
        struct sent sent = send_chunk(passage, chunk);
        carried = carry(attach, chunk_after(attach, chunk));
        result = await_part(passage->client, passage->op, chunk.first, sent);
        result.count += chunk.first;
        if (result.count < chunk.first + chunk.count)
            break;
    }
    return result;
}

/* The last chunk enters the engine while the sidecar loads this one. */
static struct kvr_result stage_load(struct passage *passage, struct chunk chunk)
{
    const struct attach_request *attach = &passage->client->attach;
    struct kvr_result result = {.reason = ""};
    struct chunk arrived = {0};
    for (; chunk.count > 0; chunk = chunk_after(attach, chunk)) {
        struct sent sent = send_chunk(passage, chunk);
        bool carried = carry(attach, arrived);
        result =
            await_part(passage->client, passage->op, carried ? chunk.first : arrived.first, sent);
        if (!carried)
            return refused_after(arrived.first);
        if (result.status != 0) {
            result.count = chunk.first;
            return result;
        }
        arrived = chunk;
        result.count += chunk.first;
        if (result.count < chunk.first + chunk.count)
            break;
    }
    return carry(attach, arrived) ? result : refused_after(arrived.first);
}

static struct kvr_result stage(kvr_client *client, struct op *op, const struct kvr_request *whole)
{
    const struct attach_request *attach = &client->attach;
    struct chunk first = chunk_after(attach, (struct chunk){whole, op->entry.opcode});
    uint32_t *list = calloc(attach_block_count(&attach->engine, first.count) + 1, sizeof *list);
    if (!list)
        return (struct kvr_result){.status = -ENOMEM, .reason = "out of memory"};
    struct passage passage = {client, op, *whole, list};
    struct kvr_result result =
        first.opcode == OP_SAVE ? stage_save(&passage, first) : stage_load(&passage, first);
    free(list);
    return result;
}

static struct op *next_queued(kvr_client *client)
{
    struct op *op;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        if (op->place == PLACE_QUEUED)
            break;
    }
    return op;
}

void *staging_thread_main(void *argument)
{
    kvr_client *client = argument;
    pthread_mutex_lock(&client->lock);
    while (!client->closing) {
        struct op *op = next_queued(client);
        if (!op) {
            pthread_cond_wait(&client->changed, &client->lock);
            continue;
        }
        op->place = PLACE_STAGING;
        char tag[MAX_TAG_BYTES + 1];
        struct kvr_request request = request_of(client, op, tag);
        pthread_mutex_unlock(&client->lock);
        struct kvr_result result = stage(client, op, &request);
        pthread_mutex_lock(&client->lock);
        op_return(client, op, result.status, result.count, result.reason);
    }
    return client_thread_ends(client);
}
