/* A client's submission ring and arena, as the sidecar reads them and the store serves them. */
#include <errno.h>

#include "shmipc/ring.h"
#include "shmipc/subscription.h"
#include "sidecar/server/arguments.h"
#include "tests/fuzz/fuzz.h"

#define CELLS 10

static struct channel channel;

/* A search has no era, so a bit of that stands for a claim word that says "cancelled". */
static bool serve(struct store *store, struct member *member, const struct submission *entry)
{
    if (entry->opcode == OP_RELEASE)
        store_release(store, member, entry->lease);
    if (entry->opcode == OP_RETIRE)
        store_retire(store, member);
    if (!opcode_searches(entry->opcode) && entry->opcode != OP_SAVE && entry->opcode != OP_LOAD)
        return entry->opcode == OP_RELEASE || entry->opcode == OP_RETIRE;
    struct arguments arguments = {0};
    struct request request = {
        member,
        .is_ram_only = entry->flags & opcode_flags(entry->opcode) & SUBMIT_RAM_ONLY,
        .is_cancelled = opcode_searches(entry->opcode) && entry->era & 1,
    };
    struct error error;
    int code = arguments_check(entry, fuzz_worker(), &error);
    for (bool more = code == 0; more; more = code == -EAGAIN)
        code = arguments_read(&arguments, entry, fuzz_worker(), &channel, &request, &(int){100},
                              &error);
    if (code == 0)
        fuzz_run(store, fuzz_worker(), entry->opcode, &request);
    arguments_free(&arguments);
    return code == 0 && request.outcome == OUTCOME_DONE && request.count > 0;
}

/* A subscriber's reader must take whatever a sidecar sends. */
static void read_as_events(struct reader input)
{
    struct block_event event;
    for (const char *annex; block_event_read(&input, &event, &annex);)
        MUST(event.kind < EVENT_KINDS && annex + event.annex_bytes == input.at);
}

/* What a subscription would ask of every block that the entries have left. */
static void list_and_sight(struct store *store, const struct watcher *watcher)
{
    static unsigned char annex[MAX_ANNEX_BYTES];
    struct sighting sighting;
    for (uint32_t slot = 0, count = 0, has_more = true; has_more; count = 0) {
        has_more = store_list_watched(store, watcher, &slot, &sighting, &count, 1);
        sighting.annex = annex;
        store_sight(store, watcher, &sighting, count);
        MUST(count == 0 || (sighting.annex_bytes > 0) == (sighting.annexed_tiers == IN_RAM));
    }
    MUST(store_stats(store).damaged_annexes == 0);
}

bool fuzz_try(struct reader input)
{
    read_as_events(input);
    read_bytes(&input, channel.submissions.cells, CELLS * sizeof(struct ipc_ring_cell));
    size_t arena_bytes = input.left;
    read_bytes(&input, channel.arena, arena_bytes);
    struct store *store = fuzz_store_open(NULL);
    struct member *member = fuzz_join(store, fuzz_worker());
    struct ipc_ring_end end = {&channel.submissions};
    struct block_ref marks[4];
    struct watcher watcher = {*store_view_member(member).instance.namespace_id,
                              .marks = {marks, COUNT_OF(marks)}};
    store_watch(store, &watcher);
    unsigned served = 0;
    for (struct submission entry; ipc_ring_pop(&end, &entry, sizeof entry) == IPC_RING_ENTRY;)
        served += serve(store, member, &entry);
    list_and_sight(store, &watcher);
    store_unwatch(store, &watcher);
    store_leave(store, member);
    fuzz_store_close(store);
    memset(channel.arena, 0, arena_bytes);
    return served == CELLS;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    const struct ipc_ring_cell cells[CELLS] = {
        {1, {{1, OP_SAVE, .key_bytes = 8, .count = 2, .args_bytes = 28}}},
        {2, {{2, OP_LOOKUP, .key_bytes = 8, .count = 2, .args_offset = 12, .args_bytes = 16}}},
        {3, {{3, OP_LOAD, .count = 2, .args_bytes = 12, .lease = 1}}},
        {4, {{4, OP_RELEASE, .lease = 1}}},
        {5, {{5, OP_PROBE, .key_bytes = 8, .count = 2, .args_offset = 12, .args_bytes = 16}}},
        {6, {{6, OP_PREFETCH, .key_bytes = 8, .count = 2, .args_offset = 12, .args_bytes = 16}}},
        {7, {{7, OP_LOOKUP, SUBMIT_RAM_ONLY, 8, .count = 2, .args_offset = 12, .args_bytes = 16}}},
        {8,
         {{8, OP_HINT, .key_bytes = 8, .count = 2, .hints = HINT_FLAG_KEEP | HINT_FLAG_ROLLING,
           .args_offset = 12, .args_bytes = 16, .keep_ns = 1}}},
        {9, {{9, OP_RETIRE}}},
        {10, {{10, OP_SAVE, SUBMIT_ANNEXES, 8, .count = 2, .args_offset = 32, .args_bytes = 45}}},
    };
    write_bytes(out, cells, sizeof cells);
    write_bytes(out, (uint32_t[]){0, 1, 0}, 12);
    write_text(out, "first...second..");
    write_bytes(out, "pad", 3);
    write_bytes(out, (uint32_t[]){0, 1, 0, 3, 6}, 20);
    write_text(out, "first...third...onethree.");
    return number == 0;
}
