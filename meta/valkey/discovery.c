#include "meta/valkey/discovery.h"

#include <errno.h>

#include "base/clock.h"
#include "base/util.h"
#include "meta/topology.h"
#include "meta/valkey/role.h"
#include "meta/valkey/sentinel.h"

#define MAX_REPLICAS_IN_A_CHAIN 4
#define MAX_SHARES 3
#define ROLE_INTERVAL_NS (2 * SECOND)
#define WATCH_RETRY_NS SECOND

static bool is_same(const struct address *left, const struct address *right)
{
    return strcmp(left->text, right->text) == 0;
}

static int64_t share_of(int64_t deadline_ns, uint32_t shares)
{
    int64_t now_ns = clock_now_ns();
    return now_ns + (deadline_ns - now_ns) / MAX(shares, 1U);
}

/* ---- Finding the masters ---- */

/* A server of a cluster counts as a master, since its map leads to them. */
static int try_server(struct shards *shards, const struct address *address, int64_t deadline_ns,
                      struct error *error)
{
    int code = shards_open(shards, address, deadline_ns, error);
    if (code != 0 || shards->is_cluster)
        return code ? code : ROLE_MASTER;
    code = role_ask(&shards->nodes[0], deadline_ns, error);
    return code == ROLE_UNKNOWN ? ROLE_MASTER : code;
}

static int try_seed(struct shards *shards, const struct address *seed, int64_t deadline_ns,
                    struct error *error)
{
    struct address address = *seed;
    for (unsigned replicas = 0; replicas <= MAX_REPLICAS_IN_A_CHAIN; replicas++) {
        int code = try_server(shards, &address, deadline_ns, error);
        if (code == ROLE_SENTINEL)
            return FAIL(error, EINVAL,
                        "%s is a Sentinel; write --meta like redis+sentinel://HOST/MASTER_NAME",
                        address.text);
        if (code < 0 && replicas > 0)
            return FAIL(error, -code, "%s is a replica, and its master fails: %s", seed->text,
                        error->text);
        if (code != ROLE_REPLICA ||
            (code = role_ask_for_master(&shards->nodes[0], &address, deadline_ns, error)) != 0)
            return code;
    }
    return FAIL(error, ELOOP, "%s is a replica, and leads only to other replicas", seed->text);
}

/* The master has all the time that is left, since the other Sentinels mostly name the same. */
static int try_sentinel(struct shards *shards, const struct address *seed, int64_t share_ends_ns,
                        int64_t deadline_ns, struct error *error)
{
    struct node sentinel = {*seed};
    struct address master;
    int code = sentinel_ask_for_master(&sentinel, shards->location, &master, share_ends_ns, error);
    node_close(&sentinel);
    if (code != 0)
        return code;
    if ((code = try_server(shards, &master, deadline_ns, error)) < 0)
        return FAIL(error, -code, "the master that the Sentinel %s names fails: %s", seed->text,
                    error->text);
    return code == ROLE_MASTER ? 0
                               : FAIL(error, EAGAIN, "the Sentinel %s names %s, which is no master",
                                      seed->text, master.text);
}

static void forget_seeds(struct known_nodes *known, const struct directory_location *location)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < known->count; i++) {
        bool is_seed = false;
        for (uint32_t seed = 0; seed < location->seed_count; seed++)
            is_seed |= is_same(&known->at[i], &location->seeds[seed]);
        if (!is_seed)
            known->at[kept++] = known->at[i];
    }
    known->count = kept;
}

/*
 * The seeds, and then the nodes that a cluster had. A silent one must leave time for the others.
 * The error is the first seed's that said more than that it is not there.
 */
static int try_all(struct shards *shards, int64_t deadline_ns, struct error *error)
{
    const struct directory_location *location = shards->location;
    struct known_nodes known;
    topology_get_nodes(location->topology, &known);
    forget_seeds(&known, location);
    uint32_t first = topology_first_seed(location->topology);
    uint32_t left = location->seed_count + known.count;
    struct error problem;
    int kept = -ECONNREFUSED;
    for (uint32_t i = 0; i < location->seed_count; i++) {
        uint32_t seed = (first + i) % location->seed_count;
        int64_t until_ns = share_of(deadline_ns, MIN(left - i, MAX_SHARES));
        int code =
            *location->master_name
                ? try_sentinel(shards, &location->seeds[seed], until_ns, deadline_ns, &problem)
                : try_seed(shards, &location->seeds[seed], until_ns, &problem);
        /* Without a cluster or Sentinels, only the order of the seeds makes hosts agree. */
        if (code == 0) {
            topology_set_first_seed(location->topology,
                                    shards->is_cluster || *location->master_name ? seed : 0);
            return 0;
        }
        if (kept == -ECONNREFUSED || kept == -ETIMEDOUT) {
            kept = code;
            *error = problem;
        }
        /* It may be alone in naming a silent master, so the next Sentinel goes first next time. */
        if (*location->master_name && clock_now_ns() >= deadline_ns) {
            topology_set_first_seed(location->topology, (seed + 1) % location->seed_count);
            break;
        }
    }
    for (uint32_t i = 0; i < known.count; i++) {
        int64_t until_ns = share_of(deadline_ns, MIN(known.count - i, MAX_SHARES));
        if (shards_open(shards, &known.at[i], until_ns, &problem) == 0 && shards->is_cluster)
            return 0;
    }
    return kept;
}

int discovery_open(struct discovery *discovery, struct shards *shards,
                   const struct directory_location *location, int64_t deadline_ns,
                   struct error *error)
{
    shards->location = location;
    discovery->moves = topology_moves(location->topology);
    int code = try_all(shards, deadline_ns, error);
    if (code != 0)
        return code;
    if (*location->master_name)
        discovery->moves = topology_set_master(location->topology, &shards->nodes[0].address);
    discovery->role_due_ns = clock_now_ns() + ROLE_INTERVAL_NS;
    /* A handshake with each of many shards would not fit into the first plan's short time. */
    int64_t until_ns = share_of(deadline_ns, 2);
    for (uint16_t node = 0; location->uses_tls && node < shards->node_count; node++) {
        if (shards->nodes[node].is_master && clock_now_ns() < until_ns)
            shards_reach(shards, node, until_ns, &(struct error){0});
    }
    return 0;
}

void discovery_close(struct discovery *discovery)
{
    node_close(&discovery->guide);
}

/* ---- Noticing that the master was replaced ---- */

int discovery_check(struct discovery *discovery, struct shards *shards, int64_t deadline_ns,
                    struct error *error)
{
    struct node *master = &shards->nodes[0];
    if (shards->is_cluster)
        return 0;
    if (discovery->moves != topology_moves(shards->location->topology))
        return FAIL(error, ESTALE, "another server has taken the place of %s",
                    master->address.text);
    /* A replica refuses writes, but would answer a reader from a copy of any age. */
    if (clock_now_ns() < discovery->role_due_ns)
        return 0;
    discovery->role_due_ns = clock_now_ns() + ROLE_INTERVAL_NS;
    int role = role_ask(master, deadline_ns, error);
    return role == ROLE_REPLICA ? FAIL(error, ESTALE, NO_LONGER_MASTER, master->address.text)
                                : MIN(role, 0);
}

/* False if it gave no answer. */
static bool ask_sentinel(struct node *guide, const struct directory_location *location,
                         struct address *master, int64_t deadline_ns)
{
    uint32_t seed = topology_first_seed(location->topology);
    if (!is_same(&guide->address, &location->seeds[seed]))
        node_close(guide);
    guide->address = location->seeds[seed];
    if (sentinel_ask_for_master(guide, location, master, deadline_ns, &(struct error){0}) == 0)
        return true;
    node_close(guide);
    topology_set_first_seed(location->topology, (seed + 1) % location->seed_count);
    return false;
}

/* The guide becomes this seed if it answers. */
static int ask_seed(struct node *guide, const struct directory_location *location,
                    const struct address *seed, int64_t deadline_ns)
{
    struct error ignored;
    if (!guide->reader || !is_same(&guide->address, seed)) {
        struct node fresh = {*seed};
        int code = node_open(&fresh, location, deadline_ns, &ignored);
        if (code != 0)
            return code;
        node_close(guide);
        *guide = fresh;
    }
    int role = role_ask(guide, deadline_ns, &ignored);
    if (role < 0)
        node_close(guide);
    return role;
}

static struct address address_in_numbers(const struct node *node)
{
    struct address_parts parts = address_of_socket(node->wire.fd, THEIR_END);
    return address_join(&parts);
}

/*
 * A new connection takes the first seed that is a master, as one may be after a restart or a
 * promotion. The old connections must go there too, or the hosts would be split.
 */
static bool ask_earlier_seeds(struct node *guide, const struct shards *shards,
                              struct address *master, int64_t deadline_ns)
{
    const struct directory_location *location = shards->location;
    struct address ours = address_in_numbers(&shards->nodes[0]);
    bool all_answered = true;
    for (uint32_t i = 0; i < location->seed_count && !is_same(&location->seeds[i], master); i++) {
        int64_t until_ns = share_of(deadline_ns, MIN(location->seed_count - i - 1, MAX_SHARES));
        int role = ask_seed(guide, location, &location->seeds[i], until_ns);
        struct address its_master;
        if (role == ROLE_REPLICA &&
            role_ask_for_master(guide, &its_master, until_ns, &(struct error){0}) == 0 &&
            !is_same(&its_master, master) && !is_same(&its_master, &ours))
            continue; /* its master may be dead, and a new connection would go on too */
        if (role == ROLE_MASTER && strcmp(address_in_numbers(guide).text, ours.text) != 0) {
            *master = location->seeds[i];
            topology_note_move(location->topology);
        }
        if (role >= 0)
            break;
        all_answered = false;
    }
    return all_answered;
}

int discovery_watch(struct discovery *discovery, struct shards *shards, int64_t deadline_ns,
                    struct error *error)
{
    int code = discovery_check(discovery, shards, deadline_ns, error);
    if (code != 0 || shards->is_cluster || clock_now_ns() < discovery->watch_due_ns)
        return code;
    const struct address *ours = &shards->nodes[0].address;
    struct address master = *ours;
    int64_t until_ns = share_of(deadline_ns, 4);
    if (!(*shards->location->master_name
              ? ask_sentinel(&discovery->guide, shards->location, &master, until_ns)
              : ask_earlier_seeds(&discovery->guide, shards, &master, until_ns)))
        discovery->watch_due_ns = clock_now_ns() + WATCH_RETRY_NS;
    return is_same(&master, ours)
               ? 0
               : FAIL(error, ESTALE, "%s has taken the place of %s", master.text, ours->text);
}
