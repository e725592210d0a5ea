/*
 * Puts lookups to the directory, group by group. After a failure a directory client takes no
 * lookups until it has connected again, so a directory that is down costs them nothing.
 */
#include <errno.h>
#include <stdlib.h>

#include "sidecar/peer/membership_parts.h"

#define MAX_WAITING 1024
#define MIN_CONNECT_NS SECOND

struct query_job {
    struct event event;
    struct directory_client *client;
    struct source_query *query;
    TAILQ_ENTRY(query_job) link;
};

/* ---- On the control thread ---- */

static struct directory_client *least_busy(struct membership *membership)
{
    struct directory_client *all = membership->directory_clients;
    struct directory_client *best = NULL;
    for (struct directory_client *at = all; at < all + DIRECTORY_CLIENTS; at++) {
        if (at->up && at->waiting < (best ? best->waiting : MAX_WAITING))
            best = at;
    }
    return best;
}

bool membership_can_locate(struct membership *membership)
{
    return least_busy(membership) != NULL;
}

static void deliver_job(struct event *event)
{
    struct query_job *job = CONTAINER_OF(event, struct query_job, event);
    TAILQ_INSERT_TAIL(&job->client->jobs, job, link);
}

void membership_locate(struct membership *membership, struct source_query *query)
{
    struct directory_client *client = least_busy(membership);
    struct query_job *job = client ? malloc(sizeof *job) : NULL;
    if (!job) {
        source_located(query);
        return;
    }
    *job = (struct query_job){.client = client, .query = query};
    client->waiting++;
    event_queue_post(&client->base.events, &job->event, deliver_job);
}

static void deliver_answer(struct event *event)
{
    struct query_job *job = CONTAINER_OF(event, struct query_job, event);
    job->client->waiting--;
    source_located(job->query);
    free(job);
}

/* ---- On its own ---- */

static int plan_groups(struct directory_client *client, struct source_query *query,
                       const struct address *self, struct error *error)
{
    struct membership *membership = client->base.membership;
    struct locating *locating = locating_begin(query, membership->owners, self,
                                               (uint8_t)(membership->flags->peer_tiers + 1));
    int code = 0;
    for (const struct plan_question *question;
         locating && code == 0 && (question = locating_question(locating, clock_now_ns()));) {
        code = directory_plan(client->base.directory, question, &client->plan,
                              clock_now_ns() + (int64_t)membership->flags->meta_timeout_ns, error);
        if (code == 0)
            locating_take_plan(locating, &client->plan);
    }
    locating_end(locating);
    return code;
}

static void disconnect(struct directory_client *client)
{
    directory_close(client->base.directory);
    client->base.directory = NULL;
}

static int connect_again(struct directory_client *client, struct address *self, struct error *error)
{
    int64_t timeout_ns = (int64_t)client->base.membership->flags->meta_timeout_ns;
    disconnect(client);
    return directory_thread_connect(&client->base, self,
                                    clock_now_ns() + MAX(timeout_ns, MIN_CONNECT_NS), error);
}

/* A connection may have broken long ago, unseen, with the directory back by now. */
static int answer(struct directory_client *client, struct source_query *query, struct address *self,
                  struct error *error)
{
    int code = plan_groups(client, query, self, error);
    if (code == 0 || code == -ETIMEDOUT)
        return code;
    client->up = false;
    code = connect_again(client, self, error);
    return code ? code : plan_groups(client, query, self, error);
}

/* A host that listens has a publisher, whose view of the directory is the one that is reported. */
static int64_t note_result(struct directory_client *client, int code, const struct error *error)
{
    struct membership *membership = client->base.membership;
    if (!membership->flags->listen)
        directory_note_state(membership, code ? error : NULL);
    client->up = code == 0;
    if (code == 0)
        return NEVER;
    membership->failed_queries++;
    disconnect(client);
    return clock_now_ns() + back_off(&client->base.pause_ns);
}

void *directory_client_run(void *argument)
{
    struct directory_client *client = argument;
    struct membership *membership = client->base.membership;
    struct address self = {""};
    struct error error;
    int64_t retry_ns = 0;
    TAILQ_INIT(&client->jobs);
    for (bool stopping = false; !stopping;) {
        stopping = membership->stopping;
        event_queue_deliver(&client->base.events);
        for (struct query_job *job; (job = TAILQ_FIRST(&client->jobs));) {
            TAILQ_REMOVE(&client->jobs, job, link);
            if (client->up && !membership->stopping) {
                retry_ns = note_result(client, answer(client, job->query, &self, &error), &error);
                client->base.pause_ns = client->up ? 0 : client->base.pause_ns;
            }
            event_queue_post(membership->store_events, &job->event, deliver_answer);
        }
        if (!membership->stopping && clock_now_ns() >= retry_ns)
            retry_ns = note_result(client, connect_again(client, &self, &error), &error);
        event_queue_wait(&client->base.events, NULL, 0, membership->stopping ? 0 : retry_ns);
    }
    disconnect(client);
    return NULL;
}
