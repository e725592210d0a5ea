/*
 * Warnings of set-ups that work, but badly: GPU pieces that are small, and a pool that is smaller
 * than the engines' own KV memory. Each is logged once for an instance, and listed while it holds.
 */
#pragma once

#include <jansson.h>

#include "shmipc/attach.h"

struct client;
struct server;

/* A client's part in them. */
struct advice {
    uint64_t kv_bytes;
    uint64_t gpu_piece_bytes; /* 0 for host memory */
    /* Under the connections' lock. */
    bool is_replica; /* another client of its instance and shard is counted in its place */
    bool warned_of_pieces, warned_of_pool;
};

/* Any thread. */
struct advice advice_measure(const struct attach_spec *spec);

/* For the client's connection thread, which holds the connections' lock. */
void advice_join(const struct server *server, struct client *client);
void advice_leave(const struct server *server, const struct client *client);

/* For any thread but the control thread. A tenant learns nothing of other tenants' engines. */
json_t *advice_list(struct server *server, uint32_t viewer);
