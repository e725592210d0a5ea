/*
 * Serving one peer, on its connection's thread. Its asks go to the store a few at a time, so that
 * what it can pin or buffer is bounded, and the next is read from the SSD while the last is sent.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "sidecar/peer/handover_protocol.h"
#include "sidecar/peer/takeover.h"

#define LONGEST_TIMEOUT_NS (5 * SECOND)
#define MAX_UNSENT_BYTES MIB

struct served_read {
    struct remote_read read;
    struct event event;
    struct store *store;
    struct requester *requester;
    TAILQ_ENTRY(served_read) link;
    struct pin pin;
    int64_t asked_ms, expires_ns;
};

TAILQ_HEAD(served_list, served_read);

struct requester {
    struct event_queue events;
    struct contact contact;
    struct cluster *cluster;
    struct wire *wire;
    struct link *link;
    struct event last_event;
    struct served_list queued, ready, granted; /* and those that are with the store */
    uint32_t open_count;                       /* all of them */
    uint32_t started_count;                    /* all but the queued */
    uint64_t started_pages;
};

static void free_served(struct served_read *served)
{
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        free(served->read.segments[g]);
    free(served);
}

/* ---- On the control thread ---- */

static void deliver_ask(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    store_begin_remote_read(served->store, &served->read);
}

static void deliver_ready(struct event *event);

void peer_server_read_answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    struct served_read *served = CONTAINER_OF(read, struct served_read, read);
    event_queue_post(&served->requester->events, &served->event, deliver_ready);
}

static void deliver_end(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    store_end_remote_read(served->store, &served->read);
}

void peer_server_read_released(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    free_served(CONTAINER_OF(read, struct served_read, read));
}

/* Here, because only the control thread knows when it has done posting to the event queue. */
static void deliver_farewell(struct event *event)
{
    struct requester *requester = CONTAINER_OF(event, struct requester, last_event);
    event_queue_close(&requester->events);
    free(requester);
}

/* ---- Remote reads ---- */

static void deliver_ready(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    TAILQ_INSERT_TAIL(&served->requester->ready, served, link);
}

/* Half of the room for buffers at most, so that a silent peer cannot keep the SSD from the others.
 */
static void submit_queued(struct requester *requester)
{
    uint64_t max_pages = store_remote_buffer_bytes(requester->cluster->store) / 2 / PAGE_BYTES;
    for (struct served_read *served; (served = TAILQ_FIRST(&requester->queued));) {
        uint64_t pages = served->read.batch.pages;
        if (requester->started_count >= 2 && requester->started_pages + pages > max_pages)
            return;
        TAILQ_REMOVE(&requester->queued, served, link);
        requester->started_count++;
        requester->started_pages += pages;
        event_queue_post(requester->cluster->store_events, &served->event, deliver_ask);
    }
}

static void end(struct requester *requester, struct served_list *list, struct served_read *served)
{
    TAILQ_REMOVE(list, served, link);
    requester->open_count--;
    requester->started_count--;
    requester->started_pages -= served->read.batch.pages;
    event_queue_post(requester->cluster->store_events, &served->event, deliver_end);
}

static int grant(struct requester *requester, struct served_read *served, struct error *error)
{
    struct cluster *cluster = requester->cluster;
    const struct read_batch *batch = &served->read.batch;
    served->pin.boot_id = cluster->boot_id;
    served->pin.number = ++cluster->last_pin;
    protocol_write_grant(requester->wire, served->pin, batch, served->asked_ms);
    requester->contact.counters.missing_blocks += batch->count - batch->delivered;
    if (batch->delivered == 0) {
        end(requester, &requester->ready, served);
        return 0;
    }
    TAILQ_REMOVE(&requester->ready, served, link);
    TAILQ_INSERT_TAIL(&requester->granted, served, link);
    served->expires_ns =
        clock_now_ns() + protocol_allowance_ns(cluster->config.pin_timeout_ns, batch->pages);
    const struct transfer_block *last = &batch->transfer.blocks[batch->delivered - 1];
    return link_send(requester->link, batch->transfer.extents,
                     last->first_extent + last->extent_count, served->expires_ns, error);
}

/* The peer may still be reading. It learns from the confirmation that its bytes are worthless. */
static int64_t expire_pins(struct requester *requester)
{
    int64_t now_ns = clock_now_ns();
    int64_t next_ns = NEVER;
    for (struct served_read *served = TAILQ_FIRST(&requester->granted), *next; served;
         served = next) {
        next = TAILQ_NEXT(served, link);
        if (now_ns < served->expires_ns) {
            next_ns = MIN(next_ns, served->expires_ns);
        } else {
            requester->contact.counters.lost_pins++;
            end(requester, &requester->granted, served);
        }
    }
    return next_ns;
}

/* ---- Frames ---- */

static int take_ask(struct requester *requester, struct reader *body, struct error *error)
{
    if (requester->open_count == MAX_OPEN_ASKS)
        return FAIL(error, EPROTO, "it has more than %d asks open", MAX_OPEN_ASKS);
    struct served_read *served = calloc(1, sizeof *served);
    if (!served)
        return FAIL_MEMORY(error);
    int64_t timeout_ns;
    int code = protocol_read_ask(body, &served->pin.ask, &served->read, &timeout_ns, error);
    if (code != 0) {
        free_served(served);
        return code;
    }
    served->store = requester->cluster->store;
    served->requester = requester;
    served->asked_ms = clock_date_ms();
    served->read.keeps_stamps = requester->wire->agreement.features & CLUSTER_STAMPS;
    served->read.batch.deadline_ns = clock_now_ns() + MIN(timeout_ns, LONGEST_TIMEOUT_NS);
    TAILQ_INSERT_TAIL(&requester->queued, served, link);
    requester->open_count++;
    return 0;
}

static int take_release(struct requester *requester, struct reader *body, struct error *error)
{
    struct pin pin;
    struct served_read *served;
    read_bytes(body, &pin, sizeof pin);
    TAILQ_FOREACH (served, &requester->granted, link) {
        if (memcmp(&served->pin, &pin, sizeof pin) == 0)
            break;
    }
    struct writer *confirmation = wire_begin(requester->wire, FRAME_CONFIRM);
    write_bytes(confirmation, &pin, sizeof pin);
    write_u32(confirmation, served != NULL);
    wire_end(requester->wire);
    if (served) {
        contact_count(&requester->contact, &served->read.batch);
        end(requester, &requester->granted, served);
    }
    return wire_check_end(body, "a release", error);
}

/* Until there is none to be had, or for one window's worth. Returns 1 if there may be more. */
static int take_frames(struct requester *requester, struct error *error)
{
    for (unsigned i = 0; i < 2 * MAX_OPEN_ASKS; i++) {
        struct frame frame;
        int code = wire_receive(requester->wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
        if (code != 0)
            return code == -ETIMEDOUT ? 0 : code;
        if (frame.type == FRAME_ASK)
            code = take_ask(requester, &frame.body, error);
        else if (frame.type == FRAME_RELEASE)
            code = take_release(requester, &frame.body, error);
        else
            code = FAIL(error, EPROTO, "it sent a frame of the unknown type %u", frame.type);
        if (code != 0)
            return code;
    }
    return 1;
}

/* One grant between two looks at the wire, so that confirmations do not wait behind many. */
static int take_turn(struct requester *requester, struct error *error)
{
    int more = take_frames(requester, error);
    if (more < 0)
        return more;
    if (requester->wire->out.bytes > MAX_UNSENT_BYTES)
        return FAIL(error, EPROTO, "it does not read what it is sent");
    int64_t wake_ns = expire_pins(requester);
    submit_queued(requester);
    event_queue_deliver(&requester->events);
    if (!TAILQ_EMPTY(&requester->ready))
        return grant(requester, TAILQ_FIRST(&requester->ready), error);
    struct pollfd watch = {.fd = requester->wire->fd, .events = wire_poll_events(requester->wire)};
    event_queue_wait(&requester->events, &watch, 1, more ? 0 : wake_ns);
    return 0;
}

static void end_all(struct requester *requester)
{
    for (struct served_read *served = TAILQ_FIRST(&requester->queued), *next; served;
         served = next) {
        next = TAILQ_NEXT(served, link);
        free_served(served);
    }
    while (!TAILQ_EMPTY(&requester->granted))
        end(requester, &requester->granted, TAILQ_FIRST(&requester->granted));
    while (requester->started_count > 0) {
        if (TAILQ_EMPTY(&requester->ready))
            event_queue_wait(&requester->events, NULL, 0, NEVER);
        event_queue_deliver(&requester->events);
        while (!TAILQ_EMPTY(&requester->ready))
            end(requester, &requester->ready, TAILQ_FIRST(&requester->ready));
    }
}

static int serve(struct requester *requester, struct error *error)
{
    struct cluster *cluster = requester->cluster;
    int code = link_accept(&requester->link, cluster->nics, requester->wire,
                           clock_now_ns() + LINK_SETUP_NS, error);
    if (code != 0)
        return code;
    contact_describe(cluster, &requester->contact, requester->link, NULL);
    pthread_mutex_lock(&cluster->lock);
    TAILQ_INSERT_TAIL(&cluster->requesters, &requester->contact, link);
    pthread_mutex_unlock(&cluster->lock);
    while ((code = take_turn(requester, error)) == 0)
        continue;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_REMOVE(&cluster->requesters, &requester->contact, link);
    pthread_mutex_unlock(&cluster->lock);
    link_close(requester->link);
    end_all(requester);
    return code;
}

static int serve_requester(struct cluster *cluster, struct wire *wire, const char *who,
                           struct error *error)
{
    struct requester *requester = aligned_alloc(alignof(struct requester), sizeof *requester);
    if (!requester)
        return FAIL_MEMORY(error);
    *requester = (struct requester){.cluster = cluster, .wire = wire};
    text_copy(requester->contact.address.text, sizeof requester->contact.address.text, who);
    TAILQ_INIT(&requester->queued);
    TAILQ_INIT(&requester->ready);
    TAILQ_INIT(&requester->granted);
    int code = event_queue_open(&requester->events, error);
    if (code == 0)
        code = serve(requester, error);
    event_queue_post(cluster->store_events, &requester->last_event, deliver_farewell);
    return code;
}

/* The first frame tells a host that drains from a requester. */
int peer_server_serve(void *cluster, struct wire *wire, const char *who, struct error *error)
{
    struct frame frame = {0};
    if (wire->agreement.features & CLUSTER_DRAIN) {
        int code =
            wire_receive(wire, &frame, MAX_PEER_FRAME_BYTES, clock_now_ns() + LINK_SETUP_NS, error);
        if (code != 0)
            return code;
        wire_put_back(wire, &frame);
    }
    return frame.type == FRAME_DRAIN ? takeover_serve(cluster, wire, error)
                                     : serve_requester(cluster, wire, who, error);
}
