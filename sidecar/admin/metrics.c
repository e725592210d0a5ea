#include "sidecar/admin/metrics.h"

#include <errno.h>

#include "base/json.h"
#include "sidecar/admin/commands.h"
#include "sidecar/admin/estimate.h"
#include "sidecar/store/store.h"

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

static const struct metric of_status[] = {
    {"healthy", "kvring_healthy", "1 while ipcctl status lists no problem."},
    {"uptime_seconds", "kvring_uptime_seconds", "Time since the start."},
    {"pool_bytes", "kvring_pool_bytes", "RAM for blocks."},
    {"used_bytes", "kvring_pool_used_bytes", "Pages that blocks hold."},
    {"staged_bytes", "kvring_pool_staged_bytes", "Pages that hold SSD blocks for peers to read."},
    {"bookkeeping_bytes", "kvring_bookkeeping_bytes", "Memory on top of the pool."},
    {"blocks", "kvring_blocks", "Published blocks in RAM."},
    {"incomplete_blocks", "kvring_incomplete_blocks", "Blocks that are being filled."},
    {"pins", "kvring_pins", "Pins on blocks."},
    {"keeps", "kvring_keeps", "Prefixes that hints keep in RAM."},
    {"kept_blocks", "kvring_kept_blocks", "Blocks that keeps hold."},
    {"kept_bytes", "kvring_kept_bytes", "RAM that keeps hold."},
    {"annex_bytes", "kvring_annex_bytes", "RAM that annexes take."},
    {"subscriptions", "kvring_subscriptions", "Subscriptions that follow a namespace."},
    {"leases", "kvring_leases", "Hits that have not been released."},
    {"loans", "kvring_loans", "Remote reads: sets of blocks that peers are reading."},
    {"instances", "kvring_instances", "Attached engines."},
    {"namespaces", "kvring_namespaces", "Namespaces with an engine or a block in RAM."},
    {"ssd_pending_reads", "kvring_pending_blocks", "Blocks that wait for a disk or a peer.",
     "queue=\"ssd_read\""},
    {"ssd_pending_writes", .label = "queue=\"ssd_write\""},
    {"peer_pending_blocks", .label = "queue=\"peer_fetch\""},
    {"pending_checksums", "kvring_pending_checksums",
     "Blocks in the pool file with no checksum yet."},
    {"unverified_blocks", "kvring_unverified_blocks",
     "Restored blocks that have yet to be verified."},
    {"ssd_daily_limit_bytes", "kvring_ssd_daily_limit_bytes",
     "The most to write to the SSD in a day, or 0 for no limit."},
    {"ssd_daily_rate_bytes", "kvring_ssd_daily_rate_bytes",
     "What a day would write to the SSD, at the last hour's rate."},
    {0},
};

static const struct metric of_pool[] = {
    {"ready_bytes", "kvring_pool_ready_bytes", "How much of the pool is prefaulted."},
    {"huge_page_bytes", "kvring_pool_huge_page_bytes", "How much of the pool is on huge pages."},
    {"locked_bytes", "kvring_pool_locked_bytes", "How much of the pool cannot be swapped out."},
    {0},
};

static const struct metric of_counters[] = {
    {"lookups", "kvring_requests_total", "Requests that reached the store.", "op=\"lookup\""},
    {"saves", .label = "op=\"save\""},
    {"loads", .label = "op=\"load\""},
    {"hints", .label = "op=\"hint\""},
    {"cut_keeps", "kvring_cut_keeps_total", "Keeps cut short for lack of budget or room."},
    {"expired_keeps", "kvring_expired_keeps_total", "Keeps whose time ended."},
    {"dropped_annexes", "kvring_dropped_annexes_total", "Annexes that found no room in RAM."},
    {"damaged_annexes", "kvring_damaged_annexes_total", "Annexes in RAM that failed their checks."},
    {"refused_lookups", "kvring_refused_lookups_total",
     "Lookups of a client that holds too many leases."},
    {"late_lookups", "kvring_late_lookups_total",
     "Lookups answered at their deadline, with reads unfinished."},
    {"late_inquiries", "kvring_late_inquiries_total",
     "Lookups that went on without the directory's answer."},
    {"unfetched_blocks", "kvring_unfetched_blocks_total", "Blocks asked of a peer in vain."},
    {"lent_ram_blocks", "kvring_lent_blocks_total", "Blocks granted to peers.", "tier=\"ram\""},
    {"lent_ssd_blocks", .label = "tier=\"ssd\""},
    {"taken_over_blocks", "kvring_taken_over_blocks_total",
     "Blocks taken from hosts that drained."},
    {"reclaim_hints", "kvring_reclaim_hints_total",
     "Blocks that enough other hosts hold, and that go first."},
    {"expired_leases", "kvring_expired_leases_total", "Leases that were never released."},
    {"saved_blocks", "kvring_saved_blocks_total",
     "Blocks copied into the pool, once for each shard."},
    {"duplicate_blocks", "kvring_duplicate_blocks_total",
     "Blocks that a save found stored already."},
    {"published_blocks", "kvring_published_blocks_total", "Blocks that became visible."},
    {"expired_blocks", "kvring_expired_blocks_total", "Blocks of which a shard never came."},
    {"erased_blocks", "kvring_erased_blocks_total", "Blocks in RAM that were erased or dropped."},
    {"outlived_blocks", "kvring_outlived_blocks_total", "Blocks in RAM whose time to live ended."},
    {"dropped_saves", "kvring_dropped_saves_total", "Saves cut short for lack of room."},
    {"declined_saves", "kvring_declined_saves_total",
     "Saves cut short, as worth less than what they would evict."},
    {"ssd_dropped_writes", "kvring_ssd_dropped_writes_total",
     "Blocks that were not written to the SSD."},
    {"ssd_skipped_writes", "kvring_ssd_skipped_writes_total",
     "Blocks not written, as unlikely to come back."},
    {"ssd_limited_writes", "kvring_ssd_limited_writes_total",
     "Blocks not written, because of the daily limit."},
    {"loaded_blocks", "kvring_loaded_blocks_total", "Blocks copied to engines."},
    {"failed_loads", "kvring_failed_loads_total", "Loads that failed or were cancelled."},
    {"evicted_blocks", "kvring_evicted_blocks_total", "Blocks evicted from RAM."},
    {"evicted_bytes", "kvring_evicted_bytes_total", "Bytes evicted from RAM."},
    {"restored_blocks", "kvring_restored_blocks", "Blocks found in the pool file at the start."},
    {"damaged_blocks", "kvring_damaged_blocks", "Blocks of the pool file that were left out."},
    {"unchecked_blocks", "kvring_unchecked_blocks", "Restored blocks that had no checksum."},
    {"verified_blocks", "kvring_verified_blocks_total",
     "Restored blocks that passed their checksum."},
    {"oversized_blocks", "kvring_oversized_blocks_total",
     "Blocks larger than their share of the pool."},
    {"displaced_namespaces", "kvring_displaced_namespaces_total",
     "Idle namespaces that made way for a new one."},
    {"protocol_violations", "kvring_protocol_violations_total",
     "Clients cut off for breaking the protocol."},
    {0},
};

static const struct metric of_tenants[] = {
    {"lookup_keys", "kvring_lookup_keys_total", "Keys looked up."},
    {"hit_keys", "kvring_hit_keys_total", "Keys that hit."},
    {"ram_hit_blocks", "kvring_hit_blocks_total", "Blocks that hit, by where they were.",
     "source=\"ram\""},
    {"ssd_hit_blocks", .label = "source=\"ssd\""},
    {"peer_ram_hit_blocks", .label = "source=\"peer_ram\""},
    {"peer_ssd_hit_blocks", .label = "source=\"peer_ssd\""},
    {"saved_bytes", "kvring_copied_bytes_total", "Bytes copied between engines and the pool.",
     "op=\"save\""},
    {"loaded_bytes", .label = "op=\"load\""},
    {"operations", "kvring_operations_total", "Entries of the IPC rings that were answered."},
    {"cancelled_operations", "kvring_cancelled_operations_total",
     "Operations that their client cancelled."},
    {"queued_operations", "kvring_ring_depth", "Operations that have not been answered.",
     "state=\"queued\""},
    {"running_operations", .label = "state=\"running\""},
    {"clients", "kvring_clients", "Attached workers and schedulers."},
    {"pool_bytes", "kvring_tenant_room_bytes",
     "The quota, or what the tenants without one have in common."},
    {"used_bytes", "kvring_tenant_used_bytes", "RAM that the tenant's blocks hold."},
    {"kept_bytes", "kvring_tenant_kept_bytes", "RAM that the tenant's keeps hold."},
    {"keep_budget_bytes", "kvring_tenant_keep_budget_bytes", "The most that its keeps may hold."},
    {"evicted_blocks", "kvring_tenant_evicted_blocks_total",
     "The tenant's blocks that were evicted from RAM."},
    {0},
};

static const struct metric of_misses[] = {
    {"keys", "kvring_missed_keys_total", "Keys that missed, by what ended their lookup's hit."},
    {0},
};

static const struct metric of_namespaces[] = {
    {"used_bytes", "kvring_namespace_bytes", "What a namespace holds.", "tier=\"ram\""},
    {"ssd_bytes", .label = "tier=\"ssd\""},
    {0},
};

static const struct metric of_ssd_rings[] = {
    {"up", "kvring_ssd_up", "0 while the SSD ring is down."},
    {"size_bytes", "kvring_ssd_size_bytes", "Room for records."},
    {"generations", "kvring_ssd_blocks", "Blocks that can be read."},
    {"commits", "kvring_ssd_commits_total", "Records that became readable."},
    {"retirements", "kvring_ssd_retirements_total",
     "Records that were overwritten, replaced or dropped."},
    {"read_bytes", "kvring_ssd_bytes_total", "Bytes of records moved.", "op=\"read\""},
    {"written_bytes", .label = "op=\"write\""},
    {"read_errors", "kvring_ssd_errors_total", "Failed I/O.", "op=\"read\""},
    {"write_errors", .label = "op=\"write\""},
    {"late_completions_discarded", "kvring_ssd_late_completions_total",
     "Writes that ended after they had been overtaken."},
    {"stale_reads", "kvring_ssd_stale_reads_total",
     "Records that were overwritten while they were read."},
    {"checksum_failures", "kvring_ssd_checksum_failures_total", "Records with a wrong checksum."},
    {"shape_mismatches", "kvring_ssd_shape_mismatches_total",
     "Records whose segments did not fit."},
    {0},
};

static const struct metric of_cluster[] = {
    {"asks_directory", "kvring_directory_up", "1 while lookups ask the directory."},
    {"refilling", "kvring_directory_refilling",
     "1 while the directory is told of every block anew."},
    {"address_conflict", "kvring_directory_address_conflict",
     "1 while another host advertises this one's address."},
    {"epochs", "kvring_directory_epochs_total", "Epochs that this host began."},
    {"published_updates", "kvring_directory_updates_total", "Changes sent to the directory."},
    {"unpublished_updates", "kvring_directory_pending_updates", "Changes that wait to be sent."},
    {"failed_inquiries", "kvring_directory_failed_inquiries_total",
     "Directory queries that got no answer."},
    {"closed_connections", "kvring_peer_closed_connections_total",
     "Peers' connections refused or cut off."},
    {0},
};

static const struct metric of_peer_states[] = {
    {"count", "kvring_peers",
     "Hosts that this one fetches from (owner), or that fetch from it (borrower)."},
    {0},
};

static const struct metric of_owners[] = {
    {"moved_bytes", "kvring_peer_fetched_bytes_total", "Bytes fetched from the peer."},
    {"missing_blocks", "kvring_peer_missing_blocks_total", "Blocks that the peer no longer had."},
    {"late_blocks", "kvring_peer_late_blocks_total",
     "Blocks whose deadline passed in the peer's queue."},
    {"lost_pins", "kvring_peer_lost_pins_total",
     "Fetches discarded because the peer's pin had expired."},
    {"failures", "kvring_peer_failures_total", "Connections to the peer that failed."},
    {0},
};

static const struct metric of_gpus[] = {
    {"errors", "kvring_gpu_errors_total", "Driver calls that failed."},
    {"fallback_pieces", "kvring_gpu_fallback_pieces_total",
     "Pieces that were copied in a slower way than their method's."},
    {0},
};

static const struct metric of_estimate[] = {
    {"memory_bytes", "kvring_estimate_memory_bytes", "Memory for the estimate of other sizes."},
    {0},
};

static const struct metric of_estimated_tenants[] = {
    {"lookup_keys", "kvring_estimate_keys_total", "Keys looked up, once for each request."},
    {"sampled_keys", "kvring_estimate_sampled_keys_total", "Those of them that were sampled."},
    {"lost_requests", "kvring_estimate_lost_requests_total",
     "Lookups and saves that came too fast for the estimate."},
    {0},
};

static const struct metric of_estimated_sizes[] = {
    {"missed_keys", "kvring_estimate_missed_keys_total",
     "Keys that would have missed with so many times the RAM and the SSD."},
    {0},
};

static void write_tenants(FILE *out, json_t *tenants)
{
    json_t *misses = json_array(), *tenant, *miss;
    size_t i, j;
    json_array_foreach (tenants, i, tenant) {
        json_array_foreach (json_object_get(tenant, "misses"), j, miss) {
            json_put_text(miss, "tenant", json_text(tenant, "tenant"));
            json_array_append(misses, miss);
        }
    }
    metrics_write(out, of_tenants, tenants, LABELS("tenant"));
    metrics_write(out, of_misses, misses, LABELS("tenant", "cause"));
    json_decref(misses);
}

/* Kubernetes has a label of its own named namespace. */
static void write_namespaces(FILE *out, json_t *namespaces)
{
    json_t *row;
    size_t i;
    json_array_foreach (namespaces, i, row) {
        char text[LABEL_VALUE_BYTES + 1];
        json_put_text(row, "model", label_find_model(json_text(row, "label"), text) ? text : "");
        text_copy(text, 13, json_text(row, "namespace"));
        json_put_text(row, "id", text);
    }
    metrics_write(out, of_namespaces, namespaces, LABELS("tenant", "id", "model"));
}

static void write_ssd_rings(FILE *out, json_t *rings)
{
    json_t *ring;
    size_t i;
    json_array_foreach (rings, i, ring)
        json_put_count(ring, "up", strcmp(json_text(ring, "state"), "down") != 0);
    metrics_write(out, of_ssd_rings, rings, LABELS("ring"));
}

static void write_peers(FILE *out, json_t *peers)
{
    static const char *const kinds[][2] = {{"owner", "up"},
                                           {"owner", "idle"},
                                           {"owner", "silent"},
                                           {"owner", "down"},
                                           {"borrower", "up"}};
    json_t *states = json_array(), *owners = json_array(), *peer;
    size_t i;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        int count = 0;
        json_array_foreach (peers, i, peer)
            count += strcmp(json_text(peer, "role"), kinds[kind][0]) == 0 &&
                     strcmp(json_text(peer, "state"), kinds[kind][1]) == 0;
        json_array_append_new(states, json_pack("{sssssi}", "role", kinds[kind][0], "state",
                                                kinds[kind][1], "count", count));
    }
    json_array_foreach (peers, i, peer) {
        if (strcmp(json_text(peer, "role"), "owner") == 0)
            json_array_append(owners, peer);
    }
    metrics_write(out, of_peer_states, states, LABELS("role", "state"));
    metrics_write(out, of_owners, owners, LABELS("address"));
    json_decref(states);
    json_decref(owners);
}

static void write_status(FILE *out, json_t *status)
{
    metrics_write_version(out, "kvring_build_info");
    metrics_write(out, of_status, status, NULL);
    metrics_write(out, of_pool, json_object_get(status, "pool"), NULL);
    metrics_write(out, of_counters, json_object_get(status, "counters"), NULL);
    metrics_write(out, of_cluster, json_object_get(status, "cluster"), NULL);
    metrics_write(out, of_gpus, json_object_get(status, "gpus"), LABELS("uuid"));
}

static void write_estimate(FILE *out, const struct admin *admin)
{
    json_t *totals = estimate_totals(admin);
    metrics_write(out, of_estimate, totals, NULL);
    metrics_write(out, of_estimated_tenants, json_object_get(totals, "tenants"), LABELS("tenant"));
    metrics_write(out, of_estimated_sizes, json_object_get(totals, "sizes"),
                  LABELS("tenant", "ram", "ssd"));
    json_decref(totals);
}

static void write_latencies(FILE *out, const struct journal *journal)
{
    static const unsigned timed[] = {OP_LOOKUP, OP_SAVE, OP_LOAD, OP_PROBE, OP_PREFETCH, OP_HINT};
    for (size_t i = 0; i < COUNT_OF(timed); i++) {
        unsigned op = timed[i];
        char label[32];
        snprintf(label, sizeof label, "op=\"%s\"", opcode_name(op));
        histogram_write(out, &journal->latencies[op], "kvring_operation_seconds",
                        op == OP_LOOKUP ? "From taking an operation off its IPC ring to its answer."
                                        : NULL,
                        label);
    }
}

int metrics_of_sidecar(struct admin *admin, FILE *out, struct error *error)
{
    static const struct {
        const char *command;
        void (*write)(FILE *out, json_t *answer);
    } parts[] = {{"status", write_status},
                 {"tenants", write_tenants},
                 {"namespaces", write_namespaces},
                 {"ssd", write_ssd_rings},
                 {"peers", write_peers}};
    json_t *answers[COUNT_OF(parts)] = {0};
    int code = 0;
    for (size_t i = 0; code == 0 && i < COUNT_OF(parts); i++)
        code = admin_ask(admin, parts[i].command, &answers[i], error);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (code == 0)
            parts[i].write(out, answers[i]);
        json_decref(answers[i]);
    }
    if (code != 0)
        return code;
    write_estimate(out, admin);
    write_latencies(out, &admin->server->control.journal);
    return 0;
}

int metrics_list_samples(struct admin *admin, json_t **samples, struct error *error)
{
    char *text = NULL;
    size_t bytes;
    FILE *out = open_memstream(&text, &bytes);
    if (!out)
        return FAIL_MEMORY(error);
    int code = metrics_of_sidecar(admin, out, error);
    if (fclose(out) != 0 && code == 0)
        code = FAIL_MEMORY(error);
    *samples = json_array();
    for (char *rest = text, *line; code == 0 && (line = strsep(&rest, "\n"));) {
        if (*line && *line != '#')
            json_array_append_new(*samples, json_string(line));
    }
    free(text);
    return code;
}
