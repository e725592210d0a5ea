#include "sidecar/peer/publisher.h"

#include <errno.h>
#include <sys/eventfd.h>

#include "base/log.h"
#include "base/thread.h"
#include "sidecar/peer/back_off.h"
#include "sidecar/peer/identity.h"
#include "sidecar/peer/membership_state.h"
#include "sidecar/peer/store_call.h"

#define HEARTBEATS_PER_LIFETIME 5
#define LONGEST_BEAT_NS SECOND /* so that no proxy forgets the connection, and a move is seen */
#define LONGEST_CALL_NS (4 * SECOND)
#define FAREWELL_NS (500 * MILLISECOND)
#define REFILL_NS_PER_KEY (5 * MICROSECOND)
#define MIN_REFILL_PAUSE_NS MILLISECOND

/* ---- On the control thread ---- */

static struct block_name name_of(const struct directory_update *update)
{
    return (struct block_name){&update->id, update->group, update->key};
}

static void read_tiers(void *argument)
{
    struct publisher *publisher = argument;
    for (uint32_t i = 0; i < publisher->batch_count; i++) {
        struct block_name name = name_of(&publisher->batch[i]);
        publisher->batch[i].tiers = store_tiers_of(publisher->membership->store, &name);
    }
}

static void take_hints(void *argument)
{
    struct publisher *publisher = argument;
    for (uint32_t i = 0; i < publisher->batch_count; i++) {
        struct block_name name = name_of(&publisher->batch[i]);
        if (publisher->batch[i].reclaimable)
            store_hint_reclaimable(publisher->membership->store, &name);
    }
}

static void announce_some(void *argument)
{
    struct publisher *publisher = argument;
    publisher->has_more = store_announce(publisher->membership->store, publisher->from_start);
    publisher->from_start = false;
}

/* ---- On its own ---- */

/* While the control thread is stuck, so is this one: the epoch dies, and peers stay away. */
static void ask_store(struct publisher *publisher, void (*function)(void *publisher))
{
    call_on_store_thread(publisher->membership->store_events, function, publisher);
}

static int64_t call_deadline(const struct publisher *publisher)
{
    int64_t lifetime_ns = (int64_t)publisher->membership->flags->epoch_timeout_ns;
    return clock_now_ns() + MIN(lifetime_ns, LONGEST_CALL_NS);
}

static int publish_some(struct publisher *publisher, struct error *error)
{
    uint32_t count = dirty_take(&publisher->dirty, publisher->batch, PUBLISHED_AT_ONCE);
    publisher->batch_count = count;
    if (count > 0) {
        ask_store(publisher, read_tiers);
        int code = directory_publish(publisher->connection.directory, publisher->batch, count,
                                     call_deadline(publisher), error);
        if (code != 0)
            return code;
    }
    bool hinted = false;
    for (uint32_t i = 0; i < count; i++)
        hinted |= publisher->batch[i].reclaimable;
    /* In a refill, the order of arrival says nothing of who made a block and who fetched it. */
    if (hinted && !publisher->refilling)
        ask_store(publisher, take_hints);
    publisher->updates += count;
    publisher->settled = publisher->dirty.taken;
    return 0;
}

/* Returns when to go on. A step waits until the last has been sent, and then for its pace. */
static int64_t refill_some(struct publisher *publisher, int64_t due_ns, uint64_t *marks_before)
{
    int64_t now_ns = clock_now_ns();
    if (!publisher->refilling || now_ns < due_ns ||
        dirty_count(&publisher->dirty) >= PUBLISHED_AT_ONCE)
        return publisher->refilling ? due_ns : NEVER;
    if (!publisher->has_more) {
        publisher->refilling = dirty_count(&publisher->dirty) > 0;
        return now_ns;
    }
    ask_store(publisher, announce_some);
    uint64_t marked = publisher->dirty.marked;
    int64_t keys = (int64_t)MIN(marked - *marks_before, UINT64_C(2) * ANNOUNCED_PER_STEP);
    *marks_before = marked;
    return now_ns + MAX(keys * REFILL_NS_PER_KEY, MIN_REFILL_PAUSE_NS);
}

static void sleep_until(struct publisher *publisher, int64_t wake_ns)
{
    struct event_queue *events = &publisher->events;
    doorbell_sidecar_sleeps(&events->reader_sleeps, true);
    event_queue_wait(events, NULL, 0, dirty_count(&publisher->dirty) > 0 ? 0 : wake_ns);
}

/* A host that was refused yields to the holder for good, so that one's restart costs it nothing. */
static int claim_address(struct publisher *publisher, struct error *error)
{
    struct membership *membership = publisher->membership;
    struct address self = membership_address(membership);
    struct claim holder;
    int code = directory_claim_epoch(publisher->connection.directory, &self,
                                     (int64_t)membership->flags->epoch_timeout_ns,
                                     &publisher->claim, &holder, call_deadline(publisher), error);
    if (code == -EADDRINUSE)
        memcpy(publisher->claim.yields_to, holder.ids, sizeof holder.ids);
    if (code == 0 || code == -EADDRINUSE)
        membership_note_conflict(membership, code ? error : NULL);
    return code;
}

static int begin_epoch(struct publisher *publisher, struct error *error)
{
    struct membership *membership = publisher->membership;
    int code = directory_connection_open(&publisher->connection, membership,
                                         call_deadline(publisher), error);
    if (code != 0 || (code = claim_address(publisher, error)) != 0)
        return code;
    /* The refill covers whatever was marked until now. */
    publisher->refilling = publisher->from_start = publisher->has_more = true;
    publisher->dirty.has_gap = false;
    for (uint64_t end = publisher->dirty.marked; publisher->dirty.taken < end;)
        dirty_take(&publisher->dirty, publisher->batch, PUBLISHED_AT_ONCE);
    publisher->down = false;
    membership_note_directory(membership, NULL);
    if (publisher->epochs++ == 0)
        log_info("this host is %s in the directory %s", membership_address(membership).text,
                 membership->location.shown);
    return 0;
}

/* Returns 0 when the sidecar stops, marks were lost, or the directory has moved. */
static int keep_epoch(struct publisher *publisher, struct error *error)
{
    struct membership *membership = publisher->membership;
    int64_t beat_ns = MIN((int64_t)membership->flags->epoch_timeout_ns / HEARTBEATS_PER_LIFETIME,
                          LONGEST_BEAT_NS);
    int64_t heartbeat_due_ns = clock_now_ns() + beat_ns;
    int64_t refill_due_ns = 0;
    uint64_t marks_before = publisher->dirty.marked;
    int code = 0;
    while (code == 0 && !membership->stopping && !publisher->dirty.has_gap &&
           !directory_connection_is_outdated(&publisher->connection)) {
        if (clock_now_ns() >= heartbeat_due_ns) {
            heartbeat_due_ns = clock_now_ns() + beat_ns;
            code = directory_heartbeat(publisher->connection.directory, call_deadline(publisher),
                                       error);
            if (code == 0 && !publisher->refilling)
                publisher->pause_ns = 0;
        }
        if (code != 0 || (code = publish_some(publisher, error)) != 0)
            break;
        refill_due_ns = refill_some(publisher, refill_due_ns, &marks_before);
        sleep_until(publisher, MIN(heartbeat_due_ns, refill_due_ns));
    }
    return code;
}

/* Marks do not wake it here, as there is nowhere to send them. */
static void pause_between_epochs(struct publisher *publisher)
{
    int64_t until_ns = clock_now_ns() + back_off(&publisher->pause_ns);
    while (!publisher->membership->stopping && clock_now_ns() < until_ns &&
           !directory_connection_is_outdated(&publisher->connection))
        clock_sleep(10 * MILLISECOND);
}

static void *run(void *argument)
{
    struct publisher *publisher = argument;
    struct membership *membership = publisher->membership;
    while (!membership->stopping) {
        struct error error;
        int code = begin_epoch(publisher, &error);
        if (code == 0)
            code = keep_epoch(publisher, &error);
        if (code != 0) {
            publisher->down = true;
            if (code != -ECANCELED)
                membership_note_directory(membership, code == -EADDRINUSE ? NULL : &error);
        } else if (membership->stopping || !publisher->dirty.has_gap) {
            publisher->refilling = true;
            directory_end_epoch(publisher->connection.directory, clock_now_ns() + FAREWELL_NS,
                                &error);
        } else {
            log_warning("blocks changed faster than the directory could be told; refilling it");
        }
        directory_connection_close(&publisher->connection);
        pause_between_epochs(publisher);
    }
    return NULL;
}

/* ---- On the main thread ---- */

int publisher_open(struct publisher *publisher, struct membership *membership, struct error *error)
{
    publisher->membership = membership;
    publisher->refilling = membership->flags->listen != NULL;
    int code = event_queue_open(&publisher->events, error);
    if (code != 0 || !membership->flags->listen)
        return code;
    if (!dirty_init(&publisher->dirty))
        return FAIL_MEMORY(error);
    dirty_prefault(&publisher->dirty);
    return 0;
}

int publisher_start(struct publisher *publisher, struct error *error)
{
    const struct membership *membership = publisher->membership;
    publisher->claim = identity_make_claim(&membership->bound, membership->eraser->log.path);
    int code = thread_start(&publisher->thread, "publisher", run, publisher, error);
    publisher->running = code == 0;
    return code;
}

bool publisher_stop(struct publisher *publisher, int64_t deadline_ns)
{
    if (!publisher->running)
        return true;
    eventfd_write(publisher->events.event_fd, 1);
    return thread_join_within(publisher->thread, MAX(deadline_ns - clock_now_ns(), SECOND));
}

void publisher_close(struct publisher *publisher)
{
    event_queue_close(&publisher->events);
    dirty_free(&publisher->dirty);
}
