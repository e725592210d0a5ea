/* Pages over the link's own connection, straight from one pool into the other. */
#include <errno.h>

#include "base/clock.h"
#include "base/xxh3.h"
#include "sidecar/peer/transport.h"

/* Small enough that the hash and the kernel's copy find it in the same core's cache. */
#define PIECE_PAGES 128

/* Cuts a list of extents into pieces, each of which is one system call and one hash update. */
struct cutter {
    char *pages;
    const struct extent *extent;
    uint32_t pages_done; /* of that extent */
    uint64_t pages_left;
};

struct piece {
    struct iovec parts[PIECE_PAGES + 1]; /* the checksum travels with the last piece */
    size_t count;
};

static void cut_piece(struct cutter *cutter, struct piece *piece)
{
    piece->count = 0;
    for (uint32_t room = PIECE_PAGES; room > 0 && cutter->pages_left > 0;) {
        const struct extent *extent = cutter->extent;
        uint32_t pages = MIN(room, extent->count - cutter->pages_done);
        if (pages > 0)
            piece->parts[piece->count++] =
                (struct iovec){cutter->pages + (extent->page + cutter->pages_done) * PAGE_BYTES,
                               pages * PAGE_BYTES};
        room -= pages;
        cutter->pages_left -= pages;
        if ((cutter->pages_done += pages) == extent->count) {
            cutter->extent++;
            cutter->pages_done = 0;
        }
    }
}

static void hash_piece(XXH3_state_t *hash, const struct piece *piece)
{
    for (size_t i = 0; i < piece->count; i++)
        XXH3_64bits_update(hash, piece->parts[i].iov_base, piece->parts[i].iov_len);
}

static int send_pages(struct link *link, const struct extent *extents, uint32_t extent_count,
                      int64_t deadline_ns, struct error *error)
{
    struct cutter cutter = {link->pool->pages, extents, 0, extents_pages(extents, extent_count)};
    write_u64(wire_begin(link->wire, FRAME_BYTES), cutter.pages_left);
    wire_end(link->wire);
    XXH3_state_t hash;
    XXH3_64bits_reset(&hash);
    int code;
    do {
        struct piece piece;
        uint64_t checksum;
        cut_piece(&cutter, &piece);
        hash_piece(&hash, &piece);
        if (cutter.pages_left == 0) {
            checksum = XXH3_64bits_digest(&hash);
            piece.parts[piece.count++] = (struct iovec){&checksum, sizeof checksum};
        }
        code = wire_send_parts(link->wire, piece.parts, piece.count, deadline_ns, error);
    } while (code == 0 && cutter.pages_left > 0);
    return code;
}

static int expect_pages(struct wire *wire, uint64_t pages, int64_t deadline_ns, struct error *error)
{
    struct reader body;
    int code = wire_expect(wire, FRAME_BYTES, &body, sizeof pages, deadline_ns, error);
    if (code != 0)
        return code;
    uint64_t sent = read_u64(&body);
    code = wire_check_end(&body, "a count of pages", error);
    return code ? code : link_check_pages(sent, pages, error);
}

static int pull(struct link *link, struct pull *pull, int64_t deadline_ns, struct error *error)
{
    struct cutter cutter = {link->pool->pages, pull->extents, 0,
                            extents_pages(pull->extents, pull->extent_count)};
    int code = expect_pages(link->wire, cutter.pages_left, deadline_ns, error);
    if (code != 0)
        return code;
    XXH3_state_t hash;
    XXH3_64bits_reset(&hash);
    uint64_t checksum = 0;
    for (bool last = false; !last;) {
        struct piece piece;
        cut_piece(&cutter, &piece);
        struct piece wanted = piece;
        last = cutter.pages_left == 0;
        if (last)
            wanted.parts[wanted.count++] = (struct iovec){&checksum, sizeof checksum};
        code = wire_receive_parts(link->wire, wanted.parts, wanted.count, deadline_ns, error);
        if (code != 0)
            return code;
        hash_piece(&hash, &piece);
        /* The wire looks at the clock only when it has to wait, and a block can be many GiB. */
        if (!last && clock_now_ns() > deadline_ns)
            return FAIL(error, ETIMEDOUT, "its bytes did not arrive in time");
    }
    if (checksum != XXH3_64bits_digest(&hash))
        return FAIL(error, EBADMSG, "the bytes that it sent do not match their checksum");
    pull->arrived = true;
    return 0;
}

/* A pull has ended when it returns, so nothing is ever under way. */
const struct transport tcp_transport = {.name = "tcp", .send = send_pages, .pull = pull};
