/* What kvringd's tasks do around the real serving of each requester. */
#include <stdlib.h>

#include "tests/sim/network.h"

struct answer {
    struct sim_event event;
    struct served_read *served;
};

static LIST_HEAD(, connection) connections = LIST_HEAD_INITIALIZER(connections);
static struct traffic traffic;
static _Atomic uint64_t last_pin;

/* ---- Streams ---- */

static void wake_streams(struct connection *connection)
{
    for (struct stream_end *at = connection->outbound; at < connection->outbound + SIM_STREAMS;
         at++) {
        bool has_joined = at->is_open && at->number < MAX_STREAMS;
        if (has_joined && !at->has_chunk &&
            (connection->serving.is_closed || serving_has_chunk(&connection->serving, at->number)))
            event_hasten(&at->event, soon());
    }
}

/* The pages are read only now, so that a pin that has ended too soon shows. */
static void send_chunk(struct stream_end *stream)
{
    struct connection *connection = stream->connection;
    const struct chunk_header *header = &stream->chunk.header;
    uint32_t pages[POOL_PAGES] = {0};
    chunk_list_pages(&stream->chunk, pages);
    struct packet *packet =
        pipe_send(&connection->pipes[stream - connection->outbound], FRAME_CHUNK,
                  sizeof *header + header->pages * PAGE_BYTES, soon_unless_stalled());
    char *end = mempcpy(packet->data, header, sizeof *header);
    for (uint32_t i = 0; i < header->pages; i++)
        end = mempcpy(end, connection->owner->pool + pages[i] * PAGE_BYTES, PAGE_BYTES);
}

static void end_chunk(struct stream_end *stream, bool was_sent)
{
    stream->has_chunk = false;
    chunk_hold_pages(stream->event.host, &stream->chunk, -1);
    serving_end_chunk(&stream->connection->serving, &stream->chunk, was_sent, world.now_ns);
}

static void close_stream(struct stream_end *stream)
{
    if (stream->has_chunk)
        end_chunk(stream, false);
    stream->is_open = false;
    event_hasten(&stream->connection->owner_turn, soon());
    connection_remove_event(stream->connection, &stream->event);
}

static void run_stream(struct sim_event *event)
{
    struct stream_end *stream = CONTAINER_OF(event, struct stream_end, event);
    struct serving *serving = &stream->connection->serving;
    struct error error;
    if (stream->has_chunk) {
        send_chunk(stream);
        end_chunk(stream, true);
    }
    if (serving->is_closed) {
        close_stream(stream);
        return;
    }
    if (stream->number == MAX_STREAMS) {
        int number = serving_add_stream(serving, &error);
        check_error(number, &error);
        stream->number = (uint32_t)number;
    }
    if ((stream->has_chunk = serving_begin_chunk(serving, stream->number, &stream->chunk))) {
        chunk_hold_pages(event->host, &stream->chunk, 1);
        event_schedule(event, soon_unless_stalled());
        if (below(2))
            serving_note_full(serving, stream->number);
    }
    wake_streams(stream->connection);
}

void owner_accept_stream(struct connection *connection, uint32_t stream)
{
    struct stream_end *end = &connection->outbound[stream];
    if (connection->serving.is_closed)
        return;
    *end = (struct stream_end){.connection = connection, .number = MAX_STREAMS, .is_open = true};
    connection_add_event(connection, &end->event, (struct sim_event){run_stream, connection->owner},
                         soon_unless_stalled());
}

/* ---- The control connection ---- */

static void hang_up(struct connection *connection)
{
    if (connection->serving.is_closed)
        return;
    connection->to_owner.reader = NULL;
    pipe_send(&connection->to_requester, PACKET_CLOSED, 0, soon_unless_stalled());
    serving_close(&connection->serving);
    wake_streams(connection);
}

static void end_if_done(struct connection *connection)
{
    bool is_done = serving_is_done(&connection->serving);
    for (uint32_t i = 0; i < SIM_STREAMS; i++)
        is_done &= !connection->outbound[i].is_open;
    if (is_done) {
        LIST_REMOVE(connection, link);
        connection_remove_event(connection, &connection->owner_turn);
    }
}

static void grant_places(struct connection *connection)
{
    for (struct chunk chunk; serving_grant_next(&connection->serving, world.now_ns, &chunk);) {
        uint32_t pages[POOL_PAGES] = {0};
        chunk_list_pages(&chunk, pages);
        write_bytes(wire_begin(&connection->owner_wire, PACKET_PLACES), pages, sizeof pages);
        wire_end(&connection->owner_wire);
        serving_end_chunk(&connection->serving, &chunk, true, world.now_ns);
    }
}

/* False if the connection has to close. */
static bool serve(struct connection *connection)
{
    struct serving *serving = &connection->serving;
    struct error error;
    for (struct packet *packet; (packet = pipe_receive(&connection->to_owner));) {
        struct frame frame = frame_of(packet);
        bool is_cut = frame.type == PACKET_CLOSED || strikes(2 * world.odds.lost_message);
        if (!is_cut)
            check_error(serving_take_frame(serving, &frame, moment_of(connection->owner), &error),
                        &error);
        free(packet);
        if (is_cut)
            return false;
    }
    if (!connection->chunk_pages)
        grant_places(connection);
    uint64_t lost_pins = traffic.lost_pins;
    int code = serving_advance(serving, world.now_ns, &error);
    check_error(code, &error);
    counts.lost_pins += traffic.lost_pins - lost_pins;
    pipe_flush(&connection->to_requester, &connection->owner_wire, 0);
    wake_streams(connection);
    event_hasten(&connection->owner_turn, serving_due_ns(serving));
    return code == 0;
}

static void take_turn(struct sim_event *event)
{
    struct connection *connection = CONTAINER_OF(event, struct connection, owner_turn);
    if (!connection->serving.is_closed && !serve(connection))
        hang_up(connection);
    end_if_done(connection);
}

void owner_accept(struct connection *connection)
{
    struct host *owner = connection->owner;
    serving_init(&connection->serving,
                 &(struct serving_config){owner->store, &owner->events, &traffic,
                                          &connection->owner_wire, connection->chunk_pages,
                                          .pin_timeout_ns = TIMEOUT_NS, .last_pin = &last_pin});
    LIST_INSERT_HEAD(&connections, connection, link);
    connection_add_event(connection, &connection->owner_turn, (struct sim_event){take_turn, owner},
                         NEVER);
    connection->to_owner.reader = &connection->owner_turn;
}

/* ---- The store's hooks ---- */

static void take_answer(struct sim_event *event)
{
    struct answer *answer = CONTAINER_OF(event, struct answer, event);
    struct served_read *served = answer->served;
    struct connection *connection = CONTAINER_OF(served->serving, struct connection, serving);
    const struct transfer *transfer = &served->read.batch.transfer;
    promises_hold_pages(event->host, transfer->extents, transfer->extent_count, -1);
    event_remove(event);
    free(answer);
    serving_take_answer(served);
    take_turn(&connection->owner_turn);
}

static void answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    struct host *host = CONTAINER_OF(hooks, struct host, hooks);
    struct answer *answer = must_calloc(sizeof *answer);
    const struct transfer *transfer = &read->batch.transfer;
    answer->served = CONTAINER_OF(read, struct served_read, read);
    promises_hold_pages(host, transfer->extents, transfer->extent_count, 1);
    event_add(&answer->event, (struct sim_event){take_answer, host, true}, soon_unless_stalled());
}

static void changed(struct cluster_hooks *hooks, const struct block_name *name)
{
    publisher_mark(CONTAINER_OF(hooks, struct host, hooks), name);
}

void owner_start(struct host *host)
{
    host->hooks = (struct cluster_hooks){changed, answered, serving_free_read};
}

void owner_stop(const struct host *host)
{
    for (struct connection *connection = LIST_FIRST(&connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (connection->owner != host)
            continue;
        hang_up(connection);
        for (uint32_t i = 0; i < SIM_STREAMS; i++) {
            if (connection->outbound[i].is_open)
                close_stream(&connection->outbound[i]);
        }
        end_if_done(connection);
    }
}
