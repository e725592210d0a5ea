/*
 * The client's operations, each in the slot that its id names. Call these with the client's lock.
 *
 * An operation ends for its caller exactly once, which can be before the sidecar answers: after a
 * cancel or a deadline. Its slot and its part of the arena stay taken until that answer comes.
 */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

#include "client/include/kvring.h"
#include "shmipc/protocol.h"

enum op_place {
    PLACE_FREE,
    PLACE_FENCED,     /* waits for kvr_signal() */
    PLACE_BEHIND_GPU, /* waits for its stream to reach its fence */
    PLACE_QUEUED,     /* waits for the staging thread */
    PLACE_STAGING,    /* the staging thread works on it */
    PLACE_SENT,       /* the sidecar owes a completion */
    PLACE_BACK,       /* nobody works on it; it has ended */
};

enum op_owner {
    OWNER_NOBODY,
    OWNER_CALLER,
    OWNER_STAGING,
};

struct op {
    enum op_place place;
    enum op_owner owner;
    bool counted; /* against KVR_MAX_OPERATIONS */
    bool ended;
    bool release_after; /* its lease was released while it had not reached the ring */
    bool in_arena;
    struct submission entry;
    unsigned char *staged_arguments; /* in place of a part of the arena */
    void *stream;
    uint64_t boot_id;
    uint64_t ring_position;
    int64_t deadline_ns;
    struct kvr_result result;
    TAILQ_ENTRY(op) by_state, by_offset, by_end;
};

TAILQ_HEAD(op_list, op);

/* An entry that the library sends for nobody to collect: a release, a cancel or a retire. */
struct notice {
    enum opcode opcode;
    uint64_t subject; /* the lease, or the operation to cancel */
};

struct op_table {
    struct op slots[IPC_RING_SLOTS];
    struct op_list free, active; /* by_state; an active one is neither free nor back */
    struct op_list arena;        /* by_offset */
    struct op_list ended;        /* by_end: for kvr_poll() */
    uint64_t issued;
    uint32_t counted;
    uint32_t notices_sent;
    struct notice *notices; /* those that wait for a slot */
    uint32_t notice_count, notice_capacity;
    bool retiring; /* a retire has not been answered yet */
};

static inline bool moves_bytes(enum opcode opcode)
{
    return opcode == OP_SAVE || opcode == OP_LOAD;
}

/* It may be free, or hold another operation by now. */
static inline struct op *ops_slot(struct op_table *ops, kvr_op id)
{
    return &ops->slots[id % IPC_RING_SLOTS];
}

void ops_init(struct op_table *ops);

/*
 * Takes a slot and gives the entry its id; the caller then fills op_arguments(). NULL if there is
 * no room. Unless client_is_served(), it has no arguments, and the caller must return it.
 */
struct op *op_begin(kvr_client *client, const struct submission *entry, enum op_owner owner);
unsigned char *op_arguments(const kvr_client *client, const struct op *op);

/* On the caller's thread: records its GPU fence if it needs one, or else passes it on. */
void op_start(kvr_client *client, struct op *op);

/* The GPU has reached its fence: sends it to the sidecar, or to the staging thread. */
void op_pass_fence(kvr_client *client, struct op *op);

/* NULL if the id names nothing that `owner` may still collect. */
struct op *op_find(kvr_client *client, kvr_op id, enum op_owner owner);

/* Ends it if no byte has moved, and makes sure that none will. */
bool op_cancel(kvr_client *client, struct op *op, int status, const char *reason);

/* Ends it for its caller, while whoever works on it goes on. */
void op_end_early(kvr_client *client, struct op *op, int status, uint32_t count,
                  const char *reason);

/* For an operation that nobody works on any more. If it has ended already, that result stands. */
void op_return(kvr_client *client, struct op *op, int status, uint32_t count, const char *reason);

/* Takes the result of an ended operation. The pointer is then no longer valid. */
struct kvr_result op_collect(kvr_client *client, struct op *op);
void op_forget(kvr_client *client, struct op *op);

/* Reads the completion ring. */
void ops_reap(kvr_client *client);

void ops_release_lease(kvr_client *client, struct kvr_lease lease);

void ops_retire(kvr_client *client);

/* Ends what is overdue. Returns the next deadline. */
int64_t ops_expire(kvr_client *client, int64_t now_ns);
