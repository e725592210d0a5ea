#include "sidecar/peer/directory_client.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/net/resolver.h"
#include "base/thread.h"
#include "sidecar/peer/membership_state.h"

#define MAX_QUERIES 2048
#define LONGEST_REFRESH_NS (2 * SECOND)

struct query_job {
    struct event event;
    struct directory_client *client;
    struct source_query *query;
    struct locating *locating;
    struct pooled_question pooled;
    bool is_unanswered;
};

static void deliver_job(struct event *event);

/* ---- On the control thread ---- */

bool membership_can_locate(struct membership *membership)
{
    return membership->client.is_up && membership->client.queries < MAX_QUERIES;
}

void membership_locate(struct membership *membership, struct source_query *query)
{
    struct query_job *job = membership_can_locate(membership) ? malloc(sizeof *job) : NULL;
    if (!job) {
        query->is_unanswered = true;
        source_located(query);
        return;
    }
    *job = (struct query_job){.client = &membership->client, .query = query};
    job->client->queries++;
    event_queue_post(&job->client->events, &job->event, deliver_job);
}

static void deliver_answer(struct event *event)
{
    struct query_job *job = CONTAINER_OF(event, struct query_job, event);
    job->client->queries--;
    job->query->is_unanswered = job->is_unanswered;
    source_located(job->query);
    free(job);
}

/* ---- On its own ---- */

static void end_job(struct query_job *job)
{
    locating_end(job->locating);
    event_queue_post(job->client->membership->store_events, &job->event, deliver_answer);
}

static void ask_next(struct query_job *job)
{
    int64_t now_ns = clock_now_ns();
    job->pooled.question = job->locating ? locating_question(job->locating, now_ns) : NULL;
    job->pooled.wanted_until_ns = job->query->deadline_ns;
    job->is_unanswered = !job->locating || now_ns >= job->query->deadline_ns;
    if (job->pooled.question)
        query_pool_ask(job->client->pool, &job->pooled);
    else
        end_job(job);
}

static void take_plan(struct pooled_question *pooled, const struct plan *plan)
{
    struct query_job *job = CONTAINER_OF(pooled, struct query_job, pooled);
    if (plan) {
        locating_take_plan(job->locating, plan);
        ask_next(job);
        return;
    }
    job->is_unanswered = true;
    job->client->unanswered_queries++;
    end_job(job);
}

static void deliver_job(struct event *event)
{
    struct query_job *job = CONTAINER_OF(event, struct query_job, event);
    struct membership *membership = job->client->membership;
    struct address self = membership_listed_address(membership);
    job->locating = locating_begin(job->query, membership->owners, &self,
                                   cluster_peer_tiers(membership->flags));
    ask_next(job);
}

/* A host that listens has a publisher, whose view of the directory is the one that is reported. */
static void show_state(struct directory_client *client)
{
    const struct query_pool_state *state = query_pool_state(client->pool);
    bool has_news =
        state->is_up != client->is_up || state->failed_connects != client->failed_connects;
    if (has_news && !client->membership->flags->listen && (state->is_up || *state->problem.text))
        membership_note_directory(client->membership, state->is_up ? NULL : &state->problem);
    client->encryption = state->encryption;
    client->failed_connects = state->failed_connects;
    client->is_up = state->is_up;
}

/* Returns when to do it again. */
static int64_t refresh_names(const struct membership *membership)
{
    for (uint32_t i = 0; i < membership->location.seed_count; i++)
        resolver_refresh(membership->location.seeds[i].text);
    return clock_now_ns() +
           MIN((int64_t)membership->flags->epoch_timeout_ns / 2, LONGEST_REFRESH_NS);
}

/* The first of `watches` is the queue's. */
static void sleep_until(struct event_queue *events, struct pollfd *watches, int64_t wake_ns)
{
    doorbell_sidecar_sleeps(&events->reader_sleeps, true);
    poll(watches, 1 + MAX_QUERY_CONNECTIONS,
         event_queue_is_empty(events) ? clock_poll_ms(wake_ns) : 0);
    doorbell_sidecar_sleeps(&events->reader_sleeps, false);
    if (watches[0].revents)
        eventfd_read(events->event_fd, &(eventfd_t){0});
}

static void *run(void *argument)
{
    struct directory_client *client = argument;
    struct membership *membership = client->membership;
    struct pollfd watches[1 + MAX_QUERY_CONNECTIONS];
    for (size_t i = 0; i < COUNT_OF(watches); i++)
        watches[i] = (struct pollfd){i == 0 ? client->events.event_fd : -1, POLLIN};
    int64_t refresh_ns = 0;
    uint64_t moves = resolver_moves();
    while (!membership->stopping) {
        if (clock_now_ns() >= refresh_ns)
            refresh_ns = refresh_names(membership);
        if (moves != resolver_moves()) {
            moves = resolver_moves();
            query_pool_reconnect(client->pool);
        }
        event_queue_deliver(&client->events);
        int64_t wake_ns = query_pool_advance(client->pool, watches + 1);
        show_state(client);
        sleep_until(&client->events, watches, MIN(wake_ns, refresh_ns));
    }
    client->is_up = false;
    event_queue_deliver(&client->events);
    query_pool_give_up(client->pool);
    return NULL;
}

/* ---- On the main thread ---- */

int directory_client_open(struct directory_client *client, struct membership *membership,
                          struct error *error)
{
    client->membership = membership;
    return event_queue_open(&client->events, error);
}

int directory_client_start(struct directory_client *client, struct error *error)
{
    const struct membership *membership = client->membership;
    int code = query_pool_open(&client->pool, &membership->location,
                               (int64_t)membership->flags->meta_timeout_ns, take_plan,
                               client->events.event_fd, error);
    if (code == 0)
        code = thread_start(&client->thread, "directory", run, client, error);
    client->running = code == 0;
    return code;
}

bool directory_client_stop(struct directory_client *client, int64_t deadline_ns)
{
    eventfd_write(client->events.event_fd, 1);
    if (client->running &&
        !thread_join_within(client->thread, MAX(deadline_ns - clock_now_ns(), SECOND)))
        return false;
    struct query_pool *pool = client->pool;
    client->pool = NULL;
    return query_pool_close(pool, deadline_ns);
}

void directory_client_close(struct directory_client *client)
{
    event_queue_close(&client->events);
}
