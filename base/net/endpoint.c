#include "base/net/endpoint.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>

uint32_t endpoints_find(const struct endpoints *endpoints, const union endpoint *endpoint)
{
    uint32_t at = 0;
    while (at < endpoints->count && !endpoint_equal(&endpoints->at[at], endpoint))
        at++;
    return at;
}

/* Adds the next one of that family, and returns where to go on. */
static const struct addrinfo *take_next(struct endpoints *found, const struct addrinfo *at,
                                        int family)
{
    while (at && at->ai_family != family)
        at = at->ai_next;
    if (!at)
        return NULL;
    union endpoint endpoint = {0};
    memcpy(&endpoint, at->ai_addr, at->ai_addrlen);
    if (found->count < MAX_ENDPOINTS && endpoints_find(found, &endpoint) == found->count)
        found->at[found->count++] = endpoint;
    return at->ai_next;
}

/* Returns getaddrinfo()'s code. */
static int ask_libc(const char *host, uint16_t port, int flags, struct endpoints *found)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    struct addrinfo *all;
    found->count = 0;
    int code = getaddrinfo(host, service, &hints, &all);
    if (code != 0)
        return code;
    int preferred = all->ai_family;
    for (const struct addrinfo *first = all, *second = all; first || second;) {
        first = take_next(found, first, preferred);
        second = take_next(found, second, preferred == AF_INET ? AF_INET6 : AF_INET);
    }
    freeaddrinfo(all);
    return 0;
}

int endpoints_parse(const struct address_parts *parts, struct endpoints *found, struct error *error)
{
    if (ask_libc(*parts->host ? parts->host : "0.0.0.0", parts->port, AI_NUMERICHOST, found) == 0)
        return 0;
    if (!strchr(parts->host, ':'))
        return -ENOENT;
    /* In a URL, the % before a zone is written %25. */
    struct address_parts plain = *parts;
    char *zone = strstr(plain.host, "%25");
    if (zone) {
        memmove(zone + 1, zone + 3, strlen(zone + 3) + 1);
        if (ask_libc(plain.host, plain.port, AI_NUMERICHOST, found) == 0)
            return 0;
    }
    return FAIL(error, EHOSTUNREACH, "'%s' is not an IPv6 address%s", parts->host,
                strchr(parts->host, '%') ? " with the name of an interface of this host" : "");
}

int endpoints_look_up(const struct address_parts *parts, struct endpoints *found,
                      struct error *error)
{
    int code = endpoints_parse(parts, found, error);
    if (code != -ENOENT)
        return code;
    code = ask_libc(parts->host, parts->port, 0, found);
    return code ? FAIL(error, EHOSTUNREACH, "cannot look up '%s': %s", parts->host,
                       gai_strerror(code))
                : 0;
}

struct address_parts endpoint_describe(const union endpoint *endpoint)
{
    union endpoint plain = *endpoint;
    if (plain.any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&endpoint->v6.sin6_addr)) {
        plain.any.sa_family = AF_INET;
        memcpy(&plain.v4.sin_addr, &endpoint->v6.sin6_addr.s6_addr[12], sizeof plain.v4.sin_addr);
    }
    struct address_parts parts = {.port = ntohs(plain.v4.sin_port)};
    if ((plain.any.sa_family != AF_INET && plain.any.sa_family != AF_INET6) ||
        getnameinfo(&plain.any, endpoint_bytes(&plain), parts.host, sizeof parts.host, NULL, 0,
                    NI_NUMERICHOST) != 0)
        return (struct address_parts){"unknown", 0};
    return parts;
}
