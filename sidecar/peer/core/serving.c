#include "sidecar/peer/core/serving.h"

#include <errno.h>
#include <stdlib.h>

#define LONGEST_TIMEOUT_NS (5 * SECOND)
/* A full stream keeps its next chunk: equal flows fill up too, and should end together. */
#define KEPT_CHUNKS 1

static void free_served(struct served_read *served)
{
    for (uint32_t g = 0; g < MAX_GROUPS; g++)
        free(served->read.segments[g]);
    free(served);
}

/* ---- On the store's thread ---- */

static void deliver_ask(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    store_begin_remote_read(served->store, &served->read);
}

static void deliver_end(struct event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    store_end_remote_read(served->store, &served->read);
}

void serving_free_read(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    free_served(CONTAINER_OF(read, struct served_read, read));
}

/* ---- To and from the store ---- */

void serving_init(struct serving *serving, const struct serving_config *config)
{
    *serving = (struct serving){*config};
    TAILQ_INIT(&serving->queued);
    TAILQ_INIT(&serving->ready);
    TAILQ_INIT(&serving->granted);
}

/* Half of the room for buffers at most, so that a silent peer cannot keep the SSD from others. */
static void submit_queued(struct serving *serving)
{
    for (struct served_read *served; (served = TAILQ_FIRST(&serving->queued));) {
        uint64_t max_pages = store_remote_buffer_bytes(serving->config.store) / 2 / PAGE_BYTES;
        uint64_t pages = served->read.batch.pages;
        if (serving->started_count >= 2 && serving->started_pages + pages > max_pages)
            return;
        TAILQ_REMOVE(&serving->queued, served, link);
        serving->started_count++;
        serving->started_pages += pages;
        event_queue_post(serving->config.store_events, &served->event, deliver_ask);
    }
}

static void end(struct serving *serving, struct served_list *list, struct served_read *served)
{
    TAILQ_REMOVE(list, served, link);
    serving->open_count--;
    serving->started_count--;
    serving->started_pages -= served->read.batch.pages;
    event_queue_post(serving->config.store_events, &served->event, deliver_end);
    submit_queued(serving);
}

void serving_take_answer(struct served_read *served)
{
    struct serving *serving = served->serving;
    TAILQ_INSERT_TAIL(&serving->ready, served, link);
    if (serving->is_closed)
        end(serving, &serving->ready, served);
}

void serving_close(struct serving *serving)
{
    serving->is_closed = true;
    for (struct served_read *served = TAILQ_FIRST(&serving->queued), *next; served; served = next) {
        next = TAILQ_NEXT(served, link);
        free_served(served);
    }
    TAILQ_INIT(&serving->queued);
    while (!TAILQ_EMPTY(&serving->ready))
        end(serving, &serving->ready, TAILQ_FIRST(&serving->ready));
    for (struct served_read *served = TAILQ_FIRST(&serving->granted), *next; served;
         served = next) {
        next = TAILQ_NEXT(served, link);
        if (served->sending == 0)
            end(serving, &serving->granted, served);
    }
}

/* ---- Grants ---- */

/* The next that has any block. */
static struct served_read *grant(struct serving *serving, int64_t now_ns)
{
    const struct serving_config *config = &serving->config;
    for (struct served_read *served; (served = TAILQ_FIRST(&serving->ready));) {
        const struct read_batch *batch = &served->read.batch;
        served->pin.boot_id = config->boot_id;
        served->pin.number = ++*config->last_pin;
        protocol_write_grant(config->wire, served->pin, batch, served->asked_ms);
        config->traffic->missing_blocks += batch->count - batch->delivered;
        served->granted_pages = batch_leading_pages(batch, batch->delivered);
        if (batch->delivered == 0) {
            end(serving, &serving->ready, served);
            continue;
        }
        TAILQ_REMOVE(&serving->ready, served, link);
        TAILQ_INSERT_TAIL(&serving->granted, served, link);
        served->expires_ns = now_ns + protocol_allowance_ns(config->pin_timeout_ns, batch->pages);
        return served;
    }
    return NULL;
}

static struct chunk cut_chunk(struct served_read *served, uint64_t max_pages)
{
    const struct read_batch *batch = &served->read.batch;
    struct chunk_header header = {served->pin.ask, served->next_page,
                                  MIN(served->granted_pages - served->next_page, max_pages)};
    served->next_page += header.pages;
    served->sending++;
    return (struct chunk){header, batch->transfer.extents,
                          batch_leading_extents(batch, batch->delivered), .served = served};
}

bool serving_grant_next(struct serving *serving, int64_t now_ns, struct chunk *chunk)
{
    struct served_read *served = grant(serving, now_ns);
    if (served)
        *chunk = cut_chunk(served, served->granted_pages);
    return served != NULL;
}

/*
 * Through a link the peer may still be reading, and learns from the confirmation that its bytes are
 * worthless. Bytes that we send ourselves can be stopped only with their connection.
 */
static int expire_pins(struct serving *serving, int64_t now_ns, struct error *error)
{
    for (struct served_read *served = TAILQ_FIRST(&serving->granted), *next; served;
         served = next) {
        next = TAILQ_NEXT(served, link);
        if (now_ns < served->expires_ns)
            continue;
        serving->config.traffic->lost_pins++;
        if (serving->config.chunk_pages || served->sending > 0)
            return FAIL(error, ETIMEDOUT, "blocks were not taken within the owner's --pin-timeout");
        end(serving, &serving->granted, served);
    }
    return 0;
}

static void deal(struct serving *serving, uint64_t chunks)
{
    for (; serving->stream_count > 0 && chunks > 0; chunks--) {
        serving->shares[serving->next_stream].chunks++;
        serving->next_stream = (serving->next_stream + 1) % serving->stream_count;
    }
}

int serving_advance(struct serving *serving, int64_t now_ns, struct error *error)
{
    bool has_streams = serving->config.chunk_pages > 0;
    for (const struct served_read *served; has_streams && (served = grant(serving, now_ns));) {
        uint64_t chunks = divide_up(served->granted_pages, served->chunk_pages);
        serving->waiting_chunks += chunks;
        deal(serving, chunks);
    }
    return expire_pins(serving, now_ns, error);
}

int64_t serving_due_ns(const struct serving *serving)
{
    int64_t due_ns = NEVER;
    const struct served_read *served;
    TAILQ_FOREACH (served, &serving->granted, link)
        due_ns = MIN(due_ns, served->expires_ns);
    return serving->is_closed ? NEVER : due_ns;
}

/* ---- Streams ---- */

int serving_add_stream(struct serving *serving, struct error *error)
{
    if (serving->is_closed || !serving->config.chunk_pages)
        return FAIL(error, ECONNRESET, "its session has ended");
    if (serving->stream_count == MAX_STREAMS)
        return FAIL(error, EPROTO, "it opened more than %d streams", MAX_STREAMS);
    serving->next_stream = serving->stream_count++;
    for (uint32_t i = 0; i < serving->stream_count; i++)
        serving->shares[i].chunks = 0;
    deal(serving, serving->waiting_chunks);
    return (int)serving->stream_count - 1;
}

/* The share from which this stream may take a chunk, or MAX_STREAMS. */
static uint32_t share_for(const struct serving *serving, uint32_t stream)
{
    if (serving->is_closed)
        return MAX_STREAMS;
    if (serving->shares[stream].chunks > 0)
        return stream;
    for (uint32_t i = 0; i < serving->stream_count; i++) {
        if (serving->shares[i].is_full && serving->shares[i].chunks > KEPT_CHUNKS)
            return i;
    }
    return MAX_STREAMS;
}

bool serving_has_chunk(const struct serving *serving, uint32_t stream)
{
    return share_for(serving, stream) < MAX_STREAMS;
}

bool serving_begin_chunk(struct serving *serving, uint32_t stream, struct chunk *chunk)
{
    serving->shares[stream].is_full = false;
    uint32_t share = share_for(serving, stream);
    if (share == MAX_STREAMS)
        return false;
    serving->shares[share].chunks--;
    serving->waiting_chunks--;
    struct served_read *served = TAILQ_FIRST(&serving->granted);
    while (served->next_page == served->granted_pages)
        served = TAILQ_NEXT(served, link);
    *chunk = cut_chunk(served, served->chunk_pages);
    return true;
}

void serving_note_full(struct serving *serving, uint32_t stream)
{
    serving->shares[stream].is_full = true;
}

/* Chunks leave in order, so an ask's time counts from the end of the last one before it. */
static void renew_later_pins(const struct serving *serving, struct served_read *served,
                             int64_t now_ns)
{
    while ((served = TAILQ_NEXT(served, link)))
        served->expires_ns = now_ns + protocol_allowance_ns(serving->config.pin_timeout_ns,
                                                            served->read.batch.pages);
}

/* A stream has a copy of what it was given, so the pin has held for every byte that can arrive. */
void serving_end_chunk(struct serving *serving, const struct chunk *chunk, bool was_sent,
                       int64_t now_ns)
{
    struct served_read *served = chunk->served;
    const struct read_batch *batch = &served->read.batch;
    if (--served->sending > 0)
        return;
    bool is_whole =
        serving->config.chunk_pages && was_sent && served->next_page == served->granted_pages;
    if (is_whole) {
        traffic_count(serving->config.traffic, batch, 0, batch->delivered);
        renew_later_pins(serving, served, now_ns);
    }
    if (is_whole || serving->is_closed)
        end(serving, &serving->granted, served);
}

/* ---- The requester's frames ---- */

/* On each stream, the requester may have had an ask's last byte before we have noted that. */
static int take_ask(struct serving *serving, struct reader *body, struct moment moment,
                    struct error *error)
{
    if (serving->open_count >= MAX_OPEN_ASKS + serving->stream_count)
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
    served->serving = serving;
    served->chunk_pages =
        protocol_chunk_pages(serving->config.chunk_pages, served->read.batch.pages);
    served->store = serving->config.store;
    served->asked_ms = moment.date_ms;
    served->read.keeps_stamps = serving->config.wire->agreement.features & CLUSTER_STAMPS;
    served->read.batch.deadline_ns = moment.now_ns + MIN(timeout_ns, LONGEST_TIMEOUT_NS);
    TAILQ_INSERT_TAIL(&serving->queued, served, link);
    serving->open_count++;
    submit_queued(serving);
    return 0;
}

static int take_release(struct serving *serving, struct reader *body, struct error *error)
{
    struct pin pin;
    struct served_read *served;
    read_bytes(body, &pin, sizeof pin);
    TAILQ_FOREACH (served, &serving->granted, link) {
        if (memcmp(&served->pin, &pin, sizeof pin) == 0 && served->sending == 0)
            break;
    }
    struct writer *confirmation = wire_begin(serving->config.wire, FRAME_CONFIRM);
    write_bytes(confirmation, &pin, sizeof pin);
    write_u32(confirmation, served != NULL);
    wire_end(serving->config.wire);
    if (served) {
        const struct read_batch *batch = &served->read.batch;
        traffic_count(serving->config.traffic, batch, 0, batch->delivered);
        end(serving, &serving->granted, served);
    }
    return wire_check_end(body, "a release", error);
}

int serving_take_frame(struct serving *serving, struct frame *frame, struct moment moment,
                       struct error *error)
{
    if (frame->type == FRAME_ASK)
        return take_ask(serving, &frame->body, moment, error);
    if (frame->type == FRAME_RELEASE && !serving->config.chunk_pages)
        return take_release(serving, &frame->body, error);
    return FAIL(error, EPROTO, "it sent a frame of the unknown type %u", frame->type);
}
