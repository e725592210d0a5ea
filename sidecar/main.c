/* kvringd: starts the parts in order, accepts connections until a signal, and stops them again. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/service.h"
#include "base/version.h"
#include "sidecar/admin/admin.h"
#include "sidecar/config.h"
#include "sidecar/doctor/doctor.h"

#define STOP_TIMEOUT_NS (10 * SECOND)
#define FLUSH_TIMEOUT_NS (5 * SECOND)

struct sidecar {
    struct server server;
    struct config config;
    struct pool pool;
    struct ssd ssd;
    struct eraser eraser;
    struct cluster *cluster; /* NULL on a host that is alone */
    struct store *store;
    struct host_copier host_copier;
    struct feeds feeds;
    struct admin admin;
};

/* The parts cannot be taken down under bytes that still move; the end of the process ends them. */
__attribute__((noreturn)) static void abandon(const char *what)
{
    log_error("%s did not end within %.0f s", what, clock_seconds(STOP_TIMEOUT_NS));
    log_stop_writer();
    _exit(EXIT_FAILURE);
}

static void accept_until_signal(struct sidecar *sidecar, int signal_fd)
{
    struct listeners *listeners = &sidecar->server.listeners;
    struct pollfd watches[COUNT_OF(listeners->all) + 1];
    for (uint32_t i = 0; i <= listeners->count; i++)
        watches[i] =
            (struct pollfd){i < listeners->count ? listeners->all[i].fd : signal_fd, POLLIN};
    struct health_watch watch = health_start_watch(&sidecar->admin);
    while (!watches[listeners->count].revents) {
        int ready = poll(watches, listeners->count + 1, clock_poll_ms(watch.due_ns));
        for (uint32_t i = 0; ready > 0 && i < listeners->count; i++) {
            if (watches[i].revents)
                connections_accept(&sidecar->server, &listeners->all[i]);
        }
        if (clock_now_ns() >= watch.due_ns)
            health_keep_watch(&sidecar->admin, &watch);
    }
}

static int serve(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    int code = listeners_open(&sidecar->server.listeners, sidecar->config.socket_mode, error);
    if (code != 0)
        return code;
    web_set_phase(&sidecar->admin.web, PHASE_SERVING);
    log_info("kvringd " KVRING_VERSION " serves %s; %u copy thread(s) use %s",
             sidecar->server.listeners.all[DEFAULT_TENANT].path, sidecar->host_copier.thread_count,
             sidecar->host_copier.method.name);
    service_notify("READY=1");
    accept_until_signal(sidecar, signal_fd);
    log_info("stopping");
    service_notify("STOPPING=1");
    web_set_phase(&sidecar->admin.web, PHASE_STOPPING);
    listeners_stop(&sidecar->server.listeners);
    if (!connections_close_all(&sidecar->server.connections, clock_now_ns() + STOP_TIMEOUT_NS))
        abandon("a copy, an unmapping or a command");
    return 0;
}

static int run_cluster(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    struct event_queue *events = &sidecar->server.control.events;
    sidecar->server.connections.era = sidecar->eraser.list.count;
    int code = eraser_start(&sidecar->eraser, sidecar->store, events, error);
    if (code == 0)
        code = cluster_start(sidecar->cluster, &sidecar->pool, sidecar->store, events,
                             &sidecar->eraser, error);
    if (code == 0)
        code = serve(sidecar, signal_fd, error);
    if (!cluster_stop(sidecar->cluster, clock_now_ns() + STOP_TIMEOUT_NS))
        abandon("a call to the directory or a peer");
    if (!eraser_stop(&sidecar->eraser, clock_now_ns() + STOP_TIMEOUT_NS))
        abandon("an erasure");
    return code;
}

static void take_tier_away(struct admin *admin, void *unused)
{
    (void)unused;
    store_forget_tier(admin->store);
}

/* The SSD rings answer to the control thread, so they stop before it does. */
static void stop_ssd(struct sidecar *sidecar)
{
    struct error error;
    if (action_flush_while_it_moves(&sidecar->admin, FLUSH_TIMEOUT_NS, &error) != 0)
        log_warning("stopping all the same: %s", error.text);
    if (admin_task_run(&sidecar->admin, take_tier_away, NULL, &error) != 0 ||
        !ssd_stop(&sidecar->ssd, clock_now_ns() + STOP_TIMEOUT_NS))
        abandon("disk I/O");
}

static void count_checksums(struct admin *admin, void *count)
{
    *(uint64_t *)count = store_stats(admin->store).pending_checksums;
}

/* Saves have ended, so this goes on for as long as the count falls. */
static void finish_checksums(struct sidecar *sidecar)
{
    struct error error;
    uint64_t left, least = UINT64_MAX;
    for (int64_t deadline_ns = NEVER;
         clock_now_ns() < deadline_ns &&
         admin_task_run(&sidecar->admin, count_checksums, &left, &error) == 0 && left > 0;
         clock_sleep(MILLISECOND)) {
        deadline_ns = left < least ? clock_now_ns() + FLUSH_TIMEOUT_NS : deadline_ns;
        least = MIN(least, left);
    }
}

static void stop_page_worker(struct sidecar *sidecar)
{
    if (!pool_stop_worker(&sidecar->pool, clock_now_ns() + STOP_TIMEOUT_NS))
        abandon("a checksum");
}

static int run_threads(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    const struct config *config = &sidecar->config;
    sidecar->admin.store = sidecar->store;
    sidecar->admin.cluster = sidecar->cluster;
    int code = control_start(&sidecar->server.control, sidecar->store, sidecar->admin.estimator,
                             (int64_t)config->poll_ns, error);
    if (code == 0) {
        code = host_copier_start(&sidecar->host_copier, sidecar->pool.pages,
                                 pool_bytes(&sidecar->pool), (unsigned)config->copy_threads, error);
        if (code == 0 && !(sidecar->server.gpus = gpus_create(&config->gpu, &sidecar->pool)))
            code = FAIL_MEMORY(error);
        if (code == 0) {
            code = run_cluster(sidecar, signal_fd, error);
            if (!gpus_stop(sidecar->server.gpus, STOP_TIMEOUT_NS))
                abandon("a call to the GPU driver");
        }
        host_copier_stop(&sidecar->host_copier);
        finish_checksums(sidecar);
        stop_ssd(sidecar);
    }
    stop_page_worker(sidecar);
    if (!control_stop(&sidecar->server.control, STOP_TIMEOUT_NS))
        abandon("the control thread");
    return code;
}

static int run_estimator(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    const struct config *config = &sidecar->config;
    struct original original = {
        .pool_bytes = pool_bytes(&sidecar->pool),
        .ssd_bytes = config->ssd.bytes,
        .eviction = config->eviction,
        .write_mode = config->writes.mode,
        .tenants = config->tenants.all,
        .tenant_count = config->tenants.count,
    };
    int code =
        config->admin.estimates ? estimator_start(&sidecar->admin.estimator, &original, error) : 0;
    if (code == 0)
        code = run_threads(sidecar, signal_fd, error);
    if (!estimator_stop(sidecar->admin.estimator, STOP_TIMEOUT_NS))
        abandon("the estimate thread");
    return code;
}

/* -EINTR if a signal asks for a stop first. The pool file is whole after any slice. */
static int restore(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    int code;
    while ((code = store_restore(sidecar->store)) == -EAGAIN) {
        if (poll(&(struct pollfd){signal_fd, POLLIN}, 1, 0) > 0) {
            log_info("stopping");
            return -EINTR;
        }
    }
    if (code != 0)
        return FAIL_MEMORY(error);
    struct store_stats stats = store_stats(sidecar->store);
    if (sidecar->config.pool.file)
        log_info("%s: found %" PRIu64 " blocks and %" PRIu64
                 " damaged ones, %.2f s after the start; %" PRIu64 " have no checksum yet",
                 sidecar->config.pool.file, stats.restored_blocks, stats.damaged_blocks,
                 clock_seconds(clock_now_ns() - sidecar->admin.started_ns), stats.unchecked_blocks);
    return 0;
}

/* Before the control thread starts. */
static struct cluster_storage storage_of(const struct sidecar *sidecar)
{
    struct cluster_storage storage = {
        .has_blocks = store_stats(sidecar->store).restored_blocks > 0,
        .is_lasting = sidecar->config.pool.file || sidecar->ssd.ring_count > 0,
    };
    for (uint32_t i = 0; i < sidecar->ssd.ring_count; i++)
        storage.has_blocks |= !sidecar->ssd.rings[i]->file.is_new;
    return storage;
}

/* What decides which blocks of a pool file are kept. */
static struct store_config store_rules(struct sidecar *sidecar)
{
    struct store_config config = {
        .tenants = sidecar->config.tenants.all,
        .tenant_count = sidecar->config.tenants.count,
        .eviction = sidecar->config.eviction,
        .writes = sidecar->config.writes,
        .lease_timeout_ns = (int64_t)sidecar->config.lease_timeout_ns,
        .shard_timeout_ns = (int64_t)sidecar->config.shard_timeout_ns,
        .date_ms = clock_date_ms(),
        .ttl_ms = sidecar->config.ttl_ms,
        .erasures = &sidecar->eraser.list,
    };
    randombytes_buf(&config.seed, sizeof config.seed);
    return config;
}

static int run_store(struct sidecar *sidecar, struct page_worker *worker, int signal_fd,
                     struct error *error)
{
    struct store_config config = store_rules(sidecar);
    config.table = sidecar->pool.table;
    config.pages = sidecar->pool.pages;
    config.learnt = sidecar->pool.learnt;
    config.page_count = sidecar->pool.page_count;
    config.zone_count = sidecar->pool.zone_count;
    config.damaged_blocks = sidecar->pool.damaged_blocks;
    config.sources[0] = sidecar->ssd.ring_count ? &sidecar->ssd.source : NULL;
    config.sources[1] = cluster_source(sidecar->cluster);
    config.tier = sidecar->ssd.ring_count ? &sidecar->ssd.tier : NULL;
    config.cluster = cluster_hooks(sidecar->cluster);
    config.worker = worker;
    config.notice = pool_log_notice;
    sidecar->ssd.store = sidecar->store = store_create(&config);
    sidecar->ssd.store_events = &sidecar->server.control.events;
    if (!sidecar->store)
        return FAIL_MEMORY(error);
    pool_connect_worker(&sidecar->pool, sidecar->store, &sidecar->server.control.events);
    int code = restore(sidecar, signal_fd, error);
    cluster_note_storage(sidecar->cluster, storage_of(sidecar));
    if (code == 0)
        code = run_estimator(sidecar, signal_fd, error);
    store_destroy(sidecar->store);
    return code == -EINTR ? 0 : code;
}

static void note_ssd_change(void *context, const struct block_name *name)
{
    struct sidecar *sidecar = context;
    cluster_note_change(sidecar->cluster, name);
    feeds_note_ssd_change(&sidecar->feeds, name);
}

/* No file but the sockets' locks is created or changed until both checks have passed. */
static int run_tiers(struct sidecar *sidecar, int signal_fd, struct error *error)
{
    int code = pool_check(&sidecar->config.pool, error);
    if (code == 0)
        code = ssd_check(&sidecar->ssd, &sidecar->config.ssd, &sidecar->eraser.list, error);
    if (code != 0)
        return code;
    struct store_config rules = store_rules(sidecar);
    struct pool_config pool = sidecar->config.pool;
    struct page_worker *worker = NULL;
    pool.store = &rules;
    code = pool_open(&sidecar->pool, &pool, error);
    if (code == 0) {
        code = ssd_open(&sidecar->ssd, &sidecar->config.ssd, &sidecar->pool, &sidecar->eraser.list,
                        (struct ssd_watcher){note_ssd_change, sidecar}, error);
        if (code == 0)
            code = pool_start_worker(&sidecar->pool, &worker, error);
        if (code == 0)
            code = run_store(sidecar, worker, signal_fd, error);
        stop_page_worker(sidecar);
        if (!ssd_stop(&sidecar->ssd, clock_now_ns() + STOP_TIMEOUT_NS))
            abandon("disk I/O");
        ssd_close(&sidecar->ssd);
    }
    pool_close(&sidecar->pool);
    return code;
}

static void connect_parts(struct sidecar *sidecar)
{
    struct server *server = &sidecar->server;
    randombytes_buf(&server->boot_id, sizeof server->boot_id);
    server->process_fd = fd_of_this_process();
    server->tenants = &sidecar->config.tenants;
    server->pool = &sidecar->pool;
    server->host_copier = &sidecar->host_copier;
    server->commands = (struct command_handler){admin_answer, &sidecar->admin};
    pthread_mutex_init(&sidecar->feeds.lock, NULL);
    connections_init(&server->connections);
    sidecar->eraser.targets[0] = &server->connections.erase_target;
    sidecar->eraser.targets[1] = &sidecar->ssd.erase_target;
    /* Overwritten last: until the rings are, a read that fails can bring erased bytes here. */
    sidecar->eraser.targets[2] = &sidecar->pool.erase_target;
    sidecar->admin = (struct admin){.config = sidecar->config.admin,
                                    .started_ns = clock_now_ns(),
                                    .server = server,
                                    .pool = &sidecar->pool,
                                    .eraser = &sidecar->eraser,
                                    .ssd = &sidecar->ssd,
                                    .feeds = &sidecar->feeds};
}

static int open_eraser(struct sidecar *sidecar, struct error *error)
{
    const struct listeners *listeners = &sidecar->server.listeners;
    return eraser_open(&sidecar->eraser, sidecar->config.erasure_log,
                       listeners->all[listeners->count - 1].path, error);
}

static int run(struct sidecar *sidecar, struct error *error)
{
    int signal_fd = service_prepare(error);
    if (signal_fd < 0)
        return signal_fd;
    connect_parts(sidecar);
    int code = listeners_claim(&sidecar->server.listeners, &sidecar->config.tenants,
                               sidecar->config.admin_socket, error);
    if (code == 0)
        code = open_eraser(sidecar, error);
    if (code == 0)
        code = web_open(&sidecar->admin, error);
    if (code == 0)
        code = cluster_open(&sidecar->cluster, &sidecar->config.cluster, sidecar->server.boot_id,
                            error);
    if (code == 0)
        code = run_tiers(sidecar, signal_fd, error);
    cluster_close(sidecar->cluster);
    eraser_close(&sidecar->eraser);
    http_close(&sidecar->admin.web.http);
    listeners_close(&sidecar->server.listeners);
    return code;
}

static int run_doctor(const struct config *config)
{
    return doctor_run(&(struct doctor_config){
        .socket = config->tenants.sockets[DEFAULT_TENANT],
        .admin_socket = config->admin_socket,
        .erasure_log = config->erasure_log,
        .http = config->admin.http,
        .refusal = config->refusal.text,
        .tenants = &config->tenants,
        .cluster = &config->cluster,
        .pool = config->pool,
        .ssd = config->ssd,
        .nics = config->cluster.nics,
        .log = config->log,
    });
}

int main(int argc, char **argv)
{
    static struct sidecar sidecar;
    config_read(&sidecar.config, argc, argv);
    if (sidecar.config.doctor)
        return run_doctor(&sidecar.config);
    log_start_writer();
    struct error error;
    int code = run(&sidecar, &error);
    if (code != 0)
        log_error("%s", error.text);
    log_stop_writer();
    return code ? EXIT_FAILURE : EXIT_SUCCESS;
}
