#include "client/op.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "client/client.h"
#include "shmipc/claim.h"

#define MAX_NOTICES_SENT 20
/* More than the leases that a sidecar grants, with a cancel for every slot. */
#define MAX_NOTICES_WAITING 131072
#define ANSWER_GRACE_NS (250 * MILLISECOND)
/* How long an entry may lie unread before the sidecar counts as stalled. */
#define STALL_NS SECOND
#define OVERDUE_STALL_NS (200 * MILLISECOND)

_Static_assert(KVR_MAX_OPERATIONS + MAX_NOTICES_SENT < IPC_RING_SLOTS,
               "the staging thread finds a slot");
_Static_assert(KVR_MAX_KEYS == MAX_KEYS && KVR_NO_BLOCK == NO_BLOCK &&
                   KVR_MIN_KEY_BYTES == MIN_KEY_BYTES && KVR_MAX_KEY_BYTES == MAX_KEY_BYTES &&
                   KVR_MAX_ANNEX_BYTES == MAX_ANNEX_BYTES,
               "the header states the protocol's limits");
_Static_assert((int)KVR_SOURCES == (int)HIT_SOURCES, "hit_blocks is copied as it lies");
_Static_assert(KVR_FEATURE_PROBE == FEATURE_PROBE && KVR_FEATURE_PREFETCH == FEATURE_PREFETCH &&
                   KVR_FEATURE_RAM_ONLY == FEATURE_RAM_ONLY &&
                   KVR_FEATURE_CANCEL == FEATURE_CANCEL && KVR_FEATURE_RETIRE == FEATURE_RETIRE &&
                   KVR_FEATURE_ERASE == FEATURE_ERASE && KVR_FEATURE_HINT == FEATURE_HINT &&
                   KVR_FEATURE_SUBSCRIBE == FEATURE_SUBSCRIBE,
               "so are the features");
_Static_assert(KVR_HINT_SOON == HINT_FLAG_SOON && KVR_HINT_OVER == HINT_FLAG_OVER &&
                   KVR_HINT_TOOL_CALL == HINT_FLAG_TOOL_CALL &&
                   KVR_HINT_END_OF_TURN == HINT_FLAG_END_OF_TURN &&
                   KVR_HINT_KEEP == HINT_FLAG_KEEP && KVR_HINT_ROLLING == HINT_FLAG_ROLLING,
               "and the hints");

static bool is_notice(enum opcode opcode)
{
    return opcode == OP_RELEASE || opcode == OP_CANCEL || opcode == OP_RETIRE;
}

void ops_init(struct op_table *ops)
{
    TAILQ_INIT(&ops->free);
    TAILQ_INIT(&ops->active);
    TAILQ_INIT(&ops->arena);
    TAILQ_INIT(&ops->ended);
    for (uint32_t i = 0; i < IPC_RING_SLOTS; i++)
        TAILQ_INSERT_TAIL(&ops->free, &ops->slots[i], by_state);
}

/* ---- Beginning ---- */

/* First fit, so that a quiet client keeps using the same few cache lines. */
static bool take_arena(struct op_table *ops, struct op *op)
{
    uint64_t offset = 0;
    struct op *next;
    TAILQ_FOREACH (next, &ops->arena, by_offset) {
        if (offset + op->entry.args_bytes <= next->entry.args_offset)
            break;
        offset = round_up(next->entry.args_offset + next->entry.args_bytes, CACHE_LINE_BYTES);
    }
    if (offset + op->entry.args_bytes > ARENA_BYTES)
        return false;
    if (next)
        TAILQ_INSERT_BEFORE(next, op, by_offset);
    else
        TAILQ_INSERT_TAIL(&ops->arena, op, by_offset);
    op->entry.args_offset = (uint32_t)offset;
    op->in_arena = true;
    return true;
}

static bool take_argument_space(kvr_client *client, struct op *op)
{
    if (client->attach.staging && op->owner == OWNER_CALLER && moves_bytes(op->entry.opcode))
        return (op->staged_arguments = malloc(op->entry.args_bytes + 1)) != NULL;
    return op->entry.args_bytes == 0 || take_arena(&client->ops, op);
}

struct op *op_begin(kvr_client *client, const struct submission *entry, enum op_owner owner)
{
    struct op_table *ops = &client->ops;
    struct op *op = TAILQ_FIRST(&ops->free);
    if (!op || (owner == OWNER_CALLER && ops->counted == KVR_MAX_OPERATIONS))
        return NULL;
    op->entry = *entry;
    op->owner = owner;
    if (client_is_served(client) && !take_argument_space(client, op))
        return NULL;

    TAILQ_REMOVE(&ops->free, op, by_state);
    TAILQ_INSERT_TAIL(&ops->active, op, by_state);
    op->place = PLACE_FENCED;
    op->ended = false;
    op->counted = owner == OWNER_CALLER;
    ops->counted += op->counted;
    ops->notices_sent += is_notice(entry->opcode);
    op->boot_id = client->boot_id;
    op->entry.id = ++ops->issued * IPC_RING_SLOTS + (uint64_t)(op - ops->slots);
    op->entry.submitted_ns = clock_now_ns();
    op->result = (struct kvr_result){.op = op->entry.id, .reason = ""};
    op->deadline_ns = clock_after(clock_after(op->entry.submitted_ns, entry->timeout_ns),
                                  moves_bytes(entry->opcode) ? 0 : ANSWER_GRACE_NS);
    if (client->connected)
        connection_wake_by(client, op->deadline_ns);
    return op;
}

unsigned char *op_arguments(const kvr_client *client, const struct op *op)
{
    return op->staged_arguments ? op->staged_arguments
                                : client->channel->arena + op->entry.args_offset;
}

static void release_if_deferred(kvr_client *client, struct op *op)
{
    if (!op->release_after)
        return;
    op->release_after = false;
    ops_release_lease(client, (struct kvr_lease){op->boot_id, op->entry.lease});
}

static void send_entry(kvr_client *client, struct op *op)
{
    op->place = PLACE_SENT;
    op->ring_position = client->submissions.position;
    /* The nearest that an older sidecar has: it answers a lookup with no time left from RAM. */
    if (op->entry.flags & SUBMIT_RAM_ONLY && !(client->agreement.features & FEATURE_RAM_ONLY)) {
        op->entry.flags &= (uint8_t)~SUBMIT_RAM_ONLY;
        op->entry.timeout_ns = 1;
    }
    if (moves_bytes(op->entry.opcode) || opcode_searches(op->entry.opcode))
        claim_open(client->channel, op->entry.id);
    ipc_ring_push(&client->submissions, &op->entry, sizeof op->entry);
    doorbell_wake_sidecar(&client->channel->sidecar_sleeps, client->doorbell_fd);
}

static void launch(kvr_client *client, struct op *op)
{
    if (op->staged_arguments) {
        op->place = PLACE_QUEUED;
        pthread_cond_broadcast(&client->changed);
    } else {
        send_entry(client, op);
        release_if_deferred(client, op);
    }
}

void op_pass_fence(kvr_client *client, struct op *op)
{
    op->entry.submitted_ns = clock_now_ns();
    if (client->connected)
        launch(client, op);
}

void op_start(kvr_client *client, struct op *op)
{
    /* The staging thread's own operations touch only its buffer. */
    if (!client->attach.device || op->owner == OWNER_STAGING || !moves_bytes(op->entry.opcode)) {
        if (client->connected)
            launch(client, op);
        return;
    }
    int code = device_record_fence(client->attach.device, (uint32_t)(op->entry.id % IPC_RING_SLOTS),
                                   op->stream, api_error());
    if (code != 0) {
        op_return(client, op, code, 0,
                  code == -EINVAL ? "its stream was capturing a graph"
                                  : "its fence could not be recorded on the stream");
        return;
    }
    op->place = PLACE_BEHIND_GPU;
    pthread_cond_broadcast(&client->changed);
}

struct op *op_find(kvr_client *client, kvr_op id, enum op_owner owner)
{
    struct op *op = ops_slot(&client->ops, id);
    return op->place != PLACE_FREE && op->entry.id == id && op->owner == owner ? op : NULL;
}

/* ---- Notices ---- */

static void send_notices(kvr_client *client)
{
    struct op_table *ops = &client->ops;
    while (ops->notice_count > 0 && ops->notices_sent < MAX_NOTICES_SENT && client->connected &&
           !client->closing && !TAILQ_EMPTY(&ops->free)) {
        struct notice notice = ops->notices[--ops->notice_count];
        struct submission entry = {.opcode = (uint8_t)notice.opcode, .lease = notice.subject};
        send_entry(client, op_begin(client, &entry, OWNER_NOBODY));
    }
}

/* False if it is dropped. That does no harm: leases expire, and searches have their timeouts. */
static bool post_notice(kvr_client *client, struct notice notice)
{
    struct op_table *ops = &client->ops;
    if (!client->connected || client->closing || !sidecar_knows(client, notice.opcode))
        return false;
    if (ops->notice_count == ops->notice_capacity) {
        uint32_t capacity = MAX(2 * ops->notice_capacity, 64);
        struct notice *grown = capacity > MAX_NOTICES_WAITING
                                   ? NULL
                                   : reallocarray(ops->notices, capacity, sizeof *grown);
        if (!grown)
            return false;
        ops->notices = grown;
        ops->notice_capacity = capacity;
    }
    ops->notices[ops->notice_count++] = notice;
    send_notices(client);
    if (ops->notice_count > 0)
        connection_wake_by(client, clock_now_ns() + MILLISECOND);
    return true;
}

void ops_release_lease(kvr_client *client, struct kvr_lease lease)
{
    if (!lease.number || lease.boot_id != client->boot_id || !client->connected)
        return;
    struct op *op;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        if (op->place != PLACE_SENT && op->entry.opcode == OP_LOAD &&
            op->entry.lease == lease.number) {
            op->release_after = true;
            return;
        }
    }
    post_notice(client, (struct notice){OP_RELEASE, lease.number});
}

void ops_retire(kvr_client *client)
{
    if (!client->ops.retiring)
        client->ops.retiring = post_notice(client, (struct notice){OP_RETIRE});
}

/* ---- Ending ---- */

static void free_if_unused(struct op_table *ops, struct op *op)
{
    if (op->place != PLACE_BACK || op->owner != OWNER_NOBODY)
        return;
    op->place = PLACE_FREE;
    ops->counted -= op->counted;
    TAILQ_INSERT_HEAD(&ops->free, op, by_state);
}

static void end(kvr_client *client, struct op *op, int status, uint32_t count, const char *reason)
{
    if (op->ended)
        return;
    op->ended = true;
    op->result.status = status;
    op->result.count = count;
    op->result.reason = reason;
    if (op->owner == OWNER_CALLER)
        TAILQ_INSERT_TAIL(&client->ops.ended, op, by_end);
    uint32_t endings = atomic_load_explicit(&client->endings, memory_order_relaxed);
    atomic_store_explicit(&client->endings, endings + 1, memory_order_relaxed);
}

static void take_back(kvr_client *client, struct op *op)
{
    struct op_table *ops = &client->ops;
    TAILQ_REMOVE(&ops->active, op, by_state);
    if (op->in_arena)
        TAILQ_REMOVE(&ops->arena, op, by_offset);
    free(op->staged_arguments);
    op->staged_arguments = NULL;
    op->in_arena = false;
    op->place = PLACE_BACK;
    ops->notices_sent -= is_notice(op->entry.opcode);
    ops->retiring &= op->entry.opcode != OP_RETIRE;
    release_if_deferred(client, op);
    free_if_unused(ops, op);
}

void op_return(kvr_client *client, struct op *op, int status, uint32_t count, const char *reason)
{
    if (!op->ended)
        op->result.elapsed_ns = clock_now_ns() - op->entry.submitted_ns;
    end(client, op, status, count, reason);
    take_back(client, op);
    doorbell_wake_client(client->channel, client->bell[1]);
}

void op_end_early(kvr_client *client, struct op *op, int status, uint32_t count, const char *reason)
{
    end(client, op, status, count, reason);
    doorbell_wake_client(client->channel, client->bell[1]);
}

bool op_cancel(kvr_client *client, struct op *op, int status, const char *reason)
{
    if (op->place == PLACE_FENCED || op->place == PLACE_BEHIND_GPU || op->place == PLACE_QUEUED) {
        op_return(client, op, status, 0, reason);
        return true;
    }
    if (op->ended || op->place != PLACE_SENT ||
        (!claim_take(client->channel, op->entry.id, CLAIM_CANCELLED) &&
         moves_bytes(op->entry.opcode)))
        return false;
    op_end_early(client, op, status, 0, reason);
    /* A search that waits for reads does not look at its claim word until it is told to. */
    if (opcode_searches(op->entry.opcode))
        post_notice(client, (struct notice){OP_CANCEL, op->entry.id});
    return true;
}

struct kvr_result op_collect(kvr_client *client, struct op *op)
{
    if (op->ended && op->owner == OWNER_CALLER)
        TAILQ_REMOVE(&client->ops.ended, op, by_end);
    op->owner = OWNER_NOBODY;
    free_if_unused(&client->ops, op);
    return op->result;
}

void op_forget(kvr_client *client, struct op *op)
{
    bool can_never_start = op->place == PLACE_FENCED;
    struct kvr_lease lease = op_collect(client, op).lease;
    if (can_never_start)
        op_cancel(client, op, -ECANCELED, "");
    ops_release_lease(client, lease);
}

static int status_of(enum outcome outcome)
{
    static const int codes[OUTCOME_COUNT] = {
        [OUTCOME_CANCELLED] = ECANCELED,   [OUTCOME_UNKNOWN_LEASE] = ESTALE,
        [OUTCOME_OUTSIDE_LEASE] = EINVAL,  [OUTCOME_SHAPE_MISMATCH] = EIO,
        [OUTCOME_TOO_MANY_BLOCKS] = E2BIG, [OUTCOME_NO_MEMORY] = ENOMEM,
        [OUTCOME_CLOSING] = ENOTCONN,      [OUTCOME_DROPPED] = ESTALE,
        [OUTCOME_DEVICE_ERROR] = EIO,      [OUTCOME_NOT_PINNED] = EIO,
    };
    return -codes[outcome];
}

static bool take_completion(kvr_client *client, const struct completion *completion)
{
    struct op *op = ops_slot(&client->ops, completion->id);
    if (op->place != PLACE_SENT || op->entry.id != completion->id ||
        completion->outcome >= OUTCOME_COUNT || completion->count > op->entry.count)
        return false;
    struct kvr_lease lease = {0};
    if (op->entry.opcode == OP_LOOKUP && completion->lease)
        lease = (struct kvr_lease){op->boot_id, completion->lease};
    bool unwanted = op->ended || op->owner == OWNER_NOBODY;
    if (!unwanted) {
        op->result.lease = lease;
        memcpy(op->result.hit_blocks, completion->hit_blocks, sizeof op->result.hit_blocks);
        op->result.elapsed_ns = (int64_t)completion->elapsed_ns;
        if (op->entry.opcode == OP_PROBE) {
            op->result.ram_count = MIN(completion->ram_count, completion->count);
            op->result.expected_ns = (int64_t)MIN(completion->expected_ns, (uint64_t)INT64_MAX);
        } else if (opcode_searches(op->entry.opcode)) {
            op->result.found = MAX(MIN(completion->found, op->entry.count), completion->count);
        }
    }
    end(client, op, status_of(completion->outcome), completion->count,
        completion->outcome == OUTCOME_DONE ? "" : outcome_name(completion->outcome));
    take_back(client, op);
    if (unwanted)
        ops_release_lease(client, lease);
    return true;
}

void ops_reap(kvr_client *client)
{
    struct completion completion;
    for (enum ipc_ring_state state; client->connected; client->stalled = false) {
        state = ipc_ring_pop(&client->completions, &completion, sizeof completion);
        if (state == IPC_RING_EMPTY)
            break;
        if (state == IPC_RING_BROKEN || !take_completion(client, &completion)) {
            /* The connection thread sees the sidecar's goodbye, and ends what is in flight. */
            client->connected = false;
            shutdown(client->socket_fd, SHUT_WR);
        }
    }
    send_notices(client);
}

static struct op *first_overdue(kvr_client *client, int64_t now_ns, int64_t *next_ns)
{
    struct op *op;
    *next_ns = NEVER;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        if (op->deadline_ns <= now_ns)
            break;
        *next_ns = MIN(*next_ns, op->deadline_ns);
    }
    return op;
}

static bool is_unread_for(const kvr_client *client, const struct op *op, int64_t since_ns)
{
    return op->place == PLACE_SENT && op->entry.submitted_ns <= since_ns &&
           client->channel->submissions.head <= op->ring_position;
}

/* Once it is stalled, requests fail at once, rather than each wait out its deadline. */
int64_t ops_expire(kvr_client *client, int64_t now_ns)
{
    struct op *op;
    TAILQ_FOREACH (op, &client->ops.active, by_state) {
        int64_t timeout_ns = op->deadline_ns <= now_ns ? OVERDUE_STALL_NS : STALL_NS;
        client->stalled |= is_unread_for(client, op, now_ns - timeout_ns);
    }
    int64_t next_ns;
    while ((op = first_overdue(client, now_ns, &next_ns))) {
        op->deadline_ns = NEVER;
        op_cancel(client, op, -ETIMEDOUT,
                  op->place < PLACE_QUEUED ? "its fence was not reached in time"
                                           : "the sidecar did not answer in time");
    }
    return next_ns;
}
