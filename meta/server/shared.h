/* The catalog as kvring-meta's threads share it: plans run together, and changes run alone. */
#pragma once

#include <pthread.h>

#include "base/clock.h"
#include "base/metrics.h"
#include "meta/server/catalog.h"
#include "meta/server/erasure_book.h"

struct shared_catalog {
    struct catalog *catalog;
    /* Whoever waits for the lock holds this, so that neither readers nor writers are starved. */
    pthread_mutex_t turnstile;
    pthread_rwlock_t lock;

    struct erasure_book *erasures;

    _Atomic uint64_t epochs, expired_epochs, refused_claims, updates;
    struct histogram plans, publications;
};

/* Both return the time, read under the lock so that the catalog never sees it go back. */
static inline int64_t shared_lock_to_read(struct shared_catalog *shared)
{
    pthread_mutex_lock(&shared->turnstile);
    pthread_rwlock_rdlock(&shared->lock);
    pthread_mutex_unlock(&shared->turnstile);
    return clock_now_ns();
}

static inline int64_t shared_lock_to_change(struct shared_catalog *shared)
{
    pthread_mutex_lock(&shared->turnstile);
    pthread_rwlock_wrlock(&shared->lock);
    pthread_mutex_unlock(&shared->turnstile);
    return clock_now_ns();
}

static inline void shared_unlock(struct shared_catalog *shared)
{
    pthread_rwlock_unlock(&shared->lock);
}
