#include "sidecar/ssd/drain.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"
#include "sidecar/ssd/ssd.h"

#define LISTED_PER_STEP 4096
#define SPACES_PER_STEP 16

/* A step for a ring's thread. It may outlast its caller, so whoever lets go last frees it. */
struct ring_call {
    struct event event;
    struct io io;
    struct ssd_ring *ring;
    _Atomic bool is_let_go;

    /* Of a listing. An item's `space` is a place in `spaces`. */
    bool has_begun, has_ended;
    uint32_t count, space_count;
    uint64_t unnamed;
    struct space_description spaces[SPACES_PER_STEP];
    struct item items[LISTED_PER_STEP];
};

/* ---- On a ring's thread ---- */

static void end_call(struct ring_call *call)
{
    if (atomic_exchange(&call->is_let_go, true))
        free(call);
}

/* Its wait counts in whole minutes, so that the records of one save are ranked together. */
static uint32_t date_of(const struct generation_entry *entry)
{
    uint64_t waited_ms = round_down(entry->written_after_ms, MINUTE / MILLISECOND);
    return (uint32_t)(((uint64_t)entry->stamp.saved_ms + waited_ms) / 1000);
}

/* False if the step has no room for its namespace. */
static bool list_entry(struct ring_call *call, const struct generation_entry *entry)
{
    const struct ssd_namespace *space = entry->kind->space;
    const struct ssd_tenant *tenant = space->tenant;
    call->unnamed += !tenant;
    if (!tenant)
        return true;
    uint32_t at = 0;
    while (at < call->space_count && !namespace_id_equal(&call->spaces[at].id, &space->id))
        at++;
    if (at == SPACES_PER_STEP)
        return false;
    if (at == call->space_count) {
        struct space_description *described = &call->spaces[call->space_count++];
        described->id = space->id;
        text_copy(described->tenant, sizeof described->tenant, tenant->name);
        text_copy(described->label, sizeof described->label, space->has_label ? space->label : "");
    }
    call->items[call->count++] = (struct item){
        .key = entry->key,
        .used_at = (uint64_t)entry->stamp.saved_ms,
        .written_s = date_of(entry),
        .pages = entry->kind->pages,
        .space = at,
        .group = (uint8_t)entry->kind->group,
    };
    return true;
}

static void deliver_listing(struct event *event)
{
    struct ring_call *call = CONTAINER_OF(event, struct ring_call, event);
    struct log_entries *log_entries = &call->ring->log_entries;
    struct generation_entry **next = &log_entries->next_to_list;
    call->count = call->space_count = 0;
    if (call->ring->pause != PAUSE_GRANTED) {
        if (!call->has_begun)
            *next = log_entries->entries.first;
        for (unsigned i = 0; i < LISTED_PER_STEP && *next; i++, *next = (*next)->next) {
            if (log_entries_shows(log_entries, *next) && !list_entry(call, *next))
                break;
        }
        call->has_begun = true;
        call->has_ended = !*next;
    }
    end_call(call);
}

static void sync_done(struct io *io)
{
    end_call(CONTAINER_OF(io, struct ring_call, io));
}

static void deliver_sync(struct event *event)
{
    struct ring_call *call = CONTAINER_OF(event, struct ring_call, event);
    call->io = (struct io){.kind = IO_SYNC, .done = sync_done};
    ssd_ring_submit(call->ring, &call->io);
}

/* ---- On the caller's ---- */

static bool is_running(const struct ssd_ring *ring)
{
    return ring->health != HEALTH_UNUSABLE && !ring->is_removed;
}

static int pause_for(const struct ssd_ring *ring, const char *what, int64_t began_ns,
                     const struct ssd_waiter *waiter, struct error *error)
{
    int64_t waited_ns = clock_now_ns() - began_ns;
    if (waited_ns >= waiter->timeout_ns)
        return FAIL(error, ETIMEDOUT, "%s is still being %s after %.0f s; see `ipcctl ssd`",
                    ring->file.path, what, clock_seconds(waited_ns));
    clock_sleep(MIN(MAX(waited_ns / 4, 50 * MICROSECOND), 10 * MILLISECOND));
    return waiter->check_in(waiter->context, error);
}

/* After an error the call is no longer the caller's. */
static int call_ring(struct ring_call *call, void (*deliver)(struct event *), const char *what,
                     int64_t began_ns, const struct ssd_waiter *waiter, struct error *error)
{
    int code;
    call->is_let_go = false;
    event_queue_post(&call->ring->events, &call->event, deliver);
    while ((code = pause_for(call->ring, what, began_ns, waiter, error)) == 0 && !call->is_let_go)
        continue;
    if (code != 0)
        end_call(call);
    return code;
}

bool ssd_is_configured(const struct ssd *ssd)
{
    return ssd->ring_count > 0;
}

int ssd_await_recovery(const struct ssd *ssd, const struct ssd_waiter *waiter, struct error *error)
{
    int64_t began_ns = clock_now_ns();
    int code = 0;
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        const struct ssd_ring *ring = ssd->rings[i];
        while (code == 0 && (ring->health == HEALTH_RECOVERING || ring->is_resizing))
            code = pause_for(ring, "recovered or resized", began_ns, waiter, error);
    }
    return code;
}

static void append_listed(const struct ring_call *call, struct inventory *inventory)
{
    uint32_t places[SPACES_PER_STEP] = {0};
    for (uint32_t at = 0; at < call->space_count; at++) {
        const struct space_description *space = &call->spaces[at];
        places[at] = inventory_find_space(inventory, &space->id, space->tenant, space->label);
    }
    for (uint32_t i = 0; i < call->count; i++) {
        struct item item = call->items[i];
        item.space = places[item.space];
        inventory_append(inventory, item);
    }
}

int ssd_list(const struct ssd *ssd, struct inventory *inventory, uint64_t *unnamed,
             const struct ssd_waiter *waiter, struct error *error)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (!is_running(ssd->rings[i]) || !ssd->rings[i]->is_recovered)
            continue;
        struct ring_call *call = calloc(1, sizeof *call);
        if (!call)
            return FAIL_MEMORY(error);
        call->ring = ssd->rings[i];
        for (int64_t began_ns = clock_now_ns(); !call->has_ended;) {
            int code = call_ring(call, deliver_listing, "listed", began_ns, waiter, error);
            if (code != 0)
                return code;
            append_listed(call, inventory);
            if (call->ring->pause == PAUSE_NONE)
                began_ns = clock_now_ns();
        }
        *unnamed += call->unnamed;
        free(call);
    }
    return 0;
}

/* The blocks of a ring that is down were not counted as written. */
int ssd_sync(const struct ssd *ssd, const struct ssd_waiter *waiter, struct error *error)
{
    for (uint32_t i = 0; i < ssd->ring_count; i++) {
        if (!is_running(ssd->rings[i]) || ssd->rings[i]->health == HEALTH_DOWN)
            continue;
        struct ring_call *call = calloc(1, sizeof *call);
        if (!call)
            return FAIL_MEMORY(error);
        call->ring = ssd->rings[i];
        int code = call_ring(call, deliver_sync, "synced", clock_now_ns(), waiter, error);
        if (code != 0)
            return code;
        code = call->io.error;
        free(call);
        if (code != 0)
            return FAIL(error, code, "cannot sync %s: %s", ssd->rings[i]->file.path,
                        strerror(code));
    }
    return 0;
}
