/*
 * A TCP port that keeps strangers and floods in bounds. Each connection gets a thread, so that a
 * slow or silent one delays no other, unless the caller has an event loop for them. The main thread
 * opens, starts and closes it.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/net/address.h"
#include "base/net/handshake.h"

#define HANDSHAKE_NS (5 * SECOND)
#define MAX_REASONS_A_MINUTE 32

/* A connection that has been accepted. The server frees it in net_visitor_leave(). */
struct net_visitor {
    struct net_server *server;
    int fd;
    bool is_stranger;
    struct address who;
    TAILQ_ENTRY(net_visitor) link;
};

struct net_server_config {
    const char *listen;
    const struct credentials *credentials; /* outlive the server */
    bool allow_no_secret;
    enum service service;
    uint32_t max_connections;
    /*
     * Runs after the handshake, until the wire gives an error, as it does when the server closes.
     * Any error but -ECONNRESET is logged, and told to the other side.
     */
    int (*serve)(void *context, struct wire *wire, const char *who, struct error *error);
    void *context;
    /*
     * In place of `serve`, on the accepting thread: takes a connection before its handshake. Unless
     * it fails, net_visitor_leave() must follow, on another thread.
     */
    int (*adopt)(void *context, struct net_visitor *visitor, struct error *error);
};

struct net_server {
    struct net_server_config config;
    int fd;
    struct address_parts bound;
    pthread_t acceptor;
    bool accepting;
    _Atomic bool closing;
    _Atomic uint64_t failures; /* connections refused, or closed for a reason */

    pthread_mutex_t lock;
    pthread_cond_t emptied;
    TAILQ_HEAD(, net_visitor) visitors;
    _Atomic uint32_t count;
    uint32_t strangers; /* they have yet to prove the secret */
    /* The different reasons that were logged in the minute that ends then. */
    struct error reasons[MAX_REASONS_A_MINUTE];
    uint32_t reason_count;
    int64_t reasons_until_ns;
};

/* Binds the port. After a failure too, call net_server_close(). */
int net_server_open(struct net_server *server, const struct net_server_config *config,
                    struct error *error);
int net_server_start(struct net_server *server, struct error *error);

/* False if some connection had not left by the deadline. A second call does nothing. */
bool net_server_close(struct net_server *server, int64_t deadline_ns);

/* ---- For whichever thread has adopted a connection ---- */

/* It has ended its handshake. Until then its socket may be shut down, to make room for another. */
void net_visitor_trust(struct net_visitor *visitor);

/* Closes the wire. Any error but -ECONNRESET is logged, and told to the other side. */
void net_visitor_leave(struct net_visitor *visitor, struct wire *wire, int code,
                       const struct error *error);
