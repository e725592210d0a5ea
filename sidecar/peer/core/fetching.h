/*
 * Fetching batches from one peer, over one connection after another. A block goes back to the store
 * only when nothing can land in its pages any more. Its lookup may have been answered long before.
 *
 * Any thread may call, one at a time. Only the calls that say so queue frames on the wire. After an
 * error from any call, close the connection and call fetching_disconnect().
 */
#pragma once

#include "shmipc/event_queue.h"
#include "sidecar/peer/core/traffic.h"

/* The store's thread frees it, with the batch's last answer. */
struct fetch {
    struct event event; /* the caller's until fetching_add() */
    struct read_batch *batch;
    TAILQ_ENTRY(fetch) link;
    enum {
        FETCH_ASKED,
        FETCH_GRANTED,
        FETCH_RELEASED,
    } state;
    bool is_abandoned; /* its connection has gone, and it waits for the chunks that are landing */
    struct pin pin;
    struct moment asked;
    uint32_t granted, arrived, passed_on; /* leading blocks */
    struct pull pull;
    int64_t connecting_until_ns;

    /* With streams. */
    uint16_t *chunks; /* for each: 0, LANDING, or the pages that have arrived */
    uint32_t chunk_pages, landing;
    uint64_t granted_pages, arrived_pages, arrived_block_pages, claimed_end_page;
};

TAILQ_HEAD(fetch_list, fetch);

struct fetching_config {
    struct event_queue *store_events;
    struct traffic *traffic;
    uint64_t timeout_ns;
    uint8_t tiers;
    uint64_t seed;
};

struct fetching {
    struct fetching_config config;
    /* From then on it has kept us waiting; 0 while it is down. Any thread may read it at any time.
     */
    _Atomic int64_t excluded_from_ns;

    struct wire *wire;    /* NULL while it is not connected */
    uint32_t chunk_pages; /* 0 if a link brings the bytes */
    bool is_dialling, is_down;
    struct fetch_list waiting, asked;
    uint32_t asked_count;
    uint64_t asked_pages, last_ask;
    int64_t wanted_ns, heard_ns, passed_on_ns, retry_ns, pause_ns, connecting_until_ns;
};

void fetching_init(struct fetching *fetching, const struct fetching_config *config, int64_t now_ns);

/* For the store's thread. NULL without memory, and then the batch has been answered. */
struct fetch *fetch_create(struct read_batch *batch);
void fetching_add(struct fetching *fetching, struct fetch *fetch, int64_t now_ns);

/* ---- The connection ---- */

/* True once for each try, which ends with one of the next two calls. */
bool fetching_should_dial(struct fetching *fetching, int64_t now_ns);
void fetching_connect(struct fetching *fetching, struct wire *wire, uint32_t chunk_pages);

/* No byte could have come before then, so the peer's speed is measured from then on. */
void fetching_note_connecting(struct fetching *fetching, int64_t until_ns);

/*
 * The link is closed, so that no pull is under way. Chunks may still be landing. `code` is the
 * error, or 0 to give up every batch for no fault of the peer's.
 */
void fetching_disconnect(struct fetching *fetching, int code, int64_t now_ns);

/* Whether that error would make it count as down. */
bool fetching_is_failure(const struct fetching *fetching, int code);

/* Queues asks and releases. Call it after any other call but those of a chunk, and when it is due.
 */
int fetching_advance(struct fetching *fetching, struct moment moment, struct error *error);
int64_t fetching_due_ns(const struct fetching *fetching);

/* If it sets `pull`, the link must take those pages before the next frame is received. */
int fetching_take_frame(struct fetching *fetching, struct frame *frame, int64_t now_ns,
                        struct pull **pull, struct error *error);

/* Some bytes have come, so the peer is not silent. */
void fetching_hear(struct fetching *fetching, int64_t now_ns);

/* ---- Streams ---- */

/* As many as the open asks can keep busy. */
uint32_t fetching_wanted_streams(const struct fetching *fetching);

/* Takes a frame from a stream of the present connection. Its bytes may land until it is ended. */
int fetching_begin_chunk(struct fetching *fetching, struct frame *frame, struct chunk *chunk,
                         struct error *error);

/* True if fetching_advance() now has something to do. */
bool fetching_end_chunk(struct fetching *fetching, const struct chunk *chunk, bool has_arrived,
                        int64_t now_ns);

/*
 * Gives the store the leading blocks of unfinished batches. Call it after a chunk has ended, and at
 * the time that it returns.
 */
int64_t fetching_pass_on(struct fetching *fetching, int64_t now_ns);
