/* The task of a peer that this host fetches from: its control connection, and its link. */
#include <errno.h>

#include "base/log.h"
#include "sidecar/peer/owners.h"

#define FORGET_AFTER_NS (300 * SECOND)

/* ---- From the store ---- */

static void deliver_fetch(struct event *event)
{
    struct fetch *fetch = CONTAINER_OF(event, struct fetch, event);
    struct peer *peer = CONTAINER_OF(fetch->batch->holder, struct peer, holder);
    pthread_mutex_lock(&peer->lock);
    fetching_add(&peer->fetching, fetch, clock_now_ns());
    pthread_mutex_unlock(&peer->lock);
    peer->queries--;
    task_wake(&peer->task);
}

void fetcher_read(struct source *source, struct read_batch *batch)
{
    (void)source;
    struct peer *peer = CONTAINER_OF(batch->holder, struct peer, holder);
    struct fetch *fetch = fetch_create(batch);
    if (fetch) {
        peer->queries++;
        event_queue_post(&peer->task.loop->events, &fetch->event, deliver_fetch);
    }
}

/* ---- Connecting: each stage gives -EINPROGRESS until it has ended ---- */

static int begin_dialling(struct peer *peer, struct error *error)
{
    pthread_mutex_lock(&peer->lock);
    bool should_dial = fetching_should_dial(&peer->fetching, clock_now_ns());
    pthread_mutex_unlock(&peer->lock);
    if (!should_dial)
        return -EINPROGRESS;
    peer->stage = PEER_DIALLING;
    peer->cluster->dialled_sockets++;
    return dialling_begin(&peer->dialling, peer->contact.address.text, peer_dial_deadline_ns(peer),
                          error);
}

static int dial(struct peer *peer, struct error *error)
{
    struct cluster *cluster = peer->cluster;
    int code =
        dialling_advance(&peer->dialling, &peer->task, &cluster->credentials, &peer->wire, error);
    if (code != 0)
        return code;
    peer->stage = PEER_AGREEING;
    peer->session_due_ns = clock_now_ns() + LINK_SETUP_NS;
    return link_open(&peer->link, cluster->nics, &peer->wire, DIALLER, peer->session_due_ns, error);
}

static int agree(struct peer *peer, struct error *error)
{
    int code = agree_on_link(&peer->task, peer->link, &peer->wire, error);
    if (code == 0)
        peer->stage = PEER_AWAITING_SESSION;
    return code;
}

static int receive_session(struct peer *peer, struct error *error)
{
    struct frame frame;
    int code = wire_receive(&peer->wire, &frame, sizeof peer->session, 0, error);
    if (code == 0)
        return protocol_read_session(&frame, &peer->session, error);
    if (code != -ETIMEDOUT || clock_now_ns() >= peer->session_due_ns)
        return code;
    task_wake_at(&peer->task, peer->session_due_ns);
    code = task_watch(&peer->task, WATCH_SOCKET, peer->wire.fd, POLLIN, error);
    return code ? code : -EINPROGRESS;
}

static int begin_session(struct peer *peer, struct error *error)
{
    peer->session = (struct session){0};
    int code = uses_streams(peer->link, &peer->wire) ? receive_session(peer, error) : 0;
    if (code != 0)
        return code;
    struct address_parts endpoint = address_of_socket(peer->wire.fd, THEIR_END);
    peer->endpoint = address_join(&endpoint);
    peer->stage = PEER_CONNECTED;
    contact_note_connected(peer->cluster, &peer->contact, peer->link, &peer->wire);
    pthread_mutex_lock(&peer->lock);
    fetching_connect(&peer->fetching, &peer->wire, peer->session.chunk_pages);
    fetching_note_connecting(&peer->fetching, clock_now_ns());
    peer->max_streams =
        (uint32_t)MIN(peer->session.max_streams, peer->cluster->config.peer_streams);
    bool is_news = peer->fetching.pause_ns == 0;
    pthread_mutex_unlock(&peer->lock);
    if (is_news)
        log_info("fetching from %s by %s: %s", peer->contact.address.text,
                 link_transport(peer->link), link_note(peer->link));
    return 0;
}

static int connect_if_wanted(struct peer *peer, struct error *error)
{
    static int (*const stages[])(struct peer *, struct error *) = {
        [PEER_CLOSED] = begin_dialling,
        [PEER_DIALLING] = dial,
        [PEER_AGREEING] = agree,
        [PEER_AWAITING_SESSION] = begin_session,
    };
    int code = 0;
    while (code == 0 && peer->stage != PEER_CONNECTED)
        code = stages[peer->stage](peer, error);
    return code == -EINPROGRESS ? 0 : code;
}

/* ---- The conversation ---- */

static void hear(struct peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    fetching_hear(&peer->fetching, clock_now_ns());
    pthread_mutex_unlock(&peer->lock);
}

static int note_pulling(struct peer *peer, int code)
{
    peer->is_pulling = code == -EAGAIN || code == -ETIMEDOUT;
    if (code != -ETIMEDOUT)
        hear(peer);
    return code == -EAGAIN ? 0 : code;
}

/* A frame, or a piece of a pull. -ETIMEDOUT if there is none. */
static int receive_once(struct task *task, struct error *error)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, task);
    if (peer->is_pulling)
        return note_pulling(peer, link_resume(peer->link, 0, error));
    struct frame frame;
    struct pull *pull;
    int code = wire_receive(&peer->wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
    if (code != 0)
        return code;
    pthread_mutex_lock(&peer->lock);
    code = fetching_take_frame(&peer->fetching, &frame, clock_now_ns(), &pull, error);
    pthread_mutex_unlock(&peer->lock);
    return code == 0 && pull ? note_pulling(peer, link_pull(peer->link, pull, 0, error)) : code;
}

static int receive(struct peer *peer, struct error *error)
{
    int code = task_take_steps(&peer->task, receive_once, error);
    if (code != 0)
        return code;
    int ended = link_advance(peer->link, error);
    if (ended > 0)
        hear(peer);
    return MIN(ended, 0);
}

static int take_stream_error(struct peer *peer, int otherwise, struct error *error)
{
    pthread_mutex_lock(&peer->lock);
    int code = peer->stream_code;
    if (code != 0)
        *error = peer->stream_error;
    pthread_mutex_unlock(&peer->lock);
    return code ? code : otherwise;
}

static int advance(struct peer *peer, struct error *error)
{
    struct moment moment = moment_now();
    pthread_mutex_lock(&peer->lock);
    int code = fetching_advance(&peer->fetching, moment, error);
    if (code == 0)
        code = inbound_streams_open(peer, moment.now_ns, error);
    task_wake_at(&peer->task, fetching_due_ns(&peer->fetching));
    pthread_mutex_unlock(&peer->lock);
    return code;
}

/* An owner's reason for closing says more than a stream's error, and that more than no reason. */
static int take_turn(struct peer *peer, struct error *error)
{
    struct wire *wire = &peer->wire;
    int code = connect_if_wanted(peer, error);
    if (code == 0 && peer->stage == PEER_CONNECTED)
        code = receive(peer, error);
    if (code == 0 || code == -ECONNRESET)
        code = take_stream_error(peer, code, error);
    if (code != 0 || (code = advance(peer, error)) != 0 || peer->stage != PEER_CONNECTED)
        return code;
    wire_flush(wire, 0, error); /* a failure shows again when it receives */
    wire_trim(wire);
    code = task_watch(&peer->task, WATCH_SOCKET, wire->fd, wire_poll_events(wire), error);
    return code ? code : task_watch(&peer->task, WATCH_CARDS, link_fd(peer->link), POLLIN, error);
}

/* ---- Closing ---- */

/* The link first: only then is it certain that no read is still on its way into these pages. */
static bool finish_closing(struct peer *peer)
{
    if (!close_link(&peer->task, &peer->link))
        return false;
    int code = peer->closing_code;
    peer->is_pulling = false;
    peer->stage = PEER_CLOSED;

    pthread_mutex_lock(&peer->lock);
    inbound_streams_close(peer);
    const char *problem = fetching_is_failure(&peer->fetching, code) ? peer->error.text : NULL;
    bool was_well = peer->fetching.pause_ns == 0;
    pthread_mutex_unlock(&peer->lock);
    /* Only this task writes the note, which is the last try's problem if that did not connect. */
    if (problem && (was_well || strcmp(problem, peer->contact.note.text) != 0))
        log_warning("cannot fetch from %s: %s", peer->contact.address.text, problem);
    wire_close(&peer->wire, problem);
    contact_note_closed(peer->cluster, &peer->contact, problem);

    pthread_mutex_lock(&peer->lock);
    fetching_disconnect(&peer->fetching, code, clock_now_ns());
    pthread_mutex_unlock(&peer->lock);
    return true;
}

/* False while the link is closing. */
static bool hang_up(struct peer *peer, int code)
{
    dialling_end(&peer->dialling, &peer->task);
    peer->cluster->dialled_sockets -= peer->stage != PEER_CLOSED;
    peer->stage = PEER_CLOSING;
    peer->closing_code = code;
    return finish_closing(peer);
}

static void retire(struct peer *peer)
{
    if (!hang_up(peer, 0))
        return;
    pthread_mutex_lock(&peer->lock);
    bool has_streams = peer->stream_tasks > 0;
    pthread_mutex_unlock(&peer->lock);
    if (has_streams || !owners_remove(peer))
        task_wake_at(&peer->task,
                     clock_now_ns() + (peer->cluster->stopping ? MILLISECOND : SECOND));
}

void fetcher_run(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, task);
    if (peer->stage == PEER_CLOSING && !finish_closing(peer))
        return;
    int64_t forget_ns = peer->fetching.wanted_ns + FORGET_AFTER_NS; /* only this task sets it */
    if (peer->cluster->stopping || clock_now_ns() >= forget_ns) {
        retire(peer);
        return;
    }
    task_wake_at(task, forget_ns);
    int code = take_turn(peer, &peer->error);
    if (code != 0 && hang_up(peer, code))
        task_wake(task);
}
