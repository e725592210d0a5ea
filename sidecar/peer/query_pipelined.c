/* A query connection to kvring-meta. */
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/net/dial.h"
#include "base/net/handshake.h"
#include "meta/plan_frames.h"
#include "sidecar/peer/query_connection.h"

struct pipelined {
    struct query_connection base;
    struct dial *dial; /* until there is a wire */
    struct wire wire;
    struct handshake handshake;
    bool is_open;
};

static int create(struct query_connection **connection, const struct directory_location *location,
                  int wake_fd, struct error *error)
{
    (void)wake_fd;
    struct pipelined *pipelined = calloc(1, sizeof *pipelined);
    if (!pipelined)
        return FAIL_MEMORY(error);
    pipelined->base.location = location;
    pipelined->base.watch.fd = pipelined->wire.fd = -1;
    *connection = &pipelined->base;
    return 0;
}

static void hang_up(struct query_connection *connection)
{
    struct pipelined *pipelined = (struct pipelined *)connection;
    dial_end(pipelined->dial);
    pipelined->dial = NULL;
    wire_close(&pipelined->wire, NULL);
    pipelined->is_open = false;
    connection->watch.fd = -1;
}

static bool destroy(struct query_connection *connection, int64_t deadline_ns)
{
    (void)deadline_ns;
    hang_up(connection);
    free(connection);
    return true;
}

static int begin_opening(struct query_connection *connection, int64_t deadline_ns,
                         struct error *error)
{
    (void)deadline_ns;
    struct pipelined *pipelined = (struct pipelined *)connection;
    hang_up(connection);
    int code = dial_begin(&pipelined->dial, connection->location->seeds[0].text, error);
    if (code == 0)
        connection->watch = (struct pollfd){dial_fd(pipelined->dial), POLLIN};
    return code;
}

static void watch_wire(struct pipelined *pipelined)
{
    pipelined->base.watch = (struct pollfd){pipelined->wire.fd, wire_poll_events(&pipelined->wire)};
}

static void ask(struct query_connection *connection, const struct plan_question *question,
                int64_t deadline_ns)
{
    (void)deadline_ns;
    struct pipelined *pipelined = (struct pipelined *)connection;
    plan_frames_ask(&pipelined->wire, question);
    wire_flush(&pipelined->wire, 0, &(struct error){0}); /* an error shows in advance() too */
    watch_wire(pipelined);
}

/* -ETIMEDOUT while it has to wait. */
static int take_step(struct pipelined *pipelined, const struct plan_question *question,
                     struct error *error)
{
    struct wire *wire = &pipelined->wire;
    if (pipelined->is_open)
        return plan_frames_receive(wire, question, &pipelined->base.plan, 0, error);
    int code = handshake_advance(&pipelined->handshake, wire, 0, error);
    pipelined->is_open = code == 0;
    pipelined->base.encryption = handshake_encryption(wire);
    return code;
}

static int advance(struct query_connection *connection, const struct plan_question *question,
                   int64_t deadline_ns, struct error *error)
{
    struct pipelined *pipelined = (struct pipelined *)connection;
    int waiting = clock_now_ns() < deadline_ns ? -EINPROGRESS : -ETIMEDOUT;
    if (pipelined->dial) {
        int fd = dial_advance(pipelined->dial, error);
        if (fd < 0)
            return fd == -EINPROGRESS ? waiting : fd;
        dial_end(pipelined->dial);
        pipelined->dial = NULL;
        pipelined->wire = wire_open(fd);
        handshake_begin(&pipelined->handshake, &pipelined->wire, DIALLER, SERVICE_DIRECTORY,
                        &connection->location->credentials);
    }
    int code = take_step(pipelined, question, error);
    watch_wire(pipelined);
    return code == -ETIMEDOUT ? waiting : code;
}

/* A question that is slow on two of them leaves the third for the others. */
const struct query_connection_kind pipelined_connection = {
    3, MAX_QUESTIONS_IN_FLIGHT, create, destroy, begin_opening, hang_up, ask, advance,
};
