#include "bench/trace.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <kvring.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/util.h"
#include "bench/lines.h"

#define UTF8_MARK "\xef\xbb\xbf"

struct reading {
    struct writer requests, events, ids;
    uint64_t tokens_per_block, lost;
    uint32_t longest;
};

/* Tools that pass numbers through floating point write 512 as 512.0. */
static bool read_whole_number(const json_t *value, int64_t *number)
{
    double real = json_real_value(value);
    bool whole =
        json_is_real(value) && real > -9e15 && real < 9e15 && real == (double)(int64_t)real;
    *number = whole ? (int64_t)real : json_integer_value(value);
    return whole || json_is_integer(value);
}

static int read_count(const json_t *object, const char *name, uint64_t least, uint64_t most,
                      uint64_t *count, struct error *error)
{
    int64_t number;
    if (!read_whole_number(json_object_get(object, name), &number) || number < 0 ||
        (uint64_t)number < least || (uint64_t)number > most)
        return FAIL(error, EINVAL,
                    "\"%s\" is missing or is not a whole number from %" PRIu64 " to %" PRIu64, name,
                    least, most);
    *count = (uint64_t)number;
    return 0;
}

/* With the first `count` ids of the list `name`. */
static int add_event(struct reading *reading, struct trace_event event, const json_t *object,
                     const char *name, uint64_t count, struct error *error)
{
    const json_t *ids = json_object_get(object, name);
    if (count > KVR_MAX_KEYS)
        return FAIL(error, E2BIG, "%" PRIu64 " blocks are more than the limit of %d", count,
                    KVR_MAX_KEYS);
    event.ids = (struct trace_request){reading->ids.bytes / sizeof(uint64_t), (uint32_t)count};
    for (size_t i = 0; i < count; i++) {
        int64_t id;
        if (!read_whole_number(json_array_get(ids, i), &id))
            return FAIL(error, EINVAL, "%s[%zu] is not a whole number", name, i);
        write_u64(&reading->ids, (uint64_t)id);
    }
    write_bytes(&reading->events, &event, sizeof event);
    if (event.kind == TRAFFIC_LOOKUP) {
        write_bytes(&reading->requests, &event.ids, sizeof event.ids);
        reading->longest = MAX(reading->longest, event.ids.id_count);
    }
    bool failed = reading->ids.failed || reading->events.failed || reading->requests.failed;
    return failed ? FAIL_MEMORY(error) : 0;
}

static int read_request(struct reading *reading, const json_t *object, struct error *error)
{
    const json_t *ids = json_object_get(object, "hash_ids");
    int64_t tokens;
    if (!json_is_object(object))
        return FAIL(error, EINVAL, "it is not an object; write one request a line");
    if (!read_whole_number(json_object_get(object, "input_length"), &tokens) || tokens < 0)
        return FAIL(error, EINVAL, "\"input_length\" is missing or is not a count of tokens");
    if (!json_is_array(ids))
        return FAIL(error, EINVAL, "\"hash_ids\" is missing or is not a list");
    uint64_t count = (uint64_t)tokens / reading->tokens_per_block;
    if (json_array_size(ids) < count || json_array_size(ids) > count + 1)
        return FAIL(error, EINVAL,
                    "%zu hash_ids do not fit %" PRId64 " tokens in blocks of %" PRIu64
                    "; check --tokens-per-block",
                    json_array_size(ids), tokens, reading->tokens_per_block);
    struct trace_event event = {.kind = TRAFFIC_LOOKUP, .saved = (uint32_t)count};
    return add_event(reading, event, object, "hash_ids", count, error);
}

static int read_recorded_event(struct reading *reading, const json_t *object, struct error *error)
{
    bool is_save = json_object_get(object, "saved_ids") != NULL;
    const char *name = is_save ? "saved_ids" : "hash_ids";
    const json_t *ids = json_object_get(object, name);
    struct trace_event event = {
        .kind = is_save                                           ? TRAFFIC_SAVE
                : json_is_true(json_object_get(object, "repeat")) ? TRAFFIC_REPEAT
                                                                  : TRAFFIC_LOOKUP,
        .has_parent = is_save && json_object_get(object, "parent_id"),
    };
    if (!json_is_array(ids))
        return FAIL(error, EINVAL, "\"%s\" is missing or is not a list", name);
    uint64_t hit = 0, parent = 0;
    int code = read_count(object, "namespace", 0, INT64_MAX, &event.space, error);
    if (code == 0)
        code = read_count(object, "block_bytes", 1, MAX_POOL_BYTES, &event.block_bytes, error);
    if (code == 0 && !is_save)
        code = read_count(object, "hit", 0, json_array_size(ids), &hit, error);
    if (code == 0 && event.has_parent)
        code = read_count(object, "parent_id", 0, INT64_MAX, &parent, error);
    if (code == 0 && event.has_parent)
        write_u64(&reading->ids, parent);
    event.saved = (uint32_t)hit; /* the rest has lines of its own, if the engine saved it */
    return code ? code : add_event(reading, event, object, name, json_array_size(ids), error);
}

static int read_recorded(struct reading *reading, const json_t *object, struct error *error)
{
    uint64_t version, lost = 0;
    int code = read_count(object, "kvring", 1, INT32_MAX, &version, error);
    if (code != 0)
        return code;
    if (version != TRACE_VERSION)
        return FAIL(error, EINVAL,
                    "it has version %" PRIu64 " of the format, and this kvring-bench reads %d; "
                    "use that of the sidecar's release",
                    version, TRACE_VERSION);
    if (!json_object_get(object, "lost"))
        return read_recorded_event(reading, object, error);
    code = read_count(object, "lost", 0, INT64_MAX, &lost, error);
    reading->lost = MIN(reading->lost + lost, INT64_MAX);
    return code;
}

static int read_line(void *reading, const char *line, size_t bytes, struct error *error)
{
    if (memchr(line, '\0', bytes))
        return FAIL(error, EINVAL, "it is UTF-16 or binary; save the trace as UTF-8");
    /* On any line, since traces get joined end to end. */
    if (strncmp(line, UTF8_MARK, strlen(UTF8_MARK)) == 0)
        line += strlen(UTF8_MARK);
    if (line[strspn(line, " \t\r\n")] == '\0')
        return 0;
    json_error_t problem;
    json_t *object = json_loads(line, JSON_REJECT_DUPLICATES, &problem);
    if (!object)
        return FAIL(error, EINVAL, "it is not one JSON object: %s", problem.text);
    int code = json_object_get(object, "kvring") ? read_recorded(reading, object, error)
                                                 : read_request(reading, object, error);
    json_decref(object);
    return code;
}

int trace_read(struct trace *trace, const char *path, uint64_t tokens_per_block,
               struct error *error)
{
    struct reading reading = {.tokens_per_block = tokens_per_block};
    int code = lines_read(path, read_line, &reading, error);
    if (code == 0 && reading.longest == 0)
        code = FAIL(error, EINVAL, "%s holds no request with a full block", lines_name(path));
    *trace = (struct trace){
        .requests = (struct trace_request *)reading.requests.data,
        .events = (struct trace_event *)reading.events.data,
        .ids = (uint64_t *)reading.ids.data,
        .request_count = reading.requests.bytes / sizeof *trace->requests,
        .event_count = reading.events.bytes / sizeof *trace->events,
        .id_count = reading.ids.bytes / sizeof *trace->ids,
        .longest = reading.longest,
        .lost = reading.lost,
    };
    if (code != 0)
        trace_free(trace);
    return code;
}

void trace_free(struct trace *trace)
{
    free(trace->requests);
    free(trace->events);
    free(trace->ids);
    *trace = (struct trace){0};
}

void must_read_trace(struct trace *trace, const struct bench_options *options)
{
    struct error error;
    if (!options->trace)
        die("this benchmark needs --trace FILE");
    if (trace_read(trace, options->trace, options->tokens_per_block, &error) != 0)
        die("%s", error.text);
    if (trace->lost)
        fprintf(stderr,
                "kvring-bench: the recording lost %" PRIu64 " of %" PRIu64
                " lookups and saves, so the hit ratios are less exact\n",
                trace->lost, trace->lost + trace->event_count);
}
