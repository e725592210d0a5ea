/*
 * The thread that keeps the directory up to date. Events only mark a key; this one thread reads the
 * key's tiers afterwards, and sends in order. So a late event never undoes a newer one. Whenever
 * the directory may have missed something, a new epoch begins and every key is marked again.
 * The main thread opens, starts, stops and closes it.
 */
#pragma once

#include "meta/claim.h"
#include "sidecar/peer/directory_connection.h"
#include "sidecar/peer/dirty.h"
#include "sidecar/peer/membership.h"

#define PUBLISHED_AT_ONCE 1024

struct publisher {
    struct event_queue events; /* only for its doorbell */
    struct dirty dirty;
    struct membership *membership;
    pthread_t thread;
    bool running;

    /* Any thread reads these. */
    _Atomic bool down, refilling;
    _Atomic uint64_t epochs, updates;
    _Atomic uint64_t settled; /* the marks before this position have had their effect */

    /* Its thread's own. */
    struct directory_connection connection;
    struct claim claim;
    int64_t pause_ns; /* before the next try to connect */

    /* The control thread's, while the publisher waits for it. */
    struct directory_update batch[PUBLISHED_AT_ONCE];
    uint32_t batch_count;
    bool from_start, has_more;
};

/* After a failure too, call publisher_close(). */
int publisher_open(struct publisher *publisher, struct membership *membership, struct error *error);
int publisher_start(struct publisher *publisher, struct error *error);

/* The membership is stopping. False if the thread still ran at the deadline. */
bool publisher_stop(struct publisher *publisher, int64_t deadline_ns);
void publisher_close(struct publisher *publisher);
