#include "meta/valkey/owners.h"

#include <errno.h>

#include "base/text.h"
#include "meta/back_end.h"
#include "meta/valkey/layout.h"
#include "meta/valkey/pipeline.h"

#define KEYS_PER_SCAN 1024

static void read_owner(const redisReply *value, struct writer *hosts)
{
    if (value->type != REDIS_REPLY_STRING || value->len < sizeof(struct epoch_id))
        return;
    const char *address = value->str + sizeof(struct epoch_id);
    if (!owner_is_valid(address))
        return;
    struct reader rest = {address, value->len - sizeof(struct epoch_id)};
    struct directory_host host = {0};
    text_copy(host.address.text, sizeof host.address.text, address);
    read_text(&rest);
    host.features = read_u32(&rest);
    write_bytes(hosts, &host, sizeof host);
}

static int read_owners(struct shards *shards, const redisReply *names, struct writer *hosts,
                       int64_t deadline_ns, struct error *error)
{
    struct pipeline values = {shards};
    for (size_t i = 0; i < names->elements; i++) {
        if (names->element[i]->type == REDIS_REPLY_STRING)
            pipeline_add(&values, names->element[i]->str, "GET %s", names->element[i]->str);
    }
    int code = pipeline_run(&values, deadline_ns, error);
    for (uint32_t i = 0; code == 0 && i < values.count; i++)
        read_owner(values.commands[i].reply, hosts);
    pipeline_free(&values);
    return code;
}

static int scan_node(struct shards *shards, uint16_t node, struct writer *hosts,
                     int64_t deadline_ns, struct error *error)
{
    struct scan_cursor cursor = {"0"};
    int code;
    do {
        struct pipeline scan = {shards};
        const redisReply *names;
        pipeline_add_for_node(&scan, node, "SCAN %s MATCH %s COUNT %d", cursor.text,
                              OWNER_PREFIX "*", KEYS_PER_SCAN);
        if ((code = pipeline_run(&scan, deadline_ns, error)) == 0 &&
            (code = pipeline_read_scan(&scan, 0, &cursor, &names, error)) == 0)
            code = read_owners(shards, names, hosts, deadline_ns, error);
        pipeline_free(&scan);
    } while (code == 0 && strcmp(cursor.text, "0") != 0);
    return code;
}

int valkey_list_owners(struct shards *shards, struct writer *hosts, int64_t deadline_ns,
                       struct error *error)
{
    int code = shards_refresh(shards, deadline_ns, error);
    for (uint16_t node = 0; code == 0 && node < shards->node_count; node++) {
        if (shards->nodes[node].is_master)
            code = scan_node(shards, node, hosts, deadline_ns, error);
    }
    return code;
}
