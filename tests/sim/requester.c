/* What kvringd's tasks do around the real fetching from each owner. */
#include <errno.h>
#include <stdlib.h>

#include "tests/sim/network.h"

#define PEER_TIMEOUT_NS SECOND
#define MAX_CLOSING_STREAMS 256

/* A one-sided read. */
struct read {
    STAILQ_ENTRY(read) link;
    struct pull *pull;
    struct chunk target;
    uint32_t done, their_pages[POOL_PAGES];
};

/* From one host to another. */
struct route {
    struct sim_event turn, card;
    struct host *owner;
    struct fetching fetching;
    struct traffic traffic;
    int64_t connects_ns; /* NEVER unless it is dialling */
    struct connection *connection;
    STAILQ_HEAD(, read) reads;
};

static struct route routes[HOSTS][HOSTS];

/* Each host's streams, also those that outlast their connection. */
static struct stream_end *streams[HOSTS][MAX_CLOSING_STREAMS];
static uint32_t stream_counts[HOSTS];

static struct route *route_of(const struct connection *connection)
{
    return &routes[connection->requester - hosts][connection->owner - hosts];
}

/* ---- Streams ---- */

static void end_chunk(struct stream_end *stream, bool has_arrived)
{
    struct route *route = route_of(stream->connection);
    stream->has_chunk = false;
    free(stream->packet);
    chunk_hold_pages(stream->event.host, &stream->chunk, -1);
    if (fetching_end_chunk(&route->fetching, &stream->chunk, has_arrived, world.now_ns))
        event_hasten(&route->turn, soon());
}

static void close_stream(struct stream_end *stream)
{
    struct connection *connection = stream->connection;
    struct stream_end **all = streams[connection->requester - hosts], **place = all;
    if (stream->has_chunk)
        end_chunk(stream, false);
    while (*place != stream)
        place++;
    *place = all[--stream_counts[connection->requester - hosts]];
    connection->pipes[stream->number].reader = NULL;
    connection_remove_event(connection, &stream->event);
}

/* They land even if the connection has been given up meanwhile. */
static void land_bytes(struct stream_end *stream)
{
    uint32_t pages[POOL_PAGES] = {0};
    const char *bytes = stream->packet->data + sizeof(struct chunk_header);
    chunk_list_pages(&stream->chunk, pages);
    for (uint32_t i = 0; i < stream->chunk.header.pages; i++)
        memcpy(stream->event.host->pool + pages[i] * PAGE_BYTES, bytes + i * PAGE_BYTES,
               PAGE_BYTES);
    counts.abandoned_chunks += !stream->connection->route;
    end_chunk(stream, true);
}

static void begin_chunk(struct stream_end *stream, struct fetching *fetching)
{
    struct frame frame = {FRAME_CHUNK, {stream->packet->data, sizeof(struct chunk_header)}};
    struct error error;
    check_error(fetching_begin_chunk(fetching, &frame, &stream->chunk, &error), &error);
    const struct fetch *fetch = stream->chunk.fetch;
    counts.chunks_before_grants += fetch->state == FETCH_ASKED;
    counts.overtaken_chunks +=
        stream->chunk.header.first_page + stream->chunk.header.pages < fetch->claimed_end_page;
    counts.chunks_after_a_part += fetch->passed_on > 0;
    stream->has_chunk = true;
    stream->lands_ns = soon_unless_stalled();
    chunk_hold_pages(stream->event.host, &stream->chunk, 1);
}

static void run_stream(struct sim_event *event)
{
    struct stream_end *stream = CONTAINER_OF(event, struct stream_end, event);
    struct connection *connection = stream->connection;
    if (stream->has_chunk && world.now_ns >= stream->lands_ns)
        land_bytes(stream);
    if (!stream->has_chunk && !connection->route) {
        close_stream(stream);
        return;
    }
    struct fetching *fetching = &route_of(connection)->fetching;
    if (!stream->has_chunk && (stream->packet = pipe_receive(&connection->pipes[stream->number])))
        begin_chunk(stream, fetching);
    event_hasten(event, fetching_pass_on(fetching, world.now_ns));
    if (stream->has_chunk)
        event_hasten(event, stream->lands_ns);
}

static void open_streams(struct connection *connection, uint32_t wanted)
{
    ptrdiff_t host = connection->requester - hosts;
    while (connection->stream_count < MIN(wanted, connection->max_streams)) {
        uint32_t number = connection->stream_count++;
        struct stream_end *stream = &connection->inbound[number];
        *stream = (struct stream_end){.connection = connection, .number = number};
        PROMISE(6, stream_counts[host] < MAX_CLOSING_STREAMS, "streams pile up without bound");
        streams[host][stream_counts[host]++] = stream;
        connection_add_event(connection, &stream->event,
                             (struct sim_event){run_stream, connection->requester}, NEVER);
        connection->pipes[number].reader = &stream->event;
        owner_accept_stream(connection, number);
    }
}

/* ---- One-sided reads ---- */

static void begin_read(struct route *route, struct pull *pull)
{
    struct packet *places = pipe_receive(&route->connection->to_requester);
    PROMISE(2, places && places->type == PACKET_PLACES, "no places follow a grant");
    struct read *read = must_calloc(sizeof *read);
    read->pull = pull;
    read->target = (struct chunk){.extents = pull->extents, .extent_count = pull->extent_count};
    for (uint32_t i = 0; i < pull->extent_count; i++)
        read->target.header.pages += pull->extents[i].count;
    memcpy(read->their_pages, places->data, sizeof read->their_pages);
    free(places);
    chunk_hold_pages(route->turn.host, &read->target, 1);
    if (STAILQ_EMPTY(&route->reads))
        event_schedule(&route->card, soon_unless_stalled());
    STAILQ_INSERT_TAIL(&route->reads, read, link);
}

static void end_read(struct route *route)
{
    struct read *read = STAILQ_FIRST(&route->reads);
    STAILQ_REMOVE_HEAD(&route->reads, link);
    chunk_hold_pages(route->turn.host, &read->target, -1);
    free(read);
}

static void run_card(struct sim_event *event)
{
    struct route *route = CONTAINER_OF(event, struct route, card);
    struct read *read = STAILQ_FIRST(&route->reads);
    uint32_t pages[POOL_PAGES] = {0}, count = (uint32_t)read->target.header.pages;
    chunk_list_pages(&read->target, pages);
    for (uint32_t end = read->done + 1 + below(count); read->done < MIN(end, count); read->done++)
        memcpy(event->host->pool + pages[read->done] * PAGE_BYTES,
               route->owner->pool + read->their_pages[read->done] * PAGE_BYTES, PAGE_BYTES);
    fetching_hear(&route->fetching, world.now_ns);
    if (read->done == count) {
        read->pull->arrived = true;
        counts.one_sided_reads++;
        end_read(route);
        event_hasten(&route->turn, soon());
    }
    if (!STAILQ_EMPTY(&route->reads))
        event_schedule(event, soon_unless_stalled());
}

/* ---- The control connection ---- */

static int connect_to_owner(struct route *route)
{
    route->connects_ns = NEVER;
    if (!route->owner->store || strikes(world.odds.lost_message))
        return -ECONNREFUSED;
    struct connection *connection = route->connection = must_calloc(sizeof *connection);
    struct wire wire = {.fd = -1, .agreement.features = CLUSTER_FEATURES};
    *connection = (struct connection){route->turn.host,
                                      route->owner,
                                      route,
                                      .chunk_pages = below(3) ? 1 + below(6) : 0,
                                      .max_streams = 1 + below(SIM_STREAMS),
                                      .events = 1, /* the route's */
                                      .to_requester.reader = &route->turn,
                                      .requester_wire = wire,
                                      .owner_wire = wire};
    STAILQ_INIT(&connection->to_owner.packets);
    STAILQ_INIT(&connection->to_requester.packets);
    for (uint32_t i = 0; i < SIM_STREAMS; i++)
        STAILQ_INIT(&connection->pipes[i].packets);
    owner_accept(connection);
    fetching_connect(&route->fetching, &connection->requester_wire, connection->chunk_pages);
    return 0;
}

static void hang_up(struct route *route, int code)
{
    struct connection *connection = route->connection;
    while (!STAILQ_EMPTY(&route->reads))
        end_read(route);
    event_schedule(&route->card, NEVER);
    fetching_disconnect(&route->fetching, code, world.now_ns);
    route->connection = NULL;
    if (!connection)
        return;
    connection->route = NULL;
    connection->to_requester.reader = NULL;
    pipe_send(&connection->to_owner, PACKET_CLOSED, 0, soon_unless_stalled());
    for (uint32_t i = 0; i < connection->stream_count; i++)
        event_hasten(&connection->inbound[i].event, soon());
    connection_remove_event(connection, NULL);
}

static int receive(struct route *route)
{
    for (struct packet *packet; (packet = pipe_receive(&route->connection->to_requester));) {
        struct frame frame = frame_of(packet);
        struct pull *pull = NULL;
        struct error error;
        bool is_cut = frame.type == PACKET_CLOSED || strikes(2 * world.odds.lost_message);
        bool has_lost_pin = frame.type == FRAME_CONFIRM && !packet->data[sizeof(struct pin)];
        uint64_t moved_bytes = route->traffic.moved_bytes;
        if (!is_cut)
            check_error(fetching_take_frame(&route->fetching, &frame, world.now_ns, &pull, &error),
                        &error);
        PROMISE(8, !has_lost_pin || route->traffic.moved_bytes == moved_bytes,
                "blocks were taken though their owner's pin had expired");
        free(packet);
        if (is_cut)
            return -ECONNRESET;
        if (pull)
            begin_read(route, pull);
    }
    return 0;
}

static int converse(struct route *route)
{
    struct fetching *fetching = &route->fetching;
    struct error error;
    if (fetching_should_dial(fetching, world.now_ns))
        route->connects_ns = soon_unless_stalled();
    int code = world.now_ns >= route->connects_ns ? connect_to_owner(route) : 0;
    struct connection *connection = route->connection;
    if (code != 0 || (connection && (code = receive(route)) != 0))
        return code;
    code = fetching_advance(fetching, moment_of(route->turn.host), &error);
    check_error(code, &error);
    counts.silent_peers += code != 0;
    if (code == 0 && connection) {
        pipe_flush(&connection->to_owner, &connection->requester_wire, world.read_latency_ns);
        open_streams(connection, fetching_wanted_streams(fetching));
    }
    return code;
}

static void take_turn(struct sim_event *event)
{
    struct route *route = CONTAINER_OF(event, struct route, turn);
    int code = converse(route);
    if (code != 0)
        hang_up(route, code);
    event_hasten(event, code ? soon() : MIN(fetching_due_ns(&route->fetching), route->connects_ns));
}

/* ---- The store's source ---- */

static void submit_fetch(struct source *source, struct read_batch *batch)
{
    struct host *host = CONTAINER_OF(source, struct host, cluster);
    struct route *route = &routes[host - hosts][batch->holder - host->peers];
    batches_check(host, batch);
    if (host->is_dying || strikes(4 * world.odds.lost_message)) {
        source_deliver_leading(batch, 0);
        return;
    }
    fetching_add(&route->fetching, fetch_create(batch), world.now_ns);
    event_hasten(&route->turn, soon());
}

static bool is_reachable(struct source *source)
{
    (void)source;
    return world.host_count > 1 && !strikes(world.odds.lost_message);
}

static void forget(struct source *source, const struct source_query *query)
{
    (void)source;
    bool is_of_a_drain = !query->keys; /* which ends with that mark */
    PROMISE(3, !query->is_pending || is_of_a_drain, "a query was freed while in use");
}

bool network_excludes(const struct host *host, const struct host *owner)
{
    return world.now_ns >= routes[host - hosts][owner - hosts].fetching.excluded_from_ns;
}

void routes_start(struct host *host)
{
    host->cluster = (struct source){true,
                                    directory_locate_blocks,
                                    submit_fetch,
                                    source_mark_cancelled,
                                    source_measured_speed,
                                    is_reachable,
                                    forget};
    for (uint32_t i = 0; i < world.host_count; i++) {
        struct route *route = &routes[host - hosts][i];
        host->peers[i] = (struct holder){.source = &host->cluster};
        *route = (struct route){.owner = &hosts[i], .connects_ns = NEVER};
        STAILQ_INIT(&route->reads);
        fetching_init(&route->fetching,
                      &(struct fetching_config){&host->events, &route->traffic, PEER_TIMEOUT_NS,
                                                ANY_TIER, below(UINT32_MAX)},
                      world.now_ns);
        event_add(&route->turn, (struct sim_event){take_turn, host}, NEVER);
        event_add(&route->card, (struct sim_event){run_card, host}, NEVER);
    }
}

void routes_stop(struct host *host)
{
    struct route *all = routes[host - hosts];
    for (uint32_t i = 0; i < world.host_count; i++)
        hang_up(&all[i], 0);
    while (stream_counts[host - hosts] > 0)
        close_stream(streams[host - hosts][0]);
    for (uint32_t i = 0; i < world.host_count; i++) {
        event_remove(&all[i].turn);
        event_remove(&all[i].card);
    }
}
