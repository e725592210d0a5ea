/* kvringd's options. Read once at start, then constant. */
#pragma once

#include <sys/types.h>

#include "base/log.h"
#include "sidecar/admin/admin.h"
#include "sidecar/copy/copy.h"
#include "sidecar/peer/peer.h"
#include "sidecar/pool/pool.h"
#include "sidecar/server/server.h"
#include "sidecar/ssd/ssd.h"

struct config {
    struct tenants tenants;
    const char *admin_socket; /* NULL for the default */
    const char *erasure_log;  /* likewise */
    int64_t ttl_ms;
    mode_t socket_mode;
    struct pool_config pool;
    struct ssd_config ssd;
    struct gpu_config gpu;
    struct cluster_config cluster;
    struct admin_config admin;
    unsigned eviction;
    struct write_config writes;
    uint64_t copy_threads;
    uint64_t poll_ns;
    uint64_t lease_timeout_ns;
    uint64_t shard_timeout_ns;
    struct log_config log;
    bool doctor;
    struct error refusal; /* why a start would be refused, which the doctor goes on to say */
};

/* Exits, with the reason, if the command line or the environment is wrong. */
void config_read(struct config *config, int argc, char **argv);
