/* The parts of a running sidecar. main.c starts and stops them; each says who may use it. */
#pragma once

#include "sidecar/admin/web.h"
#include "sidecar/config.h"
#include "sidecar/copy/host.h"
#include "sidecar/pool/pool.h"
#include "sidecar/server/connection.h"
#include "sidecar/server/control.h"
#include "sidecar/server/listener.h"
#include "sidecar/ssd/ssd.h"

struct sidecar {
    struct control control;
    struct config config;
    uint64_t boot_id;
    int64_t started_ns;
    int process_fd;
    struct listeners listeners;
    struct pool pool;
    struct ssd ssd;
    struct cluster *cluster; /* NULL on a host that is alone */
    struct store *store;
    struct host_copier host_copier;
    struct gpus *gpus;
    struct connections connections;
    struct web web;
};
