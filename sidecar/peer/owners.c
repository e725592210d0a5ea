#include "sidecar/peer/owners.h"

#include <sodium.h>
#include <stdlib.h>

#include "base/thread.h"

static struct peer *peer_of(struct contact *contact)
{
    return CONTAINER_OF(contact, struct peer, contact);
}

static void free_peer(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, task);
    pthread_mutex_destroy(&peer->lock);
    free(peer);
}

/* Under the lock. */
static struct peer *create(struct cluster *cluster, const struct address *address)
{
    struct peer *peer = cluster->owner_count < MAX_PEERS ? malloc(sizeof *peer) : NULL;
    if (!peer)
        return NULL;
    *peer = (struct peer){.holder.source = &cluster->source,
                          .contact.address = *address,
                          .cluster = cluster,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .wire.fd = -1};
    struct fetching_config config = {cluster->store_events, &peer->contact.traffic,
                                     cluster->config.peer_timeout_ns,
                                     cluster_peer_tiers(&cluster->config), randombytes_random()};
    fetching_init(&peer->fetching, &config, clock_now_ns());
    task_start(&peer->task, loops_next(&cluster->loops), fetcher_run, free_peer);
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
        if (count < most && now_ns >= peer_of(contact)->fetching.excluded_from_ns)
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

bool owners_remove(struct peer *peer)
{
    struct cluster *cluster = peer->cluster;
    pthread_mutex_lock(&cluster->lock);
    bool unused = peer->queries == 0;
    if (unused) {
        TAILQ_REMOVE(&cluster->owners, &peer->contact, link);
        task_end(&peer->task);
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
    TAILQ_FOREACH (contact, &cluster->owners, link)
        task_wake(&peer_of(contact)->task);
    while (cluster->owner_count > 0 &&
           thread_wait_until(&cluster->owners_emptied, &cluster->lock, deadline_ns))
        continue;
    bool stopped = cluster->owner_count == 0;
    pthread_mutex_unlock(&cluster->lock);
    return stopped;
}
