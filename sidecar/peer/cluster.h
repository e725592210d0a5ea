/*
 * This host's part in a cluster, which the store reads as a source. A thread publishes
 * what the host holds, others follow the erasures and put lookups to the directory, and a fixed
 * number serve every peer's connections. The main thread opens, starts, stops and closes it.
 */
#pragma once

#include <jansson.h>

#include "meta/directory.h"
#include "shmipc/event_queue.h"
#include "sidecar/erase/erase.h"
#include "sidecar/peer/link.h"
#include "sidecar/store/store.h"

#define PEER_TIER_NAMES "ram|ssd|all" /* a choice's position is its set of tiers, less 1 */

struct cluster_config {
    const char *meta; /* NULL on a host that is alone */
    const char *meta_password_file;
    const char *listen; /* NULL on a host that only fetches */
    const char *advertise;
    struct tls_files meta_tls; /* of Valkey or Redis */
    struct credentials_config credentials;
    bool allow_no_secret;
    struct nic_config nics;
    unsigned peer_tiers;
    uint64_t peer_streams, peer_threads; /* 0 threads leaves it to the host's size */
    uint64_t meta_timeout_ns, epoch_timeout_ns, peer_timeout_ns, pin_timeout_ns;
    uint64_t erasure_wait_ns;
};

static inline uint8_t cluster_peer_tiers(const struct cluster_config *config)
{
    return (uint8_t)(config->peer_tiers + 1);
}

struct cluster;

/*
 * Checks all that the flags name, and binds the port. Without --meta it gives NULL, which every
 * function here ignores.
 */
int cluster_open(struct cluster **cluster, const struct cluster_config *config, uint64_t boot_id,
                 struct error *error);

struct source *cluster_source(struct cluster *cluster);
struct cluster_hooks *cluster_hooks(struct cluster *cluster);

/* For any thread, from cluster_open() until cluster_close(). It never waits. */
void cluster_note_change(void *cluster, const struct block_name *name);

struct cluster_storage {
    bool has_blocks; /* it may, from before this start */
    bool is_lasting; /* blocks outlast the process */
};

/* Before cluster_start(). */
void cluster_note_storage(struct cluster *cluster, struct cluster_storage storage);

/*
 * Waits up to --erasure-wait for the erasures that this host has missed, and only then serves
 * peers. -EINTR if a signal asks for a stop first. After a failure too, call cluster_stop().
 */
int cluster_start(struct cluster *cluster, struct pool *pool, struct store *store,
                  struct event_queue *store_events, struct eraser *eraser, struct error *error);

/*
 * Every client has left, and the control thread still runs. False if a thread had not ended by the
 * deadline; then do not close.
 */
bool cluster_stop(struct cluster *cluster, int64_t deadline_ns);
void cluster_close(struct cluster *cluster);

/* ---- For any thread but the control thread ---- */

/* Waits until the directory knows of every change so far, or cannot be reached. */
int cluster_flush(struct cluster *cluster, int64_t deadline_ns, struct error *error);

/*
 * The other hosts that listen and are alive, as the directory has them now. It blocks. The caller
 * frees `hosts`. -EOPNOTSUPP from a kvring-meta of release 0.1.
 */
int cluster_list_hosts(struct cluster *cluster, struct directory_host **hosts, uint32_t *count,
                       int64_t deadline_ns, struct error *error);

/* Has the eraser's new erasures sent now, and not with the next check-in. It never waits. */
void cluster_spread_erasures(struct cluster *cluster);

/*
 * Appends a row to `hosts` for this host and each other that the directory knows: its "host", its
 * "state" for this erasure, and a "reason". After an error hosts may be missing: for a moment with
 * -EAGAIN, and until the directory is upgraded with -EOPNOTSUPP. `cluster` is not NULL.
 */
int cluster_poll_erasure(struct cluster *cluster, const struct erasure *erasure,
                         const char *own_state, const char *own_reason, json_t *hosts,
                         int64_t deadline_ns, struct error *error);

/* The directory stops naming a host that is down. */
int cluster_forget_host(struct cluster *cluster, const char *host, int64_t deadline_ns,
                        struct error *error);

/* Appends sentences to `problems` while the directory is down, or erasures do not get through. */
json_t *cluster_report(struct cluster *cluster, json_t *problems);
json_t *cluster_report_peers(struct cluster *cluster);
