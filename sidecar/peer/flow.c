#include "sidecar/peer/flow.h"

#include <errno.h>

/* Small enough that the hash and the kernel's copy find it in the same core's cache. */
#define PIECE_PAGES 128

/* One system call. */
struct piece {
    struct iovec parts[PIECE_PAGES + 3];
    size_t count;
    size_t page_bytes;
};

static void step(struct flow *flow, uint64_t bytes)
{
    flow->offset_bytes += bytes;
    for (; flow->left_bytes > 0 && flow->offset_bytes >= flow->extent->count * PAGE_BYTES;
         flow->extent++)
        flow->offset_bytes -= flow->extent->count * PAGE_BYTES;
}

void flow_begin(struct flow *flow, char *pool, const struct extent *extents, uint64_t first_page,
                uint64_t pages, bool has_checksum)
{
    flow->pool = pool;
    flow->extent = extents;
    flow->offset_bytes = flow->hashed_bytes = 0;
    flow->left_bytes = pages * PAGE_BYTES;
    flow->frame_bytes = flow->frame_left_bytes = 0;
    flow->has_checksum = has_checksum;
    flow->checksum_left_bytes = has_checksum ? sizeof flow->checksum : 0;
    if (has_checksum)
        XXH3_64bits_reset(&flow->hash);
    step(flow, first_page * PAGE_BYTES);
}

void flow_begin_chunk(struct flow *flow, char *pool, const struct chunk *chunk,
                      const struct wire *wire)
{
    const struct chunk_header *header = &chunk->header;
    flow_begin(flow, pool, chunk->extents, header->first_page, header->pages, !wire->tls);
    if (flow->has_checksum)
        XXH3_64bits_update(&flow->hash, header, sizeof *header);
}

void flow_lead_with(struct flow *flow, uint32_t type, const void *body, uint32_t bytes)
{
    uint32_t header[] = {type, bytes};
    memcpy(mempcpy(flow->frame, header, sizeof header), body, bytes);
    flow->frame_bytes = flow->frame_left_bytes = (uint32_t)sizeof header + bytes;
}

/* Neighbouring extents make one part, so that TLS can fill its records. */
static void add_pages(const struct flow *flow, struct piece *piece)
{
    uint64_t room = MIN(flow->left_bytes, PIECE_PAGES * PAGE_BYTES), offset = flow->offset_bytes;
    const char *end = NULL;
    piece->page_bytes = room;
    for (const struct extent *extent = flow->extent; room > 0; extent++, offset = 0) {
        char *start = flow->pool + extent->page * PAGE_BYTES + offset;
        uint64_t bytes = MIN(room, extent->count * PAGE_BYTES - offset);
        if (bytes == 0)
            continue;
        if (!end || start != end)
            piece->parts[piece->count++] = (struct iovec){start, 0};
        piece->parts[piece->count - 1].iov_len += bytes;
        end = start + bytes;
        room -= bytes;
    }
}

static void add_checksum(struct flow *flow, struct piece *piece)
{
    char *end = (char *)(&flow->checksum + 1);
    if (flow->has_checksum && piece->page_bytes == flow->left_bytes)
        piece->parts[piece->count++] =
            (struct iovec){end - flow->checksum_left_bytes, flow->checksum_left_bytes};
}

/* Those bytes of the parts from number `i` on. */
static void hash_range(struct flow *flow, const struct piece *piece, size_t i, size_t first,
                       size_t end)
{
    for (size_t at = 0; i < piece->count && at < end; at += piece->parts[i++].iov_len) {
        const struct iovec *part = &piece->parts[i];
        size_t from = MAX(first, at), to = MIN(end, at + part->iov_len);
        if (from < to)
            XXH3_64bits_update(&flow->hash, (char *)part->iov_base + (from - at), to - from);
    }
}

/* Returns how many of them were of pages. */
static size_t count_moved(struct flow *flow, size_t bytes)
{
    size_t of_frame = MIN(bytes, flow->frame_left_bytes);
    size_t of_pages = MIN(bytes - of_frame, flow->left_bytes);
    flow->frame_left_bytes -= (uint32_t)of_frame;
    flow->left_bytes -= of_pages;
    flow->checksum_left_bytes -= (uint32_t)(bytes - of_frame - of_pages);
    step(flow, of_pages);
    return of_pages;
}

static bool has_ended(const struct flow *flow)
{
    return flow->frame_left_bytes + flow->left_bytes + flow->checksum_left_bytes == 0;
}

int flow_send(struct flow *flow, struct wire *wire, struct error *error)
{
    struct piece piece;
    piece.count = 0;
    if (flow->frame_left_bytes > 0)
        piece.parts[piece.count++] = (struct iovec){
            flow->frame + flow->frame_bytes - flow->frame_left_bytes, flow->frame_left_bytes};
    size_t first_part = piece.count;
    add_pages(flow, &piece);
    if (flow->has_checksum) {
        hash_range(flow, &piece, first_part, flow->hashed_bytes, piece.page_bytes);
        flow->hashed_bytes = piece.page_bytes;
        if (piece.page_bytes == flow->left_bytes)
            flow->checksum = XXH3_64bits_digest(&flow->hash);
    }
    add_checksum(flow, &piece);
    size_t offered = flow->frame_left_bytes + piece.page_bytes;
    ssize_t sent = wire_send_some(wire, piece.parts, piece.count, error);
    if (sent < 0)
        return (int)sent;
    flow->hashed_bytes -= count_moved(flow, (size_t)sent);
    if (has_ended(flow))
        return 0;
    return sent > 0 && (size_t)sent >= offered ? -EAGAIN : -ETIMEDOUT;
}

int flow_receive(struct flow *flow, struct wire *wire, struct error *error)
{
    struct piece piece;
    piece.count = 0;
    add_pages(flow, &piece);
    add_checksum(flow, &piece);
    ssize_t got = wire_receive_some(wire, piece.parts, piece.count, error);
    if (got <= 0)
        return got < 0 ? (int)got : -ETIMEDOUT;
    size_t of_pages = count_moved(flow, (size_t)got);
    if (flow->has_checksum)
        hash_range(flow, &piece, 0, 0, of_pages);
    if (!has_ended(flow))
        return -EAGAIN;
    if (flow->has_checksum && flow->checksum != XXH3_64bits_digest(&flow->hash))
        return FAIL(error, EBADMSG, "the bytes that it sent do not match their checksum");
    return 0;
}
