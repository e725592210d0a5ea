/* Which of this host's addresses faces another host. */
#include <errno.h>
#include <ifaddrs.h>

#include "base/fd.h"
#include "base/net/resolver.h"

/* Connecting a datagram socket only asks the routing table. */
static bool find_source(const union endpoint *target, union endpoint *source)
{
    int fd = socket(target->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    *source = (union endpoint){0};
    bool is_found = fd >= 0 && connect(fd, &target->any, endpoint_bytes(target)) == 0 &&
                    getsockname(fd, &source->any, &(socklen_t){sizeof *source}) == 0;
    fd_close(&fd);
    return is_found;
}

static bool has_family(const struct ifaddrs *interface, int family)
{
    return interface->ifa_addr && interface->ifa_addr->sa_family == family;
}

/* Replaces an IPv6 address of this host by the first IPv4 address of the same interface. */
static bool find_ipv4_beside(union endpoint *source)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return false;
    const struct ifaddrs *own = all;
    while (own && !(has_family(own, AF_INET6) &&
                    IN6_ARE_ADDR_EQUAL(&((const struct sockaddr_in6 *)own->ifa_addr)->sin6_addr,
                                       &source->v6.sin6_addr)))
        own = own->ifa_next;
    const struct ifaddrs *other = own ? all : NULL;
    while (other && !(has_family(other, AF_INET) && strcmp(other->ifa_name, own->ifa_name) == 0))
        other = other->ifa_next;
    if (other)
        memcpy(&source->v4, other->ifa_addr, sizeof source->v4);
    freeifaddrs(all);
    return other != NULL;
}

static bool find_own(const struct endpoints *targets, bool takes_ipv6, union endpoint *source)
{
    const union endpoint *end = targets->at + targets->count;
    for (const union endpoint *target = targets->at; target < end; target++) {
        if ((takes_ipv6 || target->any.sa_family == AF_INET) && find_source(target, source))
            return true;
    }
    for (const union endpoint *target = targets->at; target < end; target++) {
        if (find_source(target, source) && find_ipv4_beside(source))
            return true;
    }
    return false;
}

int address_towards(const char *other, struct address_parts *ours, struct error *error)
{
    struct address_parts parts;
    struct name_request request = {0};
    int code = address_split(other, &parts, error);
    if (code == 0 && (code = endpoints_parse(&parts, &request.endpoints, error)) == -ENOENT) {
        resolver_ask(&request, &parts, -1);
        resolver_cancel(&request);
        code = request.code ? FAIL(error, EHOSTUNREACH, "'%s' has no address yet", parts.host) : 0;
    }
    if (code != 0)
        return code;
    bool takes_ipv6 = strchr(ours->host, ':');
    union endpoint source;
    if (!find_own(&request.endpoints, takes_ipv6, &source))
        return FAIL(error, EADDRNOTAVAIL, "this host has no %saddress that faces %s; %s",
                    takes_ipv6 ? "" : "IPv4 ", other,
                    takes_ipv6 ? "give --advertise" : "listen on [::], or give --advertise");
    source.v4.sin_port = htons(ours->port); /* both families have it there */
    *ours = endpoint_describe(&source);
    return 0;
}
