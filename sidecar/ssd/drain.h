/* What a drain needs of the rings. These block, and are for one connection's thread at a time. */
#pragma once

#include "sidecar/store/store.h"

struct ssd;

struct ssd_waiter {
    int (*check_in)(void *context, struct error *error); /* called often; an error ends the wait */
    void *context;
    int64_t timeout_ns; /* of each wait for a ring */
};

bool ssd_is_configured(const struct ssd *ssd);

/* Until every ring knows what it holds, and has its final size. */
int ssd_await_recovery(const struct ssd *ssd, const struct ssd_waiter *waiter, struct error *error);

/* After that: appends the records to a ranked inventory, and counts those of no known tenant. */
int ssd_list(const struct ssd *ssd, struct inventory *inventory, uint64_t *unnamed,
             const struct ssd_waiter *waiter, struct error *error);

/* Afterwards every write that has been answered would outlast a power cut. */
int ssd_sync(const struct ssd *ssd, const struct ssd_waiter *waiter, struct error *error);
