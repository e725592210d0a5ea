/* What the publisher, the follower and the directory client share. Any thread but the control one.
 */
#pragma once

#include "sidecar/peer/directory_client.h"
#include "sidecar/peer/follower.h"
#include "sidecar/peer/publisher.h"

struct membership {
    struct publisher publisher;
    struct directory_client client;
    struct follower follower;
    const struct cluster_config *flags;
    struct known_owners *owners;
    struct directory_location location;
    struct address_parts bound;
    struct eraser *eraser;
    struct store *store;
    struct event_queue *store_events;
    _Atomic bool stopping;

    pthread_mutex_t lock;
    struct address_parts advertised;
    bool lacks_address; /* `advertised` is still a wildcard */
    /* Each is empty while there is none. */
    struct error directory_problem;
    struct error conflict; /* with a host that has our address */
};

/* Empty if this host does not listen, has yet to find its address, or another host has that. */
struct address membership_listed_address(struct membership *membership);
bool membership_has_conflict(struct membership *membership);

/* Both log only changes. NULL means that all is well. */
void membership_note_directory(struct membership *membership, const struct error *problem);
void membership_note_conflict(struct membership *membership, const struct error *conflict);
