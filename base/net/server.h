/*
 * A TCP port with a thread for each connection, so that a slow or silent one delays no other.
 * The main thread opens, starts and closes it.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/net/address.h"
#include "base/net/handshake.h"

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
    uint32_t count, strangers; /* strangers have yet to prove the secret */
};

/* Binds the port. After a failure too, call net_server_close(). */
int net_server_open(struct net_server *server, const struct net_server_config *config,
                    struct error *error);
int net_server_start(struct net_server *server, struct error *error);

/* False if some connection's thread still ran at the deadline. A second call does nothing. */
bool net_server_close(struct net_server *server, int64_t deadline_ns);
