#include "meta/valkey/shards.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/util.h"
#include "meta/topology.h"
#include "meta/valkey/layout.h"

/* An ACL that allows reading allows this, unlike PING. */
#define PING_COMMAND "EXISTS " KEY_PREFIX "ping"

/* CRC-16/XMODEM, a byte at a time. For a key with a hash tag, callers pass the tag. */
static uint32_t slot_of(const char *key)
{
    uint32_t crc = 0;
    for (; *key; key++) {
        uint32_t byte = ((crc >> 8) ^ (uint8_t)*key) & 0xff;
        byte ^= byte >> 4;
        crc = (crc << 8) ^ (byte << 12) ^ (byte << 5) ^ byte;
    }
    return crc % SLOTS;
}

uint16_t shards_node_of(const struct shards *shards, const char *key)
{
    return shards->is_cluster ? shards->node_of_slot[slot_of(key)] : 0;
}

uint16_t shards_any_master(struct shards *shards)
{
    return shards->node_of_slot[random_below(&shards->random, SLOTS)];
}

int shards_reach(struct shards *shards, uint16_t node, int64_t deadline_ns, struct error *error)
{
    if (shards->nodes[node].reader)
        return 0;
    return node_open(&shards->nodes[node], shards->location, deadline_ns, error);
}

/* Returns the number of the node that `sender` named. An empty host means the sender's. */
static int node_named(struct shards *shards, uint16_t sender, const char *host, size_t host_bytes,
                      long long port, struct error *error)
{
    struct address address;
    int code = node_read_address(&shards->nodes[sender], host, host_bytes, port, &address, error);
    if (code != 0)
        return code;
    for (uint16_t i = 0; i < shards->node_count; i++) {
        if (strcmp(shards->nodes[i].address.text, address.text) == 0)
            return i;
    }
    if (shards->node_count == MAX_NODES)
        return FAIL(error, E2BIG, "the cluster has more than %d masters", MAX_NODES);
    shards->nodes[shards->node_count] = (struct node){address};
    return shards->node_count++;
}

int shards_follow(struct shards *shards, uint16_t sender, const redisReply *redirect,
                  struct error *error)
{
    const char *sender_text = shards->nodes[sender].address.text;
    if (!shards->is_cluster)
        return FAIL(error, EACCES, "%s is in a cluster but hides its map; allow +cluster|slots",
                    sender_text);
    /* MOVED 3999 10.0.0.5:6381 */
    char *host;
    unsigned long slot = strtoul(redirect->str + strcspn(redirect->str, " "), &host, 10);
    const char *colon = strrchr(host, ':');
    if (slot >= SLOTS || *host++ != ' ' || !colon)
        return FAIL(error, EPROTO, "%s sent the malformed redirection '%s'", sender_text,
                    redirect->str);
    int node = node_named(shards, sender, host, (size_t)(colon - host),
                          strtoll(colon + 1, NULL, 10), error);
    if (node >= 0 && reply_is_error(redirect, "MOVED ")) {
        shards->node_of_slot[slot] = (uint16_t)node;
        shards->is_stale = true;
    }
    return node;
}

static bool is_slot(const redisReply *reply)
{
    return reply->type == REDIS_REPLY_INTEGER && reply->integer >= 0 && reply->integer < SLOTS;
}

static size_t bytes_of_host(const redisReply *host)
{
    return host->type == REDIS_REPLY_STRING ? host->len : 0;
}

/* [first slot, last slot, [host, port, ...], replicas...]. Returns how many slots it has. */
static int read_range(struct shards *shards, uint16_t sender, const redisReply *range,
                      struct error *error)
{
    if (!reply_is_array_of(range, 3) || !is_slot(range->element[0]) ||
        !is_slot(range->element[1]) || !reply_is_array_of(range->element[2], 2))
        return FAIL(error, EPROTO, "%s sent a malformed slot map",
                    shards->nodes[sender].address.text);
    const redisReply *host = range->element[2]->element[0];
    int node = node_named(shards, sender, host->str, bytes_of_host(host),
                          range->element[2]->element[1]->integer, error);
    if (node < 0)
        return node;
    shards->nodes[node].is_master = true;
    int count = 0;
    for (long long slot = range->element[0]->integer; slot <= range->element[1]->integer; slot++) {
        shards->node_of_slot[slot] = (uint16_t)node;
        count++;
    }
    return count;
}

/* Replicas too, since one of them is the next master. The map has been checked. */
static void remember_nodes(const struct shards *shards, uint16_t sender, const redisReply *map)
{
    struct known_nodes known = {0};
    for (size_t i = 0; i < map->elements; i++) {
        const redisReply *range = map->element[i];
        for (size_t at = 2; at < range->elements && known.count < MAX_KNOWN_NODES; at++) {
            const redisReply *node = range->element[at];
            struct address *address = &known.at[known.count];
            bool is_new =
                reply_is_array_of(node, 2) &&
                node_read_address(&shards->nodes[sender], node->element[0]->str,
                                  bytes_of_host(node->element[0]), node->element[1]->integer,
                                  address, &(struct error){0}) == 0;
            for (uint32_t other = 0; is_new && other < known.count; other++)
                is_new = strcmp(known.at[other].text, address->text) != 0;
            known.count += is_new;
        }
    }
    topology_set_nodes(shards->location->topology, &known);
}

static int read_map(struct shards *shards, uint16_t sender, const redisReply *map,
                    struct error *error)
{
    int code = node_check_reply(&shards->nodes[sender], map, error);
    if (code != 0)
        return code;
    shards->is_cluster = true;
    shards->is_stale = false;
    for (uint16_t i = 0; i < shards->node_count; i++)
        shards->nodes[i].is_master = false;
    int64_t served = 0;
    for (size_t i = 0; reply_is_array_of(map, i + 1); i++) {
        if ((code = read_range(shards, sender, map->element[i], error)) < 0)
            return code;
        served += code;
    }
    if (served != SLOTS)
        return FAIL(error, EAGAIN, "the cluster of %s serves %d of its %d slots; assign them all",
                    shards->nodes[sender].address.text, (int)served, SLOTS);
    remember_nodes(shards, sender, map);
    for (uint16_t i = 0; i < shards->node_count; i++) {
        if (!shards->nodes[i].is_master)
            node_close(&shards->nodes[i]);
    }
    return 0;
}

/* A node that is cut off from the others gives an old map without a word, but refuses any key. */
static int check_is_in_touch(struct node *node, int64_t deadline_ns, struct error *error)
{
    redisReply *reply;
    node_queue(node, PING_COMMAND);
    int code = node_receive(node, &reply, deadline_ns, error);
    if (code == 0 && reply_is_error(reply, "CLUSTERDOWN The cluster is down"))
        code = node_check_reply(node, reply, error);
    freeReplyObject(reply);
    return code;
}

static int ask_for_map(struct shards *shards, uint16_t node, int64_t deadline_ns,
                       struct error *error)
{
    int code = shards_reach(shards, node, deadline_ns, error);
    if (code != 0)
        return code;
    redisReply *map;
    node_queue(&shards->nodes[node], "CLUSTER SLOTS");
    code = node_receive(&shards->nodes[node], &map, deadline_ns, error);
    if (code != 0)
        return code;
    if (!shards->is_cluster && reply_is_array_of(map, 1))
        code = check_is_in_touch(&shards->nodes[node], deadline_ns, error);
    if (!shards->is_cluster && (reply_is_error(map, "ERR") || reply_is_error(map, "NOPERM")) &&
        !reply_is_error(map, "ERR max number of clients"))
        shards->nodes[node].is_master = true;
    else if (code == 0)
        code = read_map(shards, node, map, error);
    freeReplyObject(map);
    return code;
}

int shards_refresh(struct shards *shards, int64_t deadline_ns, struct error *error)
{
    return shards->is_cluster ? ask_for_map(shards, shards_any_master(shards), deadline_ns, error)
                              : 0;
}

int shards_open(struct shards *shards, const struct address *server, int64_t deadline_ns,
                struct error *error)
{
    shards_close(shards);
    randombytes_buf(&shards->random, sizeof shards->random);
    shards->nodes[0] = (struct node){*server};
    shards->node_count = 1;
    shards->is_cluster = false;
    memset(shards->node_of_slot, 0, sizeof shards->node_of_slot);
    return ask_for_map(shards, 0, deadline_ns, error);
}

int shards_ping(struct shards *shards, int64_t deadline_ns, struct error *error)
{
    int code = 0;
    struct node *end = shards->nodes + shards->node_count;
    for (struct node *node = shards->nodes; code == 0 && node < end; node++) {
        if (node->reader) {
            node_queue(node, PING_COMMAND);
            code = node_flush(node, deadline_ns, error);
        }
    }
    for (struct node *node = shards->nodes; code == 0 && node < end; node++) {
        redisReply *reply = NULL;
        if (node->reader)
            code = node_receive(node, &reply, deadline_ns, error);
        freeReplyObject(reply);
    }
    return code;
}

void shards_close(struct shards *shards)
{
    for (uint16_t i = 0; i < shards->node_count; i++)
        node_close(&shards->nodes[i]);
}
