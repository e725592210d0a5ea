/* It calls OpenSSL itself, so that a slow wrapper of ours cannot lower the baseline too. */
#include "bench/bare_stream.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/net/address.h"
#include "bench/server.h"

#define READ_AHEAD_BYTES (64 * KIB)

/* Where there is no certificate to check, a handshake is cheapest with a shared key. */
static unsigned find_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room)
{
    (void)ssl, (void)identity;
    memset(key, 1, MIN(room, 32U));
    return MIN(room, 32U);
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *key, unsigned room)
{
    (void)hint;
    snprintf(identity, identity_room, "bench");
    return find_key(ssl, identity, key, room);
}

static SSL *begin_tls(int fd, int (*shake)(SSL *))
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, BARE_TLS_SUITE))
        die("OpenSSL lacks TLS 1.3 with " BARE_TLS_SUITE);
    SSL_CTX_set_psk_client_callback(context, offer_key);
    SSL_CTX_set_psk_server_callback(context, find_key);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_BYTES);
    SSL *tls = SSL_new(context);
    SSL_CTX_free(context);
    if (!tls || !SSL_set_fd(tls, fd) || shake(tls) != 1)
        die("the handshake of the bare TLS stream failed");
    return tls;
}

static bool send_all(const struct bare_stream *stream, const char *data, size_t bytes)
{
    if (!stream->tls)
        return send(stream->fd, data, bytes, 0) == (ssize_t)bytes;
    /* Each record is a write of its own, and would otherwise wake the receiver. */
    size_t sent;
    setsockopt(stream->fd, IPPROTO_TCP, TCP_CORK, &(int){1}, sizeof(int));
    bool is_sent = SSL_write_ex(stream->tls, data, bytes, &sent);
    setsockopt(stream->fd, IPPROTO_TCP, TCP_CORK, &(int){0}, sizeof(int));
    return is_sent;
}

static bool receive_all(const struct bare_stream *stream, char *data, size_t bytes)
{
    if (!stream->tls)
        return recv(stream->fd, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
    for (size_t at = 0, got; at < bytes; at += got) {
        if (!SSL_read_ex(stream->tls, data + at, bytes - at, &got))
            return false;
    }
    return true;
}

struct bare_stream bare_stream_open(enum stream_kind kind, const char *source, uint64_t bytes)
{
    struct error error;
    int listener = address_listen(&(struct address_parts){"127.0.0.1", 0}, &error);
    struct address_parts bound = address_of_socket(listener, OUR_END);
    struct bare_stream ours = {.bytes = bytes}, theirs = ours;
    theirs.fd = listener < 0 ? listener : address_connect(address_join(&bound).text, NEVER, &error);
    if (theirs.fd < 0 || (ours.fd = accept(listener, NULL, NULL)) < 0)
        die("cannot connect over loopback");
    close(listener);
    if ((ours.sender = child_fork()) == 0) {
        fcntl(theirs.fd, F_SETFL, 0);
        theirs.tls = kind == STREAM_TLS ? begin_tls(theirs.fd, SSL_accept) : NULL;
        for (char go; receive_all(&theirs, &go, 1) && send_all(&theirs, source, bytes);)
            continue;
        _exit(EXIT_FAILURE);
    }
    close(theirs.fd);
    ours.tls = kind == STREAM_TLS ? begin_tls(ours.fd, SSL_connect) : NULL;
    return ours;
}

void bare_stream_copy(const struct bare_stream *stream, char *target)
{
    if (!send_all(stream, "g", 1) || !receive_all(stream, target, stream->bytes))
        die("the bare stream's copy failed");
}

void bare_stream_close(struct bare_stream *stream)
{
    child_stop(stream->sender);
    SSL_free(stream->tls);
    close(stream->fd);
}
