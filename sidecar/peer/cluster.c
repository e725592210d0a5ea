#include "sidecar/peer/cluster.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/thread.h"
#include "sidecar/peer/owners.h"

#define CPUS_PER_THREAD 4
#define MIN_THREADS 2
#define MAX_THREADS 8

void cluster_note_change(void *context, const struct block_name *name)
{
    struct cluster *cluster = context;
    if (cluster)
        membership_note_change(cluster->membership, name);
}

static void note_change(struct cluster_hooks *hooks, const struct block_name *name)
{
    cluster_note_change(CONTAINER_OF(hooks, struct cluster, hooks), name);
}

static void locate(struct source *source, struct source_query *query)
{
    membership_locate(CONTAINER_OF(source, struct cluster, source)->membership, query);
}

static bool is_reachable(struct source *source)
{
    return membership_can_locate(CONTAINER_OF(source, struct cluster, source)->membership);
}

struct membership *cluster_membership(struct cluster *cluster)
{
    return cluster->membership;
}

struct source *cluster_source(struct cluster *cluster)
{
    return cluster ? &cluster->source : NULL;
}

struct cluster_hooks *cluster_hooks(struct cluster *cluster)
{
    return cluster ? &cluster->hooks : NULL;
}

/* The two directions together leave a fifth of the descriptors to the engines and the disks. */
static uint32_t choose_max_sockets(void)
{
    struct rlimit limit = {1024};
    getrlimit(RLIMIT_NOFILE, &limit);
    return (uint32_t)MIN(limit.rlim_cur / 5 * 2, (rlim_t)2 * MAX_PEERS * (1 + MAX_STREAMS));
}

static uint32_t choose_threads(const struct cluster_config *config)
{
    if (config->peer_threads)
        return (uint32_t)config->peer_threads;
    unsigned cpus = thread_cpu_count();
    return MIN(MAX(cpus / CPUS_PER_THREAD, MIN(cpus, MIN_THREADS)), MAX_THREADS);
}

static int open_port(struct cluster *cluster, struct error *error)
{
    struct net_server_config config = {
        .listen = cluster->config.listen,
        .credentials = &cluster->credentials,
        .allow_no_secret = cluster->config.allow_no_secret,
        .service = SERVICE_PEER,
        .max_connections = cluster->max_sockets,
        .adopt = arrival_adopt,
        .context = cluster,
    };
    int code = net_server_open(&cluster->server, &config, error);
    return code ? code : membership_set_port(cluster->membership, &cluster->server.bound, error);
}

static int open_parts(struct cluster *cluster, struct error *error)
{
    const struct cluster_config *config = &cluster->config;
    struct membership_config membership = {config, &cluster->credentials, &cluster->known_owners};
    int code = credentials_open(&cluster->credentials, &config->credentials, error);
    if (code != 0 || (code = membership_open(&cluster->membership, &membership, error)) != 0)
        return code;
    code = (cluster->credentials.refuses_rdma ? nics_open_without_rdma
                                              : nics_open)(&cluster->nics, &config->nics, error);
    if (code != 0)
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
        .locate = locate,
        .read = fetcher_read,
        .cancel = source_mark_cancelled,
        .estimate = source_measured_speed,
        .is_reachable = is_reachable,
        .forget = owners_forget,
    };
    cluster->known_owners = owners_interface;
    cluster->hooks =
        (struct cluster_hooks){note_change, requester_read_answered, serving_free_read};
    cluster->config = *config;
    cluster->boot_id = boot_id;
    cluster->max_sockets = choose_max_sockets();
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
    cluster->pages = pool->pages;
    cluster->store = store;
    cluster->store_events = store_events;
    if (nics_count(cluster->nics) > 0)
        pool_mark_devices(pool, true);
    int code = nics_start(cluster->nics, pool, error);
    if (code != 0 ||
        (code = loops_start(&cluster->loops, choose_threads(&cluster->config), error)) != 0 ||
        (code = membership_start(cluster->membership, store, store_events, eraser, error)) != 0)
        return code;
    if (!cluster->config.listen) {
        log_info("without --listen this host fetches from peers, and shares nothing");
        return 0;
    }
    log_info("peers are served on %s", address_join(&cluster->server.bound).text);
    code = net_server_start(&cluster->server, error);
    return code ? code : membership_start_publishing(cluster->membership, error);
}

/* The directory hears first, so that peers stop coming. */
bool cluster_stop(struct cluster *cluster, int64_t deadline_ns)
{
    if (!cluster)
        return true;
    cluster->stopping = true;
    bool stopped = membership_stop(cluster->membership, deadline_ns);
    stopped &= !cluster->config.listen || net_server_close(&cluster->server, deadline_ns);
    if (!stopped || !owners_stop(cluster, deadline_ns) || !loops_stop(&cluster->loops, deadline_ns))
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
    loops_free(&cluster->loops);
    membership_close(cluster->membership);
    credentials_close(&cluster->credentials);
    free(cluster);
}

int cluster_flush(struct cluster *cluster, int64_t deadline_ns, struct error *error)
{
    return cluster ? membership_flush(cluster->membership, deadline_ns, error) : 0;
}
