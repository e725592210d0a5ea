#include "sidecar/peer/link.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

#include "sidecar/peer/transport.h"

/* ---- Agreeing ---- */

int link_open(struct link **opened, struct nics *nics, struct wire *wire, enum connection_side side,
              int64_t deadline_ns, struct error *error)
{
    struct link *link = *opened = aligned_alloc(alignof(struct link), sizeof *link);
    if (!link)
        return FAIL_MEMORY(error);
    *link = (struct link){&rdma_transport, wire, nics, nics_pool(nics), .fd = -1};
    return agreement_begin(link, side, deadline_ns, error);
}

int link_agree(struct link *link, struct error *error)
{
    int code = agreement_advance(link, error);
    if (code == 0 && link->pair_count == 0) {
        rdma_transport.close(link);
        link->transport = &tcp_transport;
    }
    return code;
}

int64_t link_due_ns(const struct link *link)
{
    return agreement_due_ns(link);
}

static int open_and_agree(struct link **link, struct nics *nics, struct wire *wire,
                          enum connection_side side, int64_t deadline_ns, struct error *error)
{
    int code = link_open(link, nics, wire, side, deadline_ns, error);
    while (code == 0 && (code = link_agree(*link, error)) == -EINPROGRESS) {
        struct pollfd watches[] = {{wire->fd, wire_poll_events(wire)}, {link_fd(*link), POLLIN}};
        poll(watches, COUNT_OF(watches), clock_poll_ms(link_due_ns(*link)));
        code = 0;
    }
    if (code != 0) {
        link_close(*link);
        *link = NULL;
    }
    return code;
}

int link_dial(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
              struct error *error)
{
    return open_and_agree(link, nics, wire, DIALLER, deadline_ns, error);
}

int link_accept(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
                struct error *error)
{
    return open_and_agree(link, nics, wire, LISTENER, deadline_ns, error);
}

/* ---- Moving pages ---- */

int link_check_pages(uint64_t sent, uint64_t wanted, struct error *error)
{
    if (sent != wanted)
        return FAIL(error, EPROTO, "it sent %" PRIu64 " pages in place of %" PRIu64, sent, wanted);
    return 0;
}

int link_resume(struct link *link, int64_t deadline_ns, struct error *error)
{
    for (;;) {
        int code =
            (link->pull ? link->transport->pull_more : link->transport->send_more)(link, error);
        if (deadline_ns == 0 || (code != -EAGAIN && code != -ETIMEDOUT))
            return code;
        struct pollfd watch = {link->wire->fd, POLLOUT};
        if (link->pull)
            watch.events = wire_poll_events(link->wire);
        if (code == -ETIMEDOUT && poll(&watch, 1, clock_poll_ms(deadline_ns)) == 0)
            return FAIL(error, ETIMEDOUT, "it did not answer in time");
    }
}

int link_send(struct link *link, const struct extent *extents, uint32_t extent_count,
              int64_t deadline_ns, struct error *error)
{
    link->pull = NULL;
    int code = link->transport->begin_send(link, extents, extent_count, error);
    return code ? code : link_resume(link, deadline_ns, error);
}

int link_pull(struct link *link, struct pull *pull, int64_t deadline_ns, struct error *error)
{
    pull->arrived = false;
    pull->reads_left = 0;
    link->pull = pull;
    link->cursor =
        (struct cursor){pull->extents, 0, extents_pages(pull->extents, pull->extent_count)};
    return link_resume(link, deadline_ns, error);
}

int link_advance(struct link *link, struct error *error)
{
    return link->transport->advance ? link->transport->advance(link, error) : 0;
}

int link_fd(const struct link *link)
{
    return link->fd;
}

void link_close(struct link *link)
{
    if (link && link->transport->close)
        link->transport->close(link);
    free(link);
}

bool link_may_block(const struct link *link)
{
    return link->transport == &rdma_transport && nics_count(link->nics) > 0;
}

bool link_is_rdma(const struct link *link)
{
    return link->pair_count > 0;
}

const char *link_transport(const struct link *link)
{
    return link->transport->name;
}

const char *link_note(const struct link *link)
{
    return link->note.text;
}
