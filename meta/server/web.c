#include "meta/server/web.h"

#include "base/json.h"

static const struct metric metrics[] = {
    {"entries", "kvring_meta_entries", "Blocks at live owners, once for each owner."},
    {"max_entries", "kvring_meta_max_entries", "The value of --max-entries."},
    {"refused_entries", "kvring_meta_refused_entries_total", "Entries left out for lack of room."},
    {"dead_copies", "kvring_meta_dead_entries", "Entries of dead epochs that await the sweep."},
    {"table_bytes", "kvring_meta_table_bytes", "Memory that the entries take."},
    {"connections", "kvring_meta_connections", "Open connections."},
    {"failures", "kvring_meta_closed_connections_total", "Connections refused or cut off."},
    {"epochs", "kvring_meta_epochs_total", "Epochs that sidecars began."},
    {"expired_epochs", "kvring_meta_expired_epochs_total", "Epochs whose heartbeats stopped."},
    {"refused_claims", "kvring_meta_address_conflicts_total",
     "Epochs refused because another host advertises the same address."},
    {"updates", "kvring_meta_updates_total", "Changes that sidecars published."},
    {"erasures", "kvring_meta_erasures", "Erasures in the list that hosts follow."},
    {0},
};

static void write_metrics(const struct web_source *source, struct catalog_stats stats, FILE *out)
{
    const struct shared_catalog *shared = source->shared;
    json_t *row = json_object();
    json_put_count(row, "entries", stats.entries);
    json_put_count(row, "max_entries", source->max_entries);
    json_put_count(row, "refused_entries", stats.refused_entries);
    json_put_count(row, "dead_copies", stats.dead_copies);
    json_put_count(row, "table_bytes", stats.table_bytes);
    pthread_mutex_lock(&source->server->lock);
    uint32_t connections = source->server->count;
    pthread_mutex_unlock(&source->server->lock);
    json_put_count(row, "connections", connections);
    json_put_count(row, "failures", source->server->failures);
    json_put_count(row, "epochs", shared->epochs);
    json_put_count(row, "expired_epochs", shared->expired_epochs);
    json_put_count(row, "refused_claims", shared->refused_claims);
    json_put_count(row, "updates", shared->updates);
    json_put_count(row, "erasures", erasure_book_count(shared->erasures));
    metrics_write_version(out, "kvring_meta_build_info");
    metrics_write(out, metrics, row, NULL);
    json_decref(row);
    const char *name = "kvring_meta_request_seconds";
    histogram_write(out, &shared->plans, name, "From a request to its answer.", "request=\"plan\"");
    histogram_write(out, &shared->publications, name, NULL, "request=\"publish\"");
}

/* Each page takes the lock, so none is answered while the catalog is stuck. */
bool meta_write_page(void *web_source, enum http_page page, FILE *out)
{
    const struct web_source *source = web_source;
    shared_lock_to_read(source->shared);
    struct catalog_stats stats = catalog_stats(source->shared->catalog);
    shared_unlock(source->shared);
    if (page == HTTP_METRICS)
        write_metrics(source, stats, out);
    else
        fputs("ok\n", out);
    return true;
}
