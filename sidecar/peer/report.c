/* The cluster as `ipcctl` shows it. */
#include <errno.h>

#include "base/json.h"
#include "sidecar/peer/owners.h"

void contact_note_connected(struct cluster *cluster, struct contact *contact,
                            const struct link *link, const struct wire *wire)
{
    bool is_rdma = link_is_rdma(link);
    pthread_mutex_lock(&cluster->lock);
    contact->transport = link_transport(link);
    contact->encryption = is_rdma ? "none" : handshake_encryption(wire);
    error_set(&contact->note, "%s%s", is_rdma ? "RDMA reads are not encrypted; " : "",
              link_note(link));
    pthread_mutex_unlock(&cluster->lock);
}

void contact_note_closed(struct cluster *cluster, struct contact *contact, const char *problem)
{
    pthread_mutex_lock(&cluster->lock);
    contact->transport = contact->encryption = NULL;
    error_set(&contact->note, "%s", problem ? problem : "");
    pthread_mutex_unlock(&cluster->lock);
}

static json_t *describe_contact(const struct contact *contact, const char *role, const char *state)
{
    json_t *object = json_object();
    json_put_text(object, "address", contact->address.text);
    json_put_text(object, "role", role);
    json_put_text(object, "state", state);
    json_put_text(object, "transport", contact->transport);
    json_put_text(object, "encryption", contact->encryption);
    json_put_count(object, "streams", contact->streams);
#define X(name) json_put_count(object, #name, contact->traffic.name);
    TRAFFIC_COUNTERS(X)
#undef X
    json_put_text(object, "note", *contact->note.text ? contact->note.text : NULL);
    return object;
}

static const char *state_of(const struct peer *peer)
{
    int64_t excluded_from_ns = peer->fetching.excluded_from_ns;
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
