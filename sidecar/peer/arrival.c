/* A connection that has just been accepted: its handshake, and its first frame. */
#include <errno.h>
#include <stdlib.h>

#include "sidecar/peer/guests.h"
#include "sidecar/peer/handover_protocol.h"

struct arrival {
    struct task task;
    struct guest guest;
    struct handshake handshake;
    bool is_trusted;
    int64_t deadline_ns;
};

static int shake_hands(struct arrival *arrival, struct error *error)
{
    struct guest *guest = &arrival->guest;
    if (guest->wire.fd < 0) {
        guest->wire = wire_open(guest->visitor->fd);
        handshake_begin(&arrival->handshake, &guest->wire, LISTENER, SERVICE_PEER,
                        &guest->cluster->credentials);
    }
    int code = handshake_advance(&arrival->handshake, &guest->wire, 0, error);
    if (code == 0) {
        net_visitor_trust(guest->visitor);
        arrival->is_trusted = true;
        arrival->deadline_ns = clock_now_ns() + LINK_SETUP_NS;
    }
    return code;
}

static int hand_on(struct arrival *arrival, struct error *error)
{
    struct guest *guest = &arrival->guest;
    uint32_t features = guest->wire.agreement.features;
    struct frame frame;
    int code = wire_receive(&guest->wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
    if (code != 0)
        return code;
    wire_put_back(&guest->wire, &frame);
    task_unwatch(&arrival->task);
    if (frame.type == FRAME_DRAIN && features & CLUSTER_DRAIN)
        return takeover_start(guest, arrival->task.loop, error);
    if (frame.type == FRAME_JOIN && features & CLUSTER_STREAMS)
        return outbound_stream_start(guest, arrival->task.loop, error);
    return requester_start(guest, arrival->task.loop, error);
}

static void run(struct task *task)
{
    struct arrival *arrival = CONTAINER_OF(task, struct arrival, task);
    struct wire *wire = &arrival->guest.wire;
    struct error error;
    int code = arrival->is_trusted ? 0 : shake_hands(arrival, &error);
    if (code == 0)
        code = hand_on(arrival, &error);
    if (code == -ETIMEDOUT && clock_now_ns() < arrival->deadline_ns &&
        (code = task_watch(task, WATCH_SOCKET, wire->fd, wire_poll_events(wire), &error)) == 0) {
        task_wake_at(task, arrival->deadline_ns);
        return;
    }
    task_end(task);
    if (code != 0)
        net_visitor_leave(arrival->guest.visitor, wire, code, &error);
}

static void free_arrival(struct task *task)
{
    free(CONTAINER_OF(task, struct arrival, task));
}

int arrival_adopt(void *context, struct net_visitor *visitor, struct error *error)
{
    struct cluster *cluster = context;
    struct arrival *arrival = malloc(sizeof *arrival);
    if (!arrival)
        return FAIL_MEMORY(error);
    *arrival = (struct arrival){.guest = {cluster, visitor, {.fd = -1}},
                                .deadline_ns = clock_now_ns() + HANDSHAKE_NS};
    task_start(&arrival->task, loops_next(&cluster->loops), run, free_arrival);
    return 0;
}
