/*
 * Pages over a TCP connection, straight from one pool into the other, a piece at a time and without
 * waiting. A flow belongs to its wire's thread, and holds no resource.
 */
#pragma once

#include "base/xxh3.h"
#include "sidecar/peer/core/core.h"

struct flow {
    XXH3_state_t hash;
    char *pool;
    const struct extent *extent;
    uint64_t offset_bytes; /* within that extent */
    uint64_t left_bytes;
    uint64_t hashed_bytes; /* of those, by the sender */
    char frame[2 * sizeof(uint32_t) + sizeof(struct chunk_header)];
    uint32_t frame_bytes, frame_left_bytes;
    bool has_checksum;
    uint64_t checksum;
    uint32_t checksum_left_bytes;
};

/* So many pages of the extents, from `first_page` of them on, and perhaps their XXH3 after them. */
void flow_begin(struct flow *flow, char *pool, const struct extent *extents, uint64_t first_page,
                uint64_t pages, bool has_checksum);

/* Likewise for a chunk. TLS needs no checksum; without it, the checksum covers the header too. */
void flow_begin_chunk(struct flow *flow, char *pool, const struct chunk *chunk,
                      const struct wire *wire);

/* Has a short frame sent before the pages, in the same system call. */
void flow_lead_with(struct flow *flow, uint32_t type, const void *body, uint32_t bytes);

/*
 * 0 at its end, -EAGAIN when some bytes have moved, and -ETIMEDOUT when the socket has to be waited
 * for. No frame may be queued on a wire that is sending a flow.
 */
int flow_send(struct flow *flow, struct wire *wire, struct error *error);
int flow_receive(struct flow *flow, struct wire *wire, struct error *error);
