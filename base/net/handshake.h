/*
 * What comes first on every connection of a cluster. Each side says hello with the versions and
 * features that it supports, and a fresh challenge. If both can encrypt, TLS begins: with
 * certificates if both have them, and else with a key from the secret. The dialler then proves the
 * secret, and only then the listener. A proof covers both hellos and the TLS session, so whoever
 * alters a hello to avoid TLS, or stands between two sessions, only ends the connection.
 *
 * It runs on the wire's thread, and leaves what the two sides have in common in its `agreement`.
 */
#pragma once

#include "base/net/credentials.h"
#include "base/net/wire.h"

enum service {
    SERVICE_PEER = 1,
    SERVICE_DIRECTORY,
};

/*
 * Every version begins with these fields. Release 0.1 refuses a longer hello, and takes the last
 * four fields for one random challenge. So it accepts this one, and its proof covers all of it.
 */
struct hello {
    uint32_t magic;
    uint32_t min_version;
    uint32_t service;
    uint32_t has_secret;
    char mark[8]; /* "versions", or else the next two fields are random too */
    uint32_t max_version;
    uint32_t features;
    uint8_t challenge[16];
};

/* It holds no resource. */
struct handshake {
    const struct credentials *credentials;
    enum connection_side side;
    enum {
        AWAITING_HELLO,
        SHAKING_TLS,
        AWAITING_PROOF,
        FLUSHING,
    } state;
    struct hello hellos[2]; /* by side */
};

/* On a wire that has just been opened. The credentials outlive the handshake. */
void handshake_begin(struct handshake *handshake, struct wire *wire, enum connection_side side,
                     enum service service, const struct credentials *credentials);

/*
 * 0 once it has ended. After -ETIMEDOUT it can be called again, when the socket shows
 * wire_poll_events(); a deadline of 0 never waits. After any other error, close the wire.
 */
int handshake_advance(struct handshake *handshake, struct wire *wire, int64_t deadline_ns,
                      struct error *error);

/* Connects to HOST:PORT, and does all of it. On failure the wire is left closed. */
int handshake_dial(struct wire *wire, const char *address, enum service service,
                   const struct credentials *credentials, int64_t deadline_ns, struct error *error);

int handshake_accept(struct wire *wire, enum service service, const struct credentials *credentials,
                     int64_t deadline_ns, struct error *error);

/* What protects a wire after its handshake: "certificates", "secret" or "none". Static text. */
const char *handshake_encryption(const struct wire *wire);
