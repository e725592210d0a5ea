/* The public calls on an operation after it is submitted, and the poll-then-sleep behind them. */
#include <errno.h>
#include <inttypes.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "client/client.h"
#include "shmipc/claim.h"

#define POLLS_PER_CLOCK_READ 16
/* A ticket can outlive its channel when the sidecar restarts; this bounds what that costs. */
#define LONGEST_SLEEP_NS SECOND

static uint32_t layers_done(const kvr_client *client, const struct op *op)
{
    if (op->ended)
        return op->result.status == 0 ? client->attach.layer_count : 0;
    if (op->place != PLACE_SENT || op->entry.opcode != OP_LOAD)
        return 0;
    /* Pairs with the copy worker's release, which follows the last byte of those layers. */
    return atomic_load_explicit(&claim_slot(client->channel, op->entry.id)->layers_done,
                                memory_order_acquire);
}

static struct op *look(kvr_client *client, kvr_op id, uint32_t layers, bool *satisfied)
{
    ops_reap(client);
    struct op *op = ops_slot(&client->ops, id);
    if (op->entry.id != id || op->place == PLACE_FREE || op->owner == OWNER_NOBODY)
        op = NULL;
    *satisfied = !op || op->ended || (layers != UNTIL_ENDED && layers_done(client, op) >= layers);
    return op;
}

/* Without the lock meanwhile, so other threads can submit. False if nothing happened in time. */
static bool poll_for_news(kvr_client *client, kvr_op id, uint32_t layers, int64_t until_ns)
{
    struct ipc_ring_end completions = client->completions;
    uint32_t endings = client->endings;
    const _Atomic uint32_t *progress = &claim_slot(client->channel, id)->layers_done;
    uint32_t old_progress = layers == UNTIL_ENDED ? 0 : *progress;
    bool news = false;
    pthread_mutex_unlock(&client->lock);
    for (unsigned i = 1; !news && (i % POLLS_PER_CLOCK_READ || clock_now_ns() < until_ns); i++) {
        cpu_relax();
        news = ipc_ring_peek(&completions) == IPC_RING_ENTRY || client->endings != endings ||
               (layers != UNTIL_ENDED && *progress != old_progress);
    }
    pthread_mutex_lock(&client->lock);
    return news;
}

struct op *wait_for_op(kvr_client *client, kvr_op id, uint32_t layers, int64_t deadline_ns)
{
    bool satisfied;
    struct op *op = look(client, id, layers, &satisfied);
    int64_t start_ns = satisfied ? 0 : clock_now_ns();
    if (satisfied || start_ns >= deadline_ns)
        return op;

    int64_t poll_until_ns = MIN(start_ns + client->poll_window.poll_ns, deadline_ns);
    while (client->poll_window.poll_ns > 0 && poll_for_news(client, id, layers, poll_until_ns)) {
        op = look(client, id, layers, &satisfied);
        if (satisfied)
            return op;
        if (clock_now_ns() >= poll_until_ns)
            break;
    }
    int64_t now_ns;
    do {
        uint32_t ticket = doorbell_client_sleeps(client->channel, DOORBELL_FUTEX);
        op = look(client, id, layers, &satisfied);
        if (!satisfied) {
            pthread_mutex_unlock(&client->lock);
            doorbell_wait(client->channel, ticket,
                          MIN(deadline_ns, clock_now_ns() + LONGEST_SLEEP_NS));
            pthread_mutex_lock(&client->lock);
            op = look(client, id, layers, &satisfied);
        }
        now_ns = clock_now_ns();
    } while (!satisfied && now_ns < deadline_ns);
    poll_window_learn(&client->poll_window, now_ns - start_ns);
    return op;
}

static int refuse_unknown(kvr_client *client, kvr_op id)
{
    return client_leave(client, FAIL(api_error(), ENOENT,
                                     "operation %" PRIu64 " is unknown, or was collected", id));
}

/* On success the lock is held. */
static int enter_op(kvr_client *client, kvr_op id, struct op **op)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    ops_reap(client);
    *op = op_find(client, id, OWNER_CALLER);
    return *op ? 0 : error_negative(refuse_unknown(client, id));
}

static int enter_and_wait(kvr_client *client, kvr_op id, uint32_t layers, int64_t timeout_ns,
                          struct op **op)
{
    int code = enter_op(client, id, op);
    if (code != 0 || (*op)->ended)
        return code;
    *op = wait_for_op(client, id, layers,
                      timeout_ns < 0 ? NEVER : clock_after(clock_now_ns(), timeout_ns));
    return *op ? 0 : error_negative(refuse_unknown(client, id));
}

int kvr_wait(kvr_client *client, kvr_op id, int64_t timeout_ns, struct kvr_result *result)
{
    struct op *op;
    if (!result)
        return FAIL(api_error(), EINVAL, "kvr_wait() needs a place for the result");
    int code = enter_and_wait(client, id, UNTIL_ENDED, timeout_ns, &op);
    if (code != 0)
        return code;
    if (!op->ended)
        return client_leave(client, FAIL(api_error(), ETIMEDOUT, "the operation has not ended"));
    *result = op_collect(client, op);
    return client_leave(client, 0);
}

int kvr_wait_layers(kvr_client *client, kvr_op id, uint32_t layers, int64_t timeout_ns)
{
    struct op *op;
    int code = enter_and_wait(client, id, MIN(layers, MAX_LAYERS), timeout_ns, &op);
    if (code != 0)
        return code;
    if (op->ended && op->result.status != 0)
        return client_leave(client, FAIL(api_error(), -op->result.status, "%s", op->result.reason));
    return client_leave(client, (int)MIN(layers_done(client, op), client->attach.layer_count));
}

/* Silences the bell, and asks for it to be rung at the next ending. */
static void arm_bell(kvr_client *client)
{
    char bytes[64];
    while (recv(client->bell[0], bytes, sizeof bytes, MSG_DONTWAIT) == sizeof bytes)
        continue;
    doorbell_client_sleeps(client->channel, DOORBELL_SOCKET);
    ops_reap(client);
}

int kvr_poll(kvr_client *client, struct kvr_result *result)
{
    if (!result)
        return FAIL(api_error(), EINVAL, "kvr_poll() needs a place for the result");
    int code = client_enter(client);
    if (code != 0)
        return code;
    ops_reap(client);
    if (TAILQ_EMPTY(&client->ops.ended) && client->wants_bell)
        arm_bell(client);
    struct op *op = TAILQ_FIRST(&client->ops.ended);
    if (op)
        *result = op_collect(client, op);
    return client_leave(client, op != NULL);
}

int kvr_fd(kvr_client *client)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    if (!client->wants_bell) {
        client->wants_bell = true;
        arm_bell(client);
        if (!TAILQ_EMPTY(&client->ops.ended))
            doorbell_wake_client(client->channel, client->bell[1]);
    }
    return client_leave(client, client->bell[0]);
}

void wake_event_loop(kvr_client *client)
{
    if (client->wants_bell)
        send(client->bell[1], "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int kvr_wake(kvr_client *client)
{
    int code = client_enter(client);
    if (code != 0)
        return code;
    wake_event_loop(client);
    return client_leave(client, 0);
}

int kvr_signal(kvr_client *client, kvr_op id)
{
    struct op *op;
    int code = enter_op(client, id, &op);
    if (code != 0)
        return code;
    if (op->place == PLACE_FENCED) {
        op->entry.submitted_ns = clock_now_ns();
        op_start(client, op);
    }
    return client_leave(client, 0);
}

int kvr_cancel(kvr_client *client, kvr_op id)
{
    struct op *op;
    int code = enter_op(client, id, &op);
    if (code != 0)
        return code;
    if (op->ended)
        code = FAIL(api_error(), EALREADY, "the operation has ended");
    else if (!op_cancel(client, op, -ECANCELED, "cancelled"))
        code = FAIL(api_error(), EBUSY, "the copy has started, and will run to its end");
    return client_leave(client, code);
}

int kvr_forget(kvr_client *client, kvr_op id)
{
    struct op *op;
    int code = enter_op(client, id, &op);
    if (code != 0)
        return code;
    op_forget(client, op);
    return client_leave(client, 0);
}
