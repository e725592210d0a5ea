/*
 * The thread that puts the store's queries to the directory, many at a time. While the directory is
 * down it takes none, so that they cost lookups nothing. It also watches the directory's name.
 * The main thread opens, starts, stops and closes it.
 */
#pragma once

#include "sidecar/peer/membership.h"
#include "sidecar/peer/query_pool.h"

struct directory_client {
    struct event_queue events;
    struct membership *membership;
    struct query_pool *pool;
    pthread_t thread;
    bool running;

    /* Any thread reads these. */
    _Atomic bool is_up;
    _Atomic uint32_t queries; /* that are under way */
    _Atomic uint64_t unanswered_queries, failed_connects;
    const char *_Atomic encryption; /* NULL until it is known */
};

/* After a failure too, call directory_client_close(). */
int directory_client_open(struct directory_client *client, struct membership *membership,
                          struct error *error);
int directory_client_start(struct directory_client *client, struct error *error);

/* The membership is stopping. False if a thread still ran at the deadline. */
bool directory_client_stop(struct directory_client *client, int64_t deadline_ns);
void directory_client_close(struct directory_client *client);
