#include "base/net/address.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/net/endpoint.h"
#include "base/text.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%"
#define EXAMPLE "write it like 10.0.0.5:7100, node1:7100 or [fd00::5]:7100"

int address_split(const char *text, struct address_parts *parts, struct error *error)
{
    const char *host = text + strspn(text, BLANKS_AND_QUOTES);
    const char *colon = strrchr(host, ':');
    char *end = NULL;
    unsigned long port =
        colon && isdigit((unsigned char)colon[1]) ? strtoul(colon + 1, &end, 10) : 0;
    if (!end || end[strspn(end, BLANKS_AND_QUOTES)] != '\0')
        return FAIL(error, EINVAL, "'%.300s' is not HOST:PORT; " EXAMPLE, text);
    if (port > UINT16_MAX)
        return FAIL(error, ERANGE, "'%.300s' has a port above 65535", text);

    size_t length = (size_t)(colon - host);
    bool bracketed = length >= 2 && host[0] == '[' && host[length - 1] == ']';
    host += bracketed;
    length -= bracketed ? 2 : 0;
    if (length >= sizeof parts->host || strspn(host, HOST_CHARACTERS) < length ||
        (!bracketed && memchr(host, ':', length)))
        return FAIL(error, EINVAL, "'%.300s' has no valid host; " EXAMPLE, text);
    text_copy(parts->host, length + 1, host);
    parts->port = (uint16_t)port;
    return 0;
}

struct address address_join(const struct address_parts *parts)
{
    struct address address;
    snprintf(address.text, sizeof address.text, strchr(parts->host, ':') ? "[%s]:%u" : "%s:%u",
             parts->host, parts->port);
    return address;
}

/* Returns -1, with errno, if it cannot. */
static int listen_on(const union endpoint *endpoint)
{
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    /* So [::] means the same whatever net.ipv6.bindv6only says. */
    if (endpoint->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, &endpoint->any, endpoint_bytes(endpoint)) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int problem = errno;
    close(fd);
    errno = problem;
    return -1;
}

int address_listen(const struct address_parts *parts, struct error *error)
{
    struct endpoints found;
    int code = endpoints_look_up(parts, &found, error);
    if (code != 0)
        return code;
    if (!*parts->host) {
        found.at[found.count++] = found.at[0];
        found.at[0] = (union endpoint){.v6 = {AF_INET6, htons(parts->port)}};
    }
    /* If the port is taken at one address, listening at another would hide that. */
    for (uint32_t i = 0; i < found.count && code != -EADDRINUSE; i++) {
        int fd = listen_on(&found.at[i]);
        if (fd >= 0)
            return fd;
        code = FAIL_ERRNO(error, "cannot listen on %s", address_join(parts).text);
    }
    return error_negative(code);
}

struct address_parts address_of_socket(int fd, enum socket_end end)
{
    union endpoint endpoint = {0};
    socklen_t bytes = sizeof endpoint;
    if (end == OUR_END)
        getsockname(fd, &endpoint.any, &bytes);
    else
        getpeername(fd, &endpoint.any, &bytes);
    return endpoint_describe(&endpoint);
}

/* So that an address is known however it is spelled. A name stays as it is. */
static struct address_parts in_usual_form(const struct address_parts *parts)
{
    struct endpoints found;
    return endpoints_parse(parts, &found, &(struct error){0}) == 0 ? endpoint_describe(found.at)
                                                                   : *parts;
}

bool address_is_loopback(const struct address_parts *parts)
{
    struct address_parts usual = in_usual_form(parts);
    return strncmp(usual.host, "127.", strlen("127.")) == 0 || strcmp(usual.host, "::1") == 0;
}

bool address_is_wildcard(const struct address_parts *parts)
{
    struct address_parts usual = in_usual_form(parts);
    return strcmp(usual.host, "0.0.0.0") == 0 || strcmp(usual.host, "::") == 0;
}
