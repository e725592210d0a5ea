#include "sidecar/peer/owners.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "base/log.h"
#include "base/thread.h"

static struct peer *peer_of(struct contact *contact)
{
    return CONTAINER_OF(contact, struct peer, contact);
}

/* Under the lock. */
static struct peer *create(struct cluster *cluster, const struct address *address)
{
    struct peer *peer =
        cluster->owner_count < MAX_PEERS ? aligned_alloc(alignof(struct peer), sizeof *peer) : NULL;
    if (!peer)
        return NULL;
    *peer = (struct peer){.holder.source = &cluster->source,
                          .contact.address = *address,
                          .cluster = cluster,
                          .excluded_from_ns = NEVER,
                          .socket_fd = -1,
                          .wire.fd = -1,
                          .wanted_ns = clock_now_ns()};
    TAILQ_INIT(&peer->waiting);
    TAILQ_INIT(&peer->asked);
    struct error error;
    pthread_t thread;
    if (event_queue_open(&peer->events, &error) != 0 ||
        thread_start(&thread, "fetcher", fetcher_run, peer, &error) != 0) {
        log_warning("cannot fetch from %s: %s", address->text, error.text);
        event_queue_close(&peer->events);
        free(peer);
        return NULL;
    }
    pthread_detach(thread);
    TAILQ_INSERT_TAIL(&cluster->owners, &peer->contact, link);
    cluster->owner_count++;
    return peer;
}

static struct peer *hold(struct cluster *cluster, const struct address *address)
{
    struct contact *contact;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_FOREACH (contact, &cluster->owners, link) {
        if (strcmp(contact->address.text, address->text) == 0)
            break;
    }
    struct peer *peer = contact ? peer_of(contact) : create(cluster, address);
    if (peer)
        peer->queries++;
    pthread_mutex_unlock(&cluster->lock);
    return peer;
}

static uint8_t add(struct known_owners *owners, struct source_query *query,
                   const struct address *address)
{
    struct cluster *cluster = CONTAINER_OF(owners, struct cluster, known_owners);
    for (uint32_t number = 1; number <= query->holder_count; number++) {
        if (strcmp(query_peer(query, (uint8_t)number)->contact.address.text, address->text) == 0)
            return (uint8_t)number;
    }
    struct peer *peer = query->holder_count < MAX_QUERY_HOLDERS ? hold(cluster, address) : NULL;
    return peer ? source_query_number(query, &peer->holder) : 0;
}

void owners_forget(struct source *source, const struct source_query *query)
{
    (void)source;
    for (uint32_t number = 1; number <= query->holder_count; number++)
        query_peer(query, number)->queries--;
}

static uint32_t to_exclude(struct known_owners *owners, struct address *excluded, uint32_t most)
{
    struct cluster *cluster = CONTAINER_OF(owners, struct cluster, known_owners);
    uint32_t count = 0;
    int64_t now_ns = clock_now_ns();
    struct contact *contact;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_FOREACH (contact, &cluster->owners, link) {
        if (count < most && now_ns >= peer_of(contact)->excluded_from_ns)
            excluded[count++] = contact->address;
    }
    pthread_mutex_unlock(&cluster->lock);
    return count;
}

static const struct address *address_of(const struct holder *holder)
{
    return &CONTAINER_OF(holder, struct peer, holder)->contact.address;
}

const struct known_owners owners_interface = {add, address_of, to_exclude};

void owners_show_socket(struct peer *peer, int socket_fd)
{
    pthread_mutex_lock(&peer->cluster->lock);
    peer->socket_fd = socket_fd;
    if (socket_fd >= 0 && peer->cluster->stopping)
        shutdown(socket_fd, SHUT_RDWR);
    pthread_mutex_unlock(&peer->cluster->lock);
}

bool owners_remove(struct peer *peer)
{
    struct cluster *cluster = peer->cluster;
    pthread_mutex_lock(&cluster->lock);
    /* In this order: whoever posts a batch names the peer until after that. */
    bool unused = peer->queries == 0 && event_queue_is_empty(&peer->events);
    if (unused) {
        TAILQ_REMOVE(&cluster->owners, &peer->contact, link);
        event_queue_close(&peer->events);
        free(peer);
        if (--cluster->owner_count == 0)
            pthread_cond_signal(&cluster->owners_emptied);
    }
    pthread_mutex_unlock(&cluster->lock);
    return unused;
}

bool owners_stop(struct cluster *cluster, int64_t deadline_ns)
{
    struct contact *contact;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_FOREACH (contact, &cluster->owners, link) {
        struct peer *peer = peer_of(contact);
        event_queue_post(&peer->events, &peer->wake_event, event_queue_only_wake);
        if (peer->socket_fd >= 0)
            shutdown(peer->socket_fd, SHUT_RDWR);
    }
    while (cluster->owner_count > 0 &&
           thread_wait_until(&cluster->owners_emptied, &cluster->lock, deadline_ns))
        continue;
    bool stopped = cluster->owner_count == 0;
    pthread_mutex_unlock(&cluster->lock);
    return stopped;
}
