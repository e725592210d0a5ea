/*
 * A connection to one server. hiredis formats and parses; the socket is ours, because its own
 * timeouts are for each system call and not a deadline, and its writes raise SIGPIPE.
 */
#pragma once

#include <hiredis/hiredis.h>

#include "base/net/wire.h"
#include "meta/directory.h"

#define NO_LONGER_MASTER "%s has become a replica"

struct node {
    struct address address;
    bool is_master, has_answered;
    struct wire wire;    /* only its socket, its TLS and its queue: there are no frames */
    redisReader *reader; /* NULL until it is open */
};

/* To a server that holds data: dials, logs in and chooses the database. A failure closes it. */
int node_open(struct node *node, const struct directory_location *location, int64_t deadline_ns,
              struct error *error);
void node_close(struct node *node);

/* The first two of those steps. After a failure too, call node_close(). */
int node_dial(struct node *node, const struct directory_location *location, int64_t deadline_ns,
              struct error *error);
int node_log_in(struct node *node, const struct directory_location *location,
                const struct directory_login *login, int64_t deadline_ns, struct error *error);

/* Makes an address of what `sender` called another server. An empty host means the sender's. */
int node_read_address(const struct node *sender, const char *host, size_t host_bytes,
                      long long port, struct address *address, struct error *error);

/* Queues a command in redisFormatCommand()'s notation. A lack of memory shows at the flush. */
void node_queue(struct node *node, const char *format, ...);

int node_flush(struct node *node, int64_t deadline_ns, struct error *error);

/* Flushes first. The caller frees the reply, which may be an error reply. */
int node_receive(struct node *node, redisReply **reply, int64_t deadline_ns, struct error *error);

static inline bool reply_is_array_of(const redisReply *reply, size_t least)
{
    return reply->type == REDIS_REPLY_ARRAY && reply->elements >= least;
}

bool reply_is_error(const redisReply *reply, const char *opening);

/* Fails with an error reply's words, and with the fix where one is known. */
int node_check_reply(const struct node *node, const redisReply *reply, struct error *error);
