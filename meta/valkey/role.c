#include "meta/valkey/role.h"

#include <errno.h>
#include <stdlib.h>

static bool is_text(const redisReply *reply, const char *text)
{
    return reply->type == REDIS_REPLY_STRING && strcmp(reply->str, text) == 0;
}

static bool has_pair(const redisReply *pairs, const char *name, const char *value)
{
    for (size_t i = 0; reply_is_array_of(pairs, i + 2); i += 2) {
        if (is_text(pairs->element[i], name))
            return is_text(pairs->element[i + 1], value);
    }
    return false;
}

int role_ask(struct node *node, int64_t deadline_ns, struct error *error)
{
    redisReply *hello;
    node_queue(node, "HELLO 2");
    int code = node_receive(node, &hello, deadline_ns, error);
    if (code != 0)
        return code;
    enum role role = ROLE_UNKNOWN;
    if (has_pair(hello, "mode", "sentinel"))
        role = ROLE_SENTINEL;
    else if (has_pair(hello, "role", "replica"))
        role = ROLE_REPLICA;
    else if (has_pair(hello, "mode", "standalone"))
        role = ROLE_MASTER;
    freeReplyObject(hello);
    return (int)role;
}

/* NULL if there is no such line. */
static const char *value_after(const redisReply *info, const char *opening)
{
    const char *line = info->type == REDIS_REPLY_STRING ? strstr(info->str, opening) : NULL;
    return line ? line + strlen(opening) : NULL;
}

int role_ask_for_master(struct node *replica, struct address *master, int64_t deadline_ns,
                        struct error *error)
{
    redisReply *info;
    node_queue(replica, "INFO replication");
    int code = node_receive(replica, &info, deadline_ns, error);
    if (code != 0)
        return code;
    const char *host = value_after(info, "\nmaster_host:");
    const char *port = value_after(info, "\nmaster_port:");
    if (host && port)
        code = node_read_address(replica, host, strcspn(host, "\r\n"), strtoll(port, NULL, 10),
                                 master, error);
    else
        code = FAIL(error, EACCES,
                    "%s is a replica and does not name its master; allow +info, or name the "
                    "master in --meta too",
                    replica->address.text);
    freeReplyObject(info);
    return code;
}
