#include "meta/valkey/sentinel.h"

#include <errno.h>
#include <stdlib.h>

static int ask(struct node *sentinel, const struct directory_location *location, redisReply **reply,
               int64_t deadline_ns, struct error *error)
{
    node_queue(sentinel, "SENTINEL get-master-addr-by-name %s", location->master_name);
    return node_receive(sentinel, reply, deadline_ns, error);
}

static int read_answer(const struct node *sentinel, const char *name, const redisReply *reply,
                       struct address *master, struct error *error)
{
    const char *sender = sentinel->address.text;
    if (reply_is_error(reply, "NOAUTH"))
        return FAIL(error, EACCES,
                    "the Sentinel %s wants a password; add ?sentinel_password_file=PATH to --meta",
                    sender);
    if (reply_is_error(reply, "ERR unknown command"))
        return FAIL(error, EINVAL, "%s is not a Sentinel; name the Sentinels' ports in --meta",
                    sender);
    if (reply->type == REDIS_REPLY_ERROR)
        return node_check_reply(sentinel, reply, error);
    if (reply->type == REDIS_REPLY_NIL)
        return FAIL(error, ENOENT, "the Sentinel %s knows no master '%s'; check the name in --meta",
                    sender, name);
    if (!reply_is_array_of(reply, 2) || reply->element[0]->type != REDIS_REPLY_STRING ||
        reply->element[1]->type != REDIS_REPLY_STRING)
        return FAIL(error, EPROTO, "the Sentinel %s sent a malformed address", sender);
    return node_read_address(sentinel, reply->element[0]->str, reply->element[0]->len,
                             strtoll(reply->element[1]->str, NULL, 10), master, error);
}

int sentinel_ask_for_master(struct node *sentinel, const struct directory_location *location,
                            struct address *master, int64_t deadline_ns, struct error *error)
{
    int code = 0;
    if (!sentinel->reader && (code = node_dial(sentinel, location, deadline_ns, error)) == 0)
        code = node_log_in(sentinel, location, &location->sentinel_login, deadline_ns, error);
    redisReply *reply = NULL;
    if (code == 0)
        code = ask(sentinel, location, &reply, deadline_ns, error);
    /* Many set-ups give the Sentinels the servers' password. */
    if (code == 0 && reply_is_error(reply, "NOAUTH") && *location->login.password &&
        (code = node_log_in(sentinel, location, &location->login, deadline_ns, error)) == 0) {
        freeReplyObject(reply);
        reply = NULL;
        code = ask(sentinel, location, &reply, deadline_ns, error);
    }
    if (code == 0 || (code == -EACCES && reply))
        code = read_answer(sentinel, location->master_name, reply, master, error);
    freeReplyObject(reply);
    return code;
}
