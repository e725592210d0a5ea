/*
 * Serving one requester, for the life of its connection. Its asks go to the store a few at a time,
 * so that what it can pin or buffer is bounded, and the next is read from the SSD while the last is
 * sent. Pages stay pinned while a chunk of them is being sent.
 *
 * Any thread may call, one at a time. Only the calls that say so queue frames on the wire. After an
 * error from any call, close the connection and call serving_close().
 */
#pragma once

#include "shmipc/event_queue.h"
#include "sidecar/peer/core/traffic.h"

struct served_read {
    struct remote_read read;
    struct event event; /* the caller's from the store's answer until serving_take_answer() */
    struct serving *serving;
    struct store *store;
    TAILQ_ENTRY(served_read) link;
    struct pin pin;
    int64_t asked_ms, expires_ns;
    uint64_t granted_pages, next_page;
    uint32_t chunk_pages;
    uint32_t sending; /* chunks */
};

TAILQ_HEAD(served_list, served_read);

struct serving_config {
    struct store *store;
    struct event_queue *store_events;
    struct traffic *traffic;
    struct wire *wire;
    uint32_t chunk_pages; /* 0 if a link takes the bytes */
    uint64_t boot_id, pin_timeout_ns;
    _Atomic uint64_t *last_pin; /* of the whole host */
};

struct serving {
    struct serving_config config;
    bool is_closed;
    struct served_list queued, ready, granted; /* and those that are with the store */
    uint32_t open_count;                       /* all of them */
    uint32_t started_count;                    /* all but the queued */
    uint64_t started_pages;

    /* Chunks leave in order. Each stream is dealt its share of those that wait. */
    struct stream_share {
        uint64_t chunks;
        bool is_full;
    } shares[MAX_STREAMS];
    uint32_t stream_count, next_stream;
    uint64_t waiting_chunks;
};

void serving_init(struct serving *serving, const struct serving_config *config);

/* Queues confirmations. */
int serving_take_frame(struct serving *serving, struct frame *frame, struct moment moment,
                       struct error *error);

/* For each read that the store's `answered` hook has given, also after serving_close(). */
void serving_take_answer(struct served_read *served);

/* The store's `released` hook. */
void serving_free_read(struct cluster_hooks *hooks, struct remote_read *read);

/* With streams, queues grants. Call it after a frame or an answer, and when it is due. */
int serving_advance(struct serving *serving, int64_t now_ns, struct error *error);
int64_t serving_due_ns(const struct serving *serving);

/* With a link: queues a grant. The link must send that chunk before the next frame is queued. */
bool serving_grant_next(struct serving *serving, int64_t now_ns, struct chunk *chunk);

/* Returns the stream's number, or an error. It lasts as long as the connection. */
int serving_add_stream(struct serving *serving, struct error *error);
bool serving_has_chunk(const struct serving *serving, uint32_t stream);
bool serving_begin_chunk(struct serving *serving, uint32_t stream, struct chunk *chunk);

/* Its connection takes no more bytes for now, so others may take from its share. */
void serving_note_full(struct serving *serving, uint32_t stream);

/* Its pages will not be read again. Unless it was sent whole, serving_close() must follow. */
void serving_end_chunk(struct serving *serving, const struct chunk *chunk, bool was_sent,
                       int64_t now_ns);

/* It may be freed once it is done: when all answers have come, and all chunks have ended. */
void serving_close(struct serving *serving);

static inline bool serving_is_done(const struct serving *serving)
{
    return serving->is_closed && serving->started_count == 0;
}
