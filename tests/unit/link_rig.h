/* Two real pools and the links between them, for the tests of both transports. */
#pragma once

#include "base/clock.h"
#include "sidecar/peer/transport.h"
#include "tests/unit/suites.h"

#define RIG_PAGES 4096U
#define SOON (clock_now_ns() + 20 * SECOND)

/* For a call that takes `&error`. */
#define ck_assert_ok(call) ck_assert_msg((call) == 0, "%s: %s", #call, error.text)

/* What --nics is for each side, and for one with two cards. All are "none" over TCP. */
extern struct rig_cards {
    const char *owner, *requester, *both;
    const char *transport;
} rig_cards;

struct host {
    struct pool pool;
    struct nics *nics;
};

/* Fills the pool with bytes that differ by page and by seed. */
void host_open_pool(struct host *host, uint32_t pages, uint64_t seed);
int host_open_nics(struct host *host, const char *names, uint64_t region_bytes,
                   struct error *error);

/* Both of those, with RIG_PAGES, and nics_start(). */
void host_start(struct host *host, const char *names, uint64_t region_bytes, uint64_t seed);
void host_close(struct host *host);

/* A number from the report of one card. */
uint64_t host_count(struct host *host, size_t card, const char *name);

/* Changes frames of one type on their way: a u32 of the body is XORed, or else set. */
struct damage {
    bool to_owner;
    uint32_t type;
    size_t offset;
    uint32_t flip, value;
    bool set;
    unsigned times;
};

struct side {
    struct host *host;
    struct wire wire;
    struct link *link;
    int code; /* of agreeing, or of the last send */
    struct error error;
};

struct connection {
    struct side owner, requester;
    struct damage damage;
    int64_t owner_timeout_ns; /* for agreeing; 0 is long enough */
    struct relay *relays;
};

void rig_sockets(int fds[static 2]);

/* `connection` starts zeroed, but for the damage and the timeout. Agreeing may fail. */
void connection_try(struct connection *connection, struct host *owner, struct host *requester);
void connection_open(struct connection *connection, struct host *owner, struct host *requester,
                     const char *transport);
void connection_close(struct connection *connection);

/* The same number of pages on each side. */
struct transfer_case {
    struct extent *from, *to;
    uint32_t from_count;
    struct pull pull;
};

/* Cuts the pages into runs of 1 to `longest`, in a different shuffled order on each side. */
struct transfer_case transfer_cut(uint32_t from_page, uint32_t to_page, uint32_t pages,
                                  uint32_t longest, uint64_t *seed);
void transfer_assert_arrived(const struct transfer_case *transfer,
                             const struct connection *connection);
void transfer_case_free(struct transfer_case *transfer);

/* Waits as a requester does, on link_fd(). */
int pull_finish(struct link *link, const struct pull *pull, struct error *error);

/* Starts all the pulls before it waits for any. Returns the requester's first error. */
int transfers_move(struct connection *connection, struct transfer_case *transfers, uint32_t count);

/* Moves one transfer of that many pages, from and to the same position, and checks its bytes. */
void connection_assert_works(struct connection *connection, uint32_t page, uint32_t pages);

/* The tests that both transports must pass, with the cards of `rig_cards`. */
void add_link_tests(TCase *tests);
