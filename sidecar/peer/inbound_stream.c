/* A connection on which an owner's chunks arrive. Its task takes the peer's lock between them. */
#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/peer/flow.h"
#include "sidecar/peer/owners.h"

#define REDIAL_NS (5 * SECOND)

struct inbound_stream {
    struct flow flow;
    struct task task;
    struct peer *peer;
    LIST_ENTRY(inbound_stream) link;
    _Atomic bool is_closing; /* set under the peer's lock; it is then in no list */

    uint8_t token[TOKEN_BYTES];
    const char *encryption; /* of the control connection */
    struct dialling dialling;
    struct wire wire;
    bool has_joined, has_chunk;
    struct chunk chunk;
};

/* ---- On its own loop ---- */

static int join(struct inbound_stream *stream, struct error *error)
{
    struct peer *peer = stream->peer;
    int code = dialling_advance(&stream->dialling, &stream->task, &peer->cluster->credentials,
                                &stream->wire, error);
    if (code != 0)
        return code;
    if (strcmp(handshake_encryption(&stream->wire), stream->encryption) != 0)
        return FAIL(error, EPERM, "a stream is not encrypted as its control connection is");
    write_bytes(wire_begin(&stream->wire, FRAME_JOIN), stream->token, sizeof stream->token);
    wire_end(&stream->wire);
    stream->has_joined = true;
    pthread_mutex_lock(&peer->lock);
    if (peer->contact.streams++ == 0)
        fetching_note_connecting(&peer->fetching, clock_now_ns());
    fetching_hear(&peer->fetching, clock_now_ns());
    pthread_mutex_unlock(&peer->lock);
    return 0;
}

static int begin_chunk(struct inbound_stream *stream, struct error *error)
{
    struct peer *peer = stream->peer;
    struct frame frame;
    int code = wire_receive(&stream->wire, &frame, sizeof(struct chunk_header), 0, error);
    if (code != 0)
        return code;
    pthread_mutex_lock(&peer->lock);
    code = stream->is_closing
               ? -ECANCELED
               : fetching_begin_chunk(&peer->fetching, &frame, &stream->chunk, error);
    pthread_mutex_unlock(&peer->lock);
    if ((stream->has_chunk = code == 0))
        flow_begin_chunk(&stream->flow, peer->cluster->pages, &stream->chunk, &stream->wire);
    return code;
}

static int receive_piece(struct task *task, struct error *error)
{
    struct inbound_stream *stream = CONTAINER_OF(task, struct inbound_stream, task);
    struct peer *peer = stream->peer;
    int code = stream->has_chunk ? 0 : begin_chunk(stream, error);
    if (code == 0)
        code = flow_receive(&stream->flow, &stream->wire, error);
    if (code != 0 && code != -EAGAIN)
        return code;
    int64_t now_ns = clock_now_ns();
    stream->has_chunk = code != 0;
    pthread_mutex_lock(&peer->lock);
    if (stream->has_chunk) {
        fetching_hear(&peer->fetching, now_ns);
    } else {
        if (fetching_end_chunk(&peer->fetching, &stream->chunk, true, now_ns))
            task_wake(&peer->task);
        fetching_pass_on(&peer->fetching, now_ns);
    }
    pthread_mutex_unlock(&peer->lock);
    return 0;
}

static int receive(struct inbound_stream *stream, struct error *error)
{
    struct peer *peer = stream->peer;
    int code = task_take_steps(&stream->task, receive_piece, error);
    if (code != 0)
        return code;
    pthread_mutex_lock(&peer->lock);
    task_wake_at(&stream->task, fetching_pass_on(&peer->fetching, clock_now_ns()));
    pthread_mutex_unlock(&peer->lock);
    wire_trim(&stream->wire);
    return task_watch(&stream->task, WATCH_SOCKET, stream->wire.fd, wire_poll_events(&stream->wire),
                      error);
}

/* One that never joined has lost no chunk, so the others can go on. Under the peer's lock. */
static void report_failure(struct inbound_stream *stream, int code, const struct error *error)
{
    struct peer *peer = stream->peer;
    LIST_REMOVE(stream, link);
    peer->stream_count--;
    if (!stream->has_joined && peer->stream_count > 0) {
        log_write(LOG_WARNING, peer->contact.address.text, "cannot open another stream to %s: %s",
                  peer->contact.address.text, error->text);
        peer->more_streams_ns = clock_now_ns() + REDIAL_NS;
    } else if (peer->stream_code == 0) {
        peer->stream_code = code;
        peer->stream_error = *error;
        task_wake(&peer->task);
    }
}

/* The socket closes last, so that the peer's task hears of an error before the owner reacts. */
static void close_stream(struct inbound_stream *stream, int code, const struct error *error)
{
    struct peer *peer = stream->peer;
    /* TLS alerts the owner at once, so the peer's task may see only that the owner hung up. */
    if (code == -EPROTO && stream->wire.tls)
        log_write(LOG_WARNING, peer->contact.address.text, "a stream from %s broke: %s",
                  peer->contact.address.text, error->text);
    peer->contact.streams -= stream->has_joined;
    peer->cluster->dialled_sockets--;
    pthread_mutex_lock(&peer->lock);
    if (stream->has_chunk)
        fetching_end_chunk(&peer->fetching, &stream->chunk, false, clock_now_ns());
    if (!stream->is_closing)
        report_failure(stream, code, error);
    peer->stream_tasks--;
    pthread_mutex_unlock(&peer->lock);
    dialling_end(&stream->dialling, &stream->task);
    wire_close(&stream->wire, NULL);
    task_end(&stream->task);
}

static void run(struct task *task)
{
    struct inbound_stream *stream = CONTAINER_OF(task, struct inbound_stream, task);
    struct error error;
    int code = stream->is_closing ? -ECANCELED : 0;
    if (code == 0 && !stream->has_joined)
        code = join(stream, &error);
    if (code == 0)
        code = receive(stream, &error);
    if (code != 0 && code != -EINPROGRESS)
        close_stream(stream, code, &error);
}

static void free_stream(struct task *task)
{
    free(CONTAINER_OF(task, struct inbound_stream, task));
}

/* ---- On the peer's ---- */

/* A peer's streams take the loops in turn, from that of its control connection on. */
static int open_stream(struct peer *peer, struct error *error)
{
    struct cluster *cluster = peer->cluster;
    struct inbound_stream *stream = aligned_alloc(alignof(struct inbound_stream), sizeof *stream);
    if (!stream)
        return FAIL_MEMORY(error);
    *stream = (struct inbound_stream){
        .peer = peer, .encryption = handshake_encryption(&peer->wire), .wire.fd = -1};
    memcpy(stream->token, peer->session.token, sizeof stream->token);
    int code =
        dialling_begin(&stream->dialling, peer->endpoint.text, peer_dial_deadline_ns(peer), error);
    if (code != 0) {
        free(stream);
        return code;
    }
    size_t place = (size_t)(peer->task.loop - cluster->loops.all) + peer->stream_count++;
    LIST_INSERT_HEAD(&peer->streams, stream, link);
    peer->stream_tasks++;
    cluster->dialled_sockets++;
    task_start(&stream->task, &cluster->loops.all[place % cluster->loops.count], run, free_stream);
    return 0;
}

int inbound_streams_open(struct peer *peer, int64_t now_ns, struct error *error)
{
    const struct cluster *cluster = peer->cluster;
    uint32_t wanted = MIN(fetching_wanted_streams(&peer->fetching), peer->max_streams);
    int code = wanted > 0 && peer->stream_count == 0 ? open_stream(peer, error) : 0;
    while (code == 0 && peer->stream_count < wanted && now_ns >= peer->more_streams_ns &&
           cluster->dialled_sockets < cluster->max_sockets / 2) {
        if (open_stream(peer, error) != 0)
            peer->more_streams_ns = now_ns + REDIAL_NS;
    }
    return code;
}

void inbound_streams_close(struct peer *peer)
{
    struct inbound_stream *stream;
    LIST_FOREACH (stream, &peer->streams, link) {
        stream->is_closing = true;
        task_wake(&stream->task);
    }
    LIST_INIT(&peer->streams);
    peer->stream_count = peer->max_streams = 0;
    peer->more_streams_ns = 0;
    peer->stream_code = 0;
}
