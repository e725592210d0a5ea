#include "sidecar/admin/trace.h"

#include <errno.h>

#include "base/json.h"

static json_t *read_journal(struct admin *admin, void *reading)
{
    return journal_read(&admin->server->control.journal, reading) ? json_null() : NULL;
}

static json_t *describe(const struct admin *admin, const struct journal_entry *entry,
                        int64_t calendar_offset_ns)
{
    static const char *const sources[HIT_SOURCES] = {"ram", "ssd", "peer_ram", "peer_ssd"};
    json_t *object = json_object();
    json_put_seconds(object, "time", entry->ended_ns + calendar_offset_ns);
    json_put_count(object, "client", entry->client);
    json_put_text(object, "tenant", admin->server->tenants->all[entry->tenant].name);
    json_put_text(object, "instance", entry->instance);
    json_put_count(object, "id", entry->completion.id);
    json_put_text(object, "op", opcode_name(entry->opcode));
    json_put_count(object, "keys", entry->keys);
    json_put_count(object, "count", entry->completion.count);
    json_put_seconds(object, "total_seconds", entry->ended_ns - entry->began_ns);
    if (entry->copy_began_ns) {
        json_put_seconds(object, "wait_seconds", entry->copy_began_ns - entry->began_ns);
        json_put_count(object, "moved_bytes", entry->bytes);
    }
    for (unsigned source = 0; entry->opcode == OP_LOOKUP && source < HIT_SOURCES; source++)
        json_put_count(object, sources[source], entry->completion.hit_blocks[source]);
    json_put_text(object, "outcome", outcome_name(entry->completion.outcome));
    return object;
}

int trace_report(struct admin *admin, const struct question *question, json_t **result,
                 struct error *error)
{
    struct journal_reading *reading = malloc(sizeof *reading);
    if (!reading)
        return FAIL_MEMORY(error);
    explicit_bzero(reading, sizeof *reading); /* so that this thread takes its page faults */
    reading->viewer = question->viewer;
    reading->after_ns = strtoll(question->argument, NULL, 10);
    int code = admin_task_run(admin, read_journal, reading, result, error);
    if (code == 0) {
        int64_t offset_ns = clock_read_ns(CLOCK_REALTIME) - clock_now_ns();
        json_t *operations = json_array();
        for (uint32_t i = 0; i < reading->count; i++)
            json_array_append_new(operations, describe(admin, &reading->entries[i], offset_ns));
        *result = json_pack("{sIsbso}", "next", (json_int_t)reading->after_ns, "has_gap",
                            reading->has_gap, "operations", operations);
    }
    free(reading);
    return code;
}
