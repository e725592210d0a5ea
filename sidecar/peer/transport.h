/* What link.c shares with the two transports behind it, tcp.c and verbs/. */
#pragma once

#include "sidecar/peer/flow.h"
#include "sidecar/peer/link.h"

/* The dialler is the side that pulls. The structs are those of verbs/. */
enum link_frame {
    /*
     * Each side, dialler first: u32 milliseconds that it can spend on trying cards; a u32 count of
     * `struct offer`; those; text: why there are none.
     */
    FRAME_OFFERS = FIRST_LINK_FRAME,
    /* The dialler: a u32 count of `struct trial`; those. */
    FRAME_TRY,
    /* The owner: a `struct trial_answer` for each trial; text: why one of them failed. */
    FRAME_READY,
    /* The dialler: a u32 with a bit for each trial that a read proved. FRAME_TRY may follow. */
    FRAME_PROVED,
    /* The dialler, last: text: why no pair was proved. */
    FRAME_AGREED,
    /* Over TCP: u64 pages. Their bytes follow outside any frame, and then their XXH3 as a u64. */
    FRAME_BYTES,
    /*
     * Over RDMA: u64 pages from here to the end of the remote read; then places, each a u64
     * address, u32 pages, and a u32 key for each pair of cards. A long list goes on in further
     * frames.
     */
    FRAME_PLACES,
};

/* None waits. The `more` calls answer as flow_send() does. `advance` and `close` may be NULL. */
struct transport {
    const char *name;
    int (*begin_send)(struct link *link, const struct extent *extents, uint32_t extent_count,
                      struct error *error);
    int (*send_more)(struct link *link, struct error *error);
    int (*pull_more)(struct link *link, struct error *error);
    int (*advance)(struct link *link, struct error *error);
    void (*close)(struct link *link);
};

/* A position in our own extents. */
struct cursor {
    const struct extent *extent;
    uint32_t pages_done; /* of that extent */
    uint64_t pages_left;
};

struct link {
    const struct transport *transport;
    struct wire *wire;
    struct nics *nics;
    const struct pool *pool;
    struct error note;
    struct agreement *agreement; /* NULL once the two sides have agreed */

    /* What has the wire: a pull, or else a send. */
    struct pull *pull;
    struct cursor cursor;
    bool has_count;   /* the pull's first frame has come */
    struct flow flow; /* over TCP only */

    /* Over RDMA only. */
    struct pair **pairs; /* in the same order on both sides */
    uint32_t pair_count;
    int fd;
};

extern const struct transport tcp_transport, rdma_transport;

const struct pool *nics_pool(const struct nics *nics);

/*
 * For link_open(), link_agree() and link_due_ns(). They leave the link with the pairs of cards that
 * were proved, perhaps none, and its note. Only the wire's errors fail them. Whatever they return,
 * rdma_transport.close() undoes them.
 */
int agreement_begin(struct link *link, enum connection_side side, int64_t deadline_ns,
                    struct error *error);
int agreement_advance(struct link *link, struct error *error);
int64_t agreement_due_ns(const struct link *link);

static inline uint64_t extents_pages(const struct extent *extents, uint32_t count)
{
    uint64_t pages = 0;
    for (uint32_t i = 0; i < count; i++)
        pages += extents[i].count;
    return pages;
}

/* -EPROTO unless the owner sends as many pages as the requester wants. */
int link_check_pages(uint64_t sent, uint64_t wanted, struct error *error);
