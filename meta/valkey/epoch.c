#include "meta/valkey/epoch.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/util.h"
#include "meta/back_end.h"
#include "meta/valkey/pipeline.h"

#define UNCHANGED (-1)

/* If the owner's key is still that of the epoch, sets its time to live, where 0 deletes it. */
static const char script[] =
    "if redis.call('GETRANGE',KEYS[1],0,#ARGV[1]-1)~=ARGV[1] then return 0 end "
    "return tonumber(ARGV[2])<0 and 1 or redis.call('PEXPIRE',KEYS[1],ARGV[2])";

/* Sets the owner's key, as claim_gives_way() allows. Else it gives the claim that ends the value.
 */
static const char claim_script[] =
    "local old,new=redis.call('GET',KEYS[1]),ARGV[1] "
    "if old and #old==#new then "
    " local held,made,gives_way=old:sub(-128),new:sub(-128),false "
    " for at=1,9,8 do "
    "  local id=made:sub(at,at+7) "
    "  gives_way=gives_way or id==held:sub(at,at+7) or id==held:sub(at+16,at+23) end "
    " if not gives_way then return held end end "
    "redis.call('SET',KEYS[1],new,'PX',ARGV[2]) "
    "return 1";

_Static_assert(sizeof(struct claim) == 128 && CLAIM_IDS == 2, "as the script has them");

static void add_owner_command(struct pipeline *pipeline, const struct valkey_epoch *epoch,
                              long long lifetime_ms)
{
    struct key_name name = name_of_owner(&epoch->id);
    pipeline_add(pipeline, name.text, "EVAL %s 1 %s %b %lld", script, name.text, &epoch->id,
                 sizeof epoch->id, lifetime_ms);
}

/* `format` is given the mark's name, its count, and a time to live that outlasts the epoch. */
static void add_mark_commands(struct pipeline *pipeline, const struct valkey_epoch *epoch,
                              const char *format)
{
    for (uint16_t node = 0; node < pipeline->shards->node_count; node++) {
        if (epoch->marks[node])
            pipeline_add_for_node(pipeline, node, format,
                                  name_of_mark(&epoch->id, epoch->marks[node]).text, epoch->writes,
                                  2 * epoch->lifetime_ms);
    }
}

/* Tries names until every master has one that falls to it. */
static void place_marks(struct valkey_epoch *epoch, const struct shards *shards)
{
    uint32_t missing = 0;
    for (uint16_t node = 0; node < shards->node_count; node++)
        missing += shards->nodes[node].is_master;
    for (uint32_t number = 1; missing > 0 && number < 64 * SLOTS; number++) {
        uint16_t node = shards_node_of(shards, name_of_mark(&epoch->id, number).text);
        if (!epoch->marks[node]) {
            epoch->marks[node] = number;
            missing--;
        }
    }
}

int valkey_epoch_begin(struct valkey_epoch *epoch, struct shards *shards,
                       const struct address *owner, int64_t lifetime_ns, const struct claim *claim,
                       struct claim *holder, int64_t deadline_ns, struct error *error)
{
    int code = shards_refresh(shards, deadline_ns, error);
    if (code != 0)
        return code;
    *epoch = (struct valkey_epoch){epoch_id_create(owner),
                                   (long long)divide_up((uint64_t)lifetime_ns, MILLISECOND)};
    place_marks(epoch, shards);
    struct pipeline pipeline = {shards};
    struct key_name name = name_of_owner(&epoch->id);
    uint32_t features = CLUSTER_FEATURES;
    size_t owner_bytes = strlen(owner->text) + 1;
    if (claim)
        pipeline_add(&pipeline, name.text, "EVAL %s 1 %s %b%b%b%b %lld", claim_script, name.text,
                     &epoch->id, sizeof epoch->id, owner->text, owner_bytes, &features,
                     sizeof features, claim, sizeof *claim, epoch->lifetime_ms);
    else
        pipeline_add(&pipeline, name.text, "SET %s %b%b%b PX %lld", name.text, &epoch->id,
                     sizeof epoch->id, owner->text, owner_bytes, &features, sizeof features,
                     epoch->lifetime_ms);
    add_mark_commands(&pipeline, epoch, "SET %s %lld PX %lld");
    code = pipeline_run(&pipeline, deadline_ns, error);
    const redisReply *refusal = code == 0 && claim ? pipeline.commands[0].reply : NULL;
    if (refusal && refusal->type == REDIS_REPLY_STRING && refusal->len == sizeof *holder) {
        memcpy(holder, refusal->str, sizeof *holder);
        code = -EADDRINUSE;
    }
    pipeline_free(&pipeline);
    return code;
}

static int check(struct valkey_epoch *epoch, struct shards *shards, long long lifetime_ms,
                 int64_t deadline_ns, struct error *error)
{
    struct pipeline pipeline = {shards};
    long long expected = epoch->writes++;
    add_owner_command(&pipeline, epoch, lifetime_ms);
    add_mark_commands(&pipeline, epoch, "SET %s %lld PX %lld XX GET");
    int code = pipeline_run(&pipeline, deadline_ns, error);
    if (code == 0 && pipeline.commands[0].reply->integer != 1)
        code = FAIL(error, ESTALE, EPOCH_HAS_DIED ", or the server lost it");
    for (uint32_t i = 1; code == 0 && i < pipeline.count; i++) {
        const redisReply *mark = pipeline.commands[i].reply;
        if (mark->type != REDIS_REPLY_STRING || strtoll(mark->str, NULL, 10) != expected)
            code = FAIL(error, ESTALE, "%s has lost entries, as after a flush or a fail-over",
                        shards->nodes[pipeline.commands[i].node].address.text);
    }
    pipeline_free(&pipeline);
    return code;
}

int valkey_epoch_confirm(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                         struct error *error)
{
    return check(epoch, shards, UNCHANGED, deadline_ns, error);
}

int valkey_epoch_renew(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                       struct error *error)
{
    int code = shards_refresh(shards, deadline_ns, error);
    for (uint16_t node = 0; code == 0 && node < shards->node_count; node++) {
        if (shards->nodes[node].is_master != (epoch->marks[node] != 0))
            code = FAIL(error, ESTALE, "the cluster's shards have changed: %s is %s a master",
                        shards->nodes[node].address.text, epoch->marks[node] ? "no longer" : "now");
    }
    return code ? code : check(epoch, shards, epoch->lifetime_ms, deadline_ns, error);
}

int valkey_epoch_end(struct valkey_epoch *epoch, struct shards *shards, int64_t deadline_ns,
                     struct error *error)
{
    struct pipeline pipeline = {shards};
    add_owner_command(&pipeline, epoch, 0);
    add_mark_commands(&pipeline, epoch, "DEL %s");
    int code = pipeline_run(&pipeline, deadline_ns, error);
    pipeline_free(&pipeline);
    return code;
}
