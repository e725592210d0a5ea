#include "shmipc/ipcctl/decode.h"

#include "base/json.h"
#include "shmipc/claim.h"
#include "shmipc/doorbell.h"

/* The rings at one moment, with the newest id answered in each slot. */
struct snapshot {
    uint64_t submitted, taken, completed, reaped;
    uint64_t answered[IPC_RING_SLOTS];
};

static void take_snapshot(struct snapshot *snapshot, const struct channel *channel)
{
    /* In the order that keeps a later step from seeming ahead of an earlier one. */
    *snapshot = (struct snapshot){.reaped = channel->completions.head};
    snapshot->completed = channel->completions.tail;
    snapshot->taken = channel->submissions.head;
    snapshot->submitted = channel->submissions.tail;
    for (uint32_t i = 0; i < IPC_RING_SLOTS; i++) {
        uint64_t id = channel->completions.cells[i].completion.id;
        snapshot->answered[id % IPC_RING_SLOTS] = MAX(snapshot->answered[id % IPC_RING_SLOTS], id);
    }
}

static uint64_t distance(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

static bool is_answered(const struct snapshot *snapshot, const struct submission *entry)
{
    return snapshot->completed >= snapshot->submitted ||
           snapshot->answered[entry->id % IPC_RING_SLOTS] >= entry->id;
}

static int64_t age_ns(const struct submission *entry)
{
    return (int64_t)distance((uint64_t)entry->submitted_ns, (uint64_t)clock_now_ns());
}

static json_t *start_row(struct decoding *decoding, const struct channel *channel)
{
    char instance[sizeof channel->label.instance];
    text_copy(instance, sizeof instance, channel->label.instance);
    json_t *row = json_object();
    json_put_count(row, "client", channel->label.client);
    json_put_text(row, "instance", instance);
    json_array_append_new(decoding->rows, row);
    return row;
}

static bool is_wanted(const struct decoding *decoding, const struct channel *channel)
{
    return decoding->client == 0 || decoding->client == channel->label.client;
}

void decode_rings(void *context, const struct channel *channel)
{
    if (!is_wanted(context, channel))
        return;
    struct snapshot now;
    take_snapshot(&now, channel);
    int64_t oldest_ns = -1;
    for (uint64_t at = distance(IPC_RING_SLOTS, now.submitted); at < now.submitted; at++) {
        struct submission entry = channel->submissions.cells[at % IPC_RING_SLOTS].submission;
        if (oldest_ns < 0 && !is_answered(&now, &entry))
            oldest_ns = age_ns(&entry);
    }
    json_t *row = start_row(context, channel);
    json_put_count(row, "sq_head", now.taken);
    json_put_count(row, "sq_tail", now.submitted);
    json_put_count(row, "sq_depth", distance(now.taken, now.submitted));
    json_put_count(row, "running", distance(now.completed, now.taken));
    json_put_count(row, "cq_head", now.reaped);
    json_put_count(row, "cq_tail", now.completed);
    json_put_count(row, "cq_depth", distance(now.reaped, now.completed));
    json_object_set_new(row, "sidecar_sleeps", json_boolean(channel->sidecar_sleeps));
    json_object_set_new(row, "client_sleeps", json_boolean(channel->client_sleeps & DOORBELL_ANY));
    json_object_set_new(row, "oldest_seconds",
                        oldest_ns < 0 ? json_null() : json_real(clock_seconds(oldest_ns)));
}

static const char *unanswered_state(const struct channel *channel, uint64_t id, bool taken)
{
    enum claim_state claim = claim_read((struct channel *)channel, id);
    if (claim == CLAIM_CANCELLED)
        return "cancelled";
    if (claim == CLAIM_STARTED)
        return "copying";
    return taken ? "taken" : "queued";
}

void decode_entries(void *context, const struct channel *channel)
{
    struct decoding *decoding = context;
    if (!is_wanted(decoding, channel))
        return;
    struct snapshot now;
    take_snapshot(&now, channel);
    for (uint64_t at = distance(IPC_RING_SLOTS, now.submitted); at < now.submitted; at++) {
        struct submission entry = channel->submissions.cells[at % IPC_RING_SLOTS].submission;
        bool answered = is_answered(&now, &entry);
        if (answered && now.submitted - at > decoding->last)
            continue;
        json_t *row = start_row(decoding, channel);
        json_put_count(row, "position", at);
        json_put_count(row, "id", entry.id);
        json_put_text(row, "op", opcode_name(entry.opcode));
        json_put_count(row, "keys", entry.count);
        json_put_count(row, "argument_bytes", entry.args_bytes);
        json_put_seconds(row, "age_seconds", age_ns(&entry));
        json_put_text(row, "state",
                      answered ? "answered" : unanswered_state(channel, entry.id, at < now.taken));
        if (entry.opcode == OP_HINT)
            entry.lease = 0; /* its place holds a time */
        struct completion completion = {0};
        for (uint32_t i = 0; answered && i < IPC_RING_SLOTS && completion.id != entry.id; i++)
            completion = channel->completions.cells[(at + i) % IPC_RING_SLOTS].completion;
        if (answered && completion.id == entry.id) {
            json_put_count(row, "count", completion.count);
            json_put_text(row, "outcome", outcome_name(completion.outcome));
            entry.lease = completion.lease ? completion.lease : entry.lease;
        }
        json_object_set_new(row, "lease",
                            entry.lease ? json_integer((json_int_t)entry.lease) : json_null());
    }
}
