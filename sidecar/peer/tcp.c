/* Pages over the link's own connection, for a peer that has no streams. */
#include <errno.h>

#include "sidecar/peer/transport.h"

static int begin_send(struct link *link, const struct extent *extents, uint32_t extent_count,
                      struct error *error)
{
    (void)error;
    uint64_t pages = extents_pages(extents, extent_count);
    flow_begin(&link->flow, link->pool->pages, extents, 0, pages, true);
    flow_lead_with(&link->flow, FRAME_BYTES, &pages, sizeof pages);
    return 0;
}

static int send_more(struct link *link, struct error *error)
{
    return flow_send(&link->flow, link->wire, error);
}

static int take_count(struct link *link, struct error *error)
{
    struct reader body;
    int code = wire_expect(link->wire, FRAME_BYTES, &body, sizeof(uint64_t), 0, error);
    if (code != 0)
        return code;
    uint64_t sent = read_u64(&body);
    if ((code = wire_check_end(&body, "a count of pages", error)) != 0 ||
        (code = link_check_pages(sent, link->cursor.pages_left, error)) != 0)
        return code;
    flow_begin(&link->flow, link->pool->pages, link->pull->extents, 0, sent, true);
    link->has_count = true;
    return -EAGAIN;
}

static int pull_more(struct link *link, struct error *error)
{
    if (!link->has_count)
        return take_count(link, error);
    int code = flow_receive(&link->flow, link->wire, error);
    link->pull->arrived = code == 0;
    link->has_count = code != 0;
    return code;
}

/* A pull has arrived when it has left the wire, so nothing else is ever under way. */
const struct transport tcp_transport = {"tcp", begin_send, send_more, pull_more};
