/*
 * Fetches between hosts, in the real frames. Reads are one-sided, as by RDMA: they go on when the
 * owner's pin has expired or its process has died, and then bring whatever lies there.
 */
#include <stdlib.h>

#include "sidecar/peer/core/core.h"
#include "tests/sim/sim.h"

#define FRAME_HEADER_BYTES 8

struct fetch {
    struct sim_event event;
    struct read_batch *batch;
    const struct host *owner;
    struct served_read *served; /* NULL once the owner has let go */
    int64_t asked_ms;
    uint32_t granted, read;
    uint32_t their_pages[POOL_PAGES];
    uint32_t pages_read;
    bool is_released, is_confirmed;
};

struct served_read {
    struct sim_event event;
    struct fetch *fetch; /* NULL once the requester has let go */
    enum {
        ON_ITS_WAY,
        WITH_THE_STORE,
        READY,
        GRANTED,
        ENDED
    } state;
    int64_t asked_ms;
    struct remote_read read;
};

static struct reader body_of(const struct wire *wire)
{
    return (struct reader){wire->out.data + FRAME_HEADER_BYTES,
                           wire->out.bytes - FRAME_HEADER_BYTES};
}

/* ---- The owner ---- */

static void hang_up(struct served_read *served)
{
    if (served->fetch) {
        served->fetch->served = NULL;
        event_hasten(&served->fetch->event,
                     served->state == GRANTED && !served->fetch->is_released ? NEVER : soon());
    }
    served->fetch = NULL;
}

static void free_served(struct served_read *served)
{
    for (uint32_t g = 0; g < GROUPS; g++)
        free(served->read.segments[g]);
    event_remove(&served->event);
    free(served);
}

static void grant(struct served_read *served)
{
    struct fetch *fetch = served->fetch;
    const struct transfer *transfer = &served->read.batch.transfer;
    struct wire wire = {.fd = -1, .agreement.features = CLUSTER_FEATURES};
    struct pin pin = {0};
    struct error error;
    protocol_write_grant(&wire, pin, &served->read.batch, served->asked_ms);
    struct reader body = body_of(&wire);
    read_bytes(&body, &pin, sizeof pin);
    int granted =
        protocol_read_grant(&body, CLUSTER_FEATURES, fetch->batch, fetch->asked_ms, &error);
    PROMISE(2, granted >= 0, "a sound grant was refused: %s", error.text);
    wire_close(&wire, NULL);
    fetch->granted = (uint32_t)granted;
    uint32_t *page = fetch->their_pages;
    for (const struct extent *extent = transfer->extents;
         extent < transfer->extents + transfer->extent_count; extent++) {
        for (uint32_t i = 0; i < extent->count && page < fetch->their_pages + POOL_PAGES; i++)
            *page++ = extent->page + i;
    }
    served->state = GRANTED;
    event_schedule(&fetch->event, soon_unless_stalled());
    event_schedule(&served->event, world.now_ns + TIMEOUT_NS);
}

static void end_read(struct served_read *served)
{
    struct host *host = served->event.host;
    const struct transfer *transfer = &served->read.batch.transfer;
    if (served->fetch && served->state == GRANTED) {
        served->fetch->is_confirmed = served->fetch->is_released && !host->is_dying;
        counts.lost_pins += !served->fetch->is_confirmed;
    }
    hang_up(served);
    served->state = ENDED;
    promises_hold_pages(host, transfer->extents, transfer->extent_count, -1);
    store_end_remote_read(host->store, &served->read);
}

static void advance_served(struct sim_event *event)
{
    struct served_read *served = CONTAINER_OF(event, struct served_read, event);
    struct host *host = event->host;
    bool is_cut =
        !served->fetch || !host->store || host->is_dying || strikes(world.odds.lost_message);
    if (served->state == ON_ITS_WAY && is_cut) {
        hang_up(served);
        free_served(served);
    } else if (served->state == ON_ITS_WAY) {
        served->state = WITH_THE_STORE;
        served->asked_ms = host_date_ms(host);
        store_begin_remote_read(host->store, &served->read);
    } else if (served->state == READY && !is_cut) {
        grant(served);
    } else {
        end_read(served);
    }
}

static void answered(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    struct served_read *served = CONTAINER_OF(read, struct served_read, read);
    const struct transfer *transfer = &read->batch.transfer;
    PROMISE(4, served->state == WITH_THE_STORE, "a remote read was answered twice");
    served->state = READY;
    promises_hold_pages(served->event.host, transfer->extents, transfer->extent_count, 1);
    event_schedule(&served->event, soon_unless_stalled());
}

static void released(struct cluster_hooks *hooks, struct remote_read *read)
{
    (void)hooks;
    struct served_read *served = CONTAINER_OF(read, struct served_read, read);
    PROMISE(3, served->state == ENDED, "a remote read was freed before its end");
    free_served(served);
}

/* ---- The requester ---- */

static void read_block(struct fetch *fetch)
{
    const struct transfer *transfer = &fetch->batch->transfer;
    const struct transfer_block *block = &transfer->blocks[fetch->read++];
    for (uint32_t i = 0; i < block->extent_count; i++) {
        struct extent extent = transfer->extents[block->first_extent + i];
        for (uint32_t page = extent.page; page < extent.page + extent.count; page++)
            memcpy(fetch->event.host->pool + page * PAGE_BYTES,
                   fetch->owner->pool + fetch->their_pages[fetch->pages_read++] * PAGE_BYTES,
                   PAGE_BYTES);
    }
}

static void end_fetch(struct fetch *fetch)
{
    struct host *host = fetch->event.host;
    struct read_batch *batch = fetch->batch;
    if (fetch->served)
        fetch->served->fetch = NULL;
    batch->delivered = fetch->is_confirmed && !host->is_dying ? fetch->granted : 0;
    promises_hold_pages(host, batch->transfer.extents, batch->transfer.extent_count, -1);
    source_deliver_leading(batch, batch->delivered);
    event_remove(&fetch->event);
    free(fetch);
}

static void advance_fetch(struct sim_event *event)
{
    struct fetch *fetch = CONTAINER_OF(event, struct fetch, event);
    bool is_cut = event->host->is_dying || (fetch->batch->is_cancelled && !fetch->read) ||
                  strikes(world.odds.lost_message);
    if (!is_cut && fetch->read < fetch->granted) {
        read_block(fetch);
        event_schedule(event, soon_unless_stalled());
    } else if (!is_cut && fetch->served && fetch->served->state == GRANTED && !fetch->is_released) {
        fetch->is_released = true;
        event_hasten(&fetch->served->event, soon_unless_stalled());
        event_schedule(event, world.now_ns + LONGEST_STALL_NS);
    } else {
        end_fetch(fetch);
    }
}

static void submit_fetch(struct source *source, struct read_batch *batch)
{
    struct host *host = CONTAINER_OF(source, struct host, cluster);
    struct host *owner = &hosts[batch->holder - host->peers];
    batches_check(host, batch);
    if (strikes(world.odds.lost_message)) {
        source_deliver_leading(batch, 0);
        return;
    }
    struct fetch *fetch = must_calloc(sizeof *fetch);
    struct served_read *served = must_calloc(sizeof *served);
    *fetch = (struct fetch){
        .batch = batch, .owner = owner, .served = served, .asked_ms = host_date_ms(host)};
    served->read.keeps_stamps = true;
    served->fetch = fetch;

    struct wire wire = {.fd = -1};
    struct error error;
    uint64_t ask;
    int64_t timeout_ns;
    protocol_write_ask(&wire, 0, batch, ANY_TIER, MAX(batch->deadline_ns - world.now_ns, 0));
    struct reader body = body_of(&wire);
    PROMISE(2, protocol_read_ask(&body, &ask, &served->read, &timeout_ns, &error) == 0,
            "a sound ask was refused: %s", error.text);
    wire_close(&wire, NULL);
    served->read.batch.deadline_ns = world.now_ns + timeout_ns;

    promises_hold_pages(host, batch->transfer.extents, batch->transfer.extent_count, 1);
    event_add(&fetch->event, (struct sim_event){advance_fetch, host, true},
              world.now_ns + LONGEST_STALL_NS);
    event_add(&served->event, (struct sim_event){advance_served, owner, true},
              after_read_latency());
}

static bool is_reachable(struct source *source)
{
    (void)source;
    return world.host_count > 1 && !strikes(world.odds.lost_message);
}

static void forget(struct source *source, const struct source_query *query)
{
    (void)source;
    PROMISE(3, !query->is_pending, "a query was freed while in use");
}

static void changed(struct cluster_hooks *hooks, const struct block_name *name)
{
    publisher_mark(CONTAINER_OF(hooks, struct host, hooks), name);
}

void network_start(struct host *host)
{
    host->cluster = (struct source){true,
                                    directory_locate_blocks,
                                    submit_fetch,
                                    source_mark_cancelled,
                                    source_measured_speed,
                                    is_reachable,
                                    forget};
    host->hooks = (struct cluster_hooks){changed, answered, released};
    for (uint32_t i = 0; i < HOSTS; i++)
        host->peers[i] = (struct holder){.source = &host->cluster};
}
