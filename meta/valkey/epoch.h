/*
 * An owner's epoch: one key that readers go by, and on every shard a mark that counts its writes.
 * A shard that was restarted, flushed or replaced by a lagging replica has a wrong count or none.
 */
#pragma once

#include "meta/claim.h"
#include "meta/valkey/layout.h"
#include "meta/valkey/shards.h"

struct valkey_epoch {
    struct epoch_id id;
    long long lifetime_ms;
    long long writes;
    uint32_t marks[MAX_NODES]; /* for name_of_mark(); 0 for a node that was no master */
};

/* With a claim it may be refused. Then it only sets `holder`, and gives -EADDRINUSE. */
int valkey_epoch_begin(struct valkey_epoch *epoch, struct shards *shards,
                       const struct address *owner, int64_t lifetime_ns, const struct claim *claim,
                       struct claim *holder, int64_t deadline_ns, struct error *error);

/* After records were written. Fails if the epoch has died or a shard has lost something. */
int valkey_epoch_confirm(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                         struct error *error);

/* Likewise, and if the masters are no longer the same. */
int valkey_epoch_renew(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                       struct error *error);

int valkey_epoch_end(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                     struct error *error);
