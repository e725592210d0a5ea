#include "meta/valkey/pipeline.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>

#define MAX_REDIRECTIONS 5

/* Takes `text`, unless `bytes` says that formatting failed. */
static void add(struct pipeline *pipeline, uint16_t node, bool may_move, char *text,
                long long bytes)
{
    if (pipeline->count == pipeline->capacity) {
        uint32_t capacity = 2 * pipeline->capacity + 16;
        struct command *grown = reallocarray(pipeline->commands, capacity, sizeof *grown);
        if (grown) {
            pipeline->commands = grown;
            pipeline->capacity = capacity;
        }
    }
    if (bytes >= 0 && pipeline->count < pipeline->capacity) {
        pipeline->commands[pipeline->count++] =
            (struct command){text, (size_t)bytes, node, may_move};
        return;
    }
    pipeline->failed = true;
    if (bytes >= 0)
        redisFreeCommand(text);
}

static void add_formatted(struct pipeline *pipeline, uint16_t node, bool may_move,
                          const char *format, va_list arguments)
{
    char *text = NULL;
    int bytes = redisvFormatCommand(&text, format, arguments);
    add(pipeline, node, may_move, text, bytes);
}

void pipeline_add(struct pipeline *pipeline, const char *key, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_formatted(pipeline, shards_node_of(pipeline->shards, key), true, format, arguments);
    va_end(arguments);
}

void pipeline_add_for_node(struct pipeline *pipeline, uint16_t node, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_formatted(pipeline, node, false, format, arguments);
    va_end(arguments);
}

void pipeline_add_words(struct pipeline *pipeline, const char *key, int count, const char **words,
                        const size_t *lengths)
{
    char *text = NULL;
    long long bytes = redisFormatCommandArgv(&text, count, words, lengths);
    add(pipeline, shards_node_of(pipeline->shards, key), true, text, bytes);
}

static int send_unanswered(struct pipeline *pipeline, int64_t deadline_ns, struct error *error)
{
    struct shards *shards = pipeline->shards;
    int code = 0;
    for (uint32_t i = 0; i < pipeline->count; i++) {
        const struct command *command = &pipeline->commands[i];
        struct node *node = &shards->nodes[command->node];
        if (command->reply)
            continue;
        if ((code = shards_reach(shards, command->node, deadline_ns, error)) != 0)
            return code;
        if (command->is_asking)
            node_queue(node, "ASKING");
        write_bytes(&node->wire.out, command->text, command->bytes);
    }
    for (uint16_t i = 0; code == 0 && i < shards->node_count; i++)
        code = node_flush(&shards->nodes[i], deadline_ns, error);
    return code;
}

static int receive_unanswered(struct pipeline *pipeline, int64_t deadline_ns, struct error *error)
{
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < pipeline->count; i++) {
        struct command *command = &pipeline->commands[i];
        struct node *node = &pipeline->shards->nodes[command->node];
        if (command->reply)
            continue;
        if (command->is_asking) {
            redisReply *granted;
            code = node_receive(node, &granted, deadline_ns, error);
            freeReplyObject(granted);
        }
        if (code == 0)
            code = node_receive(node, &command->reply, deadline_ns, error);
    }
    return code;
}

/* Returns how many commands must be sent again, elsewhere. */
static int redirect(struct pipeline *pipeline, struct error *error)
{
    int count = 0;
    for (uint32_t i = 0; i < pipeline->count; i++) {
        struct command *command = &pipeline->commands[i];
        command->is_asking = reply_is_error(command->reply, "ASK ");
        if (!command->may_move || !(command->is_asking || reply_is_error(command->reply, "MOVED ")))
            continue;
        int node = shards_follow(pipeline->shards, command->node, command->reply, error);
        if (node < 0)
            return node;
        command->node = (uint16_t)node;
        freeReplyObject(command->reply);
        command->reply = NULL;
        count++;
    }
    return count;
}

int pipeline_run(struct pipeline *pipeline, int64_t deadline_ns, struct error *error)
{
    int code = pipeline->failed ? FAIL_MEMORY(error) : (int)pipeline->count;
    for (uint32_t round = 0; code > 0; round++) {
        if (round > MAX_REDIRECTIONS)
            return FAIL(error, ELOOP, "the cluster's nodes disagree on who has a slot");
        if ((code = send_unanswered(pipeline, deadline_ns, error)) == 0 &&
            (code = receive_unanswered(pipeline, deadline_ns, error)) == 0)
            code = redirect(pipeline, error);
    }
    for (uint32_t i = 0; code == 0 && i < pipeline->count; i++) {
        const struct command *command = &pipeline->commands[i];
        code = node_check_reply(&pipeline->shards->nodes[command->node], command->reply, error);
    }
    return code;
}

int pipeline_expect_array(const struct pipeline *pipeline, uint32_t command, size_t count,
                          struct error *error)
{
    const redisReply *reply = pipeline->commands[command].reply;
    if (reply->type == REDIS_REPLY_ARRAY && reply->elements == count)
        return 0;
    return FAIL(error, EPROTO, "%s sent a reply that is not a list of %zu",
                pipeline->shards->nodes[pipeline->commands[command].node].address.text, count);
}

int pipeline_read_scan(const struct pipeline *pipeline, uint32_t command,
                       struct scan_cursor *cursor, const redisReply **found, struct error *error)
{
    int code = pipeline_expect_array(pipeline, command, 2, error);
    if (code != 0)
        return code;
    const redisReply *next = pipeline->commands[command].reply->element[0];
    *found = pipeline->commands[command].reply->element[1];
    if (next->type != REDIS_REPLY_STRING || next->len >= sizeof cursor->text ||
        (*found)->type != REDIS_REPLY_ARRAY)
        return FAIL(error, EPROTO, "%s sent a malformed reply to a scan",
                    pipeline->shards->nodes[pipeline->commands[command].node].address.text);
    memcpy(cursor->text, next->str, next->len + 1);
    return 0;
}

void pipeline_free(struct pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->count; i++) {
        redisFreeCommand(pipeline->commands[i].text);
        freeReplyObject(pipeline->commands[i].reply);
    }
    free(pipeline->commands);
    *pipeline = (struct pipeline){pipeline->shards};
}
