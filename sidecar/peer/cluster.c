#include "sidecar/peer/cluster.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/peer/owners.h"

#define FIRST_PAUSE_NS (50 * MILLISECOND)
#define LONGEST_PAUSE_NS (2 * SECOND)

int64_t back_off(int64_t *pause_ns)
{
    *pause_ns = MIN(MAX(2 * *pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS);
    return *pause_ns - randombytes_uniform((uint32_t)(*pause_ns / 2));
}

void cluster_note_change(void *context, const struct block_name *name)
{
    struct cluster *cluster = context;
    if (!cluster || !cluster->config.listen)
        return;
    struct event_queue *events = &cluster->publisher.base.events;
    dirty_mark(&cluster->publisher.dirty, name);
    doorbell_wake_sidecar(&events->reader_sleeps, events->event_fd);
}

static void note_change(struct cluster_hooks *hooks, const struct block_name *name)
{
    cluster_note_change(CONTAINER_OF(hooks, struct cluster, hooks), name);
}

struct source *cluster_source(struct cluster *cluster)
{
    return cluster ? &cluster->source : NULL;
}

struct cluster_hooks *cluster_hooks(struct cluster *cluster)
{
    return cluster ? &cluster->hooks : NULL;
}

/* A host alone stands for that host at the port that was bound. */
static int read_advertised(struct cluster *cluster, struct error *error)
{
    const char *text = cluster->config.advertise;
    cluster->advertised = cluster->server.bound;
    if (!text)
        return 0;
    char with_port[2 * ADDRESS_BYTES];
    snprintf(with_port, sizeof with_port, "%s:%u", text, cluster->server.bound.port);
    if (address_split(with_port, &cluster->advertised, error) != 0 &&
        address_split(text, &cluster->advertised, error) != 0)
        return FAIL(error, EINVAL, "--advertise %s", error->text);
    if (address_is_wildcard(&cluster->advertised) || cluster->advertised.port == 0)
        return FAIL(error, EINVAL, "--advertise %.300s is not an address that a peer can dial",
                    text);
    return 0;
}

static int open_port(struct cluster *cluster, struct error *error)
{
    struct net_server_config config = {
        .listen = cluster->config.listen,
        .credentials = &cluster->credentials,
        .allow_no_secret = cluster->config.allow_no_secret,
        .service = SERVICE_PEER,
        .max_connections = MAX_PEERS,
        .serve = peer_server_serve,
        .context = cluster,
    };
    int code = net_server_open(&cluster->server, &config, error);
    if (code == 0 && (code = read_advertised(cluster, error)) == 0 &&
        !dirty_init(&cluster->publisher.dirty))
        code = FAIL_MEMORY(error);
    return code;
}

static int open_parts(struct cluster *cluster, struct error *error)
{
    const struct cluster_config *config = &cluster->config;
    int code = event_queue_open(&cluster->publisher.base.events, error);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        code = event_queue_open(&cluster->directory_clients[i].base.events, error) ? -EMFILE : code;
    if (code != 0 ||
        (code = credentials_open(&cluster->credentials, &config->credentials, error)) != 0 ||
        (code = directory_locate(&cluster->location, config->meta, config->meta_password_file,
                                 &cluster->credentials, error)) != 0 ||
        (code = nics_open(&cluster->nics, &config->nics, error)) != 0)
        return code;
    return config->listen ? open_port(cluster, error) : 0;
}

int cluster_open(struct cluster **opened, const struct cluster_config *config, uint64_t boot_id,
                 struct error *error)
{
    *opened = NULL;
    if (!config->meta)
        return 0;
    struct cluster *cluster = aligned_alloc(alignof(struct cluster), sizeof *cluster);
    if (!cluster)
        return FAIL_MEMORY(error);
    memset(cluster, 0, sizeof *cluster);
    cluster->source = (struct source){
        .is_remote = true,
        .locate = directory_client_locate,
        .read = fetcher_read,
        .cancel = source_mark_cancelled,
        .estimate = source_measured_speed,
        .is_reachable = directory_client_is_reachable,
        .forget = owners_forget,
    };
    cluster->known_owners = owners_interface;
    cluster->hooks =
        (struct cluster_hooks){note_change, peer_server_read_answered, peer_server_read_released};
    cluster->config = *config;
    cluster->boot_id = boot_id;
    cluster->publisher.base.cluster = cluster;
    cluster->publisher.refilling = config->listen != NULL;
    sem_init(&cluster->publisher.done, 0, 0);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        cluster->directory_clients[i].base.cluster = cluster;
    follower_init(&cluster->follower, cluster);
    pthread_mutex_init(&cluster->lock, NULL);
    pthread_cond_init(&cluster->owners_emptied, NULL);
    TAILQ_INIT(&cluster->owners);
    TAILQ_INIT(&cluster->requesters);
    int code = open_parts(cluster, error);
    if (code == 0)
        *opened = cluster;
    else
        cluster_close(cluster);
    return code;
}

int cluster_start(struct cluster *cluster, struct pool *pool, struct store *store,
                  struct event_queue *store_events, struct eraser *eraser, struct error *error)
{
    if (!cluster)
        return 0;
    cluster->eraser = eraser;
    cluster->store = store;
    cluster->store_events = store_events;
    if (nics_count(cluster->nics) > 0)
        pool_mark_devices(pool, true);
    int code = nics_start(cluster->nics, pool, error);
    for (unsigned i = 0; code == 0 && i < DIRECTORY_CLIENTS; i++)
        code = directory_thread_start(&cluster->directory_clients[i].base, "directory",
                                      directory_client_run, error);
    if (code != 0 || (code = follower_start(&cluster->follower, error)) != 0)
        return code;
    if (!cluster->config.listen) {
        log_info("without --listen this host fetches from peers, and shares nothing");
        return 0;
    }
    log_info("peers are served on %s", address_join(&cluster->server.bound).text);
    code = net_server_start(&cluster->server, error);
    return code ? code
                : directory_thread_start(&cluster->publisher.base, "publisher", publisher_run,
                                         error);
}

/* The directory hears first, so that peers stop coming. */
bool cluster_stop(struct cluster *cluster, int64_t deadline_ns)
{
    if (!cluster)
        return true;
    cluster->stopping = true;
    bool stopped = directory_thread_stop(&cluster->publisher.base, deadline_ns);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        stopped &= directory_thread_stop(&cluster->directory_clients[i].base, deadline_ns);
    stopped &= follower_stop(&cluster->follower, deadline_ns);
    stopped &= !cluster->config.listen || net_server_close(&cluster->server, deadline_ns);
    if (!stopped || !owners_stop(cluster, deadline_ns))
        return false;
    nics_close(cluster->nics);
    cluster->nics = NULL;
    return true;
}

void cluster_close(struct cluster *cluster)
{
    if (!cluster)
        return;
    if (cluster->server.config.listen)
        net_server_close(&cluster->server, 0);
    nics_close(cluster->nics);
    event_queue_close(&cluster->publisher.base.events);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        event_queue_close(&cluster->directory_clients[i].base.events);
    dirty_free(&cluster->publisher.dirty);
    follower_free(&cluster->follower);
    credentials_close(&cluster->credentials);
    free(cluster);
}

int cluster_flush(struct cluster *cluster, int64_t deadline_ns, struct error *error)
{
    if (!cluster || !cluster->config.listen)
        return 0;
    const struct publisher *publisher = &cluster->publisher;
    uint64_t marked = publisher->dirty.marked;
    for (int64_t pause_ns = 20 * MICROSECOND;
         !publisher->down &&
         (publisher->dirty.has_gap || publisher->refilling || publisher->settled < marked);
         pause_ns = MIN(pause_ns * 5 / 4, 5 * MILLISECOND)) {
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "the directory has yet to hear of some blocks");
        clock_sleep(pause_ns);
    }
    return 0;
}
