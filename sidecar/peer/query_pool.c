#include "sidecar/peer/query_pool.h"

#include <errno.h>
#include <stdlib.h>

#include "meta/back_end.h"
#include "sidecar/peer/back_off.h"

#define MAX_TRIES 3
#define MAX_GRACE_NS (100 * MILLISECOND) /* before a stall, beyond what answers usually take */
#define PING_EVERY_NS SECOND
#define PING_NS SECOND
#define MIN_CONNECT_NS SECOND
#define MAX_CONNECT_NS (4 * SECOND)

struct flight {
    struct pooled_question *question; /* NULL for a ping, and once nobody waits for it */
    bool is_ping;
    int64_t sent_ns, deadline_ns;
};

struct pool_member {
    struct query_connection *connection;
    /* It is proving until it has answered a ping, since a stuck server may still shake hands. */
    enum {
        CLOSED,
        OPENING,
        PROVING,
        OPEN
    } state;
    int64_t due_ns; /* when closed, of the next try; then, for that try to succeed */
    int64_t pause_ns, heard_ns;
    bool is_reserved; /* for a slow question, until it has nothing in flight */
    uint32_t first, count;
    struct flight flights[MAX_QUESTIONS_IN_FLIGHT];
};

struct query_pool {
    const struct query_connection_kind *kind;
    on_answer *answer;
    int64_t timeout_ns;
    int64_t now_ns, wake_ns;
    int64_t answered_ns;      /* of the last question */
    int64_t usual_ns;         /* what an answer takes */
    int64_t doubted_ns;       /* a connection that has been silent since before then is pinged */
    int64_t hopeful_until_ns; /* questions wait for a connection that opens; 0 before a failure */
    int64_t next_sacrifice_ns, next_renewal_ns;
    struct query_pool_state state;
    TAILQ_HEAD(, pooled_question) questions;
    struct pool_member members[MAX_QUERY_CONNECTIONS];
};

static struct pool_member *end_of(struct query_pool *pool)
{
    return pool->members + pool->kind->count;
}

static struct flight *flight_at(struct pool_member *member, uint32_t number)
{
    return &member->flights[(member->first + number) % MAX_QUESTIONS_IN_FLIGHT];
}

static bool is_pipelined(const struct query_pool *pool)
{
    return pool->kind->window > 1;
}

/* If not, the pool wakes then. */
static bool is_due(struct query_pool *pool, int64_t due_ns)
{
    if (pool->now_ns < due_ns)
        pool->wake_ns = MIN(pool->wake_ns, due_ns);
    return pool->now_ns >= due_ns;
}

static int64_t stall_ns(const struct query_pool *pool)
{
    return MIN(pool->timeout_ns / 4, MAX_GRACE_NS) + 2 * pool->usual_ns;
}

static int64_t waiting_from_ns(struct pool_member *member)
{
    return MAX(flight_at(member, 0)->sent_ns, member->heard_ns);
}

static bool is_stalled(struct query_pool *pool, struct pool_member *member)
{
    return member->state == OPEN && member->count > 0 &&
           is_due(pool, waiting_from_ns(member) + stall_ns(pool));
}

/* ---- Questions ---- */

void query_pool_ask(struct query_pool *pool, struct pooled_question *question)
{
    *question = (struct pooled_question){question->question, question->wanted_until_ns,
                                         .expires_ns = clock_now_ns() + pool->timeout_ns};
    TAILQ_INSERT_TAIL(&pool->questions, question, link);
}

static void finish(struct query_pool *pool, struct pooled_question *question,
                   const struct plan *plan)
{
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        for (uint32_t i = 0; question->in_flight > 0 && i < member->count; i++) {
            if (flight_at(member, i)->question == question) {
                flight_at(member, i)->question = NULL;
                question->in_flight--;
            }
        }
    }
    TAILQ_REMOVE(&pool->questions, question, link);
    pool->answer(question, plan);
}

void query_pool_give_up(struct query_pool *pool)
{
    while (!TAILQ_EMPTY(&pool->questions))
        finish(pool, TAILQ_FIRST(&pool->questions), NULL);
}

static void send_on(struct query_pool *pool, struct pool_member *member,
                    struct pooled_question *question, int64_t deadline_ns)
{
    *flight_at(member, member->count++) =
        (struct flight){question, !question, pool->now_ns, deadline_ns};
    is_stalled(pool, member); /* sets the timer */
    pool->kind->ask(member->connection, question ? question->question : NULL, deadline_ns);
    if (!question)
        return;
    question->tries++;
    question->in_flight++;
    question->asked_ns = pool->now_ns;
    question->member = member;
    member->is_reserved = question->is_slow;
}

/* ---- Connections ---- */

static void take_questions_back(struct pool_member *member)
{
    for (uint32_t i = 0; i < member->count; i++) {
        if (flight_at(member, i)->question)
            flight_at(member, i)->question->in_flight--;
    }
    member->count = 0;
    member->is_reserved = false;
}

static void close_until(struct query_pool *pool, struct pool_member *member, int64_t retry_ns)
{
    if (!pool->hopeful_until_ns && member->state == OPEN)
        pool->hopeful_until_ns = pool->now_ns + pool->timeout_ns;
    take_questions_back(member);
    pool->kind->close(member->connection);
    member->state = CLOSED;
    member->due_ns = retry_ns;
}

/* One that worked may have broken long ago, unseen. So it is opened again at once, but only once.
 */
static void fail(struct query_pool *pool, struct pool_member *member, int code,
                 const struct error *error)
{
    bool was_open = member->state == OPEN;
    struct flight oldest = member->count > 0 ? *flight_at(member, 0) : (struct flight){0};
    int64_t pause_ns = 0;
    if (!was_open || !oldest.is_ping || code != -ETIMEDOUT) {
        bool is_first = was_open && member->pause_ns == 0;
        pause_ns = back_off(&member->pause_ns);
        pause_ns = is_first ? 0 : pause_ns;
    }
    pool->state.problem = *error;
    pool->state.failed_connects += !was_open;
    if (was_open)
        pool->doubted_ns = pool->now_ns;
    close_until(pool, member, pool->now_ns + pause_ns);
    if (oldest.question && code == -EPROTO)
        finish(pool, oldest.question, NULL);
}

static void open_member(struct query_pool *pool, struct pool_member *member)
{
    member->state = OPENING;
    /* It grows with the back-off, or an overloaded server could fail every handshake. */
    int64_t allowed_ns = MAX(pool->timeout_ns, MIN_CONNECT_NS) + 2 * member->pause_ns;
    member->due_ns = pool->now_ns + MIN(allowed_ns, MAX_CONNECT_NS);
    struct error error;
    int code = pool->kind->open(member->connection, member->due_ns, &error);
    if (code != 0)
        fail(pool, member, code, &error);
}

void query_pool_reconnect(struct query_pool *pool)
{
    pool->now_ns = clock_now_ns();
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        close_until(pool, member, 0);
        member->pause_ns = 0;
    }
}

static void take_answer(struct query_pool *pool, struct pool_member *member)
{
    struct flight flight = *flight_at(member, 0);
    /* One very slow answer says little about the next. */
    int64_t took_ns = MIN(pool->now_ns - waiting_from_ns(member), 2 * stall_ns(pool));
    pool->usual_ns += (took_ns - pool->usual_ns) / 4;
    pool->hopeful_until_ns = 0;
    pool->state.encryption = member->connection->encryption;
    if (member->state == OPEN &&
        (flight.question || flight.sent_ns - member->heard_ns >= PING_EVERY_NS))
        member->pause_ns = 0;
    member->state = OPEN;
    member->heard_ns = pool->now_ns;
    member->first++;
    member->is_reserved &= --member->count > 0;
    if (flight.question) {
        pool->answered_ns = pool->now_ns;
        flight.question->in_flight--;
        finish(pool, flight.question, &member->connection->plan);
    }
}

static int64_t deadline_of(struct pool_member *member)
{
    if (member->state == OPENING)
        return member->due_ns;
    return member->count > 0 ? flight_at(member, 0)->deadline_ns : NEVER;
}

static void receive(struct query_pool *pool, struct pool_member *member)
{
    struct error error;
    int code;
    do {
        const struct pooled_question *oldest =
            member->count > 0 ? flight_at(member, 0)->question : NULL;
        code = pool->kind->advance(member->connection, oldest ? oldest->question : NULL,
                                   deadline_of(member), &error);
        if (code == 0 && member->state == OPENING) {
            member->state = PROVING;
            send_on(pool, member, NULL, member->due_ns);
        } else if (code == 0 && member->count == 0) {
            code = FAIL(&error, EPROTO, "it sent a plan that nobody asked for");
        } else if (code == 0) {
            take_answer(pool, member);
        }
    } while (code == 0);
    if (code != -EINPROGRESS)
        fail(pool, member, code, &error);
}

/* Idle ones take turns, so that pings to a silent directory do not hold all of them up at once. */
static void ping_idle(struct query_pool *pool, bool is_urgent)
{
    bool is_pinging = false;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++)
        is_pinging |= member->state == OPEN && member->count > 0 && flight_at(member, 0)->is_ping;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state != OPEN || member->count > 0)
            continue;
        if (member->heard_ns <= pool->doubted_ns ||
            (!is_pinging && is_due(pool, member->heard_ns + PING_EVERY_NS))) {
            send_on(pool, member, NULL, pool->now_ns + stall_ns(pool) + (is_urgent ? 0 : PING_NS));
            is_pinging = true;
        }
    }
}

/* A second stall, of the pings, would use up too much of the question's time. */
static void renew_one_idle(struct query_pool *pool)
{
    uint32_t doubted = 0;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state == OPEN && member->count == 0 && member->heard_ns <= pool->doubted_ns &&
            ++doubted == 2 && pool->now_ns >= pool->next_renewal_ns) {
            pool->next_renewal_ns = pool->now_ns + SECOND;
            close_until(pool, member, 0);
        }
    }
}

static bool is_awaited(struct pool_member *member)
{
    for (uint32_t i = 0; i < member->count; i++) {
        if (flight_at(member, i)->question)
            return true;
    }
    return false;
}

/* For questions that have nowhere to go. If all are stalled, a proxy may have forgotten all. */
static void replace_stalled(struct query_pool *pool)
{
    struct pool_member *youngest = pool->members;
    bool all_are_stalled = true;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (is_stalled(pool, member) && !is_awaited(member))
            close_until(pool, member, 0);
        if (!is_stalled(pool, member))
            all_are_stalled = false;
        else if (all_are_stalled && waiting_from_ns(member) > waiting_from_ns(youngest))
            youngest = member;
    }
    if (all_are_stalled && is_due(pool, pool->next_sacrifice_ns)) {
        pool->next_sacrifice_ns = pool->now_ns + SECOND;
        close_until(pool, youngest, 0);
    }
}

/* ---- Which question goes where ---- */

static struct pool_member *choose(struct query_pool *pool, const struct pooled_question *question)
{
    struct pool_member *best = NULL;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state == OPEN && !member->is_reserved && member->count < pool->kind->window &&
            member->heard_ns > question->asked_ns && !is_stalled(pool, member) &&
            (!best || member->count < best->count ||
             (member->count == best->count && member->heard_ns > best->heard_ns)))
            best = member;
    }
    return best;
}

static bool is_to_be_repeated(struct query_pool *pool, struct pooled_question *question)
{
    struct pool_member *member = question->member;
    if (question->tries == MAX_TRIES || pool->now_ns >= question->wanted_until_ns)
        return false;
    if (member->state == OPEN && !is_stalled(pool, member))
        return false;
    bool is_oldest = member->count > 0 && flight_at(member, 0)->question == question;
    question->is_slow |= is_oldest;
    return !question->is_slow || question->in_flight == 1;
}

/* False if it has to wait for a connection. */
static bool place(struct query_pool *pool, struct pooled_question *question)
{
    struct pool_member *member = choose(pool, question);
    if (member)
        send_on(pool, member, question, pool->now_ns + pool->timeout_ns);
    else
        pool->doubted_ns = MAX(pool->doubted_ns, question->asked_ns);
    return member != NULL;
}

/* Those that are not in flight go first. False if some have to wait. */
static bool place_all(struct query_pool *pool)
{
    bool all_are_placed = true;
    struct pooled_question *question, *next;
    for (question = TAILQ_FIRST(&pool->questions); question; question = next) {
        next = TAILQ_NEXT(question, link);
        bool is_waiting = question->in_flight == 0;
        /* Its turn in a queue that moves is no slowness of the directory's. */
        if (question->tries == 0)
            question->expires_ns = MAX(question->expires_ns, pool->answered_ns + pool->timeout_ns);
        if (is_due(pool, question->expires_ns) ||
            (is_waiting &&
             (question->tries == MAX_TRIES || is_due(pool, question->wanted_until_ns))))
            finish(pool, question, NULL);
        else if (is_waiting)
            all_are_placed &= place(pool, question);
    }
    TAILQ_FOREACH (question, &pool->questions, link) {
        if (question->in_flight > 0 && is_to_be_repeated(pool, question))
            all_are_placed &= place(pool, question);
    }
    return all_are_placed;
}

/* ---- The whole ---- */

static bool is_up(struct query_pool *pool)
{
    bool is_opening = false;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state == OPEN)
            return true;
        is_opening |= member->state != CLOSED;
    }
    return is_opening && !is_due(pool, pool->hopeful_until_ns);
}

int64_t query_pool_advance(struct query_pool *pool, struct pollfd *watches)
{
    pool->now_ns = clock_now_ns();
    pool->wake_ns = NEVER;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state != CLOSED &&
            (!is_pipelined(pool) || watches[member - pool->members].revents ||
             pool->now_ns >= deadline_of(member)))
            receive(pool, member);
    }
    bool is_urgent = !place_all(pool);
    if (is_urgent && is_pipelined(pool))
        replace_stalled(pool);
    if (is_urgent)
        renew_one_idle(pool);
    ping_idle(pool, is_urgent);
    for (struct pool_member *member = pool->members; member < end_of(pool); member++) {
        if (member->state == CLOSED && pool->now_ns >= member->due_ns)
            open_member(pool, member);
        if (member->state == CLOSED || is_pipelined(pool))
            pool->wake_ns =
                MIN(pool->wake_ns, member->state == CLOSED ? member->due_ns : deadline_of(member));
        watches[member - pool->members] = member->connection->watch;
    }
    pool->state.is_up = is_up(pool);
    if (!pool->state.is_up)
        query_pool_give_up(pool);
    return pool->wake_ns;
}

const struct query_pool_state *query_pool_state(const struct query_pool *pool)
{
    return &pool->state;
}

int query_pool_open(struct query_pool **opened, const struct directory_location *location,
                    int64_t timeout_ns, on_answer *answer, int wake_fd, struct error *error)
{
    struct query_pool *pool = *opened = calloc(1, sizeof *pool);
    if (!pool)
        return FAIL_MEMORY(error);
    pool->kind =
        location->back_end == &kvring_back_end ? &pipelined_connection : &threaded_connection;
    pool->answer = answer;
    pool->timeout_ns = timeout_ns;
    TAILQ_INIT(&pool->questions);
    int code = 0;
    for (uint32_t i = 0; code == 0 && i < pool->kind->count; i++)
        code = pool->kind->create(&pool->members[i].connection, location, wake_fd, error);
    return code;
}

bool query_pool_close(struct query_pool *pool, int64_t deadline_ns)
{
    if (!pool)
        return true;
    bool has_stopped = true;
    for (struct pool_member *member = pool->members; member < end_of(pool); member++)
        has_stopped &= !member->connection || pool->kind->destroy(member->connection, deadline_ns);
    free(pool);
    return has_stopped;
}
