#include "sidecar/admin/trace.h"

#include <errno.h>

#include "base/json.h"

struct read_task {
    struct journal_reading reading;
    bool had_memory;
};

static void read_journal(struct admin *admin, void *argument)
{
    struct read_task *task = argument;
    task->had_memory = journal_read(&admin->server->control.journal, &task->reading);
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
    struct read_task *task = malloc(sizeof *task);
    if (!task)
        return FAIL_MEMORY(error);
    explicit_bzero(task, sizeof *task); /* so that this thread takes its page faults */
    struct journal_reading *reading = &task->reading;
    reading->viewer = question->viewer;
    reading->after_ns = strtoll(question->argument, NULL, 10);
    int code = admin_task_run(admin, read_journal, task, error);
    if (code == 0 && !task->had_memory)
        code = FAIL_MEMORY(error);
    if (code == 0) {
        int64_t offset_ns = clock_read_ns(CLOCK_REALTIME) - clock_now_ns();
        json_t *operations = json_array();
        for (uint32_t i = 0; i < reading->count; i++)
            json_array_append_new(operations, describe(admin, &reading->entries[i], offset_ns));
        *result = json_pack("{sIsbso}", "next", (json_int_t)reading->after_ns, "has_gap",
                            reading->has_gap, "operations", operations);
    }
    free(task);
    return code;
}
