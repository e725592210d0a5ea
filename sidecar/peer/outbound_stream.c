/* A connection on which a requester's chunks leave. Its task takes that one's lock between them. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdlib.h>

#include "sidecar/peer/flow.h"
#include "sidecar/peer/guests.h"

/* What waits in one socket cannot take a faster one. */
#define MAX_UNSENT_BYTES (256 * KIB)
#define CHUNKS_PER_TURN 2

struct outbound_stream {
    struct flow flow;
    struct task task;
    struct guest guest;
    struct requester *requester;
    uint32_t number;
    bool has_chunk;
    struct chunk chunk;
};

void outbound_streams_wake(struct requester *requester)
{
    for (uint32_t i = 0; requester->idle_streams >> i; i++) {
        if (requester->idle_streams >> i & 1 && serving_has_chunk(&requester->serving, i)) {
            requester->idle_streams &= ~(1U << i);
            task_wake(requester->streams[i]);
        }
    }
}

/* -ENODATA if there is no chunk, and -ECONNRESET once the control connection has closed. */
static int find_chunk(struct outbound_stream *stream, struct error *error)
{
    struct requester *requester = stream->requester;
    struct chunk *chunk = &stream->chunk;
    bool had_chunk = stream->has_chunk;
    pthread_mutex_lock(&requester->lock);
    bool is_closed = requester->serving.is_closed;
    if (!had_chunk &&
        !(stream->has_chunk = serving_begin_chunk(&requester->serving, stream->number, chunk)))
        requester->idle_streams |= 1U << stream->number;
    pthread_mutex_unlock(&requester->lock);
    if (is_closed)
        return FAIL(error, ECONNRESET, "its session has ended");
    if (stream->has_chunk && !had_chunk) {
        flow_begin_chunk(&stream->flow, stream->guest.cluster->pages, chunk, &stream->guest.wire);
        flow_lead_with(&stream->flow, FRAME_CHUNK, &chunk->header, sizeof chunk->header);
    }
    return stream->has_chunk ? 0 : -ENODATA;
}

static int send_piece(struct outbound_stream *stream, struct error *error)
{
    struct requester *requester = stream->requester;
    int code = find_chunk(stream, error);
    if (code != 0)
        return code;
    code = flow_send(&stream->flow, &stream->guest.wire, error);
    stream->has_chunk = code != 0;
    pthread_mutex_lock(&requester->lock);
    if (code == 0) {
        serving_end_chunk(&requester->serving, &stream->chunk, true, clock_now_ns());
    } else if (code == -ETIMEDOUT) {
        serving_note_full(&requester->serving, stream->number);
        outbound_streams_wake(requester);
    }
    pthread_mutex_unlock(&requester->lock);
    return code == -EAGAIN ? 0 : code;
}

static int check_silence(struct outbound_stream *stream, struct error *error)
{
    struct frame frame;
    stream->task.may_read = false;
    int code = wire_receive(&stream->guest.wire, &frame, 0, 0, error);
    wire_trim(&stream->guest.wire);
    if (code == 0)
        return FAIL(error, EPROTO, "it sent a frame of type %u on a stream", frame.type);
    return code == -ETIMEDOUT ? 0 : code;
}

static int send_chunks(struct outbound_stream *stream, struct error *error)
{
    int code = stream->task.may_read ? check_silence(stream, error) : 0;
    for (unsigned i = 0; code == 0 && i < CHUNKS_PER_TURN; i++)
        code = send_piece(stream, error);
    if (code == 0)
        task_wake(&stream->task);
    else if (code != -ETIMEDOUT && code != -ENODATA)
        return code;
    return task_watch(&stream->task, WATCH_SOCKET, stream->guest.wire.fd,
                      code == -ETIMEDOUT ? POLLIN | POLLOUT : POLLIN, error);
}

/* Chunks may have been lost with it, so the control connection closes too, and gives the reason. */
static void close_stream(struct outbound_stream *stream, int code, const struct error *error)
{
    struct requester *requester = stream->requester;
    pthread_mutex_lock(&requester->lock);
    if (stream->has_chunk)
        serving_end_chunk(&requester->serving, &stream->chunk, false, clock_now_ns());
    if (requester->stream_code == 0) {
        requester->stream_code = code;
        requester->stream_error = *error;
    }
    requester->streams[stream->number] = NULL;
    requester->idle_streams &= ~(1U << stream->number);
    requester->contact.streams--;
    task_wake(&requester->task);
    pthread_mutex_unlock(&requester->lock);
    task_end(&stream->task);
    net_visitor_leave(stream->guest.visitor, &stream->guest.wire, 0, NULL);
}

static void run(struct task *task)
{
    struct outbound_stream *stream = CONTAINER_OF(task, struct outbound_stream, task);
    struct error error;
    int code = send_chunks(stream, &error);
    if (code != 0)
        close_stream(stream, code, &error);
}

static void free_stream(struct task *task)
{
    free(CONTAINER_OF(task, struct outbound_stream, task));
}

/* ---- Joining ---- */

/* Under the cluster's lock. */
static struct requester *find_requester(struct cluster *cluster, const uint8_t *token)
{
    struct contact *contact;
    TAILQ_FOREACH (contact, &cluster->requesters, link) {
        struct requester *requester = CONTAINER_OF(contact, struct requester, contact);
        if (requester->session.chunk_pages &&
            sodium_memcmp(requester->session.token, token, TOKEN_BYTES) == 0)
            return requester;
    }
    return NULL;
}

/* Under the cluster's lock. */
static int join(struct outbound_stream *stream, struct loop *loop, struct error *error)
{
    struct requester *requester = stream->requester;
    if (!requester)
        return FAIL(error, ENOENT, "it opened a stream for a session that this host does not have");
    if (strcmp(handshake_encryption(&stream->guest.wire), requester->contact.encryption) != 0)
        return FAIL(error, EPERM, "a stream is not encrypted as its control connection is");
    pthread_mutex_lock(&requester->lock);
    int number = serving_add_stream(&requester->serving, error);
    if (number >= 0) {
        stream->number = (uint32_t)number;
        task_start(&stream->task, loop, run, free_stream);
        requester->streams[number] = &stream->task;
        requester->contact.streams++;
        outbound_streams_wake(requester);
    }
    pthread_mutex_unlock(&requester->lock);
    return MIN(number, 0);
}

int outbound_stream_start(struct guest *guest, struct loop *loop, struct error *error)
{
    struct cluster *cluster = guest->cluster;
    uint8_t token[TOKEN_BYTES];
    struct reader body;
    int code = wire_expect(&guest->wire, FRAME_JOIN, &body, sizeof token, 0, error);
    if (code != 0)
        return code;
    read_bytes(&body, token, sizeof token);
    if ((code = wire_check_end(&body, "a token", error)) != 0)
        return code;
    wire_trim(&guest->wire);
    setsockopt(guest->wire.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MAX_UNSENT_BYTES},
               sizeof(int));
    struct outbound_stream *stream = aligned_alloc(alignof(struct outbound_stream), sizeof *stream);
    if (!stream)
        return FAIL_MEMORY(error);
    pthread_mutex_lock(&cluster->lock);
    *stream =
        (struct outbound_stream){.guest = *guest, .requester = find_requester(cluster, token)};
    code = join(stream, loop, error);
    pthread_mutex_unlock(&cluster->lock);
    if (code != 0)
        free(stream);
    return code;
}
