/*
 * This host's dealings with the directory: it publishes what the host holds, follows the erasures,
 * and answers the store's queries. The main thread opens, starts, stops and closes it.
 */
#pragma once

#include "sidecar/peer/cluster.h"
#include "sidecar/peer/locating.h"

struct membership;

/* All that it points to outlives the membership. */
struct membership_config {
    const struct cluster_config *flags;
    const struct credentials *credentials;
    struct known_owners *owners;
};

/* Checks --meta. After a failure too, call membership_close(). */
int membership_open(struct membership **membership, const struct membership_config *config,
                    struct error *error);

/* On a host with --listen, once the port is bound. Checks --advertise. */
int membership_set_port(struct membership *membership, const struct address_parts *bound,
                        struct error *error);

/*
 * Waits up to --erasure-wait for the erasures that this host has missed. -EINTR if a signal asks
 * for a stop first. After a failure too, call membership_stop().
 */
int membership_start(struct membership *membership, struct store *store,
                     struct event_queue *store_events, struct eraser *eraser, struct error *error);

/* Once peers are served: has the directory list this host. */
int membership_start_publishing(struct membership *membership, struct error *error);

/*
 * Ends the epoch, and answers every query. The control thread still runs. False if a thread had
 * not ended by the deadline; then do not close.
 */
bool membership_stop(struct membership *membership, int64_t deadline_ns);

/* NULL is ignored. */
void membership_close(struct membership *membership);

/* ---- For the control thread: the calls of the cluster's source ---- */

bool membership_can_locate(struct membership *membership);
void membership_locate(struct membership *membership, struct source_query *query);

/* ---- For any thread; they never wait ---- */

void membership_note_change(struct membership *membership, const struct block_name *name);

/* False while the directory is down, or refuses this host's address. */
bool membership_is_listed(const struct membership *membership);

/* Whether the directory knows of the changes up to such a count, or cannot be reached. */
uint64_t membership_changes(const struct membership *membership);
bool membership_has_published(const struct membership *membership, uint64_t changes);

/* ---- For any thread but the control thread ---- */

/* As cluster_flush(). */
int membership_flush(struct membership *membership, int64_t deadline_ns, struct error *error);

/* Under which peers know this host. Its host is a wildcard until the directory has been found. */
struct address membership_address(struct membership *membership);

/* Adds its fields to the cluster's `object`, and sentences to `problems`. */
void membership_report(struct membership *membership, json_t *object, json_t *problems);

/* cluster.c provides it, for the calls of cluster.h that concern only the directory. */
struct membership *cluster_membership(struct cluster *cluster);
