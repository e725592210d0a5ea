/*
 * Fetching batches from one peer. A batch goes back to the store only when nothing can land in its
 * pages any more: after its confirmation, or after the link is closed. Its lookup may have been
 * answered long before.
 */
#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "sidecar/peer/owners.h"

/* Enough to keep the owner's disks and the link busy at once. */
#define WINDOW_BYTES (32 * MIB)
#define LONGEST_DIAL_NS (8 * SECOND) /* it cannot be interrupted, and a stop waits 10 s */
#define FORGET_AFTER_NS (300 * SECOND)
#define EXCLUDE_DIVISOR                                                                            \
    8 /* of the timeout: after so long without a word, plans go round the peer */

enum fetch_state {
    FETCH_ASKED,
    FETCH_PULLING,
    FETCH_RELEASED,
};

struct fetch {
    struct event event;
    struct peer *peer;
    struct read_batch *batch;
    TAILQ_ENTRY(fetch) link;
    enum fetch_state state;
    struct pin pin;
    int64_t asked_ms;
    uint32_t granted;
    struct pull pull;
};

/* ---- To and from the store ---- */

static void deliver_fetch(struct event *event)
{
    struct fetch *fetch = CONTAINER_OF(event, struct fetch, event);
    fetch->peer->wanted_ns = clock_now_ns();
    TAILQ_INSERT_TAIL(&fetch->peer->waiting, fetch, link);
}

void fetcher_read(struct source *source, struct read_batch *batch)
{
    (void)source;
    struct peer *owner = CONTAINER_OF(batch->holder, struct peer, holder);
    struct fetch *fetch = malloc(sizeof *fetch);
    if (!fetch) {
        source_deliver_leading(batch, 0);
        return;
    }
    *fetch = (struct fetch){.peer = owner, .batch = batch};
    event_queue_post(&owner->events, &fetch->event, deliver_fetch);
}

static void deliver_end(struct event *event)
{
    struct fetch *fetch = CONTAINER_OF(event, struct fetch, event);
    source_deliver_leading(fetch->batch, fetch->batch->delivered);
    free(fetch);
}

static void give_back(struct peer *peer, struct fetch_list *list, struct fetch *fetch)
{
    TAILQ_REMOVE(list, fetch, link);
    if (list == &peer->asked) {
        peer->asked_count--;
        peer->asked_pages -= fetch->batch->pages;
    }
    event_queue_post(peer->cluster->store_events, &fetch->event, deliver_end);
}

static void give_all_back(struct peer *peer, struct fetch_list *list)
{
    while (!TAILQ_EMPTY(list))
        give_back(peer, list, TAILQ_FIRST(list));
}

/* ---- The conversation ---- */

static int64_t allowance_ns(const struct peer *peer, uint64_t pages)
{
    return protocol_allowance_ns(peer->cluster->config.peer_timeout_ns, pages);
}

static bool has_room(const struct peer *peer)
{
    return peer->asked_count < 2 ||
           (peer->asked_count < MAX_OPEN_ASKS && peer->asked_pages * PAGE_BYTES < WINDOW_BYTES);
}

/* The owner is told to answer, with what it has, well before it would count as silent. */
static void ask_more(struct peer *peer)
{
    int64_t now_ns = clock_now_ns();
    peer->late_at_ns = NEVER;
    for (struct fetch *fetch = TAILQ_FIRST(&peer->waiting), *next; fetch; fetch = next) {
        const struct read_batch *batch = fetch->batch;
        next = TAILQ_NEXT(fetch, link);
        if (now_ns >= batch->deadline_ns || batch->is_cancelled) {
            peer->contact.counters.late_blocks += batch->count;
            give_back(peer, &peer->waiting, fetch);
            continue;
        }
        if (!has_room(peer)) {
            peer->late_at_ns = MIN(peer->late_at_ns, batch->deadline_ns);
            continue;
        }
        if (peer->asked_count++ == 0)
            peer->heard_ns = now_ns;
        peer->asked_pages += batch->pages;
        TAILQ_REMOVE(&peer->waiting, fetch, link);
        TAILQ_INSERT_TAIL(&peer->asked, fetch, link);
        fetch->pin.ask = ++peer->last_ask;
        fetch->asked_ms = clock_date_ms();
        protocol_write_ask(&peer->wire, fetch->pin.ask, batch, cluster_peer_tiers(peer->cluster),
                           MIN(batch->deadline_ns - now_ns, allowance_ns(peer, batch->pages) / 2));
    }
}

static int take_grant(struct peer *peer, struct fetch *fetch, struct reader *body,
                      struct error *error)
{
    struct read_batch *batch = fetch->batch;
    int granted =
        protocol_read_grant(body, peer->wire.agreement.features, batch, fetch->asked_ms, error);
    if (granted < 0)
        return granted;
    fetch->granted = (uint32_t)granted;
    peer->contact.counters.missing_blocks += batch->count - fetch->granted;
    if (granted == 0) {
        give_back(peer, &peer->asked, fetch);
        return 0;
    }
    const struct transfer_block *last = &batch->transfer.blocks[granted - 1];
    fetch->state = FETCH_PULLING;
    fetch->pull = (struct pull){batch->transfer.extents, last->first_extent + last->extent_count};
    return link_pull(peer->link, &fetch->pull, clock_now_ns() + allowance_ns(peer, batch->pages),
                     error);
}

static int take_confirmation(struct peer *peer, struct fetch *fetch, struct reader *body,
                             struct error *error)
{
    bool held = read_u32(body) == 1;
    int code = wire_check_end(body, "a confirmation", error);
    if (code != 0)
        return code;
    fetch->batch->delivered = held ? fetch->granted : 0;
    peer->contact.counters.lost_pins += !held;
    contact_count(&peer->contact, fetch->batch);
    peer->pause_ns = 0;
    give_back(peer, &peer->asked, fetch);
    return 0;
}

static int take_frame(struct peer *peer, struct frame *frame, struct error *error)
{
    struct pin pin;
    struct fetch *fetch;
    read_bytes(&frame->body, &pin, sizeof pin);
    TAILQ_FOREACH (fetch, &peer->asked, link) {
        if (fetch->pin.ask == pin.ask)
            break;
    }
    if (fetch && frame->type == FRAME_GRANT && fetch->state == FETCH_ASKED) {
        fetch->pin = pin;
        return take_grant(peer, fetch, &frame->body, error);
    }
    if (fetch && frame->type == FRAME_CONFIRM && fetch->state == FETCH_RELEASED &&
        memcmp(&pin, &fetch->pin, sizeof pin) == 0)
        return take_confirmation(peer, fetch, &frame->body, error);
    return FAIL(error, EPROTO, "it sent a frame of type %u that answers nothing", frame->type);
}

static int release_arrived(struct peer *peer, struct error *error)
{
    int ended = link_advance(peer->link, error);
    if (ended < 0)
        return ended;
    if (ended > 0)
        peer->heard_ns = clock_now_ns();
    struct fetch *fetch;
    TAILQ_FOREACH (fetch, &peer->asked, link) {
        if (fetch->state == FETCH_PULLING && fetch->pull.arrived) {
            fetch->state = FETCH_RELEASED;
            write_bytes(wire_begin(&peer->wire, FRAME_RELEASE), &fetch->pin, sizeof fetch->pin);
            wire_end(&peer->wire);
        }
    }
    return 0;
}

static int64_t silent_at_ns(const struct peer *peer)
{
    return peer->asked_count ? peer->heard_ns + allowance_ns(peer, peer->asked_pages) : NEVER;
}

static int64_t forget_at_ns(const struct peer *peer)
{
    return MAX(peer->wanted_ns, peer->heard_ns) + FORGET_AFTER_NS;
}

/* Takes one frame at most. Returns 1 if there was one. */
static int converse(struct peer *peer, struct error *error)
{
    ask_more(peer);
    int code = release_arrived(peer, error);
    if (code != 0)
        return code;
    peer->excluded_from_ns =
        peer->asked_count ? peer->heard_ns + allowance_ns(peer, peer->asked_pages) / EXCLUDE_DIVISOR
                          : NEVER;
    wire_flush(&peer->wire, 0, error); /* a failure shows again below */
    struct frame frame;
    code = wire_receive(&peer->wire, &frame, MAX_PEER_FRAME_BYTES, 0, error);
    if (code == -ETIMEDOUT)
        return clock_now_ns() < silent_at_ns(peer) ? 0 : code;
    if (code != 0 || (code = take_frame(peer, &frame, error)) != 0)
        return code;
    peer->heard_ns = clock_now_ns();
    return 1;
}

/* ---- The connection ---- */

static int dial(struct peer *peer, struct error *error)
{
    struct cluster *cluster = peer->cluster;
    int64_t now_ns = clock_now_ns();
    if (!peer->down)
        peer->excluded_from_ns = now_ns + allowance_ns(peer, 0) / EXCLUDE_DIVISOR;
    int code =
        handshake_dial(&peer->wire, peer->contact.address.text, SERVICE_PEER, &cluster->credentials,
                       now_ns + MIN(allowance_ns(peer, 0), LONGEST_DIAL_NS), error);
    owners_show_socket(peer, peer->wire.fd);
    struct link *link = NULL;
    if (code != 0 || (code = link_dial(&link, cluster->nics, &peer->wire,
                                       clock_now_ns() + LINK_SETUP_NS, error)) != 0)
        return code;
    peer->link = link;
    peer->down = false;
    contact_describe(cluster, &peer->contact, link, NULL);
    if (peer->pause_ns == 0)
        log_info("fetching from %s by %s: %s", peer->contact.address.text, link_transport(link),
                 link_note(link));
    return 0;
}

/* The link first: only then is it certain that no read is still on its way into these pages. */
static void hang_up(struct peer *peer, const char *reason)
{
    link_close(peer->link);
    peer->link = NULL;
    owners_show_socket(peer, -1);
    wire_close(&peer->wire, reason);
    give_all_back(peer, &peer->asked);
    contact_describe(peer->cluster, &peer->contact, NULL, reason);
}

/* A peer that closes an idle connection has only stopped, and may be back when it is wanted. */
static void fail(struct peer *peer, int code, const struct error *error)
{
    peer->down = !peer->link || peer->asked_count > 0 || code != -ECONNRESET;
    peer->excluded_from_ns = peer->down ? 0 : NEVER;
    if (peer->down) {
        if (peer->pause_ns == 0)
            log_warning("cannot fetch from %s: %s", peer->contact.address.text, error->text);
        peer->contact.counters.failures++;
        peer->retry_ns = clock_now_ns() + back_off(&peer->pause_ns);
    }
    hang_up(peer, peer->down ? error->text : NULL);
}

/* A peer that is down is tried without any lookup, which would have to wait for the result. */
static void take_turn(struct peer *peer)
{
    struct error error;
    int code = 0;
    if (peer->down)
        give_all_back(peer, &peer->waiting);
    if (peer->down ? clock_now_ns() >= peer->retry_ns : !peer->link && !TAILQ_EMPTY(&peer->waiting))
        code = dial(peer, &error);
    if (code == 0 && peer->link)
        code = converse(peer, &error);
    if (code < 0)
        fail(peer, code, &error);
    if (code != 0)
        return;
    struct pollfd watches[] = {
        {.fd = peer->wire.fd, .events = wire_poll_events(&peer->wire)},
        {.fd = peer->link ? link_fd(peer->link) : -1, .events = POLLIN},
    };
    int64_t wake_ns = peer->down ? peer->retry_ns : silent_at_ns(peer);
    if (!TAILQ_EMPTY(&peer->waiting))
        wake_ns = MIN(wake_ns, peer->late_at_ns);
    event_queue_wait(&peer->events, watches, COUNT_OF(watches), MIN(wake_ns, forget_at_ns(peer)));
}

void *fetcher_run(void *argument)
{
    struct peer *peer = argument;
    for (;;) {
        event_queue_deliver(&peer->events);
        bool stopping = peer->cluster->stopping;
        if (!stopping && clock_now_ns() < forget_at_ns(peer)) {
            take_turn(peer);
            continue;
        }
        hang_up(peer, NULL);
        give_all_back(peer, &peer->waiting);
        if (owners_remove(peer))
            return NULL;
        event_queue_wait(&peer->events, NULL, 0, clock_now_ns() + 10 * MILLISECOND);
    }
}
