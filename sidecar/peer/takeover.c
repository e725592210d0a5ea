/* The receiver's side of a drain: it gives each list to the store, and answers with receipts. */
#include "sidecar/peer/takeover.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/peer/handover_protocol.h"
#include "sidecar/peer/owners.h"

#define LONGEST_LIST_NS MINUTE
#define LONGEST_FINISH_NS (30 * SECOND)
#define SEND_NS (5 * SECOND)

struct takeover {
    struct cluster *cluster;
    struct wire *wire;
    struct intake *intake;
    struct block_list list;
    enum step step;
    int64_t busy_due_ns;
    uint64_t taken_blocks;
};

struct store_call {
    struct event event;
    void (*function)(void *argument);
    void *argument;
    sem_t done;
};

static void deliver_call(struct event *event)
{
    struct store_call *call = CONTAINER_OF(event, struct store_call, event);
    call->function(call->argument);
    sem_post(&call->done);
}

/* While the control thread is stuck, so is the caller, whose peer then finds it silent. */
void cluster_call_store(struct cluster *cluster, void (*function)(void *argument), void *argument)
{
    struct store_call call = {.function = function, .argument = argument};
    sem_init(&call.done, 0, 0);
    event_queue_post(cluster->store_events, &call.event, deliver_call);
    while (sem_wait(&call.done) != 0)
        continue;
    sem_destroy(&call.done);
}

struct address cluster_own_address(struct cluster *cluster)
{
    return membership_address(cluster->membership);
}

/* ---- On the control thread ---- */

static void step_list(void *argument)
{
    struct takeover *takeover = argument;
    if ((takeover->step = intake_step(takeover->intake)) == STEP_DONE)
        intake_end_list(takeover->intake);
}

static void begin_list(void *argument)
{
    struct takeover *takeover = argument;
    intake_begin_list(takeover->intake, &takeover->list, clock_now_ns() + LONGEST_LIST_NS);
    step_list(takeover);
}

static void end_intake(void *intake)
{
    intake_end_list(intake);
    intake_destroy(intake);
}

/* ---- On the connection's ---- */

static int check_willing(const struct cluster *cluster, struct error *error)
{
    if (cluster->stopping)
        return FAIL(error, ESHUTDOWN, "this sidecar is stopping");
    return cluster->is_draining ? FAIL(error, EBUSY, "this host is being drained itself") : 0;
}

/* This is also how it learns that the drain was stopped. */
static int say_busy_if_due(struct takeover *takeover, struct error *error)
{
    int64_t now_ns = clock_now_ns();
    if (now_ns < takeover->busy_due_ns)
        return 0;
    takeover->busy_due_ns = now_ns + BUSY_EVERY_NS;
    wire_begin(takeover->wire, FRAME_BUSY);
    wire_end(takeover->wire);
    int code = check_willing(takeover->cluster, error);
    return code ? code : wire_flush(takeover->wire, now_ns + SEND_NS, error);
}

static int take_list(struct takeover *takeover, struct reader *body, struct error *error)
{
    struct block_list *list = &takeover->list;
    int code = protocol_read_list(body, list, error);
    if (code != 0)
        return code;
    cluster_call_store(takeover->cluster, begin_list, takeover);
    for (int64_t pause_ns = 50 * MICROSECOND; takeover->step != STEP_DONE;
         pause_ns = MIN(pause_ns * 5 / 4, MILLISECOND)) {
        if ((code = say_busy_if_due(takeover, error)) != 0)
            return code;
        if (takeover->step == STEP_WAIT)
            clock_sleep(pause_ns);
        cluster_call_store(takeover->cluster, step_list, takeover);
    }
    for (uint32_t i = 0; i < list->count; i++)
        takeover->taken_blocks += list->receipts[i] == RECEIPT_TAKEN;
    protocol_write_receipts(takeover->wire, list);
    return 0;
}

static int finish(struct takeover *takeover, struct error *error)
{
    struct cluster *cluster = takeover->cluster;
    int64_t deadline_ns = clock_now_ns() + LONGEST_FINISH_NS;
    while (cluster_flush(cluster, clock_now_ns() + BUSY_EVERY_NS, error) != 0 ||
           !membership_is_listed(cluster->membership)) {
        int code = say_busy_if_due(takeover, error);
        if (code != 0)
            return code;
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "this host cannot tell the directory what it has taken");
        clock_sleep(10 * MILLISECOND);
    }
    wire_begin(takeover->wire, FRAME_FINISH);
    wire_end(takeover->wire);
    return 0;
}

/* A draining host may have nothing for this one for long. A stop ends the wait. */
static int take_frame(struct takeover *takeover, struct error *error)
{
    struct frame frame;
    int code = wire_receive(takeover->wire, &frame, MAX_PEER_FRAME_BYTES, NEVER, error);
    if (code != 0 || (code = check_willing(takeover->cluster, error)) != 0)
        return code;
    takeover->busy_due_ns = clock_now_ns() + BUSY_EVERY_NS;
    if (frame.type == FRAME_LIST)
        code = take_list(takeover, &frame.body, error);
    else if (frame.type == FRAME_FINISH)
        code = finish(takeover, error);
    else
        code = FAIL(error, EPROTO, "it sent a frame of type %u in a drain", frame.type);
    return code ? code : wire_flush(takeover->wire, clock_now_ns() + SEND_NS, error);
}

int takeover_serve(struct cluster *cluster, struct wire *wire, struct error *error)
{
    struct reader body;
    struct address from, self = cluster_own_address(cluster);
    int code = wire_expect(wire, FRAME_DRAIN, &body, ADDRESS_BYTES, 0, error);
    if (code != 0 || (code = protocol_read_drain(&body, &from, error)) != 0)
        return code;
    if (strcmp(from.text, self.text) == 0)
        return FAIL(error, EINVAL, "a host cannot be drained to itself");
    if ((code = check_willing(cluster, error)) != 0)
        return code;
    struct takeover *takeover = calloc(1, sizeof *takeover);
    struct intake *intake = takeover ? intake_create(cluster->store, &cluster->source) : NULL;
    if (!intake) {
        free(takeover);
        return FAIL_MEMORY(error);
    }
    *takeover = (struct takeover){cluster, wire, intake};
    if (cluster->known_owners.add(&cluster->known_owners, intake_query(intake), &from))
        protocol_write_drain(wire, &self);
    else
        code = FAIL(error, EUSERS, "this host cannot fetch from one more peer");
    while (code == 0)
        code = take_frame(takeover, error);
    cluster_call_store(cluster, end_intake, intake);
    log_info("took over %" PRIu64 " blocks from the drain of %s", takeover->taken_blocks,
             from.text);
    free(takeover);
    return code;
}
