/*
 * The thread that follows the directory's list of erasures. It learns those of other hosts, sends
 * those that the list lacks, and reports how far this host has confirmed them. docs/directory.md
 * has the rules.
 */
#pragma once

#include "meta/erasures.h"
#include "sidecar/peer/directory_connection.h"
#include "sidecar/peer/membership.h"

/* By then every host that runs has found a directory that is back, and has begun to refill it. */
#define SETTLE_NS (2 * SECOND)

/* What other threads see of it. */
struct follower_view {
    struct address name, address;
    struct list_place place;
    bool is_caught_up; /* what this host had stored has been checked against a whole list */
    bool has_unsent;
    int code; /* of the last call; then `problem` says why */
    struct error problem;
    int64_t failing_from_ns;
};

struct follower {
    struct membership *membership;
    struct cluster_storage storage;
    pthread_t thread;
    bool running;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_wanted, has_read_all;
    struct follower_view view; /* only its thread writes it, and so reads it without the lock */
    void *listed;              /* likewise: a tree of the list's ids, with their positions */

    /* Its thread's own. */
    struct directory_connection connection;
    struct writer eras;        /* for each position of the list, a u32 era of ours that covers it */
    uint32_t sound_count;      /* the list's erasures before the first that we cannot read */
    uint32_t first_unsent;     /* of our own list: those before it are local or listed */
    uint32_t confirmed, tried; /* positions */
    bool has_had_conflict, has_retired_stand_in;
    bool is_at_end, is_refilling;
    bool has_whole_list; /* which is applied once the eraser reaches `whole_era` */
    uint32_t whole_era;
    struct check_in check_in;
    struct list_news news;
};

/* ---- For the main thread ---- */

void follower_init(struct follower *follower, struct membership *membership);

/* Returns once this host may serve, or with -EINTR if a signal asks for a stop first. */
int follower_start(struct follower *follower, struct error *error);

/* The cluster is stopping. False if the thread still ran at the deadline. */
bool follower_stop(struct follower *follower, int64_t deadline_ns);
void follower_free(struct follower *follower);

/* ---- For any thread but the control thread ---- */

/* With an erasure, also gives its position in the list that has the view's place, or -1. */
struct follower_view follower_look(struct follower *follower, const struct erasure *erasure,
                                   int64_t *position);
