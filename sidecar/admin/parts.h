/* The parts of a running sidecar that admin/ reports on. Each part says which thread may use it. */
#pragma once

#include "sidecar/admin/web.h"
#include "sidecar/peer/peer.h"
#include "sidecar/server/server.h"
#include "sidecar/ssd/ssd.h"
#include "sidecar/subscribe/subscribe.h"

struct admin_config {
    const char *http;       /* the address of the pages, or NULL */
    unsigned eviction;      /* for display only */
    const json_t *settings; /* from settings_describe() */
    bool estimates;
    uint64_t copy_timeout_ns;
    uint64_t stuck_timeout_ns;
};

/* The main thread sets each pointer when it has started that part. All are borrowed. */
struct admin {
    struct admin_config config;
    int64_t started_ns;
    struct server *server;
    const struct pool *pool;
    struct eraser *eraser;
    struct ssd *ssd;
    struct cluster *cluster; /* NULL on a host that is alone */
    struct store *store;
    struct estimator *estimator; /* NULL without --estimate */
    struct web web;
    struct feeds *feeds;
    _Atomic uint32_t subscriptions[ADMIN + 1]; /* of each socket */
};
