/*
 * What comes first on every connection of a cluster. Each side says hello with the versions and
 * features that it supports, and a fresh challenge. The dialler then proves the secret, and only
 * then the listener. Nothing after that is encrypted or signed. Any thread; both calls block until
 * their deadline at most, and leave what the two sides have in common in the wire's `agreement`.
 */
#pragma once

#include "base/net/secret.h"
#include "base/net/wire.h"

enum service {
    SERVICE_PEER = 1,
    SERVICE_DIRECTORY,
};

/* Connects to HOST:PORT. On failure the wire is left closed. */
int handshake_dial(struct wire *wire, const char *address, enum service service,
                   const struct secret *secret, int64_t deadline_ns, struct error *error);

int handshake_accept(struct wire *wire, enum service service, const struct secret *secret,
                     int64_t deadline_ns, struct error *error);
