#include "sidecar/peer/core/fetching.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

/* Enough to keep the owner's disks and the link busy at once. */
#define WINDOW_BYTES (32 * MIB)
/* After this part of the timeout without a byte, plans go round the peer. */
#define EXCLUDE_DIVISOR 8
/* A peer that only trickles is never silent, and must not keep our pages for ever. */
#define LONGEST_FETCH_NS MINUTE
/* On a fast link whole batches end sooner than this, so their parts never wake the store. */
#define PASS_ON_EVERY_NS (2 * MILLISECOND)
#define FIRST_PAUSE_NS (50 * MILLISECOND)
#define LONGEST_PAUSE_NS (2 * SECOND)
#define LANDING UINT16_MAX

struct leading_part {
    struct event event;
    struct read_batch *batch;
    uint32_t first, end;
    int64_t connecting_until_ns;
};

/* ---- On the store's thread ---- */

struct fetch *fetch_create(struct read_batch *batch)
{
    struct fetch *fetch = calloc(1, sizeof *fetch);
    if (fetch)
        fetch->batch = batch;
    else
        source_deliver_leading(batch, 0);
    return fetch;
}

static void deliver_part(struct event *event)
{
    struct leading_part *part = CONTAINER_OF(event, struct leading_part, event);
    source_note_connecting(part->batch, part->connecting_until_ns);
    for (uint32_t i = part->first; i < part->end; i++)
        source_deliver(part->batch, i, true);
    free(part);
}

static void deliver_rest(struct event *event)
{
    struct fetch *fetch = CONTAINER_OF(event, struct fetch, event);
    source_note_connecting(fetch->batch, fetch->connecting_until_ns);
    for (uint32_t i = fetch->passed_on, count = fetch->batch->count; i < count; i++)
        source_deliver(fetch->batch, i, i < fetch->arrived);
    free(fetch->chunks);
    free(fetch);
}

/* ---- To the store ---- */

static int64_t allowance_ns(const struct fetching *fetching, uint64_t pages)
{
    return protocol_allowance_ns(fetching->config.timeout_ns, pages);
}

static void update_exclusion(struct fetching *fetching)
{
    int64_t timeout_ns = allowance_ns(fetching, fetching->asked_pages) / EXCLUDE_DIVISOR;
    bool is_awaited = fetching->asked_count > 0 || fetching->is_dialling;
    int64_t from_ns = is_awaited ? fetching->heard_ns + timeout_ns : NEVER;
    fetching->excluded_from_ns = fetching->is_down ? 0 : from_ns;
}

static void give_back(struct fetching *fetching, struct fetch *fetch)
{
    traffic_count(fetching->config.traffic, fetch->batch, fetch->passed_on, fetch->arrived);
    fetch->connecting_until_ns = fetching->connecting_until_ns;
    event_queue_post(fetching->config.store_events, &fetch->event, deliver_rest);
}

static void forget_ask(struct fetching *fetching, struct fetch *fetch)
{
    TAILQ_REMOVE(&fetching->asked, fetch, link);
    fetching->asked_count--;
    fetching->asked_pages -= fetch->batch->pages;
    update_exclusion(fetching);
}

static void finish(struct fetching *fetching, struct fetch *fetch, int64_t now_ns)
{
    if (fetch->arrived > 0)
        fetching->pause_ns = 0;
    fetching->passed_on_ns = now_ns;
    forget_ask(fetching, fetch);
    give_back(fetching, fetch);
}

/* Without memory they go with the rest. */
static void pass_on(struct fetching *fetching, struct fetch *fetch)
{
    struct leading_part *part = malloc(sizeof *part);
    if (!part)
        return;
    *part = (struct leading_part){.batch = fetch->batch,
                                  .first = fetch->passed_on,
                                  .end = fetch->arrived,
                                  .connecting_until_ns = fetching->connecting_until_ns};
    traffic_count(fetching->config.traffic, fetch->batch, part->first, part->end);
    fetch->passed_on = fetch->arrived;
    event_queue_post(fetching->config.store_events, &part->event, deliver_part);
}

int64_t fetching_pass_on(struct fetching *fetching, int64_t now_ns)
{
    int64_t due_ns = fetching->passed_on_ns + PASS_ON_EVERY_NS;
    struct fetch *fetch;
    TAILQ_FOREACH (fetch, &fetching->asked, link) {
        if (fetch->passed_on == fetch->arrived)
            continue;
        if (now_ns < due_ns)
            return due_ns;
        pass_on(fetching, fetch);
        fetching->passed_on_ns = now_ns;
    }
    return NEVER;
}

/* ---- Asking ---- */

void fetching_init(struct fetching *fetching, const struct fetching_config *config, int64_t now_ns)
{
    *fetching = (struct fetching){*config, NEVER, .wanted_ns = now_ns};
    TAILQ_INIT(&fetching->waiting);
    TAILQ_INIT(&fetching->asked);
}

void fetching_add(struct fetching *fetching, struct fetch *fetch, int64_t now_ns)
{
    fetching->wanted_ns = now_ns;
    TAILQ_INSERT_TAIL(&fetching->waiting, fetch, link);
}

static bool has_room(const struct fetching *fetching)
{
    return fetching->asked_count < 2 || (fetching->asked_count < MAX_OPEN_ASKS &&
                                         fetching->asked_pages * PAGE_BYTES < WINDOW_BYTES);
}

/* The owner is told to answer, with what it has, well before it would count as silent. */
static void ask(struct fetching *fetching, struct fetch *fetch, struct moment moment)
{
    const struct read_batch *batch = fetch->batch;
    fetch->chunk_pages = protocol_chunk_pages(fetching->chunk_pages, batch->pages);
    if (fetching->chunk_pages &&
        !(fetch->chunks = calloc(batch->pages / fetch->chunk_pages + 1, sizeof *fetch->chunks))) {
        give_back(fetching, fetch);
        return;
    }
    if (fetching->asked_count++ == 0)
        fetching->heard_ns = fetching->passed_on_ns = moment.now_ns;
    fetching->asked_pages += batch->pages;
    TAILQ_INSERT_TAIL(&fetching->asked, fetch, link);
    fetch->pin.ask = ++fetching->last_ask;
    fetch->asked = moment;
    protocol_write_ask(
        fetching->wire, fetch->pin.ask, batch, fetching->config.tiers,
        MIN(batch->deadline_ns - moment.now_ns, allowance_ns(fetching, batch->pages) / 2));
}

/* No lookup waits for a peer that is down. */
static void ask_more(struct fetching *fetching, struct moment moment)
{
    for (struct fetch *fetch = TAILQ_FIRST(&fetching->waiting), *next; fetch; fetch = next) {
        next = TAILQ_NEXT(fetch, link);
        bool is_late = moment.now_ns >= fetch->batch->deadline_ns || fetch->batch->is_cancelled;
        if (!is_late && !fetching->is_down && !(fetching->wire && has_room(fetching)))
            continue;
        TAILQ_REMOVE(&fetching->waiting, fetch, link);
        if (fetching->is_dialling && !fetching->is_down)
            fetching_note_connecting(fetching, moment.now_ns);
        if (is_late)
            fetching->config.traffic->late_blocks += fetch->batch->count;
        if (is_late || fetching->is_down)
            give_back(fetching, fetch);
        else
            ask(fetching, fetch, moment);
    }
}

static void release_arrived(struct fetching *fetching)
{
    struct fetch *fetch;
    TAILQ_FOREACH (fetch, &fetching->asked, link) {
        if (fetch->state == FETCH_GRANTED && fetch->pull.arrived) {
            fetch->state = FETCH_RELEASED;
            write_bytes(wire_begin(fetching->wire, FRAME_RELEASE), &fetch->pin, sizeof fetch->pin);
            wire_end(fetching->wire);
        }
    }
}

static int64_t silent_at_ns(const struct fetching *fetching)
{
    return fetching->asked_count
               ? fetching->heard_ns + allowance_ns(fetching, fetching->asked_pages)
               : NEVER;
}

static int64_t too_slow_at_ns(const struct fetching *fetching)
{
    const struct fetch *oldest = TAILQ_FIRST(&fetching->asked);
    return oldest ? oldest->asked.now_ns +
                        protocol_allowance_ns(LONGEST_FETCH_NS + fetching->config.timeout_ns,
                                              fetching->asked_pages)
                  : NEVER;
}

int fetching_advance(struct fetching *fetching, struct moment moment, struct error *error)
{
    if (moment.now_ns >= silent_at_ns(fetching))
        return FAIL(error, ETIMEDOUT, "it did not answer in time");
    if (moment.now_ns >= too_slow_at_ns(fetching))
        return FAIL(error, ETIMEDOUT, "its bytes did not arrive in time");
    ask_more(fetching, moment);
    release_arrived(fetching);
    fetching_pass_on(fetching, moment.now_ns);
    update_exclusion(fetching);
    return 0;
}

int64_t fetching_due_ns(const struct fetching *fetching)
{
    int64_t due_ns = MIN(silent_at_ns(fetching), too_slow_at_ns(fetching));
    if (fetching->is_down && !fetching->is_dialling)
        due_ns = fetching->retry_ns;
    const struct fetch *fetch;
    TAILQ_FOREACH (fetch, &fetching->waiting, link)
        due_ns = MIN(due_ns, fetch->batch->deadline_ns);
    TAILQ_FOREACH (fetch, &fetching->asked, link) {
        if (fetch->passed_on < fetch->arrived)
            due_ns = MIN(due_ns, fetching->passed_on_ns + PASS_ON_EVERY_NS);
    }
    return due_ns;
}

void fetching_hear(struct fetching *fetching, int64_t now_ns)
{
    fetching->heard_ns = MAX(fetching->heard_ns, now_ns);
    update_exclusion(fetching);
}

static struct fetch *find_ask(const struct fetching *fetching, uint64_t ask_number)
{
    struct fetch *fetch;
    TAILQ_FOREACH (fetch, &fetching->asked, link) {
        if (fetch->pin.ask == ask_number)
            break;
    }
    return fetch;
}

/* ---- Chunks ---- */

uint32_t fetching_wanted_streams(const struct fetching *fetching)
{
    uint64_t chunks = 0;
    const struct fetch *fetch;
    TAILQ_FOREACH (fetch, &fetching->asked, link)
        chunks += fetch->chunks ? divide_up(fetch->batch->pages, fetch->chunk_pages) : 0;
    return (uint32_t)MIN(chunks, MAX_STREAMS);
}

/* A block has arrived once it is granted, and it and all before it are whole. */
static void follow_chunks(struct fetching *fetching, struct fetch *fetch, int64_t now_ns)
{
    for (uint16_t pages; fetch->arrived_pages % fetch->chunk_pages == 0 &&
                         (pages = fetch->chunks[fetch->arrived_pages / fetch->chunk_pages]) &&
                         pages != LANDING;)
        fetch->arrived_pages += pages;
    for (; fetch->arrived < fetch->granted; fetch->arrived++) {
        uint64_t end = fetch->arrived_block_pages + batch_block_pages(fetch->batch, fetch->arrived);
        if (end > fetch->arrived_pages)
            return;
        fetch->arrived_block_pages = end;
    }
    if (fetch->state == FETCH_GRANTED)
        finish(fetching, fetch, now_ns);
}

int fetching_begin_chunk(struct fetching *fetching, struct frame *frame, struct chunk *chunk,
                         struct error *error)
{
    struct chunk_header header;
    int code = protocol_read_chunk(frame, &header, error);
    if (code != 0)
        return code;
    struct fetch *fetch = find_ask(fetching, header.ask);
    if (!fetch || !fetch->chunks)
        return FAIL(error, EPROTO, "it sent a chunk that answers nothing");
    const struct read_batch *batch = fetch->batch;
    uint64_t end_page = fetch->state == FETCH_GRANTED ? fetch->granted_pages : batch->pages;
    if (header.first_page >= end_page || header.first_page % fetch->chunk_pages != 0 ||
        header.pages == 0 || header.pages > MIN(end_page - header.first_page, fetch->chunk_pages))
        return FAIL(error, EPROTO,
                    "it sent a chunk of %" PRIu64 " pages from page %" PRIu64 " of %" PRIu64,
                    header.pages, header.first_page, end_page);
    uint16_t *state = &fetch->chunks[header.first_page / fetch->chunk_pages];
    if (*state)
        return FAIL(error, EPROTO, "it sent a chunk twice");
    *state = LANDING;
    fetch->landing++;
    fetch->claimed_end_page = MAX(fetch->claimed_end_page, header.first_page + header.pages);
    *chunk = (struct chunk){header, batch->transfer.extents, batch->transfer.extent_count, {fetch}};
    return 0;
}

bool fetching_end_chunk(struct fetching *fetching, const struct chunk *chunk, bool has_arrived,
                        int64_t now_ns)
{
    struct fetch *fetch = chunk->fetch;
    fetch->landing--;
    if (fetch->is_abandoned) {
        if (fetch->landing == 0)
            give_back(fetching, fetch);
        return false;
    }
    if (!has_arrived)
        return false;
    fetch->chunks[chunk->header.first_page / fetch->chunk_pages] = (uint16_t)chunk->header.pages;
    fetching_hear(fetching, now_ns);
    follow_chunks(fetching, fetch, now_ns);
    return !TAILQ_EMPTY(&fetching->waiting) && has_room(fetching);
}

/* ---- The owner's frames ---- */

static int take_grant(struct fetching *fetching, struct fetch *fetch, struct reader *body,
                      int64_t now_ns, struct pull **pull, struct error *error)
{
    struct read_batch *batch = fetch->batch;
    int granted = protocol_read_grant(body, fetching->wire->agreement.features, batch,
                                      fetch->asked.date_ms, error);
    if (granted < 0)
        return granted;
    fetch->granted_pages = batch_leading_pages(batch, (uint32_t)granted);
    if (fetch->claimed_end_page > fetch->granted_pages)
        return FAIL(error, EPROTO, "it sent more pages than it granted");
    fetch->granted = (uint32_t)granted;
    fetch->state = FETCH_GRANTED;
    fetching->config.traffic->missing_blocks += batch->count - fetch->granted;
    if (granted == 0) {
        finish(fetching, fetch, now_ns);
    } else if (fetch->chunks) {
        follow_chunks(fetching, fetch, now_ns);
    } else {
        fetch->pull =
            (struct pull){batch->transfer.extents, batch_leading_extents(batch, fetch->granted)};
        *pull = &fetch->pull;
    }
    return 0;
}

static int take_confirmation(struct fetching *fetching, struct fetch *fetch, struct reader *body,
                             int64_t now_ns, struct error *error)
{
    bool held = read_u32(body) == 1;
    int code = wire_check_end(body, "a confirmation", error);
    if (code != 0)
        return code;
    fetch->arrived = held ? fetch->granted : 0;
    fetching->config.traffic->lost_pins += !held;
    finish(fetching, fetch, now_ns);
    return 0;
}

int fetching_take_frame(struct fetching *fetching, struct frame *frame, int64_t now_ns,
                        struct pull **pull, struct error *error)
{
    struct pin pin;
    read_bytes(&frame->body, &pin, sizeof pin);
    struct fetch *fetch = find_ask(fetching, pin.ask);
    *pull = NULL;
    fetching_hear(fetching, now_ns);
    if (fetch && frame->type == FRAME_GRANT && fetch->state == FETCH_ASKED) {
        fetch->pin = pin;
        return take_grant(fetching, fetch, &frame->body, now_ns, pull, error);
    }
    if (fetch && frame->type == FRAME_CONFIRM && fetch->state == FETCH_RELEASED &&
        memcmp(&pin, &fetch->pin, sizeof pin) == 0)
        return take_confirmation(fetching, fetch, &frame->body, now_ns, error);
    return FAIL(error, EPROTO, "it sent a frame of type %u that answers nothing", frame->type);
}

/* ---- The connection ---- */

/* A peer that is down is tried without any lookup, which would have to wait for the result. */
bool fetching_should_dial(struct fetching *fetching, int64_t now_ns)
{
    if (fetching->wire || fetching->is_dialling ||
        (fetching->is_down ? now_ns < fetching->retry_ns : TAILQ_EMPTY(&fetching->waiting)))
        return false;
    fetching->is_dialling = true;
    fetching_hear(fetching, now_ns);
    return true;
}

void fetching_connect(struct fetching *fetching, struct wire *wire, uint32_t chunk_pages)
{
    fetching->wire = wire;
    fetching->chunk_pages = chunk_pages;
    fetching->is_dialling = fetching->is_down = false;
    update_exclusion(fetching);
}

void fetching_note_connecting(struct fetching *fetching, int64_t until_ns)
{
    fetching->connecting_until_ns = until_ns;
}

/* A peer that closes an idle connection has only stopped, and may be back when it is wanted. */
bool fetching_is_failure(const struct fetching *fetching, int code)
{
    return code != 0 && (!fetching->wire || fetching->asked_count > 0 || code != -ECONNRESET);
}

/* The pause is spread, so that many hosts do not all come back at once. */
static void note_failure(struct fetching *fetching, int64_t now_ns)
{
    int64_t pause_ns = MIN(MAX(2 * fetching->pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS);
    fetching->pause_ns = pause_ns;
    fetching->retry_ns =
        now_ns + pause_ns - random_below(&fetching->config.seed, (uint64_t)pause_ns / 2);
    fetching->is_down = true;
    fetching->config.traffic->failures++;
}

void fetching_disconnect(struct fetching *fetching, int code, int64_t now_ns)
{
    if (fetching_is_failure(fetching, code))
        note_failure(fetching, now_ns);
    fetching->wire = NULL;
    fetching->is_dialling = false;
    update_exclusion(fetching);
    for (struct fetch *fetch; (fetch = TAILQ_FIRST(&fetching->asked));) {
        forget_ask(fetching, fetch);
        fetch->is_abandoned = true;
        if (fetch->landing == 0)
            give_back(fetching, fetch);
    }
    for (struct fetch *fetch;
         (code == 0 || fetching->is_down) && (fetch = TAILQ_FIRST(&fetching->waiting));) {
        TAILQ_REMOVE(&fetching->waiting, fetch, link);
        give_back(fetching, fetch);
    }
}
