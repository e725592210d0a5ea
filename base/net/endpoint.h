/* Socket addresses of either family. Any thread; nothing here holds a resource. */
#pragma once

#include <netinet/in.h>
#include <string.h>

#include "base/net/address.h"

#define MAX_ENDPOINTS 16

/* Its unused bytes are zero. */
union endpoint {
    struct sockaddr_in6 v6;
    struct sockaddr_in v4;
    struct sockaddr any;
};

struct endpoints {
    uint32_t count;
    union endpoint at[MAX_ENDPOINTS];
};

static inline socklen_t endpoint_bytes(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? sizeof endpoint->v4 : sizeof endpoint->v6;
}

static inline bool endpoint_equal(const union endpoint *left, const union endpoint *right)
{
    return memcmp(&left->v6, &right->v6, sizeof left->v6) == 0;
}

/* Gives `count` if it is not among them. */
uint32_t endpoints_find(const struct endpoints *endpoints, const union endpoint *endpoint);

/* Never blocks. -ENOENT if the host is a name. An empty host is 0.0.0.0. */
int endpoints_parse(const struct address_parts *parts, struct endpoints *found,
                    struct error *error);

/* Blocks for as long as the system's resolver takes. The two families alternate in the answer. */
int endpoints_look_up(const struct address_parts *parts, struct endpoints *found,
                      struct error *error);

/* In numbers. An IPv4 address that came through an IPv6 socket is written as IPv4. */
struct address_parts endpoint_describe(const union endpoint *endpoint);
