#include "sidecar/peer/link.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "sidecar/peer/transport.h"

static int open_link(struct link **opened, struct nics *nics, struct wire *wire,
                     int (*agree)(struct link *, int64_t, struct error *), int64_t deadline_ns,
                     struct error *error)
{
    *opened = NULL;
    struct link *link = malloc(sizeof *link);
    if (!link)
        return FAIL_MEMORY(error);
    *link = (struct link){&rdma_transport, wire, nics, nics_pool(nics), .fd = -1};
    int code = agree(link, deadline_ns, error);
    if (code != 0) {
        link_close(link);
        return code;
    }
    if (link->pair_count == 0) {
        rdma_transport.close(link);
        link->transport = &tcp_transport;
    }
    *opened = link;
    return 0;
}

int link_dial(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
              struct error *error)
{
    return open_link(link, nics, wire, rdma_dial, deadline_ns, error);
}

int link_accept(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
                struct error *error)
{
    return open_link(link, nics, wire, rdma_accept, deadline_ns, error);
}

int link_check_pages(uint64_t sent, uint64_t wanted, struct error *error)
{
    if (sent != wanted)
        return FAIL(error, EPROTO, "it sent %" PRIu64 " pages in place of %" PRIu64, sent, wanted);
    return 0;
}

int link_send(struct link *link, const struct extent *extents, uint32_t extent_count,
              int64_t deadline_ns, struct error *error)
{
    return link->transport->send(link, extents, extent_count, deadline_ns, error);
}

int link_pull(struct link *link, struct pull *pull, int64_t deadline_ns, struct error *error)
{
    pull->arrived = false;
    pull->reads_left = 0;
    return link->transport->pull(link, pull, deadline_ns, error);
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

const char *link_transport(const struct link *link)
{
    return link->transport->name;
}

const char *link_note(const struct link *link)
{
    return link->note.text;
}
