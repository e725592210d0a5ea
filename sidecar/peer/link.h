/*
 * How bytes get from an owner's pool into a requester's: by RDMA where both have a card that
 * reaches the other, and else over their TCP connection, with checksums. Two hosts that agree on
 * TCP and both have streams use those in its place.
 *
 * A link belongs to one wire and to that wire's thread. The two sides make their calls in the same
 * order: each link_send() is met by one link_pull(). A deadline of 0 never waits. After any error
 * but those that a call names, close the link and the wire.
 */
#pragma once

#include "base/net/wire.h"
#include "base/options.h"
#include "sidecar/peer/core/core.h"
#include "sidecar/pool/pool.h"

#define FIRST_LINK_FRAME 32 /* types from here on are the links' own */

/* ---- The host's cards. The main thread opens and closes them; any thread may use them. ---- */

struct nic_config {
    struct option_list names; /* each NAME or NAME:PORT; or the one word "auto", or "none" */
    uint64_t region_bytes;    /* the most to register as one region; 0 leaves it to the card */
    uint64_t traffic_class, service_level;
    const char *gid_index, *partition_key; /* as typed; NULL leaves them to the card */
};

struct nics;

/* Refuses a card that was named and cannot be used. With "auto" there may be none. */
int nics_open(struct nics **nics, const struct nic_config *config, struct error *error);

/* For a host that must encrypt all: it opens no card, and refuses a named one. */
int nics_open_without_rdma(struct nics **nics, const struct nic_config *config,
                           struct error *error);

/* Registers the pool as it becomes ready, for remote reads and never for remote writes. */
int nics_start(struct nics *nics, const struct pool *pool, struct error *error);

/* Every link is closed, and the pool is still mapped. NULL is ignored. */
void nics_close(struct nics *nics);

uint32_t nics_count(const struct nics *nics);

/* For `ipcctl status`: an array with an object for each card. */
struct json_t *nics_report(struct nics *nics);

/* ---- Links ---- */

struct link;

/*
 * The two sides agree on a transport, and prove each pair of cards with a read. Where RDMA fails,
 * both use TCP, and link_note() says why.
 */
int link_dial(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
              struct error *error);
int link_accept(struct link **link, struct nics *nics, struct wire *wire, int64_t deadline_ns,
                struct error *error);

/* The same in steps. The dialler is the side that pulls. */
int link_open(struct link **link, struct nics *nics, struct wire *wire, enum connection_side side,
              int64_t deadline_ns, struct error *error);

/*
 * It never waits for the other side, but on a host with cards it may block in the kernel for
 * seconds. -EINPROGRESS: call it again when the wire or link_fd() is ready, or at link_due_ns().
 */
int link_agree(struct link *link, struct error *error);
int64_t link_due_ns(const struct link *link);

/*
 * The owner: sends the pages' bytes, or what it takes to read them. They may be read at any time
 * afterwards, so only the pin's confirmation shows that they were still the right ones.
 */
int link_send(struct link *link, const struct extent *extents, uint32_t extent_count,
              int64_t deadline_ns, struct error *error);

/*
 * The requester: takes what link_send() sent, which must be exactly as many pages. It may return
 * before they have arrived; any number of pulls may be under way.
 */
int link_pull(struct link *link, struct pull *pull, int64_t deadline_ns, struct error *error);

/*
 * Those two give -ETIMEDOUT when they have to wait for the socket, and with a deadline of 0 -EAGAIN
 * when some bytes have moved. The wire is then the link's until this gives something else.
 */
int link_resume(struct link *link, int64_t deadline_ns, struct error *error);

/* Never waits: notes the reads that have ended, and starts more. Returns how many ended. */
int link_advance(struct link *link, struct error *error);

/* After link_advance(), it becomes readable when there is more to do. -1 if there never is. */
int link_fd(const struct link *link);

/* Returns once no byte can land any more, so the pulls' pages may be reused. NULL is ignored. */
void link_close(struct link *link);

/* Whether link_agree() or link_close() may wait for a card. */
bool link_may_block(const struct link *link);

bool link_is_rdma(const struct link *link);
const char *link_transport(const struct link *link); /* "rdma" or "tcp"; static text */
const char *link_note(const struct link *link);      /* the cards in use, or why there are none */
