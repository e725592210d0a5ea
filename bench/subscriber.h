/* A reader of an engine's namespace, which counts what it is told. One thread at a time reads. */
#pragma once

#include "bench/engine.h"

struct subscriber {
    kvr_subscription *subscription;
    uint64_t blocks; /* that it knows of, once for each tier */
    uint64_t events, resets;
    bool is_synced;
};

struct subscriber subscriber_open(const struct engine *engine);

/* Waits for some events. False once the subscription has been stopped. */
bool subscriber_read(struct subscriber *subscriber);

/* Reads to the end of the snapshot. */
void subscriber_sync(struct subscriber *subscriber);
void subscriber_close(struct subscriber *subscriber);
