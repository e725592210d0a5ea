/*
 * What two sidecars say after the handshake and the choice of a link. One dials to fetch, and the
 * other serves. For each batch, with many under way at once:
 *
 *   ask      the namespace, the sizes that the requester expects, and the keys; one that takes over
 *            a drain's blocks with no engine of theirs lists no segments
 *   grant    the leading blocks that the owner has pinned, what it knows of their sizes, which of
 *            the others it lacks, and with CLUSTER_STAMPS the stamps of the former; unless it
 *            grants none, their bytes follow
 *
 * By RDMA, or without CLUSTER_STREAMS, the link's own frames bring the bytes, and then come:
 *
 *   release  after the last read
 *   confirm  whether that pin still held. Only now are the blocks published.
 *
 * Otherwise the requester dials streams, which are further connections with the same handshake:
 *
 *   session  from the owner, once, before any ask: a random token and its limits
 *   join     the first and only frame that the requester sends on a stream: that token
 *   chunk    from the owner, on any stream, perhaps before the grant: some pages of an ask. Their
 *            bytes follow outside any frame, and without TLS the XXH3 of the body and the bytes.
 */
#pragma once

#include "base/clock.h"
#include "base/net/wire.h"
#include "sidecar/store/store.h"

#define MAX_PEER_FRAME_BYTES (256 * KIB)
#define MAX_OPEN_ASKS 64 /* on one connection, from each ask until its batch has ended */
#define MAX_STREAMS 16
#define MAX_CHUNK_PAGES 4096
#define TOKEN_BYTES 32

enum peer_frame {
    FRAME_ASK = FIRST_SERVICE_FRAME,
    FRAME_GRANT,
    FRAME_RELEASE,
    FRAME_CONFIRM,
    FRAME_SESSION = FIRST_SERVICE_FRAME + 12, /* a drain's frames lie between */
    FRAME_JOIN,
    FRAME_CHUNK,
};

/* These two are sent as they lie. */
struct session {
    uint8_t token[TOKEN_BYTES];
    uint32_t chunk_pages; /* the most; see protocol_chunk_pages() */
    uint32_t max_streams;
};

struct chunk_header {
    uint64_t ask;
    uint64_t first_page; /* among the pages of that ask's blocks, end to end */
    uint64_t pages;
};

/* It opens a grant, and is all of a release. A confirmation adds 32 bits: 1 if it held. */
struct pin {
    uint64_t ask;
    uint64_t boot_id;
    uint64_t number; /* never reused in one boot */
};

void protocol_write_ask(struct wire *wire, uint64_t ask, const struct read_batch *batch,
                        uint8_t tiers, int64_t timeout_ns);

/* Into a zeroed remote read. Even after an error, the caller frees the remote read's `segments`. */
int protocol_read_ask(struct reader *body, uint64_t *ask, struct remote_read *read,
                      int64_t *timeout_ns, struct error *error);

/* `asked_ms` is the date at which the ask came, on the owner's clock. */
void protocol_write_grant(struct wire *wire, struct pin pin, const struct read_batch *batch,
                          int64_t asked_ms);

/*
 * Reads what follows the pin, and notes each block's tier and stamp in the batch. `asked_ms` is the
 * date at which the ask left, on the requester's clock. Returns how many blocks were granted, or
 * -EPROTO unless they are the leading ones asked for, of the sizes expected.
 */
int protocol_read_grant(struct reader *body, uint32_t features, struct read_batch *batch,
                        int64_t asked_ms, struct error *error);

int protocol_read_session(struct frame *frame, struct session *session, struct error *error);
int protocol_read_chunk(struct frame *frame, struct chunk_header *header, struct error *error);

/*
 * The size of an ask's chunks, but for the last. A slow peer is asked for little at a time, and
 * that should still use several streams.
 */
static inline uint32_t protocol_chunk_pages(uint32_t most_pages, uint64_t asked_pages)
{
    if (asked_pages >= 4 * (uint64_t)most_pages)
        return most_pages;
    return MAX(most_pages / (asked_pages >= 2 * (uint64_t)most_pages ? 2 : 4), 1);
}

/* The time that a transfer may take, where a small one may take `timeout_ns`. */
static inline int64_t protocol_allowance_ns(uint64_t timeout_ns, uint64_t pages)
{
    return (int64_t)(timeout_ns * MIN(1 + pages * PAGE_BYTES / (32 * MIB), 1024));
}
