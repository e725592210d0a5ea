/* HOST:PORT as people type it, and TCP sockets. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define ADDRESS_BYTES 272 /* the longest host name, brackets, a port and the terminator */

/* "host:port" or "[v6]:port". It names a sidecar in the directory, so it is compared as text. */
struct address {
    char text[ADDRESS_BYTES];
};

struct address_parts {
    char host[256]; /* without brackets; empty means every interface */
    uint16_t port;
};

/* Ignores blanks and quotes around it. The caller adds to an error whose value it was. */
int address_split(const char *text, struct address_parts *parts, struct error *error);
struct address address_join(const struct address_parts *parts);

/*
 * Gives a non-blocking socket. An empty host, like [::], takes both families. Port 0 takes a free
 * port, which address_of_socket() shows. Looking a name up may block.
 */
int address_listen(const struct address_parts *parts, struct error *error);

/* Waits for a dial (dial.h) to give its socket. The deadline holds for the name's look-up too. */
int address_connect(const char *text, int64_t deadline_ns, struct error *error);

enum socket_end {
    OUR_END,
    THEIR_END,
};

/* In numbers. */
struct address_parts address_of_socket(int fd, enum socket_end end);

/* The host is in numbers. */
bool address_is_loopback(const struct address_parts *parts);
bool address_is_wildcard(const struct address_parts *parts);

/*
 * Replaces the wildcard that `ours` is bound to by the address that faces `other`, in a family that
 * the wildcard takes. It sends nothing and never waits, so a name must be followed (resolver.h),
 * and have been dialled.
 */
int address_towards(const char *other, struct address_parts *ours, struct error *error);
