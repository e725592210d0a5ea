#include "sidecar/server/advice.h"

#include "base/log.h"
#include "base/units.h"
#include "shmipc/footprint.h"
#include "sidecar/server/server.h"

/* Other projects report that the DMA rate steps up at about this size. */
#define SMALL_PIECE_BYTES (28 * KIB)
#define MAX_LISTED_INSTANCES 8

struct advice advice_measure(const struct attach_spec *spec)
{
    if (attach_is_on_gpu(spec))
        return (struct advice){footprint_kv_bytes(spec), footprint_piece_bytes(spec)};
    if (!*spec->note)
        return (struct advice){footprint_kv_bytes(spec)};
    return (struct advice){spec->staged_kv_mib * MIB,
                           spec->run_count ? spec->runs[0].staged_piece_bytes : 0};
}

static bool same_instance(const struct client *left, const struct client *right)
{
    return left->tenant == right->tenant && strcmp(left->spec.instance, right->spec.instance) == 0;
}

static bool same_shard(const struct client *left, const struct client *right)
{
    return left != right && left->advice.kv_bytes && right->advice.kv_bytes &&
           left->spec.shard == right->spec.shard && same_instance(left, right);
}

/* ---- Small pieces ---- */

static bool has_small_pieces(const struct client *client)
{
    return client->advice.gpu_piece_bytes && client->advice.gpu_piece_bytes < SMALL_PIECE_BYTES;
}

static struct error describe_pieces(const struct client *client)
{
    struct error said;
    error_set(&said,
              "instance '%s' has its GPU blocks in pieces of %s, and DMA is reported to be slow "
              "below %s; use a block-major KV layout, or a larger block size",
              client->spec.instance, units_format_size(client->advice.gpu_piece_bytes).text,
              units_format_size(SMALL_PIECE_BYTES).text);
    return said;
}

static void list_small_pieces(const struct server *server, uint32_t viewer, json_t *warnings)
{
    const struct client *listed[MAX_LISTED_INSTANCES];
    uint32_t count = 0;
    const struct connection *connection;
    TAILQ_FOREACH (connection, &server->connections.all, link) {
        const struct client *client = connection->client;
        bool is_new = client && has_small_pieces(client) && tenant_may_see(viewer, client->tenant);
        for (uint32_t i = 0; is_new && i < count; i++)
            is_new = !same_instance(listed[i], client);
        if (is_new && count < MAX_LISTED_INSTANCES) {
            listed[count++] = client;
            json_array_append_new(warnings, json_string(describe_pieces(client).text));
        }
    }
}

/* ---- A small pool ---- */

static const struct tenant_config *config_of(const struct server *server, uint32_t tenant)
{
    return &server->tenants->all[tenant];
}

/* Tenants without a quota have their room in common. */
static bool share_room(const struct server *server, uint32_t left, uint32_t right)
{
    return left == right ||
           (!config_of(server, left)->quota_pages && !config_of(server, right)->quota_pages);
}

/* False if the room of this client's tenant is no smaller than the engines that use it. */
static bool describe_pool(const struct server *server, const struct client *user, uint32_t viewer,
                          struct error *said)
{
    uint32_t tenant = user->tenant;
    uint64_t kv_bytes = 0;
    const struct connection *connection;
    TAILQ_FOREACH (connection, &server->connections.all, link) {
        const struct client *client = connection->client;
        if (client && !client->advice.is_replica && tenant_may_see(viewer, client->tenant) &&
            share_room(server, tenant, client->tenant))
            kv_bytes += client->advice.kv_bytes;
    }
    if (user->room_bytes >= kv_bytes)
        return false;
    const struct tenant_config *config = config_of(server, tenant);
    bool has_quota = config->quota_pages;
    error_set(said,
              "%s%s has %s for engines whose own KV memory is %s, so it holds little that they do "
              "not, and will rarely hit; raise %s well above that",
              has_quota ? "the quota of tenant " : "the pool", has_quota ? config->name : "",
              units_format_size(user->room_bytes).text, units_format_size(kv_bytes).text,
              has_quota ? "the quota" : "--pool-size");
    return true;
}

static void list_small_pools(const struct server *server, uint32_t viewer, json_t *warnings)
{
    const struct client *users[MAX_TENANTS] = {0}; /* one of each tenant */
    const struct connection *connection;
    TAILQ_FOREACH (connection, &server->connections.all, link) {
        if (connection->client)
            users[connection->client->tenant] = connection->client;
    }
    bool common_is_listed = false;
    for (uint32_t tenant = 0; tenant < MAX_TENANTS; tenant++) {
        if (!users[tenant] || !tenant_may_see(viewer, tenant))
            continue;
        bool is_common = !config_of(server, tenant)->quota_pages;
        struct error said;
        if (!(is_common && common_is_listed) && describe_pool(server, users[tenant], viewer, &said))
            json_array_append_new(warnings, json_string(said.text));
        common_is_listed |= is_common;
    }
}

/* ---- Coming and going ---- */

void advice_join(const struct server *server, struct client *client)
{
    struct advice *advice = &client->advice;
    const struct connection *connection;
    TAILQ_FOREACH (connection, &server->connections.all, link) {
        const struct client *other = connection->client;
        if (!other || !same_instance(other, client))
            continue;
        advice->is_replica |= same_shard(other, client);
        advice->warned_of_pieces |= other->advice.warned_of_pieces;
        advice->warned_of_pool |= other->advice.warned_of_pool;
    }
    if (!advice->warned_of_pieces && has_small_pieces(client)) {
        log_warning("%s", describe_pieces(client).text);
        advice->warned_of_pieces = true;
    }
    struct error said;
    if (!advice->warned_of_pool && advice->kv_bytes &&
        describe_pool(server, client, ADMIN, &said)) {
        log_warning("with instance '%s', %s", client->spec.instance, said.text);
        advice->warned_of_pool = true;
    }
}

void advice_leave(const struct server *server, const struct client *client)
{
    const struct connection *connection;
    TAILQ_FOREACH (connection, &server->connections.all, link) {
        struct client *other = connection->client;
        if (other && !client->advice.is_replica && same_shard(other, client)) {
            other->advice.is_replica = false;
            return;
        }
    }
}

json_t *advice_list(struct server *server, uint32_t viewer)
{
    json_t *warnings = json_array();
    pthread_mutex_lock(&server->connections.lock);
    list_small_pools(server, viewer, warnings);
    list_small_pieces(server, viewer, warnings);
    pthread_mutex_unlock(&server->connections.lock);
    return warnings;
}
