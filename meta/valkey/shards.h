/* Which server has which key. A server on its own is a cluster of one shard. */
#pragma once

#include "meta/valkey/node.h"

#define SLOTS 16384
#define MAX_NODES 1024

struct shards {
    const struct directory_location *location;
    bool is_cluster;
    bool is_stale; /* a slot has moved since the map was read */
    uint64_t random;
    uint16_t node_count;
    uint16_t node_of_slot[SLOTS];
    struct node nodes[MAX_NODES]; /* each keeps its number, and is opened when first needed */
};

/*
 * Starts afresh from this server, and reads its map if it is in a cluster. `shards` is zeroed but
 * for `location`, or was opened before. After a failure too, call shards_close().
 */
int shards_open(struct shards *shards, const struct address *server, int64_t deadline_ns,
                struct error *error);
void shards_close(struct shards *shards);

/* Reads the slot map again. */
int shards_refresh(struct shards *shards, int64_t deadline_ns, struct error *error);

/* One round trip to each node that is open. Any reply will do. */
int shards_ping(struct shards *shards, int64_t deadline_ns, struct error *error);

/* Opens it, unless it is open. */
int shards_reach(struct shards *shards, uint16_t node, int64_t deadline_ns, struct error *error);

uint16_t shards_node_of(const struct shards *shards, const char *key);
uint16_t shards_any_master(struct shards *shards);

/* Returns the node that a MOVED or ASK from `sender` points to, and learns from a MOVED. */
int shards_follow(struct shards *shards, uint16_t sender, const redisReply *redirect,
                  struct error *error);
