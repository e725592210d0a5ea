/* Contexts, the files behind them, and the start of a session. */
#include <errno.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/net/tls_session.h"
#include "base/util.h"

#define KEY_IDENTITY "kvring"
/* The fastest suite where the processor has AES. A shared key is tied to one suite's hash. */
#define SUITE "TLS_AES_128_GCM_SHA256"
#define SUITE_ID ((const unsigned char *)"\x13\x01")
#define RETRY_NS (10 * SECOND)
#define READ_AHEAD_BYTES (64 * KIB)

struct file_version {
    ino_t inode;
    off_t bytes;
    struct timespec changed;
};

struct tls {
    enum tls_purpose purpose;
    struct tls_files files;
    SSL_CTX *with_key;

    pthread_mutex_t lock;
    SSL_CTX *with_certificate;
    struct file_version tried[3]; /* whether or not they could be used */
    int64_t retry_ns;             /* if not; the cause may be a passing one */
};

static SSL_CTX *new_context(enum tls_purpose purpose)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context)
        return NULL;
    bool is_ours = purpose == TLS_FOR_CLUSTER;
    SSL_CTX_set_min_proto_version(context, is_ours ? TLS1_3_VERSION : TLS1_2_VERSION);
    if (is_ours) {
        SSL_CTX_set_ciphersuites(context, SUITE);
        /* The name marks the members, and another service's wildcard must not match it. */
        X509_VERIFY_PARAM_set_hostflags(SSL_CTX_get0_param(context), X509_CHECK_FLAG_NO_WILDCARDS);
    }
    /* Frames carry their lengths, so a stream that is cut short is never taken for a whole one. */
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF | SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_BYTES);
    /* No session is resumed, so each one meets the present certificates. */
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    return context;
}

/* ---- A shared key ---- */

static int make_key(SSL *ssl, SSL_SESSION **made)
{
    const struct tls_session *session = SSL_get_app_data(ssl);
    *made = SSL_SESSION_new();
    if (*made && SSL_SESSION_set1_master_key(*made, session->key, sizeof session->key) &&
        SSL_SESSION_set_cipher(*made, SSL_CIPHER_find(ssl, SUITE_ID)) &&
        SSL_SESSION_set_protocol_version(*made, TLS1_3_VERSION))
        return 1;
    SSL_SESSION_free(*made);
    *made = NULL;
    return 0;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **identity, size_t *bytes,
                     SSL_SESSION **key)
{
    (void)digest;
    *identity = (const unsigned char *)KEY_IDENTITY;
    *bytes = strlen(KEY_IDENTITY);
    return make_key(ssl, key);
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t bytes, SSL_SESSION **key)
{
    (void)identity;
    (void)bytes;
    return make_key(ssl, key);
}

/* ---- Certificates ---- */

static int check_dates(const char *flag, const char *path, const X509 *certificate,
                       struct error *error)
{
    if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
        return FAIL(error, EKEYEXPIRED, "%s-cert %s has expired; renew it", flag, path);
    return 0;
}

static int read_files(const struct tls *tls, SSL_CTX *context, struct error *error)
{
    const char *flag = tls->purpose == TLS_FOR_CLUSTER ? "--tls" : "--meta-tls";
    const struct tls_files *files = &tls->files;
    if (!files->authority)
        SSL_CTX_set_default_verify_paths(context);
    else if (!SSL_CTX_load_verify_file(context, files->authority))
        return FAIL(error, EINVAL, "%s-ca %s gives no certificate in PEM: %s", flag,
                    files->authority, tls_take_reason());
    if (!files->certificate != !files->key)
        return FAIL(error, EINVAL, "give both %s-cert and %s-key, or neither", flag, flag);
    if (!files->certificate)
        return 0;
    if (!SSL_CTX_use_certificate_chain_file(context, files->certificate))
        return FAIL(error, EINVAL, "%s-cert %s gives no certificate in PEM: %s", flag,
                    files->certificate, tls_take_reason());
    int code = check_dates(flag, files->certificate, SSL_CTX_get0_certificate(context), error);
    /* An empty pass phrase, or OpenSSL would ask the terminal for one. */
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    if (code == 0 && (!SSL_CTX_use_PrivateKey_file(context, files->key, SSL_FILETYPE_PEM) ||
                      !SSL_CTX_check_private_key(context)))
        return FAIL(error, EINVAL,
                    "%s-key %s must be the key of %s, in PEM and with no pass phrase: %s", flag,
                    files->key, files->certificate, tls_take_reason());
    return code;
}

/* Follows links, as Kubernetes renews a secret by moving one. */
static bool note_versions(struct tls *tls)
{
    const char *paths[] = {tls->files.certificate, tls->files.key, tls->files.authority};
    bool has_changed = false;
    for (unsigned i = 0; i < COUNT_OF(paths); i++) {
        struct stat status = {0};
        if (paths[i])
            stat(paths[i], &status);
        struct file_version now = {status.st_ino, status.st_size, status.st_ctim};
        has_changed |= memcmp(&now, &tls->tried[i], sizeof now) != 0;
        tls->tried[i] = now;
    }
    return has_changed;
}

static int load(struct tls *tls, struct error *error)
{
    SSL_CTX *context = new_context(tls->purpose);
    int code = context ? read_files(tls, context, error) : FAIL_MEMORY(error);
    SSL_CTX_free(code ? context : tls->with_certificate);
    if (code == 0)
        tls->with_certificate = context;
    return code;
}

/* A renewal that has written one file of two fails here, and is tried again after the second. */
static void renew(struct tls *tls)
{
    struct error error;
    if (!note_versions(tls) && clock_now_ns() < tls->retry_ns)
        return;
    bool is_renewed = load(tls, &error) == 0;
    tls->retry_ns = is_renewed ? NEVER : clock_now_ns() + RETRY_NS;
    if (is_renewed)
        log_info("read the renewed certificates; new connections use them");
    else
        log_warning("the earlier certificates stay in use: %s", error.text);
}

int tls_open(struct tls **opened, enum tls_purpose purpose, const struct tls_files *files,
             struct error *error)
{
    struct tls *tls = *opened = malloc(sizeof *tls);
    if (!tls)
        return FAIL_MEMORY(error);
    *tls = (struct tls){purpose, .with_key = new_context(purpose),
                        .lock = PTHREAD_MUTEX_INITIALIZER, .retry_ns = NEVER};
    int code = tls->with_key ? 0 : FAIL(error, EIO, "cannot start OpenSSL: %s", tls_take_reason());
    if (code == 0) {
        SSL_CTX_set_psk_use_session_callback(tls->with_key, offer_key);
        SSL_CTX_set_psk_find_session_callback(tls->with_key, find_key);
    }
    if (code == 0 && files) {
        tls->files = *files;
        note_versions(tls);
        code = load(tls, error);
    }
    if (code != 0) {
        tls_close(tls);
        *opened = NULL;
    }
    return code;
}

void tls_close(struct tls *tls)
{
    if (!tls)
        return;
    SSL_CTX_free(tls->with_key);
    SSL_CTX_free(tls->with_certificate);
    free(tls);
}

/* ---- Beginning a session ---- */

static struct tls_session *begin(SSL_CTX *context, int fd, enum connection_side side)
{
    struct tls_session *session = malloc(sizeof *session);
    if (!session)
        return NULL;
    *session = (struct tls_session){SSL_new(context), .records_left = RECORDS_PER_KEY};
    if (!session->ssl || !SSL_set_fd(session->ssl, fd) ||
        !SSL_set_app_data(session->ssl, session)) {
        tls_free(session);
        return NULL;
    }
    (side == DIALLER ? SSL_set_connect_state : SSL_set_accept_state)(session->ssl);
    return session;
}

struct tls_session *tls_begin_with_key(struct tls *tls, int fd, enum connection_side side,
                                       const uint8_t key[TLS_KEY_BYTES])
{
    struct tls_session *session = begin(tls->with_key, fd, side);
    if (session) {
        session->has_key = true;
        memcpy(session->key, key, sizeof session->key);
        /* A listener has no certificate to fall back on, and a dialler trusts none. */
        if (side == LISTENER)
            SSL_set_verify(session->ssl, SSL_VERIFY_NONE, NULL);
    }
    return session;
}

static bool expect_name(SSL *ssl, enum connection_side side, const char *name)
{
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), name))
        return true;
    return SSL_set1_host(ssl, name) && (side == LISTENER || SSL_set_tlsext_host_name(ssl, name));
}

struct tls_session *tls_begin_with_certificate(struct tls *tls, int fd, enum connection_side side,
                                               const char *name)
{
    pthread_mutex_lock(&tls->lock);
    renew(tls);
    struct tls_session *session = begin(tls->with_certificate, fd, side);
    pthread_mutex_unlock(&tls->lock);
    if (session && name && !expect_name(session->ssl, side, name)) {
        tls_free(session);
        return NULL;
    }
    return session;
}
