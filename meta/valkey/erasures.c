#include "meta/valkey/erasures.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/util.h"
#include "meta/valkey/layout.h"
#include "meta/valkey/pipeline.h"

#define HASH_TAG "erasures" /* a cluster places a key by what is between its braces */
#define KEY(name) " " KEY_PREFIX "{" HASH_TAG "}:" name
#define EVAL "EVAL %s 4" KEY("list") KEY("ids") KEY("hosts") KEY("state") " %llu %b"
#define ENTRY_BYTES (sizeof(uint64_t) + sizeof(struct directory_erasure))

/*
 * ARGV begins with a place. If a key was evicted, the rest go too, and hosts refill them. The clock
 * is what has gone of the state's very long time to live, since an ACL may forbid TIME. Another run
 * id means a restart or a fail-over.
 */
#define PRELUDE                                                                                    \
    "local list,ids,hosts,state=unpack(KEYS) "                                                     \
    "local left,length=redis.call('PTTL',state),redis.call('LLEN',list) "                          \
    "if left<0 or length~=redis.call('SCARD',ids) then "                                           \
    " redis.call('DEL',unpack(KEYS)) left,length=-1,0 end "                                        \
    "local now=left<0 and 0 or math.max(4e12-left,0) "                                             \
    "local function disturb() "                                                                    \
    " redis.call('HSET',state,'since',now) redis.call('HINCRBY',state,'round',1) end "             \
    "local function since(ms) return math.max(now-ms,0) end "                                      \
    "local function quiet() return since(redis.call('HGET',state,'since')) end "                   \
    "if left<0 then disturb() redis.call('PEXPIRE',state,'4000000000000') end "                    \
    "local info=redis.pcall('INFO','server') "                                                     \
    "local run=type(info)=='string' and info:match('run_id:(%x+)') "                               \
    "if run and run~=redis.call('HGET',state,'run') then "                                         \
    " redis.call('HSET',state,'run',run) disturb() end "                                           \
    "local place=tonumber(ARGV[1]) "                                                               \
    "local lost=place>length or "                                                                  \
    " place>0 and redis.call('LINDEX',list,place-1-length):sub(1,8)~=ARGV[2] "                     \
    "if lost then disturb() end "

/* Gives nothing if the place is lost. Else: quiet time, was caught up, length, entries. */
static const char check_in_script[] =
    PRELUDE "if lost then return {} end "
            "local name,report,caught_up,refilling,gone,mark,erasures,size,most=unpack(ARGV,3) "
            "if refilling=='1' then disturb() end "
            "for at=1,#erasures,size do "
            " if redis.call('SADD',ids,erasures:sub(at,at+15))==1 then "
            "  length=redis.call('RPUSH',list,mark..erasures:sub(at,at+size-1)) end end "
            "local round=redis.call('HGET',state,'round') "
            "local its_round=caught_up=='1' and round or "
            " (redis.call('HGET',hosts,name) or ''):match('^%d+ (%d+) ') or '0' "
            "if gone=='1' then redis.call('HDEL',hosts,name) "
            "else redis.call('HSET',hosts,name,now..' '..its_round..' '..report) end "
            "return {quiet(),its_round==round and 1 or 0,length, "
            " place<length and redis.call('LRANGE',list,place,place+most-1) or {}}";

/* Answers as a scan does. Its list is empty if the place is lost. Else: quiet time, then pairs. */
static const char list_script[] =
    PRELUDE "if lost then return {'0',{}} end "
            "local scan,rows=redis.call('HSCAN',hosts,ARGV[3],'COUNT',128),{quiet()} "
            "for i=1,#scan[2],2 do "
            " local heard,report=scan[2][i+1]:match('^(%d+) %d+ (.*)') "
            " if not heard or since(heard)>tonumber(ARGV[4]) then "
            "  redis.call('HDEL',hosts,scan[2][i]) "
            " else rows[#rows+1]=since(heard) rows[#rows+1]=report end end "
            "return {scan[1],rows}";

static bool is_count(const redisReply *reply)
{
    return reply->type == REDIS_REPLY_INTEGER && reply->integer >= 0;
}

/* False if it is malformed. */
static bool read_news(const redisReply *reply, struct list_place from, struct list_news *news)
{
    if (reply->type != REDIS_REPLY_ARRAY)
        return false;
    *news = (struct list_news){.state.is_lost = reply->elements == 0, .place = from};
    if (reply->elements != 4)
        return news->state.is_lost;
    const redisReply *entries = reply->element[3];
    if (!is_count(reply->element[0]) || !is_count(reply->element[2]) ||
        entries->type != REDIS_REPLY_ARRAY || entries->elements > DIRECTORY_ERASURES)
        return false;
    for (; news->count < entries->elements; news->count++, news->place.count++) {
        const redisReply *entry = entries->element[news->count];
        if (entry->type != REDIS_REPLY_STRING || entry->len != ENTRY_BYTES)
            return false;
        struct reader bytes = {entry->str, entry->len};
        news->place.mark = read_u64(&bytes);
        read_bytes(&bytes, &news->erasures[news->count], sizeof *news->erasures);
    }
    news->state.quiet_ms = (uint64_t)reply->element[0]->integer;
    news->was_caught_up = reply->element[1]->integer == 1;
    news->has_more = news->place.count < (uint64_t)reply->element[2]->integer;
    return true;
}

static int refuse(const struct pipeline *pipeline, const char *what, struct error *error)
{
    return FAIL(error, EPROTO, "%s sent a malformed list of %s",
                pipeline->shards->nodes[pipeline->commands->node].address.text, what);
}

int valkey_check_in(struct shards *shards, const struct check_in *check_in, struct list_news *news,
                    int64_t deadline_ns, struct error *error)
{
    struct writer report = {0};
    host_report_write(&report, &check_in->report);
    uint32_t flags = check_in->report.flags;
    uint64_t mark;
    randombytes_buf(&mark, sizeof mark);
    struct pipeline pipeline = {shards, .failed = report.failed};
    pipeline_add(&pipeline, HASH_TAG, EVAL " %s %b %d %d %d %b %b %d %d", check_in_script,
                 (unsigned long long)check_in->place.count, &check_in->place.mark, sizeof mark,
                 check_in->report.name.text, report.data, report.bytes,
                 !!(flags & HOST_IS_CAUGHT_UP), !!(flags & HOST_IS_REFILLING),
                 !!(flags & HOST_IS_GONE), &mark, sizeof mark, check_in->erasures,
                 check_in->count * sizeof *check_in->erasures, (int)sizeof *check_in->erasures,
                 DIRECTORY_ERASURES);
    free(report.data);
    int code = pipeline_run(&pipeline, deadline_ns, error);
    if (code == 0 && !read_news(pipeline.commands->reply, check_in->place, news))
        code = refuse(&pipeline, "erasures", error);
    pipeline_free(&pipeline);
    return code;
}

/* False if they are malformed. */
static bool read_reports(const redisReply *rows, struct list_state *state, struct writer *reports)
{
    state->is_lost |= rows->elements == 0;
    if (rows->elements % 2 == 0 || !is_count(rows->element[0]))
        return rows->elements == 0;
    state->quiet_ms = MIN(state->quiet_ms, (uint64_t)rows->element[0]->integer);
    for (size_t i = 1; i < rows->elements; i += 2) {
        if (!is_count(rows->element[i]) || rows->element[i + 1]->type != REDIS_REPLY_STRING)
            return false;
        /* A later release may append to a report. */
        struct reader bytes = {rows->element[i + 1]->str, rows->element[i + 1]->len};
        struct host_report report;
        host_report_read(&bytes, &report);
        if (bytes.failed)
            return false;
        report.silent_ms = (uint64_t)rows->element[i]->integer;
        write_bytes(reports, &report, sizeof report);
    }
    return true;
}

int valkey_list_reports(struct shards *shards, struct list_place place, struct list_state *state,
                        struct writer *reports, int64_t deadline_ns, struct error *error)
{
    struct scan_cursor cursor = {"0"};
    int code;
    do {
        struct pipeline scan = {shards};
        const redisReply *rows;
        pipeline_add(&scan, HASH_TAG, EVAL " %s %lld", list_script, (unsigned long long)place.count,
                     &place.mark, sizeof place.mark, cursor.text, (long long)FORGET_HOST_MS);
        if ((code = pipeline_run(&scan, deadline_ns, error)) == 0 &&
            (code = pipeline_read_scan(&scan, 0, &cursor, &rows, error)) == 0 &&
            !read_reports(rows, state, reports))
            code = refuse(&scan, "reports", error);
        pipeline_free(&scan);
    } while (code == 0 && strcmp(cursor.text, "0") != 0);
    return code;
}
