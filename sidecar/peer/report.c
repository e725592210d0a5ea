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

json_t *cluster_report(struct cluster *cluster, json_t *problems)
{
    if (!cluster)
        return json_null();
    json_t *object = json_object();
    membership_report(cluster->membership, object, problems);
    json_put_count(object, "closed_connections", cluster->server.failures);
    json_object_set_new(object, "nics", nics_report(cluster->nics));
    return object;
}
