/*
 * Spreads questions over a fixed set of connections to the directory, and keeps those open. A
 * connection whose oldest answer is overdue is stalled. It gets no new questions, and those that it
 * has are asked again on one that has been heard from since. docs/directory.md has the rules.
 *
 * Only the directory client's thread calls it, and no call waits but the last.
 */
#pragma once

#include <sys/queue.h>

#include "sidecar/peer/query_connection.h"

/* The caller's, and the pool's from query_pool_ask() until `on_answer`. */
struct pooled_question {
    const struct plan_question *question;
    int64_t wanted_until_ns; /* after which it is not worth sending */

    TAILQ_ENTRY(pooled_question) link;
    int64_t expires_ns, asked_ns;
    uint32_t tries, in_flight;
    struct pool_member *member; /* that was asked last */
    bool is_slow;               /* it stalled a connection, and may stall the next */
};

/* `plan` is NULL if no answer came, and else valid during the call, which may ask again. */
typedef void on_answer(struct pooled_question *question, const struct plan *plan);

struct query_pool_state {
    bool is_up;
    struct error problem;   /* the latest; empty if there has been none */
    const char *encryption; /* NULL until a connection has opened */
    uint64_t failed_connects;
};

struct query_pool;

/* `wake_fd` is an eventfd that the caller polls. After a failure too, call query_pool_close(). */
int query_pool_open(struct query_pool **pool, const struct directory_location *location,
                    int64_t timeout_ns, on_answer *answer, int wake_fd, struct error *error);

/* The next query_pool_advance() sends it. */
void query_pool_ask(struct query_pool *pool, struct pooled_question *question);

/*
 * Does all that is due. `watches` has MAX_QUERY_CONNECTIONS entries: it takes what poll() said of
 * them, and fills them in for the next. Returns when to call it again at the latest.
 */
int64_t query_pool_advance(struct query_pool *pool, struct pollfd *watches);

const struct query_pool_state *query_pool_state(const struct query_pool *pool);

/* The directory has moved. */
void query_pool_reconnect(struct query_pool *pool);

/* Ends every question without an answer. */
void query_pool_give_up(struct query_pool *pool);

/* For any thread, after that. False if a thread still ran at the deadline. NULL is ignored. */
bool query_pool_close(struct query_pool *pool, int64_t deadline_ns);
