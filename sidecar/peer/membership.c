#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "sidecar/peer/membership_parts.h"

int membership_open(struct membership **opened, const struct membership_config *config,
                    struct error *error)
{
    struct membership *membership = aligned_alloc(alignof(struct membership), sizeof *membership);
    if (!(*opened = membership))
        return FAIL_MEMORY(error);
    memset(membership, 0, sizeof *membership);
    membership->flags = config->flags;
    membership->owners = config->owners;
    membership->publisher.base.membership = membership;
    membership->publisher.refilling = config->flags->listen != NULL;
    sem_init(&membership->publisher.done, 0, 0);
    follower_init(&membership->follower, membership);
    pthread_mutex_init(&membership->lock, NULL);
    int code = event_queue_open(&membership->publisher.base.events, error);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++) {
        membership->directory_clients[i].base.membership = membership;
        if (event_queue_open(&membership->directory_clients[i].base.events, error) != 0)
            code = -EMFILE;
    }
    return code ? code
                : directory_locate(&membership->location, config->flags->meta,
                                   config->flags->meta_password_file, config->credentials, error);
}

/* A host alone stands for that host at the port that was bound. */
static int read_advertised(struct membership *membership, const struct address_parts *bound,
                           struct error *error)
{
    const char *text = membership->flags->advertise;
    membership->advertised = *bound;
    if (!text)
        return 0;
    char with_port[2 * ADDRESS_BYTES];
    snprintf(with_port, sizeof with_port, "%s:%u", text, bound->port);
    if (address_split(with_port, &membership->advertised, error) != 0 &&
        address_split(text, &membership->advertised, error) != 0)
        return FAIL(error, EINVAL, "--advertise %s", error->text);
    if (address_is_wildcard(&membership->advertised) || membership->advertised.port == 0)
        return FAIL(error, EINVAL, "--advertise %.300s is not an address that a peer can dial",
                    text);
    return 0;
}

int membership_set_port(struct membership *membership, const struct address_parts *bound,
                        struct error *error)
{
    if (!dirty_init(&membership->publisher.dirty))
        return FAIL_MEMORY(error);
    return read_advertised(membership, bound, error);
}

int membership_start(struct membership *membership, struct store *store,
                     struct event_queue *store_events, struct eraser *eraser, struct error *error)
{
    membership->eraser = eraser;
    membership->store = store;
    membership->store_events = store_events;
    int code = 0;
    for (unsigned i = 0; code == 0 && i < DIRECTORY_CLIENTS; i++)
        code = directory_thread_start(&membership->directory_clients[i].base, "directory",
                                      directory_client_run, error);
    return code ? code : follower_start(&membership->follower, error);
}

int membership_start_publishing(struct membership *membership, struct error *error)
{
    return directory_thread_start(&membership->publisher.base, "publisher", publisher_run, error);
}

bool membership_stop(struct membership *membership, int64_t deadline_ns)
{
    membership->stopping = true;
    bool stopped = directory_thread_stop(&membership->publisher.base, deadline_ns);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        stopped &= directory_thread_stop(&membership->directory_clients[i].base, deadline_ns);
    return follower_stop(&membership->follower, deadline_ns) && stopped;
}

void membership_close(struct membership *membership)
{
    if (!membership)
        return;
    event_queue_close(&membership->publisher.base.events);
    for (unsigned i = 0; i < DIRECTORY_CLIENTS; i++)
        event_queue_close(&membership->directory_clients[i].base.events);
    dirty_free(&membership->publisher.dirty);
    follower_free(&membership->follower);
    free(membership);
}

void membership_note_change(struct membership *membership, const struct block_name *name)
{
    if (!membership->flags->listen)
        return;
    struct event_queue *events = &membership->publisher.base.events;
    dirty_mark(&membership->publisher.dirty, name);
    doorbell_wake_sidecar(&events->reader_sleeps, events->event_fd);
}

bool membership_is_listed(const struct membership *membership)
{
    return !membership->publisher.down;
}

uint64_t membership_changes(const struct membership *membership)
{
    return membership->publisher.dirty.marked;
}

bool membership_has_published(const struct membership *membership, uint64_t changes)
{
    const struct publisher *publisher = &membership->publisher;
    return publisher->down ||
           (!publisher->dirty.has_gap && !publisher->refilling && publisher->settled >= changes);
}

int membership_flush(struct membership *membership, int64_t deadline_ns, struct error *error)
{
    if (!membership->flags->listen)
        return 0;
    uint64_t changes = membership_changes(membership);
    for (int64_t pause_ns = 20 * MICROSECOND; !membership_has_published(membership, changes);
         pause_ns = MIN(pause_ns * 5 / 4, 5 * MILLISECOND)) {
        if (clock_now_ns() >= deadline_ns)
            return FAIL(error, ETIMEDOUT, "the directory has yet to hear of some blocks");
        clock_sleep(pause_ns);
    }
    return 0;
}

struct address membership_address(struct membership *membership)
{
    pthread_mutex_lock(&membership->lock);
    struct address self = address_join(&membership->advertised);
    pthread_mutex_unlock(&membership->lock);
    return self;
}

/* A directory of release 0.1 is a problem only for a host that has something to tell it. */
static void report_erasures(struct membership *membership, bool is_directory_down, json_t *object,
                            json_t *problems)
{
    struct follower_view view = follower_look(&membership->follower, NULL, NULL);
    bool has_failed_long = view.code != 0 && clock_now_ns() - view.failing_from_ns >
                                                 (int64_t)membership->flags->epoch_timeout_ns;
    text_make_printable(view.problem.text);
    if (!view.is_caught_up)
        json_array_append_new(problems,
                              json_string("this host has not caught up with the directory's "
                                          "erasures, so it may serve blocks that were erased"));
    if (view.code == -EOPNOTSUPP ? view.has_unsent : has_failed_long && !is_directory_down)
        json_array_append_new(
            problems, json_sprintf("the directory carries no erasures: %s", view.problem.text));
    json_put_count(object, "listed_erasures", view.place.count);
    json_object_set_new(object, "caught_up", json_boolean(view.is_caught_up));
}

void membership_report(struct membership *membership, json_t *object, json_t *problems)
{
    pthread_mutex_lock(&membership->lock);
    struct address self = address_join(&membership->advertised);
    struct error problem = membership->directory_problem;
    pthread_mutex_unlock(&membership->lock);
    if (*problem.text) {
        text_make_printable(problem.text);
        json_array_append_new(problems, json_sprintf("the directory is down: %s", problem.text));
    }
    const struct publisher *publisher = &membership->publisher;
    json_put_text(object, "address", membership->flags->listen ? self.text : NULL);
    json_put_text(object, "directory", membership->location.shown);
    json_object_set_new(object, "asks_directory", json_boolean(membership_can_locate(membership)));
    json_object_set_new(object, "refilling", json_boolean(publisher->refilling));
    json_put_count(object, "epochs", publisher->epochs);
    json_put_count(object, "published_updates", publisher->updates);
    json_put_count(object, "unpublished_updates", dirty_count(&publisher->dirty));
    json_put_count(object, "failed_inquiries", membership->failed_queries);
    report_erasures(membership, *problem.text, object, problems);
}
