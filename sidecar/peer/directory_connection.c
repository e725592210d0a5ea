#include "sidecar/peer/directory_connection.h"

#include "base/log.h"
#include "base/net/resolver.h"
#include "sidecar/peer/membership_state.h"

static void warn_if_local(const struct address_parts *own)
{
    if (address_is_loopback(own))
        log_warning("the directory is reached over loopback, so this host is listed as %s, which "
                    "other hosts cannot dial; give its real address with --advertise",
                    address_join(own).text);
    else if (strchr(own->host, '%'))
        log_warning("this host is listed as %s, which only hosts with an interface of that name on "
                    "the same link can dial; give another address with --advertise",
                    address_join(own).text);
}

/* A host that listens on every interface is known by the one that faces the directory. */
static int find_own_address(struct membership *membership, struct error *error)
{
    const struct directory_location *location = &membership->location;
    int code = 0;
    pthread_mutex_lock(&membership->lock);
    for (uint32_t i = 0; i < location->seed_count && membership->lacks_address; i++) {
        code = address_towards(location->seeds[i].text, &membership->advertised, error);
        membership->lacks_address = code != 0;
        if (code == 0)
            warn_if_local(&membership->advertised);
    }
    pthread_mutex_unlock(&membership->lock);
    return code;
}

int directory_connection_open(struct directory_connection *connection,
                              struct membership *membership, int64_t deadline_ns,
                              struct error *error)
{
    int code;
    do {
        directory_connection_close(connection);
        connection->moves = resolver_moves();
        code = directory_connect(&connection->directory, &membership->location, deadline_ns, error);
    } while (code == 0 && directory_connection_is_outdated(connection));
    /* Only now is it known which of a name's addresses answers. */
    if (code == 0 && (code = find_own_address(membership, error)) != 0)
        directory_connection_close(connection);
    return code;
}

void directory_connection_close(struct directory_connection *connection)
{
    directory_close(connection->directory);
    connection->directory = NULL;
}

bool directory_connection_is_outdated(const struct directory_connection *connection)
{
    return connection->moves != resolver_moves();
}
