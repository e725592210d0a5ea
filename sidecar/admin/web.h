/* kvringd's HTTP pages, which answer from before the pool is made until after it is gone. */
#pragma once

#include <pthread.h>

#include "base/net/http.h"

enum sidecar_phase {
    PHASE_STARTING,
    PHASE_SERVING,
    PHASE_STOPPING,
};

struct web {
    struct http http;
    pthread_rwlock_t lock; /* a page that holds it while the sidecar serves may use every part */
    enum sidecar_phase phase;
};

struct admin;

/* Both are for the main thread, which in the end closes `http`. */
int web_open(struct admin *admin, struct error *error);
void web_set_phase(struct web *web, enum sidecar_phase phase);
