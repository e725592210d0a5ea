/*
 * Subscriptions: telling a reader which blocks of a namespace each tier holds. README.md has the
 * rules. Other folders include this header and no other of subscribe/.
 *
 * A feed makes the events of one subscription. It knows no socket and no clock. One thread uses it,
 * which is registered with the SSD's table.
 */
#pragma once

#include <pthread.h>

#include "shmipc/subscription.h"
#include "sidecar/ssd/ssd.h"

#define MAX_SUBSCRIPTIONS 64 /* of a socket */
/* Of each tier. A reader that lets more wait gets a reset. */
#define MAX_MARKS (UINT32_C(1) << 17)

/* All feeds of a sidecar. It starts zeroed, with its lock initialised. */
struct feeds {
    pthread_mutex_t lock; /* the control thread never takes it */
    LIST_HEAD(, feed) all;
    _Atomic uint32_t count;
};

/* For a ring's thread: the SSD may have gained or lost the block. */
void feeds_note_ssd_change(struct feeds *feeds, const struct block_name *name);

/* A short step on the control thread. True if it must be called again. */
typedef bool control_step(void *argument);

struct feed_config {
    struct feeds *feeds;
    struct store *store;
    struct ssd *ssd; /* it may have no ring */
    /* Has the control thread take the steps, and returns after the last. */
    void (*call)(void *context, control_step *step, void *argument);
    void *context;
    struct namespace_id id;
    const char *tenant; /* whose namespace it is, or NULL; borrowed */
    bool wants_annexes;
    uint32_t max_marks; /* a power of two */
    struct key seed;
};

/* NULL if memory ran out. */
struct feed *feed_open(const struct feed_config *config);
void feed_close(struct feed *feed);

enum feed_state {
    FEED_BUSY,        /* call it again */
    FEED_AWAITS_DISK, /* call it again soon */
    FEED_IDLE,        /* nothing is left until something changes */
    FEED_FAILED,      /* memory ran out; close it */
};

/* Does a little work, which may append events. The changes that it takes end at about `wanted`. */
enum feed_state feed_advance(struct feed *feed, struct writer *events, uint32_t wanted);

/* Whether its last advance had time to spare for a snapshot that has yet to end. */
bool feed_is_listing(const struct feed *feed);

/* The reader will not get some events that were made, so it needs a reset. */
void feed_note_loss(struct feed *feed);

/* Whether its next event is a reset, which makes those that have not been sent needless. */
bool feed_will_reset(const struct feed *feed);
