/*
 * TLS from OpenSSL, on non-blocking sockets. A `struct tls` holds what a program presents and
 * trusts, and any thread may make sessions from it. A session belongs to one wire, which frees it.
 * OpenSSL writes to the socket itself, so the program must ignore SIGPIPE.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#include "base/error.h"

#define TLS_KEY_BYTES 32

/* PEM files. They are read again when they change, and later sessions use the new ones. */
struct tls_files {
    const char *certificate, *key; /* both or neither; they may be one file */
    const char *authority;         /* NULL trusts the system's authorities */
};

enum tls_purpose {
    TLS_FOR_CLUSTER,   /* TLS 1.3 alone; its flags begin with --tls */
    TLS_FOR_DIRECTORY, /* Valkey or Redis, from TLS 1.2 on; its flags begin with --meta-tls */
};

enum connection_side {
    DIALLER,
    LISTENER,
};

struct tls;
struct tls_session;

/* Without `files`, only tls_begin_with_key() may be used. The paths outlive it. */
int tls_open(struct tls **tls, enum tls_purpose purpose, const struct tls_files *files,
             struct error *error);
void tls_close(struct tls *tls); /* NULL is ignored; its sessions may live on */

/* Both sides prove a key that they share, and agree on fresh ones. NULL without memory. */
struct tls_session *tls_begin_with_key(struct tls *tls, int fd, enum connection_side side,
                                       const uint8_t key[TLS_KEY_BYTES]);

/*
 * The other side must show a certificate of a trusted authority, and with a `name`, one that is
 * made out to that host name or address. NULL without memory.
 */
struct tls_session *tls_begin_with_certificate(struct tls *tls, int fd, enum connection_side side,
                                               const char *name);

/* ---- A session. No call waits; after any error, free it. ---- */

/* 1 once the handshake has ended, and 0 while it waits for the socket. */
int tls_shake(struct tls_session *session, struct error *error);

/*
 * Both give the bytes that were moved, which may be none. What tls_send() did not take must be
 * offered again, unchanged, before anything else. -ECONNRESET at the end of the stream.
 */
ssize_t tls_send(struct tls_session *session, const struct iovec *parts, size_t count,
                 struct error *error);
ssize_t tls_receive(struct tls_session *session, const struct iovec *parts, size_t count,
                    struct error *error);

bool tls_wants_output(const struct tls_session *session); /* so poll for room in the socket too */

/* A value that both ends of this session have, and no other session. After the handshake. */
bool tls_binding(struct tls_session *session, uint8_t binding[TLS_KEY_BYTES]);

void tls_free(struct tls_session *session); /* NULL is ignored; the socket stays open */
