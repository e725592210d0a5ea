/*
 * Puts lookups to the directory, group by group. After a failure an inquirer takes no lookups until
 * it has connected again, so a directory that is down costs them nothing.
 */
#include <errno.h>
#include <stdlib.h>

#include "sidecar/peer/owners.h"

#define MAX_WAITING 1024
#define MIN_CONNECT_NS SECOND

struct inquiry_job {
    struct letter letter;
    struct inquirer *inquirer;
    struct inquiry *inquiry;
    TAILQ_ENTRY(inquiry_job) link;
};

/* ---- On the control thread ---- */

static struct inquirer *least_busy(struct remote *remote)
{
    struct inquirer *all = CONTAINER_OF(remote, struct cluster, remote)->inquirers;
    struct inquirer *best = NULL;
    for (struct inquirer *at = all; at < all + INQUIRERS; at++) {
        if (at->up && at->waiting < (best ? best->waiting : MAX_WAITING))
            best = at;
    }
    return best;
}

bool inquirer_is_reachable(struct remote *remote)
{
    return least_busy(remote) != NULL;
}

static void deliver_job(struct letter *letter)
{
    struct inquiry_job *job = CONTAINER_OF(letter, struct inquiry_job, letter);
    TAILQ_INSERT_TAIL(&job->inquirer->jobs, job, link);
}

bool inquirer_submit(struct remote *remote, struct inquiry *inquiry)
{
    struct inquirer *inquirer = least_busy(remote);
    struct inquiry_job *job = inquirer ? malloc(sizeof *job) : NULL;
    if (!job)
        return false;
    *job = (struct inquiry_job){.inquirer = inquirer, .inquiry = inquiry};
    inquirer->waiting++;
    inbox_post(&inquirer->base.inbox, &job->letter, deliver_job);
    return true;
}

static void deliver_answer(struct letter *letter)
{
    struct inquiry_job *job = CONTAINER_OF(letter, struct inquiry_job, letter);
    job->inquirer->waiting--;
    store_inquiry_done(job->inquirer->base.cluster->store, job->inquiry);
    free(job);
}

/* ---- On its own ---- */

static void take_plan(struct inquirer *inquirer, struct inquiry *inquiry, uint8_t *sources)
{
    const struct plan *plan = &inquirer->plan;
    uint8_t source_of[PLAN_OWNERS];
    for (uint32_t i = 0; i < plan->owner_count; i++)
        source_of[i] = owners_add(inquirer->base.cluster, inquiry, &plan->owners[i]);
    for (const struct plan_leg *leg = plan->legs; leg < plan->legs + plan->leg_count; leg++)
        memset(sources + leg->first, source_of[leg->owner], leg->count);
}

/* The next question covers blocks that the same owner, or none, was found to lack. */
static struct plan_question narrow(struct inquirer *inquirer, const struct inquiry *inquiry,
                                   struct plan_question question, uint32_t at, uint32_t end)
{
    const struct inquiry_group *group = &inquiry->groups[question.group];
    uint8_t refuser = group->refusers[at];
    question.held = group->held + at;
    for (; at < end && question.key_count < PLAN_KEYS && group->refusers[at] == refuser; at++)
        inquirer->keys[question.key_count++] = inquiry->keys[(at + 1) * group->span - 1];
    if (refuser)
        inquirer->shunned[question.shunned_count++] = inquiry->owners[refuser - 1]->contact.address;
    return question;
}

/* Lowers `*key_count` to the leading keys that a group without a window can have. */
static int plan_group(struct inquirer *inquirer, struct inquiry *inquiry,
                      const struct plan_question *general, uint32_t *key_count, struct error *error)
{
    const struct inquiry_group *group = &inquiry->groups[general->group];
    int64_t timeout_ns = (int64_t)inquirer->base.cluster->config.meta_timeout_ns;
    for (uint32_t at = 0; at < *key_count / group->span;) {
        if (group->held[at] == IN_RAM) {
            at++;
            continue;
        }
        int64_t now_ns = clock_now_ns();
        if (now_ns >= inquiry->deadline_ns) /* so that a backlog clears at once */
            break;
        struct plan_question question =
            narrow(inquirer, inquiry, *general, at, *key_count / group->span);
        int code = directory_plan(inquirer->base.directory, &question, &inquirer->plan,
                                  now_ns + timeout_ns, error);
        if (code != 0)
            return code;
        take_plan(inquirer, inquiry, group->sources + at);
        if (inquirer->plan.key_count < question.key_count)
            *key_count = (at + inquirer->plan.key_count) * group->span;
        at += question.key_count;
    }
    return 0;
}

/* Groups without a window go first, since they bound what is worth asking of the others. */
static int plan_groups(struct inquirer *inquirer, struct inquiry *inquiry,
                       const struct address *self, struct error *error)
{
    struct cluster *cluster = inquirer->base.cluster;
    uint32_t own = *self->text != '\0';
    inquirer->shunned[0] = *self;
    struct plan_question question = {
        .id = &inquiry->id,
        .keys = inquirer->keys,
        .tiers = cluster_peer_tiers(cluster),
        .shunned = inquirer->shunned,
        .shunned_count =
            own + owners_to_shun(cluster, inquirer->shunned + own, PLAN_SHUNNED - own - 1),
    };
    uint32_t key_count = inquiry->key_count;
    int code = 0;
    for (uint32_t turn = 0; code == 0 && turn < 2 * inquiry->group_count; turn++) {
        question.with_gaps = turn >= inquiry->group_count;
        question.group = question.with_gaps ? turn - inquiry->group_count : turn;
        if (inquiry->groups[question.group].has_window == question.with_gaps)
            code = plan_group(inquirer, inquiry, &question, &key_count, error);
    }
    return code;
}

static void disconnect(struct inquirer *inquirer)
{
    directory_close(inquirer->base.directory);
    inquirer->base.directory = NULL;
}

static int connect_again(struct inquirer *inquirer, struct address *self, struct error *error)
{
    int64_t timeout_ns = (int64_t)inquirer->base.cluster->config.meta_timeout_ns;
    disconnect(inquirer);
    return directory_thread_connect(&inquirer->base, self,
                                    clock_now_ns() + MAX(timeout_ns, MIN_CONNECT_NS), error);
}

/* A connection may have broken long ago, unseen, with the directory back by now. */
static int answer(struct inquirer *inquirer, struct inquiry *inquiry, struct address *self,
                  struct error *error)
{
    int code = plan_groups(inquirer, inquiry, self, error);
    if (code == 0 || code == -ETIMEDOUT)
        return code;
    inquirer->up = false;
    code = connect_again(inquirer, self, error);
    return code ? code : plan_groups(inquirer, inquiry, self, error);
}

/* A host that listens has a publisher, whose view of the directory is the one that is reported. */
static int64_t note_result(struct inquirer *inquirer, int code, const struct error *error)
{
    struct cluster *cluster = inquirer->base.cluster;
    if (!cluster->config.listen)
        directory_note_state(cluster, code ? error : NULL);
    inquirer->up = code == 0;
    if (code == 0)
        return NEVER;
    cluster->failed_inquiries++;
    disconnect(inquirer);
    return clock_now_ns() + back_off(&inquirer->base.pause_ns);
}

void *inquirer_run(void *argument)
{
    struct inquirer *inquirer = argument;
    struct cluster *cluster = inquirer->base.cluster;
    struct address self = {""};
    struct error error;
    int64_t retry_ns = 0;
    TAILQ_INIT(&inquirer->jobs);
    for (bool stopping = false; !stopping;) {
        stopping = cluster->stopping;
        inbox_deliver(&inquirer->base.inbox);
        for (struct inquiry_job *job; (job = TAILQ_FIRST(&inquirer->jobs));) {
            TAILQ_REMOVE(&inquirer->jobs, job, link);
            if (inquirer->up && !cluster->stopping) {
                retry_ns =
                    note_result(inquirer, answer(inquirer, job->inquiry, &self, &error), &error);
                inquirer->base.pause_ns = inquirer->up ? 0 : inquirer->base.pause_ns;
            }
            inbox_post(cluster->store_inbox, &job->letter, deliver_answer);
        }
        if (!cluster->stopping && clock_now_ns() >= retry_ns)
            retry_ns = note_result(inquirer, connect_again(inquirer, &self, &error), &error);
        inbox_wait(&inquirer->base.inbox, NULL, 0, cluster->stopping ? 0 : retry_ns);
    }
    disconnect(inquirer);
    return NULL;
}
