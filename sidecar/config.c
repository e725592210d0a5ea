#include "sidecar/config.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/net/http.h"
#include "base/options.h"
#include "base/thread.h"
#include "base/units.h"
#include "shmipc/endpoint.h"
#include "sidecar/doctor/doctor.h"
#include "sidecar/store/store.h"

#define MAX_DEFAULT_COPY_THREADS 8

static mode_t read_mode(const struct program *program, const char *text)
{
    char *end;
    unsigned long mode = strtoul(text, &end, 8);
    if (*end || mode > 0777 || (mode & 0600) != 0600)
        options_refuse(program,
                       "--socket-mode '%s' is not an octal mode that lets the owner read and "
                       "write; write it like 0660",
                       text);
    return (mode_t)mode;
}

static int check_ssd(const struct ssd_config *ssd, struct error *error)
{
    unsigned count = ssd->directories.count;
    if (count > 0 && ssd->bytes == 0)
        return FAIL(error, EINVAL, "--ssd-dir needs --ssd-size, such as --ssd-size 500GiB");
    if (count == 0 && ssd->bytes > 0)
        return FAIL(error, EINVAL, "--ssd-size needs --ssd-dir, the folder for the ring");
    if (ssd->bytes < count * MIN_SSD_RING_BYTES)
        return FAIL(error, EINVAL, "--ssd-size is too small for %u folders; each needs 2MiB",
                    count);
    return 0;
}

void config_read(struct config *config, int argc, char **argv)
{
    const char *socket_mode = "";
    /* Their items live until exit. */
    static struct option_list tenants, tenant_ttls, tenant_ssds, tenant_keeps;
    uint64_t ttl_ns = 0;
    struct units_text pool_size = units_format_size(DEFAULT_POOL_BYTES);
    struct cluster_config *cluster = &config->cluster;
    const struct option_spec options[] = {
        {"socket", OPTION_TEXT, &config->tenants.sockets[DEFAULT_TENANT], "PATH", NULL,
         "The Unix socket. Default: /run/kvring/kvring.sock, or /tmp/kvring-UID/kvring.sock for a "
         "user who may not write there."},
        {"socket-mode", OPTION_TEXT, &socket_mode, "MODE", "0660",
         "The permissions of each tenant's socket. Whoever can write to one is that tenant."},
        {"tenant", OPTION_LIST, &tenants, "NAME=PATH[:QUOTA]", NULL,
         "Another socket, with namespaces of its own and perhaps so much RAM to itself. Repeat it, "
         "or use commas."},
        {"tenant-ssd", OPTION_LIST, &tenant_ssds, "NAME=SIZE", NULL,
         "So much of --ssd-size is that tenant's alone. Repeat it, or use commas."},
        {"tenant-ttl", OPTION_LIST, &tenant_ttls, "NAME=TIME", NULL,
         "How long that tenant's blocks live at most. Repeat it, or use commas."},
        {"tenant-keep", OPTION_LIST, &tenant_keeps, "NAME=SIZE", NULL,
         "The most RAM that this tenant's hints may keep. Default: a quarter of its RAM, or none "
         "if it shares that with another tenant. Repeat it, or use commas."},
        {"ttl", OPTION_DURATION, &ttl_ns, "TIME", NULL,
         "How long any block lives at most, from its save. Default: until it is evicted.",
         MILLISECOND},
        {"erasure-log", OPTION_TEXT, &config->erasure_log, "PATH", NULL,
         "The file that remembers erasures for disks that are away. Default: the admin socket's "
         "path with " ERASURE_LOG_SUFFIX "."},
        {"admin-socket", OPTION_TEXT, &config->admin_socket, "PATH", NULL,
         "For commands that show or change everything; only kvringd's user may use it. "
         "Default: " ENDPOINT_SYSTEM_ADMIN
         " for the default socket, else the socket's path with " ENDPOINT_ADMIN_SUFFIX "."},
        HTTP_OPTION(config->admin.http),
        {"pool-size", OPTION_SIZE, &config->pool.bytes, "SIZE", pool_size.text,
         "RAM for blocks. Bookkeeping comes on top.", PAGE_BYTES, MAX_POOL_BYTES},
        {"pool-file", OPTION_TEXT, &config->pool.file, "PATH", NULL,
         "Keep the pool in this file on tmpfs or hugetlbfs, so that it outlives the process."},
        {"ssd-dir", OPTION_LIST, &config->ssd.directories, "DIR", NULL,
         "Keep a ring of blocks in this folder. Repeat it, or use commas, for several disks."},
        {"ssd-size", OPTION_SIZE, &config->ssd.bytes, "SIZE", NULL,
         "The most disk space to use, shared equally among the folders.", MIN_SSD_RING_BYTES},
        {"ssd-write", OPTION_CHOICE, &config->writes.mode, WRITE_MODE_NAMES, "auto",
         "When a block goes to the SSD. auto is on-evict with a --pool-file, and at-once without."},
        {"ssd-daily-writes", OPTION_SIZE, &config->writes.daily_bytes, "SIZE", NULL,
         "The most to write to all disks in a day, spent on the most valuable blocks. Default: no "
         "limit.",
         MIB},
        {"ssd-io", OPTION_CHOICE, &config->ssd.io, SSD_IO_NAMES, "auto",
         "auto takes io_uring where it is allowed, and threads elsewhere."},
        {"ssd-direct", OPTION_SWITCH, &config->ssd.direct, NULL, "on",
         "Use O_DIRECT where it works."},
        {"ssd-timeout", OPTION_DURATION, &config->ssd.timeout_ns, "TIME", "30s",
         "A ring whose I/O takes longer is down, and is tried again after as long.", MILLISECOND},
        {"meta", OPTION_TEXT, &cluster->meta, "URL", NULL,
         "Share blocks with other hosts through this directory: kvring://HOST:PORT, or a URL of "
         "Valkey or Redis, with or without TLS and Sentinel."},
        {"meta-password-file", OPTION_TEXT, &cluster->meta_password_file, "PATH", NULL,
         "The password of Valkey or Redis, so that it need not stand in the URL."},
        {"meta-tls-ca", OPTION_TEXT, &cluster->meta_tls.authority, "PATH", NULL,
         "The authorities that sign the certificate of Valkey or Redis, if not the system's."},
        {"meta-tls-cert", OPTION_TEXT, &cluster->meta_tls.certificate, "PATH", NULL,
         "The certificate to show to Valkey or Redis, if it asks for one."},
        {"meta-tls-key", OPTION_TEXT, &cluster->meta_tls.key, "PATH", NULL,
         "The private key of --meta-tls-cert."},
        {"listen", OPTION_TEXT, &cluster->listen, "HOST:PORT", NULL,
         "Serve peers here. Without it, this host still fetches, but shares nothing."},
        {"advertise", OPTION_TEXT, &cluster->advertise, "HOST[:PORT]", NULL,
         "What peers should dial, if not the address of --listen."},
        CREDENTIALS_OPTIONS(cluster->credentials),
        {"allow-no-secret", OPTION_SWITCH, &cluster->allow_no_secret, NULL, "off",
         "Listen beyond loopback without a secret. Whoever can connect can read the cache."},
        {"nics", OPTION_LIST, &cluster->nics.names, "auto|none|NAME[:PORT],...", "auto",
         "The RDMA cards to use. auto takes all that are up, and none leaves only TCP."},
        {"nic-region-size", OPTION_SIZE, &cluster->nics.region_bytes, "SIZE", NULL,
         "The most to register with a card as one region, if it takes less than it says.",
         PAGE_BYTES},
        {"nic-traffic-class", OPTION_COUNT, &cluster->nics.traffic_class, "N", "0",
         "The traffic class of RoCE packets: four times the DSCP, plus the ECN bits.", 0, 255},
        {"nic-service-level", OPTION_COUNT, &cluster->nics.service_level, "N", "0",
         "The service level of RDMA packets.", 0, 15},
        {"nic-gid-index", OPTION_TEXT, &cluster->nics.gid_index, "N", NULL,
         "The entry of each card's GID table to use, if not the best one."},
        {"nic-partition-key", OPTION_TEXT, &cluster->nics.partition_key, "KEY", NULL,
         "The partition key, such as 0x8001, if not each card's first."},
        {"peer-streams", OPTION_COUNT, &cluster->peer_streams, "N", "4",
         "The most TCP connections that carry blocks from one peer.", 1, 16},
        {"peer-threads", OPTION_COUNT, &cluster->peer_threads, "N", "0",
         "Threads that move bytes to and from all peers. 0 takes a number that suits the host.", 0,
         64},
        {"peer-tiers", OPTION_CHOICE, &cluster->peer_tiers, PEER_TIER_NAMES, "all",
         "Which of its peers' tiers this host fetches from."},
        {"meta-timeout", OPTION_DURATION, &cluster->meta_timeout_ns, "TIME", "100ms",
         "The longest that a lookup waits for an answer of the directory.", MILLISECOND, MINUTE},
        {"epoch-timeout", OPTION_DURATION, &cluster->epoch_timeout_ns, "TIME", "5s",
         "How long the directory keeps naming this host after its last heartbeat.",
         100 * MILLISECOND, 10 * MINUTE},
        {"erasure-wait", OPTION_DURATION, &cluster->erasure_wait_ns, "TIME", "2s",
         "How long a start waits for the directory to tell of erasures, before it serves what it "
         "had stored."},
        {"peer-timeout", OPTION_DURATION, &cluster->peer_timeout_ns, "TIME", "2s",
         "A peer that is silent for so long is down. Plans go round it after an eighth of that.",
         MILLISECOND, MINUTE},
        {"pin-timeout", OPTION_DURATION, &cluster->pin_timeout_ns, "TIME", "10s",
         "How long a peer may take to read the blocks that it was granted.", MILLISECOND,
         10 * MINUTE},
        {"huge-pages", OPTION_SWITCH, &config->pool.huge_pages, NULL, "on",
         "Put the pool on reserved huge pages, or else on transparent ones."},
        {"lock-memory", OPTION_SWITCH, &config->pool.lock, NULL, "on",
         "Lock the pool so that it is never swapped out."},
        {"eviction", OPTION_CHOICE, &config->eviction, EVICTION_NAMES, DEFAULT_EVICTION,
         "Which block leaves a full pool. reuse learns from the traffic which ones come back."},
        {"estimate", OPTION_SWITCH, &config->admin.estimates, NULL, "on",
         "Keep an estimate of the hit ratio with other sizes of RAM and SSD, for ipcctl estimate."},
        {"copy-threads", OPTION_COUNT, &config->copy_threads, "N", "0",
         "Threads that copy host memory. 0 takes half the processors, up to 8.", 0,
         MAX_COPY_THREADS},
        {"copy-timeout", OPTION_DURATION, &config->admin.copy_timeout_ns, "TIME", "30s",
         "The health check fails while a client's copies have not moved for so long.", MILLISECOND},
        {"stuck-timeout", OPTION_DURATION, &config->admin.stuck_timeout_ns, "TIME", "1m",
         "Exit, to be restarted, once the health check has failed for so long.", 10 * MILLISECOND},
        {"gpu-copy", OPTION_CHOICE, &config->gpu.method, GPU_COPY_NAMES, "auto",
         "How to copy GPU memory. auto times the methods on each layout, and takes the fastest."},
        {"gpu-timeout", OPTION_DURATION, &config->gpu.timeout_ns, "TIME", "30s",
         "Exit, to be restarted, if a part of a GPU copy, a timing or an unmapping takes longer.",
         MILLISECOND},
        {"poll-time", OPTION_DURATION, &config->poll_ns, "TIME", "100us",
         "The longest that the control thread polls before it sleeps.", 0, SECOND},
        {"lease-timeout", OPTION_DURATION, &config->lease_timeout_ns, "TIME", "30s",
         "How long an unused lease pins its blocks.", MILLISECOND},
        {"shard-timeout", OPTION_DURATION, &config->shard_timeout_ns, "TIME", "30s",
         "How long a block waits for its missing shards.", MILLISECOND},
        LOG_OPTIONS(config->log),
        {"doctor", OPTION_SWITCH, &config->doctor, NULL, "off",
         "Do not serve: try what these options need of the host, and print the fixes."},
        {0},
    };
    const struct program program = {
        .name = "kvringd",
        .usage = "[OPTION]...\nThe kvring sidecar: keeps LLM engines' KV blocks, one per host.",
        .options = options,
    };
    options_parse(&program, argc, argv);
    log_configure(config->log);
    options_warn_of_unknown_variables(&program);
    if (config->doctor) {
        doctor_ask_running(config->tenants.sockets[DEFAULT_TENANT], config->admin_socket);
        doctor_fill_in(&config->pool, options_was_given(&program, &config->pool.bytes),
                       &config->ssd);
    }
    struct error error;
    if (tenants_read(&config->tenants, &tenants, config->pool.bytes, &error) != 0)
        options_refuse(&program, "%s", error.text);
    if (check_ssd(&config->ssd, &config->refusal) != 0 && !config->doctor)
        options_refuse(&program, "%s", config->refusal.text);
    config->ttl_ms = config->ssd.ttl_ms = (int64_t)(ttl_ns / MILLISECOND);
    if (tenants_read_ttls(&config->tenants, &tenant_ttls, config->ttl_ms, &error) != 0 ||
        tenants_read_keep_budgets(&config->tenants, &tenant_keeps, config->pool.bytes, &error) !=
            0 ||
        tenants_read_ssd_shares(&config->tenants, &tenant_ssds, config->ssd.bytes,
                                config->ssd.directories.count * MIN_SSD_RING_BYTES, &error) != 0)
        options_refuse(&program, "%s", error.text);
    config->ssd.tenants = config->tenants.all;
    config->ssd.tenant_count = config->tenants.count;
    if (cluster->listen && !cluster->meta)
        options_refuse(&program, "--listen needs --meta, through which peers find this host");
    const struct tls_files *meta_tls = &cluster->meta_tls;
    if ((meta_tls->authority || meta_tls->certificate || meta_tls->key) && !cluster->meta)
        options_refuse(&program, "the --meta-tls flags need --meta");
    if (cluster->advertise && !cluster->listen)
        options_refuse(&program, "--advertise needs --listen");
    if (config->writes.mode == WRITE_AUTO)
        config->writes.mode = config->pool.file ? WRITE_ON_EVICT : WRITE_AT_ONCE;
    config->admin.eviction = config->eviction;
    config->socket_mode = read_mode(&program, socket_mode);
    if (config->copy_threads == 0)
        config->copy_threads = MIN(MAX(thread_cpu_count() / 2, 1), MAX_DEFAULT_COPY_THREADS);
    config->admin.settings = settings_describe(options);
}
