#include "base/net/server.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"

#define MAX_STRANGERS 256
#define KEEPALIVE_SECONDS 10

int net_server_open(struct net_server *server, const struct net_server_config *config,
                    struct error *error)
{
    *server = (struct net_server){.config = *config,
                                  .fd = -1,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .emptied = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&server->visitors);
    struct address_parts wanted;
    int fd = address_split(config->listen, &wanted, error);
    if (fd < 0 || (fd = address_listen(&wanted, error)) < 0)
        return FAIL(error, -fd, "--listen: %s", error->text);
    server->fd = fd;
    server->bound = address_of_socket(fd, OUR_END);
    if (!credentials_keep_strangers_out(config->credentials) && !config->allow_no_secret &&
        !address_is_loopback(&server->bound))
        return FAIL(error, EACCES,
                    "--listen %s is open to other hosts; give --secret-file, or --allow-no-secret "
                    "if everyone who can reach it is trusted",
                    config->listen);
    return 0;
}

/* False if this minute has had its fill of other reasons. Under the lock. */
static bool remember_reason(struct net_server *server, const struct error *error)
{
    int64_t now_ns = clock_now_ns();
    if (now_ns >= server->reasons_until_ns) {
        server->reasons_until_ns = now_ns + MINUTE;
        server->reason_count = 0;
    }
    for (uint32_t i = 0; i < server->reason_count; i++) {
        if (strcmp(server->reasons[i].text, error->text) == 0)
            return true;
    }
    if (server->reason_count == MAX_REASONS_A_MINUTE)
        return false;
    server->reasons[server->reason_count++] = *error;
    return true;
}

/* A stranger can make up reasons without end, so those beyond the bound count as repeats of one. */
static void report(struct net_server *server, const char *who, const struct error *error)
{
    server->failures++;
    pthread_mutex_lock(&server->lock);
    const char *gist = remember_reason(server, error) ? error->text : "";
    pthread_mutex_unlock(&server->lock);
    log_write(LOG_WARNING, gist, "closed the connection from %s: %s", who, error->text);
}

/* Under the lock. */
static void stop_being_stranger(struct net_visitor *visitor)
{
    visitor->server->strangers -= visitor->is_stranger;
    visitor->is_stranger = false;
}

void net_visitor_trust(struct net_visitor *visitor)
{
    pthread_mutex_lock(&visitor->server->lock);
    stop_being_stranger(visitor);
    pthread_mutex_unlock(&visitor->server->lock);
}

void net_visitor_leave(struct net_visitor *visitor, struct wire *wire, int code,
                       const struct error *error)
{
    struct net_server *server = visitor->server;
    bool failed = code != 0 && code != -ECONNRESET;
    if (failed)
        report(server, visitor->who.text, error);
    pthread_mutex_lock(&server->lock);
    stop_being_stranger(visitor);
    wire_close(wire, failed ? error->text : NULL);
    TAILQ_REMOVE(&server->visitors, visitor, link);
    free(visitor);
    if (--server->count == 0)
        pthread_cond_signal(&server->emptied);
    pthread_mutex_unlock(&server->lock);
}

static void *visit(void *argument)
{
    struct net_visitor *visitor = argument;
    const struct net_server_config *config = &visitor->server->config;
    struct wire wire = wire_open(visitor->fd);
    struct error error;
    int code = handshake_accept(&wire, config->service, config->credentials,
                                clock_now_ns() + HANDSHAKE_NS, &error);
    if (code == 0) {
        net_visitor_trust(visitor);
        code = config->serve(config->context, &wire, visitor->who.text, &error);
    }
    net_visitor_leave(visitor, &wire, code, &error);
    return NULL;
}

static int hand_over(struct net_visitor *visitor, struct error *error)
{
    const struct net_server_config *config = &visitor->server->config;
    if (config->adopt)
        return config->adopt(config->context, visitor, error);
    pthread_t thread;
    int code = thread_start(&thread, "visitor", visit, visitor, error);
    if (code == 0)
        pthread_detach(thread);
    return code;
}

/* So that idle strangers cannot keep out those who have the secret. Under the lock. */
static void turn_oldest_stranger_away(struct net_server *server)
{
    struct net_visitor *visitor;
    TAILQ_FOREACH (visitor, &server->visitors, link) {
        if (visitor->is_stranger) {
            shutdown(visitor->fd, SHUT_RDWR);
            stop_being_stranger(visitor);
            return;
        }
    }
}

/* Under the lock. */
static int admit(struct net_server *server, int fd, const struct address *who, struct error *error)
{
    if (server->strangers == MAX_STRANGERS)
        turn_oldest_stranger_away(server);
    if (server->count - server->strangers >= server->config.max_connections)
        return FAIL(error, EUSERS, "there are already %u connections",
                    server->config.max_connections);
    struct net_visitor *visitor = malloc(sizeof *visitor);
    if (!visitor)
        return FAIL_MEMORY(error);
    *visitor = (struct net_visitor){server, fd, true, *who};
    int code = hand_over(visitor, error);
    if (code != 0) {
        free(visitor);
        return code;
    }
    TAILQ_INSERT_TAIL(&server->visitors, visitor, link);
    server->count++;
    server->strangers++;
    return 0;
}

/* A host that loses its power closes nothing. */
static void probe_when_idle(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_SECONDS}, sizeof(int));
}

static void accept_one(struct net_server *server)
{
    int fd = accept4(server->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        if (errno != EAGAIN && errno != ECONNABORTED && !server->closing) {
            log_warning("cannot accept a connection: %m");
            clock_sleep(100 * MILLISECOND);
        }
        return;
    }
    probe_when_idle(fd);
    struct address_parts parts = address_of_socket(fd, THEIR_END);
    struct address who = address_join(&parts);
    struct error error;
    pthread_mutex_lock(&server->lock);
    int code = admit(server, fd, &who, &error);
    pthread_mutex_unlock(&server->lock);
    if (code != 0) {
        struct wire wire = wire_open(fd);
        report(server, who.text, &error);
        wire_close(&wire, error.text);
    }
}

static void *accept_all(void *argument)
{
    struct net_server *server = argument;
    while (!server->closing) {
        poll(&(struct pollfd){.fd = server->fd, .events = POLLIN}, 1, -1);
        accept_one(server);
    }
    return NULL;
}

int net_server_start(struct net_server *server, struct error *error)
{
    int code = thread_start(&server->acceptor, "acceptor", accept_all, server, error);
    server->accepting = code == 0;
    return code;
}

bool net_server_close(struct net_server *server, int64_t deadline_ns)
{
    server->closing = true;
    if (server->accepting) {
        shutdown(server->fd, SHUT_RDWR); /* ends its poll */
        pthread_join(server->acceptor, NULL);
        server->accepting = false;
    }
    fd_close(&server->fd);
    pthread_mutex_lock(&server->lock);
    const struct net_visitor *visitor;
    TAILQ_FOREACH (visitor, &server->visitors, link)
        shutdown(visitor->fd, SHUT_RDWR);
    while (server->count > 0 && thread_wait_until(&server->emptied, &server->lock, deadline_ns))
        continue;
    bool closed = server->count == 0;
    pthread_mutex_unlock(&server->lock);
    return closed;
}
