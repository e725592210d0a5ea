/*
 * Commands that go out together: all are written, each to its shard, before any reply is awaited.
 * Each names one key at most, so it can follow that key while a slot moves.
 */
#pragma once

#include "meta/valkey/shards.h"

struct command {
    char *text;
    size_t bytes;
    uint16_t node;
    bool may_move, is_asking;
    redisReply *reply;
};

/* Starts zeroed but for `shards`. A lack of memory sticks, and shows when it is run. */
struct pipeline {
    struct shards *shards;
    struct command *commands;
    uint32_t count, capacity;
    bool failed;
};

/* For wherever `key` is. The notation is that of redisFormatCommand(). */
void pipeline_add(struct pipeline *pipeline, const char *key, const char *format, ...);
void pipeline_add_words(struct pipeline *pipeline, const char *key, int count, const char **words,
                        const size_t *lengths);

/* For this node and no other: a redirection is an error. */
void pipeline_add_for_node(struct pipeline *pipeline, uint16_t node, const char *format, ...);

/* After success every command has a reply, and none is an error. */
int pipeline_run(struct pipeline *pipeline, int64_t deadline_ns, struct error *error);

/* -EPROTO unless the reply to that command is an array of `count`. */
int pipeline_expect_array(const struct pipeline *pipeline, uint32_t command, size_t count,
                          struct error *error);

struct scan_cursor {
    char text[64];
};

/* The reply to a SCAN or an HSCAN: where to go on, which is "0" at the end, and a list. */
int pipeline_read_scan(const struct pipeline *pipeline, uint32_t command,
                       struct scan_cursor *cursor, const redisReply **found, struct error *error);

/* Leaves it empty, and fit for use. */
void pipeline_free(struct pipeline *pipeline);
