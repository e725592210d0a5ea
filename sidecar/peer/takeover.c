/* The receiver's side of a drain: a task that gives each list to the store, and sends receipts. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/peer/guests.h"
#include "sidecar/peer/handover_protocol.h"

#define LONGEST_LIST_NS MINUTE
#define LONGEST_FINISH_NS (30 * SECOND)
#define POLL_NS MILLISECOND

struct takeover {
    struct task task;
    struct guest guest;
    struct address from;
    enum {
        AWAITING_FRAME,
        TAKING_LIST,
        FINISHING,
        ENDED,
    } stage;
    int64_t busy_due_ns, step_due_ns, finish_deadline_ns;
    uint64_t taken_blocks, changes;

    /* The control thread's while `is_with_store`. If that is stuck, the peer finds us silent. */
    bool is_with_store;
    struct event event;
    struct intake *intake;
    struct block_list list;
    enum step step;
};

/* ---- To the control thread and back ---- */

static void call_store(struct takeover *takeover, void (*function)(struct event *))
{
    takeover->is_with_store = true;
    task_unwatch(&takeover->task);
    event_queue_post(takeover->guest.cluster->store_events, &takeover->event, function);
}

static void deliver_return(struct event *event)
{
    struct takeover *takeover = CONTAINER_OF(event, struct takeover, event);
    takeover->is_with_store = false;
    takeover->step_due_ns = takeover->step == STEP_WAIT ? clock_now_ns() + POLL_NS : 0;
    task_wake(&takeover->task);
}

static void step_list(struct event *event)
{
    struct takeover *takeover = CONTAINER_OF(event, struct takeover, event);
    if ((takeover->step = intake_step(takeover->intake)) == STEP_DONE)
        intake_end_list(takeover->intake);
    event_queue_post(&takeover->task.loop->events, event, deliver_return);
}

static void begin_list(struct event *event)
{
    struct takeover *takeover = CONTAINER_OF(event, struct takeover, event);
    intake_begin_list(takeover->intake, &takeover->list, clock_now_ns() + LONGEST_LIST_NS);
    step_list(event);
}

static void end_intake(struct event *event)
{
    struct takeover *takeover = CONTAINER_OF(event, struct takeover, event);
    intake_end_list(takeover->intake);
    intake_destroy(takeover->intake);
    event_queue_post(&takeover->task.loop->events, event, deliver_return);
}

/* ---- On its loop: each stage gives -EINPROGRESS when it has to wait ---- */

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
    wire_begin(&takeover->guest.wire, FRAME_BUSY);
    wire_end(&takeover->guest.wire);
    int code = check_willing(takeover->guest.cluster, error);
    if (code == 0)
        code = wire_flush(&takeover->guest.wire, 0, error);
    return code == -ETIMEDOUT ? 0 : code;
}

static int follow_list(struct takeover *takeover, struct error *error)
{
    const struct block_list *list = &takeover->list;
    if (takeover->step == STEP_DONE) {
        for (uint32_t i = 0; i < list->count; i++)
            takeover->taken_blocks += list->receipts[i] == RECEIPT_TAKEN;
        protocol_write_receipts(&takeover->guest.wire, list);
        takeover->stage = AWAITING_FRAME;
        return 0;
    }
    int code = say_busy_if_due(takeover, error);
    if (code != 0)
        return code;
    if (clock_now_ns() < takeover->step_due_ns)
        task_wake_at(&takeover->task, takeover->step_due_ns);
    else
        call_store(takeover, step_list);
    return -EINPROGRESS;
}

static int finish(struct takeover *takeover, struct error *error)
{
    const struct membership *membership = takeover->guest.cluster->membership;
    if (membership_has_published(membership, takeover->changes) &&
        membership_is_listed(membership)) {
        wire_begin(&takeover->guest.wire, FRAME_FINISH);
        wire_end(&takeover->guest.wire);
        takeover->stage = AWAITING_FRAME;
        return 0;
    }
    int code = say_busy_if_due(takeover, error);
    if (code != 0)
        return code;
    if (clock_now_ns() >= takeover->finish_deadline_ns)
        return FAIL(error, ETIMEDOUT, "this host cannot tell the directory what it has taken");
    task_wake_at(&takeover->task, clock_now_ns() + POLL_NS);
    return -EINPROGRESS;
}

/* A draining host may have nothing for this one for long. One that reads nothing is not heard. */
static int receive(struct takeover *takeover, struct frame *frame, struct error *error)
{
    struct wire *wire = &takeover->guest.wire;
    int code = wire_flush(wire, 0, error);
    int awaited = code == 0 ? POLLIN : POLLOUT;
    if (code != -ETIMEDOUT)
        code = wire_receive(wire, frame, MAX_PEER_FRAME_BYTES, 0, error);
    if (code != -ETIMEDOUT)
        return code;
    code = task_watch(&takeover->task, WATCH_SOCKET, wire->fd, awaited, error);
    return code ? code : -EINPROGRESS;
}

static int take_frame(struct takeover *takeover, struct error *error)
{
    struct cluster *cluster = takeover->guest.cluster;
    struct frame frame;
    int code = receive(takeover, &frame, error);
    if (code != 0 || (code = check_willing(cluster, error)) != 0)
        return code;
    takeover->busy_due_ns = clock_now_ns() + BUSY_EVERY_NS;
    if (frame.type == FRAME_FINISH) {
        task_unwatch(&takeover->task);
        takeover->stage = FINISHING;
        takeover->changes = membership_changes(cluster->membership);
        takeover->finish_deadline_ns = clock_now_ns() + LONGEST_FINISH_NS;
        return 0;
    }
    if (frame.type != FRAME_LIST)
        return FAIL(error, EPROTO, "it sent a frame of type %u in a drain", frame.type);
    if ((code = protocol_read_list(&frame.body, &takeover->list, error)) != 0)
        return code;
    takeover->stage = TAKING_LIST;
    call_store(takeover, begin_list);
    return -EINPROGRESS;
}

static void hang_up(struct takeover *takeover, int code, const struct error *error)
{
    takeover->stage = ENDED;
    call_store(takeover, end_intake);
    log_info("took over %" PRIu64 " blocks from the drain of %s", takeover->taken_blocks,
             takeover->from.text);
    net_visitor_leave(takeover->guest.visitor, &takeover->guest.wire, code, error);
}

static void run(struct task *task)
{
    static int (*const stages[])(struct takeover *, struct error *) = {
        [AWAITING_FRAME] = take_frame, [TAKING_LIST] = follow_list, [FINISHING] = finish};
    struct takeover *takeover = CONTAINER_OF(task, struct takeover, task);
    if (takeover->is_with_store)
        return;
    if (takeover->stage == ENDED) {
        task_end(task);
        return;
    }
    struct error error;
    int code = stages[takeover->stage](takeover, &error);
    if (code == 0)
        task_wake(task);
    else if (code != -EINPROGRESS)
        hang_up(takeover, code, &error);
}

static void free_takeover(struct task *task)
{
    free(CONTAINER_OF(task, struct takeover, task));
}

int takeover_start(struct guest *guest, struct loop *loop, struct error *error)
{
    struct cluster *cluster = guest->cluster;
    struct reader body;
    struct address from, self = membership_address(cluster->membership);
    int code = wire_expect(&guest->wire, FRAME_DRAIN, &body, ADDRESS_BYTES, 0, error);
    if (code != 0 || (code = protocol_read_drain(&body, &from, error)) != 0)
        return code;
    if (strcmp(from.text, self.text) == 0)
        return FAIL(error, EINVAL, "a host cannot be drained to itself");
    if ((code = check_willing(cluster, error)) != 0)
        return code;
    struct takeover *takeover = malloc(sizeof *takeover);
    struct intake *intake = takeover ? intake_create(cluster->store, &cluster->source) : NULL;
    if (!intake) {
        free(takeover);
        return FAIL_MEMORY(error);
    }
    *takeover = (struct takeover){.guest = *guest, .from = from, .intake = intake};
    task_start(&takeover->task, loop, run, free_takeover);
    if (cluster->known_owners.add(&cluster->known_owners, intake_query(intake), &from))
        protocol_write_drain(&takeover->guest.wire, &self);
    else
        hang_up(takeover, FAIL(error, EUSERS, "this host cannot fetch from one more peer"), error);
    return 0;
}
