/*
 * From a URL's hosts to the servers that take writes, and noticing when those change. A cluster
 * redirects its clients. A master that was replaced does not, so a connection to one has to look.
 * One thread uses it, with the shards that it opened.
 */
#pragma once

#include "meta/valkey/shards.h"

/* Starts zeroed. */
struct discovery {
    uint32_t moves;       /* the topology's count when the master was found */
    int64_t role_due_ns;  /* when to ask the master again whether it is one */
    struct node guide;    /* the Sentinel, or the earlier seed, that discovery_watch() asks */
    int64_t watch_due_ns; /* after a guide did not answer */
};

/* `shards` is zeroed. After a failure too, call discovery_close() and shards_close(). */
int discovery_open(struct discovery *discovery, struct shards *shards,
                   const struct directory_location *location, int64_t deadline_ns,
                   struct error *error);
void discovery_close(struct discovery *discovery);

/* Before a call: -ESTALE if the master has been replaced. It waits for the master alone. */
int discovery_check(struct discovery *discovery, struct shards *shards, int64_t deadline_ns,
                    struct error *error);

/*
 * Likewise, but it asks other servers too, for a quarter of the time at most, and their silence is
 * no error. What it finds holds for all of the location's connections, so one of them calls it.
 */
int discovery_watch(struct discovery *discovery, struct shards *shards, int64_t deadline_ns,
                    struct error *error);
