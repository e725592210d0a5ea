#include "meta/valkey/node.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdarg.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/net/tls_names.h"
#include "base/text.h"
#include "meta/topology.h"

void node_queue(struct node *node, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int bytes = redisvFormatCommand(&text, format, arguments);
    va_end(arguments);
    if (bytes < 0) {
        node->wire.out.failed = true;
        return;
    }
    write_bytes(&node->wire.out, text, (size_t)bytes);
    redisFreeCommand(text);
}

/* A server that wants TLS, or a certificate, hangs up without a reply. */
static int explain(const struct node *node, int code, struct error *error)
{
    const char *hint = node->wire.tls ? "; if it wants a certificate, check --meta-tls-cert"
                                      : "; if it wants TLS, write rediss or valkeys in --meta";
    return FAIL(error, -code, "%s: %s%s", node->address.text, error->text,
                node->has_answered || code == -ETIMEDOUT ? "" : hint);
}

int node_flush(struct node *node, int64_t deadline_ns, struct error *error)
{
    int code = wire_flush(&node->wire, deadline_ns, error);
    return code ? explain(node, code, error) : 0;
}

static int feed(struct node *node, int64_t deadline_ns, struct error *error)
{
    char bytes[16384];
    ssize_t got = wire_receive_some(&node->wire, &(struct iovec){bytes, sizeof bytes}, 1, error);
    if (got < 0)
        return explain(node, (int)got, error);
    if (got > 0 && redisReaderFeed(node->reader, bytes, (size_t)got) != REDIS_OK)
        return FAIL_MEMORY(error);
    int timeout_ms = clock_poll_ms(deadline_ns);
    if (timeout_ms == 0)
        return FAIL(error, ETIMEDOUT, "%s did not answer in time", node->address.text);
    if (got == 0)
        poll(&(struct pollfd){node->wire.fd, wire_poll_events(&node->wire)}, 1, timeout_ms);
    return 0;
}

int node_receive(struct node *node, redisReply **reply, int64_t deadline_ns, struct error *error)
{
    void *parsed = NULL;
    int code = node_flush(node, deadline_ns, error);
    while (code == 0 && !parsed) {
        if (redisReaderGetReply(node->reader, &parsed) != REDIS_OK)
            code = FAIL(error, EPROTO, "%s is not Valkey or Redis: %s", node->address.text,
                        node->reader->errstr);
        else if (!parsed)
            code = feed(node, deadline_ns, error);
    }
    node->has_answered |= parsed != NULL;
    *reply = parsed;
    return code;
}

bool reply_is_error(const redisReply *reply, const char *opening)
{
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, opening, strlen(opening)) == 0;
}

int node_check_reply(const struct node *node, const redisReply *reply, struct error *error)
{
    if (reply->type != REDIS_REPLY_ERROR)
        return 0;
    if (reply_is_error(reply, "NOAUTH"))
        return FAIL(error, EACCES, "%s wants a password; give --meta-password-file",
                    node->address.text);
    if (reply_is_error(reply, "MOVED ") || reply_is_error(reply, "ASK "))
        return FAIL(error, ESTALE, "the cluster's shards have changed: %s said %s",
                    node->address.text, reply->str);
    if (strstr(reply->str, "READONLY "))
        return FAIL(error, ESTALE, NO_LONGER_MASTER, node->address.text);
    if (strstr(reply->str, "OOM command"))
        return FAIL(error, ENOSPC, "%s is full; raise its maxmemory, or add shards",
                    node->address.text);
    return FAIL(error, EREMOTEIO, "%s said: %s", node->address.text, reply->str);
}

int node_read_address(const struct node *sender, const char *host, size_t host_bytes,
                      long long port, struct address *address, struct error *error)
{
    struct address_parts parts;
    int code = address_split(sender->address.text, &parts, error);
    if (code != 0)
        return code;
    if (host_bytes > 2 && host[0] == '[' && host[host_bytes - 1] == ']') {
        host++;
        host_bytes -= 2;
    }
    if (host_bytes >= sizeof parts.host || port <= 0 || port > UINT16_MAX)
        return FAIL(error, EPROTO, "%s named a node without a valid address", sender->address.text);
    if (host_bytes > 0)
        text_copy(parts.host, host_bytes + 1, host);
    parts.port = (uint16_t)port;
    *address = address_join(&parts);
    return 0;
}

/* ---- Opening ---- */

static bool is_in_numbers(const char *host)
{
    return strchr(host, ':') || inet_pton(AF_INET, host, &(struct in_addr){0}) == 1;
}

/* Clusters and Sentinels give addresses, where certificates are mostly made out to names. */
static int check_names(const struct node *node, const char *host,
                       const struct directory_location *location, struct error *error)
{
    bool matches = tls_is_made_out_to(node->wire.tls, host);
    for (uint32_t i = 0; !matches && i < location->seed_count; i++) {
        struct address_parts seed;
        matches = address_split(location->seeds[i].text, &seed, error) == 0 &&
                  tls_is_made_out_to(node->wire.tls, seed.host);
    }
    return matches ? 0
                   : FAIL(error, EACCES,
                          "its certificate is made out neither to that address nor to a host of "
                          "--meta");
}

static int start_tls(struct node *node, const struct directory_location *location,
                     int64_t deadline_ns, struct error *error)
{
    struct address_parts parts;
    int code = address_split(node->address.text, &parts, error);
    if (code != 0)
        return code;
    const char *name = is_in_numbers(parts.host) ? NULL : parts.host;
    if (!(node->wire.tls = tls_begin_with_certificate(location->tls, node->wire.fd, DIALLER, name)))
        return FAIL_MEMORY(error);
    if ((code = wire_shake_tls(&node->wire, deadline_ns, error)) == 0 && !name)
        code = check_names(node, parts.host, location, error);
    return code ? FAIL(error, -code, "no TLS with %s: %s; %s", node->address.text, error->text,
                       code == -EACCES ? "check that name and --meta-tls-ca"
                                       : "check that this is its TLS port")
                : 0;
}

int node_dial(struct node *node, const struct directory_location *location, int64_t deadline_ns,
              struct error *error)
{
    if (location->uses_tls && !location->tls)
        return FAIL(error, EINVAL, "the location has not been opened for TLS");
    int fd = address_connect(node->address.text, deadline_ns, error);
    if (fd < 0)
        return fd;
    node->wire = wire_open(fd);
    if (!(node->reader = redisReaderCreate())) {
        wire_close(&node->wire, NULL);
        return FAIL_MEMORY(error);
    }
    return location->uses_tls ? start_tls(node, location, deadline_ns, error) : 0;
}

/* Goes by the socket, since a name or a Sentinel may lead anywhere. */
static void warn_of_a_bare_password(const struct node *node,
                                    const struct directory_location *location)
{
    struct address_parts theirs = address_of_socket(node->wire.fd, THEIR_END);
    if (!node->wire.tls && !address_is_loopback(&theirs) &&
        topology_take_warning(location->topology))
        log_warning("the directory's password crosses the network to %s in the clear; for TLS, "
                    "write rediss or valkeys in --meta",
                    node->address.text);
}

int node_log_in(struct node *node, const struct directory_location *location,
                const struct directory_login *login, int64_t deadline_ns, struct error *error)
{
    if (!*login->user && !*login->password)
        return 0;
    warn_of_a_bare_password(node, location);
    if (*login->user)
        node_queue(node, "AUTH %s %s", login->user, login->password);
    else
        node_queue(node, "AUTH %s", login->password);
    redisReply *reply;
    int code = node_receive(node, &reply, deadline_ns, error);
    /* Not in the server's words, which can quote the command. */
    if (code == 0 && reply->type == REDIS_REPLY_ERROR)
        code = FAIL(error, EACCES, "%s %s; check %s", node->address.text,
                    reply_is_error(reply, "WRONGPASS") ? "refused the user or the password"
                                                       : "takes no password, or no connection",
                    login == &location->login ? "--meta and --meta-password-file"
                                              : "sentinel_password in --meta");
    freeReplyObject(reply);
    return code;
}

static int choose_database(struct node *node, uint32_t database, int64_t deadline_ns,
                           struct error *error)
{
    redisReply *reply;
    node_queue(node, "SELECT %u", database);
    int code = node_receive(node, &reply, deadline_ns, error);
    if (code == 0 && (code = node_check_reply(node, reply, error)) != 0)
        error_set(error, "cannot use database %u of --meta: %s", database, error->text);
    freeReplyObject(reply);
    return code;
}

int node_open(struct node *node, const struct directory_location *location, int64_t deadline_ns,
              struct error *error)
{
    int code = node_dial(node, location, deadline_ns, error);
    if (code == 0)
        code = node_log_in(node, location, &location->login, deadline_ns, error);
    if (code == 0 && location->database != 0)
        code = choose_database(node, location->database, deadline_ns, error);
    if (code != 0)
        node_close(node);
    return code;
}

void node_close(struct node *node)
{
    if (!node->reader)
        return;
    wire_close(&node->wire, NULL);
    redisReaderFree(node->reader);
    node->reader = NULL;
    node->has_answered = false;
}
