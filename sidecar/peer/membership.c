#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/log.h"
#include "base/net/resolver.h"
#include "base/text.h"
#include "sidecar/peer/membership_state.h"

#define CONFLICT_ADVICE                                                                            \
    "this host shares nothing until that one stops, so give each its own --advertise"

int membership_open(struct membership **opened, const struct membership_config *config,
                    struct error *error)
{
    struct membership *membership = aligned_alloc(alignof(struct membership), sizeof *membership);
    if (!(*opened = membership))
        return FAIL_MEMORY(error);
    memset(membership, 0, sizeof *membership);
    membership->flags = config->flags;
    membership->owners = config->owners;
    follower_init(&membership->follower, membership);
    pthread_mutex_init(&membership->lock, NULL);
    struct directory_location *location = &membership->location;
    int client_code = directory_client_open(&membership->client, membership, error);
    int code = publisher_open(&membership->publisher, membership, error);
    if (code != 0 || (code = client_code) != 0 ||
        (code = directory_locate(location, config->flags->meta, config->flags->meta_password_file,
                                 config->credentials, error)) != 0 ||
        (code = directory_location_open(location, &config->flags->meta_tls, error)) != 0)
        return code;
    for (uint32_t i = 0; i < location->seed_count; i++) {
        if (!resolver_follow(location->seeds[i].text))
            return FAIL_MEMORY(error);
    }
    return 0;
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
    membership->bound = *bound;
    int code = read_advertised(membership, bound, error);
    membership->lacks_address = address_is_wildcard(&membership->advertised);
    return code;
}

int membership_start(struct membership *membership, struct store *store,
                     struct event_queue *store_events, struct eraser *eraser, struct error *error)
{
    membership->eraser = eraser;
    membership->store = store;
    membership->store_events = store_events;
    int code = directory_client_start(&membership->client, error);
    return code ? code : follower_start(&membership->follower, error);
}

int membership_start_publishing(struct membership *membership, struct error *error)
{
    return publisher_start(&membership->publisher, error);
}

bool membership_stop(struct membership *membership, int64_t deadline_ns)
{
    membership->stopping = true;
    for (uint32_t i = 0; i < membership->location.seed_count; i++)
        resolver_abandon(membership->location.seeds[i].text);
    bool stopped = publisher_stop(&membership->publisher, deadline_ns);
    stopped &= directory_client_stop(&membership->client, deadline_ns);
    return follower_stop(&membership->follower, deadline_ns) && stopped;
}

void membership_close(struct membership *membership)
{
    if (!membership)
        return;
    for (uint32_t i = 0; i < membership->location.seed_count; i++)
        resolver_unfollow(membership->location.seeds[i].text);
    publisher_close(&membership->publisher);
    directory_client_close(&membership->client);
    follower_free(&membership->follower);
    directory_location_close(&membership->location);
    free(membership);
}

void membership_note_change(struct membership *membership, const struct block_name *name)
{
    if (!membership->flags->listen)
        return;
    struct event_queue *events = &membership->publisher.events;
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

struct address membership_listed_address(struct membership *membership)
{
    struct address self = {""};
    pthread_mutex_lock(&membership->lock);
    if (membership->flags->listen && !membership->lacks_address && !*membership->conflict.text)
        self = address_join(&membership->advertised);
    pthread_mutex_unlock(&membership->lock);
    return self;
}

bool membership_has_conflict(struct membership *membership)
{
    pthread_mutex_lock(&membership->lock);
    bool has_conflict = *membership->conflict.text;
    pthread_mutex_unlock(&membership->lock);
    return has_conflict;
}

/* True if it differs from the one before. NULL stands for none. */
static bool replace_problem(struct membership *membership, struct error *kept,
                            const struct error *problem)
{
    pthread_mutex_lock(&membership->lock);
    bool is_news = strcmp(kept->text, problem ? problem->text : "") != 0;
    *kept = problem ? *problem : (struct error){""};
    pthread_mutex_unlock(&membership->lock);
    return is_news;
}

void membership_note_directory(struct membership *membership, const struct error *problem)
{
    if (!replace_problem(membership, &membership->directory_problem, problem))
        return;
    if (problem)
        log_warning("the directory %s is down, and only local blocks hit until it is back: %s",
                    membership->location.shown, problem->text);
    else
        log_info("the directory %s is back", membership->location.shown);
}

void membership_note_conflict(struct membership *membership, const struct error *conflict)
{
    if (!replace_problem(membership, &membership->conflict, conflict))
        return;
    if (conflict)
        log_warning("%s; " CONFLICT_ADVICE, conflict->text);
    else
        log_info("no other host advertises %s any more", membership_address(membership).text);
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
    struct error problem = membership->directory_problem, conflict = membership->conflict;
    pthread_mutex_unlock(&membership->lock);
    if (*problem.text) {
        text_make_printable(problem.text);
        json_array_append_new(problems, json_sprintf("the directory is down: %s", problem.text));
    }
    if (*conflict.text)
        json_array_append_new(problems, json_sprintf("%s; " CONFLICT_ADVICE, conflict.text));
    const struct publisher *publisher = &membership->publisher;
    json_put_text(object, "address", membership->flags->listen ? self.text : NULL);
    json_put_text(object, "directory", membership->location.shown);
    json_put_text(object, "directory_encryption", membership->client.encryption);
    json_object_set_new(object, "address_conflict", json_boolean(*conflict.text));
    json_object_set_new(object, "asks_directory", json_boolean(membership_can_locate(membership)));
    json_object_set_new(object, "refilling", json_boolean(publisher->refilling));
    json_put_count(object, "epochs", publisher->epochs);
    json_put_count(object, "published_updates", publisher->updates);
    json_put_count(object, "unpublished_updates", dirty_count(&publisher->dirty));
    json_put_count(object, "failed_inquiries",
                   membership->client.unanswered_queries + membership->client.failed_connects);
    report_erasures(membership, *problem.text, object, problems);
}
