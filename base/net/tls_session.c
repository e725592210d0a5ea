#include "base/net/tls_session.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>

#define BINDING_LABEL "EXPORTER-Channel-Binding" /* RFC 9266 */

const char *tls_take_reason(void)
{
    unsigned long first = ERR_peek_error();
    ERR_clear_error();
    const char *reason =
        ERR_SYSTEM_ERROR(first) ? strerror(ERR_GET_REASON(first)) : ERR_reason_error_string(first);
    return reason ? reason : "no reason was given";
}

/* The listener finds the wrong key, and the dialler has only its alert to go by. */
static bool is_wrong_key(const struct tls_session *session)
{
    int reason = ERR_GET_REASON(ERR_peek_error());
    return session->has_key && !session->is_open &&
           (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
            reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER);
}

static int explain(struct tls_session *session, struct error *error)
{
    long verdict = SSL_get_verify_result(session->ssl);
    bool is_alert = ERR_GET_REASON(ERR_peek_error()) >= SSL_AD_REASON_OFFSET;
    if (is_wrong_key(session))
        return FAIL(error, EACCES, "the secrets differ; give both sides the same --secret-file");
    if (verdict != X509_V_OK)
        return FAIL(error, EACCES, "its certificate is refused: %s",
                    X509_verify_cert_error_string(verdict));
    return FAIL(error, EPROTO, is_alert ? "it ended TLS with: %s" : "TLS failed: %s",
                tls_take_reason());
}

/* After a call that did not succeed. 0 if it only has to wait for the socket. */
static int judge(struct tls_session *session, int result, struct error *error)
{
    int kind = SSL_get_error(session->ssl, result);
    session->wants_output |= kind == SSL_ERROR_WANT_WRITE;
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return 0;
    if (kind == SSL_ERROR_ZERO_RETURN)
        return FAIL(error, ECONNRESET, "it closed the connection");
    if (kind == SSL_ERROR_SYSCALL)
        return FAIL(error, ECONNRESET, "the connection broke: %m");
    session->has_failed = true;
    return explain(session, error);
}

int tls_shake(struct tls_session *session, struct error *error)
{
    ERR_clear_error();
    session->wants_output = false;
    int result = SSL_do_handshake(session->ssl);
    session->is_open = result == 1;
    return result == 1 ? 1 : judge(session, result, error);
}

static void cork(const struct tls_session *session, int is_corked)
{
    setsockopt(SSL_get_fd(session->ssl), IPPROTO_TCP, TCP_CORK, &is_corked, sizeof is_corked);
}

/* One record. */
static ssize_t send_record(struct tls_session *session, const char *data, size_t bytes,
                           struct error *error)
{
    size_t sent;
    if (!SSL_write_ex(session->ssl, data, bytes, &sent))
        return judge(session, 0, error);
    if (--session->records_left == 0) {
        session->records_left = RECORDS_PER_KEY;
        SSL_key_update(session->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    }
    return (ssize_t)sent;
}

static ssize_t receive_record(struct tls_session *session, char *data, size_t bytes,
                              struct error *error)
{
    size_t got;
    return SSL_read_ex(session->ssl, data, bytes, &got) ? (ssize_t)got : judge(session, 0, error);
}

ssize_t tls_send(struct tls_session *session, const struct iovec *parts, size_t count,
                 struct error *error)
{
    if (session->has_failed || !session->is_open)
        return FAIL(error, ECONNRESET, "the connection has no TLS session");
    /* Each record is a write of its own, and would otherwise wake the receiver. */
    bool is_long = count > 1 || parts[0].iov_len > SSL3_RT_MAX_PLAIN_LENGTH;
    if (is_long)
        cork(session, true);
    ERR_clear_error();
    session->wants_output = false;
    ssize_t total = 0;
    ssize_t sent = 1;
    for (const struct iovec *part = parts; sent > 0 && part < parts + count; part++) {
        for (size_t at = 0; sent > 0 && at < part->iov_len; at += (size_t)sent) {
            sent = send_record(session, (char *)part->iov_base + at, part->iov_len - at, error);
            total += sent;
        }
    }
    if (is_long)
        cork(session, false);
    return sent < 0 ? sent : total;
}

ssize_t tls_receive(struct tls_session *session, const struct iovec *parts, size_t count,
                    struct error *error)
{
    if (session->has_failed)
        return FAIL(error, EPROTO, "TLS failed: what it sent was damaged or altered on the way");
    ERR_clear_error();
    ssize_t total = 0;
    ssize_t got = 1;
    for (const struct iovec *part = parts; got > 0 && part < parts + count; part++) {
        for (size_t at = 0; got > 0 && at < part->iov_len; at += (size_t)got) {
            got = receive_record(session, (char *)part->iov_base + at, part->iov_len - at, error);
            total += got > 0 ? got : 0;
        }
    }
    /* The last words before a close count. The next call meets the end again. */
    return total > 0 && (got >= 0 || got == -ECONNRESET) ? total : got;
}

bool tls_wants_output(const struct tls_session *session)
{
    return session->wants_output;
}

bool tls_binding(struct tls_session *session, uint8_t binding[TLS_KEY_BYTES])
{
    return SSL_export_keying_material(session->ssl, binding, TLS_KEY_BYTES, BINDING_LABEL,
                                      strlen(BINDING_LABEL), NULL, 0, 0) == 1;
}

void tls_free(struct tls_session *session)
{
    if (session)
        SSL_free(session->ssl);
    free(session);
}
