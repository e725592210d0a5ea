/* `kvringd --doctor`: tries each thing that the options need of the host, and prints the fixes. */
#pragma once

#include "base/log.h"
#include "sidecar/peer/peer.h"
#include "sidecar/pool/pool.h"
#include "sidecar/server/server.h"
#include "sidecar/ssd/ssd.h"

/* The options that it checks. A socket that is NULL has its default path. */
struct doctor_config {
    const char *socket, *admin_socket, *erasure_log, *http;
    const char *refusal; /* of the options themselves; may be empty */
    const struct tenants *tenants;
    const struct cluster_config *cluster;
    bool has_running_sidecar;
    struct pool_config pool;
    struct ssd_config ssd;
    struct nic_config nics;
    struct log_config log;
};

/* All three are for the main thread, in this order, before any other starts. */
void doctor_ask_running(const char *socket, const char *admin_socket);

/* Where the options are silent, those of a running sidecar are what is tried. */
void doctor_fill_in(struct pool_config *pool, bool has_pool_size, struct ssd_config *ssd);

/* Returns the exit status. */
int doctor_run(const struct doctor_config *config);
