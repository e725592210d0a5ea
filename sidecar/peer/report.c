/* The cluster as `ipcctl` shows it. */
#include <errno.h>

#include "base/json.h"
#include "sidecar/peer/owners.h"

void contact_describe(struct cluster *cluster, struct contact *contact, const struct link *link,
                      const char *problem)
{
    pthread_mutex_lock(&cluster->lock);
    contact->transport = link ? link_transport(link) : NULL;
    error_set(&contact->note, "%s", link ? link_note(link) : problem ? problem : "");
    pthread_mutex_unlock(&cluster->lock);
}

void contact_count(struct contact *contact, const struct read_batch *batch)
{
    uint64_t on_ssd = 0;
    uint64_t pages = 0;
    for (uint32_t i = 0; i < batch->delivered; i++) {
        on_ssd += batch->blocks[i].tier == ON_SSD;
        pages += batch->shapes[batch->blocks[i].group].pages;
    }
    contact->counters.ram_blocks += batch->delivered - on_ssd;
    contact->counters.ssd_blocks += on_ssd;
    contact->counters.moved_bytes += pages * PAGE_BYTES;
}

static json_t *describe_contact(const struct contact *contact, const char *role, const char *state)
{
    json_t *object = json_object();
    json_put_text(object, "address", contact->address.text);
    json_put_text(object, "role", role);
    json_put_text(object, "state", state);
    json_put_text(object, "transport", contact->transport);
#define X(name) json_put_count(object, #name, contact->counters.name);
    CONTACT_COUNTERS(X)
#undef X
    json_put_text(object, "note", *contact->note.text ? contact->note.text : NULL);
    return object;
}

static const char *state_of(const struct peer *peer)
{
    int64_t excluded_from_ns = peer->excluded_from_ns;
    if (clock_now_ns() >= excluded_from_ns)
        return excluded_from_ns ? "silent" : "down";
    return peer->contact.transport ? "up" : "idle";
}

json_t *cluster_report_peers(struct cluster *cluster)
{
    json_t *peers = json_array();
    if (!cluster)
        return peers;
    const struct contact *contact;
    pthread_mutex_lock(&cluster->lock);
    TAILQ_FOREACH (contact, &cluster->owners, link) {
        const char *state = state_of(CONTAINER_OF(contact, struct peer, contact));
        json_array_append_new(peers, describe_contact(contact, "owner", state));
    }
    TAILQ_FOREACH (contact, &cluster->requesters, link)
        json_array_append_new(peers, describe_contact(contact, "borrower", "up"));
    pthread_mutex_unlock(&cluster->lock);
    return peers;
}

/* A directory of release 0.1 is a problem only for a host that has something to tell it. */
static void report_erasures(struct cluster *cluster, bool is_directory_down, json_t *object,
                            json_t *problems)
{
    struct follower_view view = follower_look(&cluster->follower, NULL, NULL);
    bool has_failed_long = view.code != 0 && clock_now_ns() - view.failing_from_ns >
                                                 (int64_t)cluster->config.epoch_timeout_ns;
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

json_t *cluster_report(struct cluster *cluster, json_t *problems)
{
    if (!cluster)
        return json_null();
    pthread_mutex_lock(&cluster->lock);
    struct address self = address_join(&cluster->advertised);
    struct error problem = cluster->directory_problem;
    pthread_mutex_unlock(&cluster->lock);
    if (*problem.text) {
        text_make_printable(problem.text);
        json_array_append_new(problems, json_sprintf("the directory is down: %s", problem.text));
    }
    const struct publisher *publisher = &cluster->publisher;
    json_t *object = json_object();
    json_put_text(object, "address", cluster->config.listen ? self.text : NULL);
    json_put_text(object, "directory", cluster->location.shown);
    json_object_set_new(object, "asks_directory",
                        json_boolean(directory_client_is_reachable(&cluster->source)));
    json_object_set_new(object, "refilling", json_boolean(publisher->refilling));
    json_put_count(object, "epochs", publisher->epochs);
    json_put_count(object, "published_updates", publisher->updates);
    json_put_count(object, "unpublished_updates", dirty_count(&publisher->dirty));
    json_put_count(object, "failed_inquiries", cluster->failed_queries);
    json_put_count(object, "closed_connections", cluster->server.failures);
    report_erasures(cluster, *problem.text, object, problems);
    json_object_set_new(object, "nics", nics_report(cluster->nics));
    return object;
}
