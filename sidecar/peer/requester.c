/* The task of a host that fetches from this one: its control connection, and its link. */
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "sidecar/peer/guests.h"

#define MAX_UNSENT_BYTES (4 * MIB) /* more than the grants of all open asks */
/* Short enough that one block keeps several streams busy, and long enough to cost nothing. */
#define CHUNK_PAGES 64

/* ---- From the store ---- */

static struct requester *requester_of(const struct served_read *served)
{
    return CONTAINER_OF(served->serving, struct requester, serving);
}

static void deliver_answer(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    struct requester *requester = requester_of(served);
    pthread_mutex_lock(&requester->lock);
    serving_take_answer(served);
    pthread_mutex_unlock(&requester->lock);
    task_wake(&requester->task);
}

void requester_read_answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    struct served_read *served = CONTAINER_OF(read, struct served_read, read);
    event_queue_post(&requester_of(served)->task.loop->events, &served->event, deliver_answer);
}

/* ---- Beginning ---- */

/* Streams open later, so what was promised counts. The other half is for single streams. */
static void offer_streams(struct requester *requester)
{
    struct cluster *cluster = requester->guest.cluster;
    struct session *session = &requester->session;
    randombytes_buf(session->token, sizeof session->token);
    session->chunk_pages = CHUNK_PAGES;
    pthread_mutex_lock(&cluster->lock);
    uint32_t sockets = cluster->requester_count + cluster->promised_streams;
    session->max_streams = sockets < cluster->max_sockets / 2 ? MAX_STREAMS : 1;
    cluster->promised_streams += session->max_streams;
    pthread_mutex_unlock(&cluster->lock);
    write_bytes(wire_begin(&requester->guest.wire, FRAME_SESSION), session, sizeof *session);
    wire_end(&requester->guest.wire);
}

static int begin_serving(struct requester *requester, struct error *error)
{
    struct cluster *cluster = requester->guest.cluster;
    struct wire *wire = &requester->guest.wire;
    int code = requester->link ? 0
                               : link_open(&requester->link, cluster->nics, wire, LISTENER,
                                           clock_now_ns() + LINK_SETUP_NS, error);
    if (code != 0 || (code = agree_on_link(&requester->task, requester->link, wire, error)) != 0)
        return code;
    if (uses_streams(requester->link, wire))
        offer_streams(requester);
    struct serving_config config = {
        .store = cluster->store,
        .store_events = cluster->store_events,
        .traffic = &requester->contact.traffic,
        .wire = wire,
        .chunk_pages = requester->session.chunk_pages,
        .boot_id = cluster->boot_id,
        .pin_timeout_ns = cluster->config.pin_timeout_ns,
        .last_pin = &cluster->last_pin,
    };
    serving_init(&requester->serving, &config);
    contact_note_connected(cluster, &requester->contact, requester->link, wire);
    pthread_mutex_lock(&cluster->lock);
    if (cluster->requester_count < MAX_PEERS) {
        TAILQ_INSERT_TAIL(&cluster->requesters, &requester->contact, link);
        cluster->requester_count++;
        requester->stage = REQUESTER_SERVED;
    } else {
        code = FAIL(error, EUSERS, "there are already %d requesters", MAX_PEERS);
    }
    pthread_mutex_unlock(&cluster->lock);
    return code;
}

/* ---- Serving: each step gives -ETIMEDOUT if there was nothing to do ---- */

static int take_frame(struct requester *requester, struct error *error)
{
    struct frame frame;
    int code = wire_receive(&requester->guest.wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
    if (code != 0)
        return code;
    pthread_mutex_lock(&requester->lock);
    code = serving_take_frame(&requester->serving, &frame, moment_now(), error);
    pthread_mutex_unlock(&requester->lock);
    return code;
}

static int note_sending(struct requester *requester, int code)
{
    if (code == 0) {
        requester->is_sending = false;
        pthread_mutex_lock(&requester->lock);
        serving_end_chunk(&requester->serving, &requester->chunk, true, clock_now_ns());
        pthread_mutex_unlock(&requester->lock);
    }
    return code == -EAGAIN ? 0 : code;
}

static int grant_through_link(struct requester *requester, struct error *error)
{
    const struct chunk *chunk = &requester->chunk;
    pthread_mutex_lock(&requester->lock);
    requester->is_sending =
        serving_grant_next(&requester->serving, clock_now_ns(), &requester->chunk);
    pthread_mutex_unlock(&requester->lock);
    if (!requester->is_sending)
        return -ETIMEDOUT;
    return note_sending(requester,
                        link_send(requester->link, chunk->extents, chunk->extent_count, 0, error));
}

/* Frames come before the next grant, so that through a link no confirmation waits behind many. */
static int take_step(struct task *task, struct error *error)
{
    struct requester *requester = CONTAINER_OF(task, struct requester, task);
    if (requester->is_sending)
        return note_sending(requester, link_resume(requester->link, 0, error));
    int code = take_frame(requester, error);
    return code == -ETIMEDOUT && !requester->session.chunk_pages
               ? grant_through_link(requester, error)
               : code;
}

static int advance(struct requester *requester, struct error *error)
{
    pthread_mutex_lock(&requester->lock);
    int code = requester->stream_code;
    if (code != 0)
        *error = requester->stream_error;
    else
        code = serving_advance(&requester->serving, clock_now_ns(), error);
    outbound_streams_wake(requester);
    task_wake_at(&requester->task, serving_due_ns(&requester->serving));
    pthread_mutex_unlock(&requester->lock);
    return code;
}

static int serve(struct requester *requester, struct error *error)
{
    struct wire *wire = &requester->guest.wire;
    int code = task_take_steps(&requester->task, take_step, error);
    if (code != 0 || (code = advance(requester, error)) != 0)
        return code;
    if (requester->is_sending)
        return task_watch(&requester->task, WATCH_SOCKET, wire->fd, POLLOUT, error);
    wire_flush(wire, 0, error); /* a failure shows again when it receives */
    if (wire->out.bytes > MAX_UNSENT_BYTES)
        return FAIL(error, EPROTO, "it does not read what it is sent");
    wire_trim(wire);
    return task_watch(&requester->task, WATCH_SOCKET, wire->fd, wire_poll_events(wire), error);
}

/* ---- Ending ---- */

static void stop_serving(struct requester *requester)
{
    pthread_mutex_lock(&requester->lock);
    serving_close(&requester->serving);
    if (requester->is_sending)
        serving_end_chunk(&requester->serving, &requester->chunk, false, clock_now_ns());
    for (uint32_t i = 0; i < MAX_STREAMS; i++) {
        if (requester->streams[i])
            task_wake(requester->streams[i]);
    }
    pthread_mutex_unlock(&requester->lock);
}

/* The reason leaves before the streams close, so that the requester sees it first. */
static void hang_up(struct requester *requester, int code, const struct error *error)
{
    struct cluster *cluster = requester->guest.cluster;
    pthread_mutex_lock(&cluster->lock);
    cluster->promised_streams -= requester->session.max_streams;
    if (requester->stage == REQUESTER_SERVED) {
        TAILQ_REMOVE(&cluster->requesters, &requester->contact, link);
        cluster->requester_count--;
    }
    pthread_mutex_unlock(&cluster->lock);
    task_unwatch(&requester->task);
    /* In the midst of pages, the reason would be taken for some of their bytes. */
    if (requester->is_sending)
        shutdown(requester->guest.wire.fd, SHUT_WR);
    net_visitor_leave(requester->guest.visitor, &requester->guest.wire, code, error);
    requester->stage = REQUESTER_CLOSED;
    stop_serving(requester);
}

static bool is_done(struct requester *requester)
{
    pthread_mutex_lock(&requester->lock);
    bool is_unused = serving_is_done(&requester->serving) && requester->contact.streams == 0;
    pthread_mutex_unlock(&requester->lock);
    return is_unused;
}

static void run(struct task *task)
{
    struct requester *requester = CONTAINER_OF(task, struct requester, task);
    struct error error;
    int code = requester->stage == REQUESTER_AGREEING ? begin_serving(requester, &error) : 0;
    if (requester->stage == REQUESTER_SERVED)
        code = serve(requester, &error);
    if (code != 0 && code != -EINPROGRESS)
        hang_up(requester, code, &error);
    /* The link may outlast the pins: a read that it still serves can no longer be confirmed. */
    if (requester->stage == REQUESTER_CLOSED && close_link(task, &requester->link) &&
        is_done(requester))
        task_end(task);
}

static void free_requester(struct task *task)
{
    struct requester *requester = CONTAINER_OF(task, struct requester, task);
    pthread_mutex_destroy(&requester->lock);
    free(requester);
}

int requester_start(const struct guest *guest, struct loop *loop, struct error *error)
{
    struct requester *requester = malloc(sizeof *requester);
    if (!requester)
        return FAIL_MEMORY(error);
    *requester = (struct requester){
        .guest = *guest, .contact.address = guest->visitor->who, .lock = PTHREAD_MUTEX_INITIALIZER};
    serving_init(&requester->serving, &(struct serving_config){0});
    task_start(&requester->task, loop, run, free_requester);
    return 0;
}
